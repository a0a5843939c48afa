"""A worker on Dynamo's real runtime, with no vLLM.

worker.py MODEL_FOLDER ENGINE_URL WORLD_SIZE system|vllm|mocker [the mocker's options]

Its admin routes are the methods of Dynamo's own vLLM handler, read from the installed package, and their engine is the
stand-in at ENGINE_URL. Its tokens come from Dynamo's mock engine, or else spell out the words that the stand-in holds.
"""

import ast
import asyncio
import json
import logging
import os
import sys
import types
import urllib.request
from pathlib import Path

import dynamo.common
import dynamo.mocker.main as mocker
from dynamo.common.rl import RLRouteRegistry, register_rl_routes
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from scripted.dynamo import ROUTES

MODEL, ENGINE, WORLD_SIZE, MODE = sys.argv[1:5]
END_OF_TEXT, LENGTH = 256, 40
HELPERS = ("_RL_INIT_", "_rl_init_", "_DISTRIBUTED_WEIGHT_UPDATE_", "_WEIGHT_VERSION_UNDECLARED")


def post(path, body=None):
    with urllib.request.urlopen(ENGINE + path, json.dumps(body or {}).encode()) as reply:
        return json.load(reply)


class EngineClient:
    async def collective_rpc(self, method, kwargs):
        await asyncio.to_thread(post, "/collective_rpc", {"method": method, "kwargs": kwargs})

    async def pause_generation(self, mode, clear_cache):
        await asyncio.to_thread(post, f"/pause?mode={mode}&clear_cache={clear_cache}")

    async def resume_generation(self):
        await asyncio.to_thread(post, "/resume")

    async def reset_prefix_cache(self):
        await asyncio.to_thread(post, "/reset_prefix_cache")

    async def check_health(self):
        pass


def load_handler(runtime):
    """The module imports vLLM and torch, so only what these methods need of it is run."""
    path = Path(dynamo.common.__file__).parents[1] / "vllm/handlers.py"
    module = ast.parse(path.read_text()).body
    (handler,) = (node for node in module if getattr(node, "name", "") == "BaseWorkerHandler")
    methods = [node for node in handler.body if getattr(node, "name", "") in [*ROUTES, "_shutdown_worker"]]
    helpers = [node for node in module if ast.unparse(node).removeprefix("def ").startswith(HELPERS)]
    scope = {"asyncio": asyncio, "os": os, "logger": logging.getLogger(), "EngineDeadError": MemoryError}
    scope |= {"Final": None, "NoReturn": None}
    exec(compile(ast.Module(helpers + methods, []), path, "exec"), scope)
    self = type("Handler", (), {node.name: scope[node.name] for node in methods})()
    self.runtime, self.engine_client, self._pause_lock, self._paused = runtime, EngineClient(), asyncio.Lock(), False
    self._weight_version = scope["_WEIGHT_VERSION_UNDECLARED"]
    self._lora_state = types.SimpleNamespace(active_requests={})
    return self


class Registry(RLRouteRegistry):
    def describe(self):
        return super().describe() | ({"admin_base_url": ENGINE} if MODE == "vllm" else {})


def serve_admin(runtime):
    handler, registry = load_handler(runtime), Registry(runtime, world_size=int(WORLD_SIZE))
    register_rl_routes(runtime, registry, {name: getattr(handler, name) for name in ROUTES}, enable_dispatch=True)
    return runtime.endpoint("dynamo.backend.rl").serve_endpoint(registry.dispatch_stream)


async def generate(request):
    """Token i of a sequence depends only on i, so a sequence can be continued anywhere."""
    reply = await asyncio.to_thread(post, "/v1/completions", request)
    text, most = f"{reply['choices'][0]['text']} ".encode(), request["stop_conditions"]["max_tokens"]
    for made, position in enumerate(range(len(request["token_ids"]), LENGTH + 1), 1):
        token = text[(position - 1) % len(text)] if position < LENGTH else END_OF_TEXT
        finish = "stop" if token == END_OF_TEXT else "length" if made == most else None
        logprobs = {"log_probs": [-position / 64]} if request["output_options"]["logprobs"] is not None else {}
        yield {"token_ids": [token], "finish_reason": finish} | logprobs
        if finish:
            return
        if made == reply.get("die_after"):
            await asyncio.sleep(0.5)  # for those tokens to leave
            os._exit(1)


async def main():
    runtime, loop = mocker.create_runtime("file", "tcp", "zmq")
    admin = serve_admin(runtime)
    if MODE == "mocker":
        mocker.create_runtime = lambda *_, **__: (runtime, loop)
        sys.argv[1:5] = ["--model-path", MODEL, "--model-name", "m", "--endpoint", "dyn://dynamo.backend.generate"]
        await asyncio.gather(admin, mocker.worker())
        return
    endpoint, config = runtime.endpoint("dynamo.backend.generate"), ModelRuntimeConfig()
    config.max_num_seqs = 7
    config.set_engine_specific("vllm_inference_v1_generate", "true")
    kinds = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens, kinds, endpoint, MODEL, "m", worker_type=WorkerType.Aggregated, runtime_config=config
    )
    await asyncio.gather(admin, endpoint.serve_endpoint(generate))


asyncio.run(main())
