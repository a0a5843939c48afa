"""The engines of collective.py, with the routes that trainers use or add, and a trainer's side of a collective."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import collective
from collective import RefusedError
from harness import COMPLETIONS, body_for


class Vllm(collective.Vllm):
    def restart(self):
        super().restart()
        self.asleep, self.adapters = set(), {}

    def on_v1_completions(self, body):
        reply = super().on_v1_completions(body)
        if self.asleep or body["model"] in self.adapters:
            reply["choices"][0]["text"] = "asleep" if self.asleep else self.adapters[body["model"]]
        return reply

    def on_sleep(self, query):
        self.asleep = {"weights", "kv_cache"}
        self.words = ["garbage"] if query.get("level") == "2" else self.words

    def on_wake_up(self, query):
        self.asleep -= {query["tags"]} if "tags" in query else self.asleep

    def on_is_sleeping(self, _):
        return {"is_sleeping": bool(self.asleep)}

    def on_v1_load_lora_adapter(self, body):
        if "missing" in body["lora_path"]:
            return 404, {"error": {"message": "no adapter found"}}
        self.adapters[body["lora_name"]] = body["lora_path"]

    def on_v1_unload_lora_adapter(self, body):
        del self.adapters[body["lora_name"]]

    def rpc_count_workers(self):
        return self.tp


class PrimeVllm(Vllm):
    """prime-rl's server, at 559b44772."""

    on_load_lora_adapter = Vllm.on_v1_load_lora_adapter

    def on_init_broadcaster(self, body):
        self.rpc_init_broadcaster(
            *(body[n] for n in ("host", "port", "rank_offset", "inference_world_size", "timeout"))
        )

    def on_update_weights(self, body):
        if self.groups:
            self.rpc_update_weights_from_path(body["weight_dir"])
        else:
            self.words = [body["weight_dir"]]


class ArealVllm(Vllm):
    """AReaL 1.0.4's server."""

    on_areal_pause_generation, on_areal_continue_generation = Vllm.on_pause, Vllm.on_resume

    def on_areal_init_weights_update_group(self, body):
        key = (body["master_address"], int(body["master_port"]))
        self.join(None, key, self.ranks(body["rank_offset"]), body["world_size"], lazily=True)
        self.words = []

    def on_areal_set_update_weight_meta(self, _):
        pass

    def on_areal_update_weights_xccl(self, _):
        self.receive(None)


class Rank0:
    """The trainer's own rank. Each method runs beside the HTTP call that makes the engines take part."""

    def __init__(self, fabric, world_size, key=("trainer", 29500)):
        self.fabric, self.world_size, self.key, self.count = fabric, world_size, key, 0

    def beside(self, call, step, word=None):
        with ThreadPoolExecutor(1) as pool:
            meeting = pool.submit(self.fabric.meet, self.key, step, [0], self.world_size, word)
            reply = call()
            if reply.status != 200:
                self.fabric.abort(self.key)
            with contextlib.suppress(RefusedError):
                meeting.result()
        return reply

    def join(self, call):
        return self.beside(call, "init")

    def broadcast(self, word, call):
        self.count += 1
        return self.beside(call, self.count, word)


def served(daemon, model="m"):
    """What the fleet generates with: a set of (replica, version, weights)."""
    replies = daemon.post_all(COMPLETIONS, [body_for(COMPLETIONS, [i], top={"model": model}) for i in range(12)])
    stamps = ("X-Tailgate-Replica", "X-Tailgate-Version")
    return {(*(reply.headers[name] for name in stamps), reply.json["choices"][0]["text"]) for reply in replies}


def weights(daemon, model="m"):
    return {entry[1:] for entry in served(daemon, model)}
