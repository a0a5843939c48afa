"""Engines whose LoRA adapters behave as the real ones do. A completion says which adapter's path made it."""

import threading

from harness import PATIENCE

from .sglang import Sglang
from .vllm import Vllm


class WithAdapters:
    """It finds nothing at the paths in `unseen`. A generation that has begun ends once `running` is set."""

    def __init__(self, lab, **more):
        self.unseen, self.running = set(), threading.Event()
        self.running.set()
        super().__init__(lab, **more)
        del self.pages["/v1/models"]
        lab.cleanups.append(self.running.set)

    def restart(self):
        super().restart()
        self.adapters = {}

    def on_v1_models(self, _):
        cards = [{"id": name, "root": path, "parent": "m"} for name, path in dict(self.adapters).items()]
        return {"data": [{"id": "m", "owned_by": self.kind, "max_model_len": 4096}, *cards]}

    def load(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters and not (self.kind == "vllm" and body.get("load_inplace")):
            return 400, {"error": {"message": f"{name} is already loaded"}}
        if path in self.unseen:
            return self.not_found, {"error": {"message": f"nothing is at {path}"}}
        self.adapters[name] = path

    def unload(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            return self.not_found, {"error": {"message": "no such adapter"}}

    def on_v1_completions(self, body):
        name = body.get("lora_path") or body["model"].removeprefix("m:")
        path = self.adapters.get(name)
        if name != "m" and not path:
            return 404, {"error": {"message": f"{name} does not exist"}}
        self.running.wait(PATIENCE)
        choice = {"index": 0, "text": f"{self.words[-1]} {path}", "finish_reason": "stop"}
        return {"choices": [choice], "usage": {"completion_tokens": 2}}


class LoraVllm(WithAdapters, Vllm):
    load_route, unload_route, not_found = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", 404
    pause_call, resume_call = "/pause?mode=keep", "/resume"
    on_v1_load_lora_adapter, on_v1_unload_lora_adapter = WithAdapters.load, WithAdapters.unload


class LoraSglang(WithAdapters, Sglang):
    load_route, unload_route, not_found = "/load_lora_adapter", "/unload_lora_adapter", 400
    pause_call, resume_call = ("/pause_generation", {"mode": "in_place"}), "/continue_generation"
    on_load_lora_adapter, on_unload_lora_adapter = WithAdapters.load, WithAdapters.unload
