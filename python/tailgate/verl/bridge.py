"""Runs inside one of verl's server actors, and shows it to the daemon as a vLLM.

The actor serves vLLM's own HTTP routes too, but they go around verl: they know neither its gate, nor its adapter, nor
the step of its weights. So each call from the daemon is made through the actor's own `generate`.
"""

import asyncio
import base64
import contextlib
import io
import logging
import socket
import sys
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal, TypedDict
from urllib.parse import urlencode

from .._http import encode
from ..errors import TailgateError
from . import wire

log = logging.getLogger("tailgate.verl")

GENERATE, STATE = "/inference/v1/generate", "/verl/state"

_NEEDED = ("engine", "global_steps", "_server_task", "_submission_paused", "_rejecting")
_GATE_POLL_SECONDS = 0.01  # verl has an event for the opening of its gate, and none for the closing.


class State(TypedDict):
    """Behind a gate that is `closed` verl parks a request, and behind one that is `rejecting` it aborts it."""

    gate: Literal["open", "closed", "rejecting", "unreachable"]
    global_steps: int | None


@dataclass(frozen=True)
class Description:
    """What the router and the handles need to know of a server. `options` are those of its URL as an engine."""

    url: str
    options: str
    state: State
    prompt_length: int
    response_length: int
    max_model_len: int
    has_priorities: bool
    has_turns: bool


def label_of(global_steps: int | None) -> str:
    return "none" if global_steps is None else str(global_steps)


def steps_of(label: str) -> int | None:
    return None if label == "none" else int(label)


async def next_state(url: str, known: State | None) -> State:
    """Waits until the state of the bridge at `url` is another than `known`."""
    state: State = (await wire.call(url + STATE, {"known": known})).json()
    return state


def install(server: Any) -> Description:
    """Gives the server a bridge, if it has none. Ray calls this in the actor, but not on its event loop."""
    config = server.config
    if config.name != "vllm":
        raise TailgateError(f"tailgate's router needs rollout.name=vllm, and this is {config.name}")
    if missing := [name for name in _NEEDED if not hasattr(server, name)]:
        raise TailgateError(f"tailgate's router is made for verl 0.9.1, and this server lacks {', '.join(missing)}")
    if config.disaggregation.enabled:
        raise TailgateError("tailgate's router cannot serve rollout.disaggregation")
    if config.full_determinism:
        raise TailgateError("rollout.full_determinism fixes each request's replica, so it needs verl's own router")
    if not hasattr(server, "tailgate_bridge"):
        server.tailgate_bridge = Bridge(server)
    bridge: Bridge = server.tailgate_bridge
    return bridge.describe()


def _url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _encode_experts(rows: Any) -> str:
    import numpy

    file = io.BytesIO()
    numpy.save(file, numpy.ascontiguousarray(rows))
    return base64.b64encode(file.getvalue()).decode()


class Bridge:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._change = asyncio.Event()
        self._awaited: State | None = None  # Those who wait for `_change` know of this state.
        host, port = server.get_server_address()
        self._engine_url = _url_of(host, port)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self._url = _url_of(host, listener.getsockname()[1])
        self._routes: dict[str, Callable[[wire.Message], Awaitable[Any]]] = {
            GENERATE: self._generate,
            STATE: self._await_change,
            "/abort_requests": self._abort,
            "/health": self._check_health,
            "/metrics": self._fetch_metrics,
        }
        self._serving = asyncio.run_coroutine_threadsafe(self._run(listener), server._server_task.get_loop())

    def describe(self) -> Description:
        """verl's `generate` takes no data-parallel rank, so all the ranks of a server are one replica."""
        config, cache = self._server.config, self._server.engine.vllm_config.cache_config
        options = {"kind": "vllm", "ranks": 1, "slots": config.max_num_seqs * config.data_parallel_size}
        per_rank = getattr(cache, "kv_cache_size_tokens", None) or 0
        if tokens := per_rank * config.data_parallel_size or (cache.num_gpu_blocks or 0) * cache.block_size:
            options["kv_tokens"] = tokens
        return Description(
            url=self._url,
            options=urlencode(options),
            state=self._state(),
            prompt_length=config.prompt_length,
            response_length=config.response_length,
            max_model_len=config.max_model_len,
            has_priorities=config.scheduling_policy == "priority",
            has_turns=config.multi_turn.enable,
        )

    def _state(self) -> State:
        server = self._server
        if not server._submission_paused:
            return State(gate="open", global_steps=server.global_steps)
        return State(gate="rejecting" if server._rejecting else "closed", global_steps=server.global_steps)

    async def _run(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(self._converse, sock=listener, backlog=socket.SOMAXCONN):
            while True:
                await asyncio.sleep(_GATE_POLL_SECONDS)
                if self._awaited not in (None, self._state()):
                    self._announce_change()

    def _announce_change(self) -> None:
        self._change.set()
        self._change, self._awaited = asyncio.Event(), None

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The next request is read during each answer, since a caller that leaves must stop its generation."""
        reading = asyncio.create_task(wire.read_message(reader))
        with contextlib.closing(writer), contextlib.suppress(*wire.BROKEN):
            while True:
                answering = asyncio.create_task(self._answer(await reading))
                reading = asyncio.create_task(wire.read_message(reader))
                await asyncio.wait([answering, reading], return_when=asyncio.FIRST_COMPLETED)
                if reading.done() and reading.exception():
                    answering.cancel()
                    return
                status, body = await answering
                kind = "text/plain" if isinstance(body, bytes) else "application/json"
                data = body if isinstance(body, bytes) else encode(body)
                wire.write_message(
                    writer, f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", {"Content-Type": kind}, data
                )

    async def _answer(self, request: wire.Message) -> tuple[int, Any]:
        path = request.words[1].partition("?")[0]
        try:
            return 200, await self._routes[path](request) if path in self._routes else self._look_up(path)
        except TailgateError as error:
            return error.status or 502, {"error": {"message": str(error)}}
        except (ValueError, TypeError, KeyError) as error:
            return 400, {"error": {"message": f"{type(error).__name__}: {error}"}}
        except Exception as error:
            log.exception("verl's server failed a call to %s", path)
            return 500, {"error": {"message": f"{type(error).__name__}: {error}"}}

    def _look_up(self, path: str) -> Any:
        """None of these asks the engine's core, which may be asleep or taking weights."""
        server = self._server
        model = {"id": "verl", "object": "model", "owned_by": "vllm", "max_model_len": server.config.max_model_len}
        answers = {
            "/v1/models": {"object": "list", "data": [model]},
            "/version": {"version": getattr(sys.modules.get("vllm"), "__version__", "")},
            "/is_paused": {"is_paused": server._submission_paused},
            # With its gate open, verl sleeps only between waves. To say so would delay the next wave by a poll.
            "/is_sleeping": {"is_sleeping": False},
            "/weight_info": {"weight_version": label_of(server.global_steps)},
        }
        if path not in answers:
            raise TailgateError("the bridge to verl's server has no such route", status=404)
        return answers[path]

    async def _check_health(self, _: wire.Message) -> Any:
        if self._server.engine.errored:
            raise TailgateError("the engine has failed", status=503)
        return {}

    async def _fetch_metrics(self, _: wire.Message) -> bytes:
        """With several ranks there are none, since the daemon would take the first rank's for the whole server's."""
        if self._server.config.data_parallel_size > 1 or self._server.config.disable_log_stats:
            return b""
        return (await wire.call(f"{self._engine_url}/metrics")).body

    async def _await_change(self, request: wire.Message) -> State:
        known = request.json()["known"]
        while self._state() == known:
            if self._awaited not in (None, known):
                self._announce_change()
            self._awaited = known
            await self._change.wait()
        return self._state()

    async def _abort(self, request: wire.Message) -> Any:
        """Not by verl's `abort_request`, which also empties the prefix cache. The daemon names each call that runs."""
        if ids := request.json().get("request_ids"):
            await self._server.engine.abort(ids)
        return {}

    async def _generate(self, request: wire.Message) -> Any:
        if self._server._submission_paused:  # Parked here, the call would go on under other weights than it began with.
            raise TailgateError("verl has paused this server", status=503)
        body = request.json()
        prompt, params = body["token_ids"], body["sampling_params"]
        limit = params["max_tokens"]
        # verl says `completed` both at the limit and at an end token, and a cut sample must go on only in the first
        # case. One token more tells them apart: it is drawn only if the sample had not ended.
        output = await self._server.generate(
            prompt_ids=prompt,
            sampling_params=params | {"max_tokens": limit + 1, "logprobs": params.get("logprobs") is not None},
            request_id=f"generate-tokens-{request.headers.get('x-request-id') or uuid.uuid4().hex}",
            priority=body.get("priority", 0),
        )
        tokens, extra_fields = output.token_ids[:limit], dict(output.extra_fields)
        surplus = len(output.token_ids) - len(tokens)
        finish = {"completed": "stop", "aborted": "abort"}.get(output.stop_reason, output.stop_reason)
        is_full = len(prompt) + len(tokens) >= self._server.config.max_model_len
        if surplus or (finish == "abort" and len(tokens) == limit) or (finish == "stop" and is_full):
            finish = "length"
        choice = {"index": 0, "token_ids": tokens, "finish_reason": finish, "logprobs": None, "routed_experts": None}
        choice["weight_versions"] = [
            {"version": label_of(extra_fields["global_steps"]), "start": 0, "end": len(tokens)}
        ]
        if output.log_probs is not None:
            choice["logprobs"] = {"content": [{"logprob": value} for value in output.log_probs[:limit]]}
        if output.routed_experts is not None:
            choice["routed_experts"] = _encode_experts(output.routed_experts[: len(output.routed_experts) - surplus])
        usage: dict[str, Any] = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        usage["total_tokens"] = len(prompt) + len(tokens)
        if extra_fields.get("num_cached_tokens") is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": extra_fields["num_cached_tokens"]}
        return {
            "choices": [choice],
            "usage": usage,
            "verl": {"num_preempted": output.num_preempted, "extra_fields": extra_fields},
        }
