"""The admin routes of SGLang 1.0.1, with their order and rank arithmetic."""

from collective import RefusedError

from .weights import EngineWithWeights


class Sglang(EngineWithWeights):
    """`info` adds to what /server_info says. Without `bracket` it lacks the calls that open and close an update."""

    kind, refusal_status = "sglang", 400

    def __init__(self, lab, fabric=None, tp=1, bracket=True, info=None, **more):
        self.tp, self.bracket, self.info = tp, bracket, info or {}
        if not bracket:
            self.on_begin_weight_update = self.on_end_weight_update = None
        super().__init__(lab, fabric, **more)

    def on_server_info(self, _):
        return {"tp_size": self.tp, "pp_size": 1, "dp_size": 1, "version": "1.0.1"} | self.info

    def on_model_info(self, _):
        return {"model_path": "m", "weight_version": self.label}

    def on_flush_cache(self, _):
        pass

    def on_pause_generation(self, _):
        self.paused = True

    def on_continue_generation(self, _):
        self.paused = False

    def on_init_weights_update_group(self, body):
        if body["group_name"] in self.groups:
            raise RefusedError("the group exists")
        ranks = [body["rank_offset"] + rank for rank in range(self.tp)]
        key = (body["master_address"], int(body["master_port"]))
        self.join(body["group_name"], key, ranks, body["world_size"], lazily=True)
        self.words = self.words if self.bracket else []

    def on_destroy_weights_update_group(self, body):
        if not self.groups.pop(body["group_name"], None):
            raise RefusedError("no such group")

    def on_begin_weight_update(self, _):
        self.begin()

    def on_end_weight_update(self, _):
        self.end()

    def on_update_weights_from_distributed(self, body):
        if self.bracket and not self.updating:
            raise RefusedError("no update is open")
        self.receive(body["group_name"])
        self.label = body.get("weight_version") or self.label

    def on_update_weights_from_disk(self, body):
        self.words, self.label = [body["model_path"]], body.get("weight_version") or self.label


class EagerSglang(Sglang):
    """It answers for a bucket as soon as its broadcast is queued."""

    def receive(self, name):
        self.words.append("queued")
