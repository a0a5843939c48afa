"""What every scripted engine with weights has, whichever routes reach it.

No bytes move: a broadcast hands over a word, and an engine's completions say which words it holds.
"""

from collective import RefusedError

from .engine import ScriptedEngine


class EngineWithWeights(ScriptedEngine):
    """Without a `fabric` it cannot take part in a collective."""

    def __init__(self, lab, fabric=None, **more):
        self.fabric = fabric
        super().__init__(lab, self.kind, **more)

    def restart(self):
        self.words, self.label, self.paused, self.updating, self.groups = ["initial"], "default", False, False, {}

    def join(self, name, key, ranks, world_size, lazily=False):
        if not lazily:
            self.fabric.meet(key, "init", ranks, world_size)
        self.groups[name] = {"key": key, "ranks": ranks, "world_size": world_size, "count": 0}

    def receive(self, name):
        if name not in self.groups:
            raise RefusedError("it is in no group")
        group = self.groups[name]
        group["count"] += 1
        self.words.append("half")
        self.words[-1] = self.fabric.meet(group["key"], group["count"], group["ranks"], group["world_size"])

    def begin(self):
        if self.updating:
            raise RefusedError("an update is already open")
        self.updating, self.words, self.words_before = True, [], self.words

    def end(self):
        if not self.updating:
            raise RefusedError("no update is open")
        self.updating, self.words = False, self.words or self.words_before

    def on_v1_completions(self, _):
        text = "during an update" if self.updating or self.paused else " ".join(self.words)
        return {"choices": [{"index": 0, "text": text, "finish_reason": "stop"}], "usage": {"completion_tokens": 2}}

    def on_update_weight_version(self, body):
        self.label = body["new_version"]
