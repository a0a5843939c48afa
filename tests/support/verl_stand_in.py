"""What the router for verl meets, without Ray or verl: a server with verl's gate, an actor around it, and a client."""

import asyncio
import copy
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy

END, CONTEXT = 0, 4096


@dataclass
class TokenOutput:
    token_ids: list[int]
    log_probs: list[float] | None = None
    routed_experts: Any = None
    stop_reason: str | None = None
    num_preempted: int | None = None
    extra_fields: dict = field(default_factory=dict)


def next_token(global_steps, context):
    """A sample whose prompt begins with N ends when its context has N tokens. Other weights give other tokens."""
    return END if len(context) + 1 == context[0] else zlib.crc32(repr((global_steps, context)).encode()) % 1000 + 1


class Server:
    """It makes a token for each permit in `budget`, and without end if that is None."""

    def __init__(self, global_steps=1, **config):
        off = SimpleNamespace(enable=False, enabled=False)
        defaults = {"name": "vllm", "prompt_length": 16, "response_length": 40, "max_model_len": CONTEXT}
        defaults |= {"max_num_seqs": 2, "data_parallel_size": 1, "scheduling_policy": "fcfs", "disable_log_stats": True}
        defaults |= {"disaggregation": off, "multi_turn": off, "full_determinism": False}
        self.config = SimpleNamespace(**defaults | {"enable_rollout_routing_replay": False} | config)
        cache = SimpleNamespace(num_gpu_blocks=1000, block_size=16)
        self.engine = SimpleNamespace(errored=False, abort=self.abort, vllm_config=SimpleNamespace(cache_config=cache))
        self.global_steps, self._submission_paused, self._rejecting = global_steps, False, False
        self._server_task = asyncio.current_task()
        self.budget, self.running, self.calls = None, {}, []

    def get_server_address(self):
        return "127.0.0.1", 1

    async def abort(self, ids):
        self.running.update(dict.fromkeys(self.running.keys() & set(ids), "aborted"))

    def abort_all_requests(self, reject_request=False):
        self._submission_paused, self._rejecting = True, reject_request
        self.running.update(dict.fromkeys(self.running, "aborted"))

    def resume_generation(self):
        self._submission_paused = self._rejecting = False

    async def generate(self, prompt_ids, sampling_params, request_id, priority=0, **media):
        self.calls.append(SimpleNamespace(prompt=prompt_ids, params=sampling_params, priority=priority, media=media))
        if sampling_params.get("top_p", 1) > 1 or len(prompt_ids) >= CONTEXT:
            raise ValueError("verl refuses this")
        default = min(40, 56 - len(prompt_ids))
        limit = sampling_params.get("max_tokens", sampling_params.get("max_new_tokens", default))
        limit, tokens = max(1, min(limit, CONTEXT - len(prompt_ids))), []
        self.running[request_id] = "completed"
        try:
            while self.running[request_id] == "completed" and len(tokens) < limit and END not in tokens:
                if self.budget != 0:
                    self.budget = self.budget and self.budget - 1
                    tokens.append(next_token(self.global_steps, prompt_ids + tokens))
                await asyncio.sleep(0.001)
        finally:
            reason = self.running.pop(request_id)
        output = TokenOutput(tokens, stop_reason="completed" if END in tokens else reason)
        output.extra_fields = {"global_steps": self.global_steps, "num_cached_tokens": len(prompt_ids) // 2}
        if sampling_params.get("logprobs"):
            output.log_probs = [-float("inf") if token % 7 == 0 else -token / 7 for token in tokens]
        if self.config.enable_rollout_routing_replay and tokens:
            rows = (prompt_ids + tokens)[sampling_params.get("routed_experts_prompt_start", 0) : -1]
            output.routed_experts = numpy.array([[[row, 1], [2, row]] for row in rows], numpy.uint16)
        return output


class Actor:
    def __init__(self, server):
        async def call(function):
            return await asyncio.to_thread(function, server)

        self.__ray_call__ = SimpleNamespace(remote=call)
        self.generate = SimpleNamespace(remote=lambda **arguments: server.generate(**copy.deepcopy(arguments)))


async def generate(router, prompt, conversation="c", more=None, **sampling):
    """One call of verl's plain client."""
    address, handle = await router.acquire_server(request_id=conversation)
    arguments = {"prompt_ids": prompt, "sampling_params": {"logprobs": True} | sampling, "image_data": None}
    try:
        return await handle.generate.remote(request_id=object(), **arguments | (more or {}))
    finally:
        await router.release_server(server_id=address)
