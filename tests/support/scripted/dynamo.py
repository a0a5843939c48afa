"""A Dynamo frontend and its vLLM workers, as ai-dynamo 1.6.1 behaves. tests/dynamo runs the real frontend."""

import json
import random

from collective import RefusedError
from harness import wait_for

from .engine import ScriptedEngine
from .vllm import Vllm

ROUTES = [
    *["liveness_probe", "pause_generation", "resume_generation", "flush_cache", "get_weight_version"],
    *["update_weights_from_disk", "update_weights_from_distributed"],
    *["init_weights_update_group", "destroy_weights_update_group"],
]
RESERVED = {"allow_unpaused", "engine_rpc", "reset_prefix_cache", "weight_version"}
LIST = "/v1/rl/workers"


def new_id():
    """Too large for a double, and for a signed integer."""
    return random.getrandbits(62) | 1 << 63 | 1


class PlainWorker(Vllm):
    """Its admin routes are vLLM's own. `listed` overrides what discovery says of it."""

    url_field = "admin_base_url"

    def __init__(self, lab, fabric, **more):
        self.listed, self.ranks_asked = {}, []
        super().__init__(lab, fabric, **more)

    def restart(self):
        super().restart()
        self.id = new_id()

    def entry(self):
        entry = {"component": "backend", "instance_id": self.id, "model": "m", "routes": ROUTES}
        entry |= {self.url_field: self.url, "world_size": len(self.ranks(0))} | self.listed
        return {name: value for name, value in entry.items() if value is not None}

    def on_metrics(self, _):
        ranks = range(self.dp) if self.dp_rank is None else [self.dp_rank]
        return 200, b"".join(b'vllm:num_requests_running{engine="%d"} 0\n' % rank for rank in ranks)

    def rpc_init_receiver(self, master_address, master_port, rank_offset, world_size):
        self.join(None, (master_address, master_port), self.ranks(rank_offset), world_size)

    def rpc_begin(self):
        self.begin()

    def rpc_receive(self, names, dtypes, shapes):
        self.receive(None)

    def rpc_end(self):
        self.end()

    def rpc_forget(self):
        self.groups.clear()


class SystemWorker(PlainWorker):
    """It has only its system port. A fault may also be keyed by an engine_rpc, and be "error": a 200 that says so."""

    url_field = "system_url"

    def restart(self):
        super().restart()
        self.label = None

    @property
    def mutations(self):
        polls = ("/engine/liveness_probe", "/engine/get_weight_version")
        return [(path.removeprefix("/engine/"), body) for path, body in self.posts if path not in polls]

    def reply_to(self, call):
        if not call.path.startswith("/engine/"):
            return 404, b"Route not found"
        if call.json.get("engine_rpc") in self.faults:
            self.faults[call.path] = self.faults.pop(call.json["engine_rpc"])
        if self.faults.get(call.path) == "forbidden":
            return 403, {"status": self.faults.pop(call.path)}
        if self.faults.get(call.path) == "error":
            return 200, {"status": self.faults.pop(call.path), "message": "out of memory"}
        reply = super().reply_to(call)
        if reply and "success" in reply[1]:
            return 200, {"status": "ok"} if reply[1]["success"] else {"status": "error"} | reply[1]
        return reply

    def rpc(self, body, reserved):
        method = getattr(self, f"rpc_{body['engine_rpc']}", None)
        if not method:
            raise RefusedError(f"Method {body['engine_rpc']!r} is not implemented.")
        method(**{name: value for name, value in body.items() if name not in reserved})

    def update(self, body, reserved):
        if not self.paused:
            raise RefusedError("Worker must be paused via pause_generation() before updating weights.")
        self.rpc(body, reserved)
        self.label = body.get("weight_version", self.label)

    def on_engine_liveness_probe(self, _):
        pass

    def on_engine_get_weight_version(self, _):
        return {"status": "ok", "version": self.label, "version_declared": self.label is not None}

    def on_engine_pause_generation(self, _):
        self.paused = True

    def on_engine_resume_generation(self, _):
        self.paused = False

    def on_engine_flush_cache(self, _):
        pass

    def on_engine_update_weights_from_disk(self, body):
        self.update(
            body | {"engine_rpc": "reload_weights", "weights_path": body["model_path"]}, RESERVED | {"model_path"}
        )

    def on_engine_update_weights_from_distributed(self, body):
        self.update(body, RESERVED)

    def on_engine_init_weights_update_group(self, body):
        self.rpc(body, {"engine_rpc"})

    on_engine_destroy_weights_update_group = on_engine_init_weights_update_group

    def rpc_check_health(self):
        pass

    def rpc_init_weight_transfer_engine(self, init_info):
        self.on_init_weight_transfer_engine({"init_info": init_info})

    def rpc_start_weight_update(self):
        self.begin()

    def rpc_update_weights(self, update_info):
        self.on_update_weights(update_info)

    def rpc_finish_weight_update(self):
        self.end()


class Frontend(ScriptedEngine):
    """Both listeners in one. It first lists its workers as they are given, and then in another order each time.

    `on_list` may answer for it. With `scripted`, generations wait for `next_call`. With no `figures`, /metrics hangs.
    """

    def __init__(self, lab, workers, scripted=False):
        self.lab, self.workers, self.scripted, self.lists = lab, list(workers), scripted, 0
        self.on_list, self.figures = lambda call: None, {"context_length": 4096, "max_num_seqs": 7}
        self.listed_before = set()
        super().__init__(lab)

    def daemon(self, query="", replicas=None, **settings):
        """Returns once that many replicas, by default one for each worker or more, have been detected."""
        daemon = self.lab.daemon([], dynamo_url=self.url + query, dynamo_frontend=self.url, **settings)
        least = len(self.workers) if replicas is None else replicas
        wait_for(lambda: len(states := daemon.states) >= least and "detecting" not in states, "discovery")
        return daemon

    def await_lists(self, count=2):
        """Until the daemon has read a list that was made after this call."""
        until = self.lists + count
        wait_for(lambda: self.lists >= until, "more calls for the list")

    def listing_order(self):
        """New workers keep their order, because it becomes the fleet's, whose first engine tries a checkpoint."""
        known = [worker for worker in self.workers if worker in self.listed_before]
        new = [worker for worker in self.workers if worker not in self.listed_before]
        self.listed_before.update(new)
        return random.sample(known, len(known)) + new

    def route(self, call):
        if call.target == "/metrics" and self.figures is not None:
            lines = (f'dynamo_frontend_model_{name}{{model="m"}} {value}\n' for name, value in self.figures.items())
            call.reply("".join(lines).encode())
        elif call.target == LIST:
            self.lists += 1
            if not self.on_list(call) and not call.done.is_set():
                entries = [worker.entry() for worker in self.listing_order()]
                call.reply({"protocol_version": 1, "namespace": "dynamo", "workers": entries})
        elif call.target != "/metrics":
            return super().route(call) if self.scripted else self.generate(call)

    def generate(self, call):
        worker = next(
            (each for each in self.workers if str(each.id) == call.headers["x-dynamo-worker-instance-id"]), None
        )
        if not worker:
            return call.reply({"message": "Invalid request", "type": "Bad Request", "code": 400}, 400)
        worker.ranks_asked.append(call.headers.get("x-dynamo-dp-rank"))
        named = made_by(worker.id) if "worker_id" in call.json["nvext"]["extra_fields"] else {}
        return call.reply(worker.on_v1_completions(call.json) | named)


def made_by(worker_id, **more):
    return {"nvext": {"worker_id": {"prefill_worker_id": worker_id, "decode_worker_id": worker_id}} | more}


def completion(worker_id, text, finish="stop", ids=None):
    reply = {"id": "cmpl-1", "choices": [{"text": text, "index": 0} | ({"finish_reason": finish} if finish else {})]}
    return reply | made_by(worker_id, **({"completion_token_ids": ids} if ids else {}))


def frame(message):
    return b"data: %s\n\n" % json.dumps(message).encode()
