"""How the same thing is asked of vLLM and of SGLang. `server` is an engine, or tailgate posing as one."""

from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE

NATIVE = "native"  # This stands for the engine's own route for token ids.


def succeed(server, path, body=b"{}"):
    reply = server.post(path, body)
    assert reply.status == 200, (path, reply.body)
    return reply


def metric(engine, name):
    """Returns the sum of a series over all its labels."""
    lines = engine.get("/metrics").body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{"))


class Vllm:
    native, id_field = VLLM_GENERATE, "request_id"
    label_page, flush_route, resume_route = "/weight_info", "/reset_prefix_cache", "/resume"
    sleep_route, wake_route = "/sleep?level=1", "/wake_up"
    load_route, unload_route = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

    def pause_call(self, mode):
        keeps = {"recompute": "keep&clear_cache=true", "in_place": "keep&clear_cache=false"}
        return f"/pause?mode={keeps.get(mode, mode)}", {}

    def is_paused(self, engine):
        return engine.get("/is_paused").json["is_paused"]

    def running(self, engine):
        return metric(engine, "vllm:num_requests_running")

    def abort_call(self, route=None, name=None):
        forms = {VLLM_GENERATE: "generate-tokens-{}", COMPLETIONS: "cmpl-{}-0", CHAT: "chatcmpl-{}"}
        return "/abort_requests", {"request_ids": [forms[route].format(name)] if name else []}

    def reload_call(self, path):
        return "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}

    def update(self, server, path, version):
        succeed(server, *self.reload_call(path))
        if version:
            succeed(server, "/update_weight_version", {"new_version": version})

    def with_adapter(self, name):
        return {"model": name}


class Sglang:
    native, id_field = SGLANG_GENERATE, "rid"
    label_page, flush_route, resume_route = "/model_info", "/flush_cache", "/continue_generation"
    sleep_route, wake_route = "/release_memory_occupation", "/resume_memory_occupation"
    load_route, unload_route = "/load_lora_adapter", "/unload_lora_adapter"

    def pause_call(self, mode):
        return "/pause_generation", {"mode": "retract" if mode == "recompute" else mode}

    def is_paused(self, engine):
        return engine.get("/ready").status == 503

    def running(self, engine):
        return sum(load["num_running_reqs"] for load in engine.get("/v1/loads?include=core").json["loads"])

    def abort_call(self, route=None, name=None):
        return "/abort_request", {"rid": name} if name else {"abort_all": True}

    def reload_call(self, path):
        return "/update_weights_from_disk", {"model_path": str(path), "flush_cache": False}

    def update(self, server, path, version):
        route, body = self.reload_call(path)
        succeed(server, route, body | {"weight_version": version})

    def with_adapter(self, name):
        return {"lora_path": name}


DIALECTS = {"vllm": Vllm(), "sglang": Sglang()}
