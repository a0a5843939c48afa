"""Collectives that block until every rank has joined, and trainers that are their rank 0."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from harness import PATIENCE

SYNC = "/tailgate/v1/sync"
TENSORS = [{"name": f"layers.{i}.weight", "dtype": "bfloat16", "shape": [8, 4]} for i in range(3)]
EXTENSION = {"init": "init_receiver", "start": "begin", "update": "receive", "finish": "end", "destroy": "forget"}


def words(version):
    """What an engine holds once a Trainer has sent it this version."""
    return [f"{version}.{index}" for index in range(len(TENSORS))]


class RefusedError(Exception):
    pass


class Fabric:
    """Groups, by their rendezvous. A wrong, double or missing rank fails or blocks, as under NCCL."""

    def __init__(self, lab):
        self.changed, self.rounds, self.broken, self.closed = threading.Condition(), {}, set(), False
        lab.cleanups.append(self.close)

    def meet(self, key, step, ranks, world_size, word=None):
        with self.changed:
            meeting = self.rounds.setdefault((key, step), {"ranks": [], "world_size": world_size, "word": None})
            meeting["ranks"] += ranks
            meeting["word"] = word or meeting["word"]
            seen = meeting["ranks"]
            if world_size != meeting["world_size"] or len(set(seen)) < len(seen) or set(seen) - set(range(world_size)):
                self.broken.add(key)
            self.changed.notify_all()
            self.changed.wait_for(lambda: len(seen) == world_size or key in self.broken or self.closed, PATIENCE)
            if sorted(seen) != list(range(world_size)):
                raise RefusedError(f"{step} in {key} has the ranks {sorted(seen)} of {world_size}")
            return meeting["word"]

    def abort(self, key):
        with self.changed:
            self.broken.add(key)
            self.changed.notify_all()

    def close(self):
        with self.changed:
            self.closed = True
            self.changed.notify_all()


class Trainer:
    """Rank 0 of each group, going by the daemon's events. Bucket i of version V is the word "V.i"."""

    def __init__(self, daemon, fabric):
        self.daemon, self.fabric, self.groups, self.ports = daemon, fabric, {}, iter(range(20000, 30000))
        self.on_event = lambda event: None

    def plan(self, version, **more):
        reply = self.daemon.post(f"{SYNC}/plan", {"version": version, "method": "nccl"} | more)
        assert reply.status == 200, reply.body
        return reply.json

    def sync_request(self, version, **more):
        plan = self.plan(version, **{name: more[name] for name in ("from_disk", "extension") if name in more})
        for group in plan["groups"]:
            if group["kept"] != self.groups.get(group["kind"], {}).get("name", ""):
                port = next(self.ports)
                self.groups[group["kind"]] = {"name": f"g{port}", "port": port, "count": 0, "formed": False}
            self.groups[group["kind"]]["world_size"] = group["world_size"] + (
                not more.get("extension", {}).get("counts_sender", True)
            )
        groups = [
            {
                "kind": kind,
                "name": self.groups[kind]["name"],
                "master_address": "trainer",
                "master_port": self.groups[kind]["port"],
            }
            for kind in (group["kind"] for group in plan["groups"])
        ]
        request = {"version": version, "method": "nccl", "topology": plan["topology"], "groups": groups, "events": True}
        return request | {"buckets": [[tensor] for tensor in TENSORS]} | more

    def take_part(self, group, step, word=None):
        def run():
            try:
                self.fabric.meet(("trainer", group["port"]), step, [0], group["world_size"], word)
            except RefusedError:
                group["name"] = ""

        threading.Thread(target=run, daemon=True).start()

    def run(self, request):
        """The last event. `self.events` has them all."""
        connection = self.daemon.send("POST", SYNC, request)
        response, self.events = connection.getresponse(), []
        assert response.status == 200, response.read()
        live = {group["kind"]: self.groups[group["kind"]] for group in request["groups"]}
        for event in map(json.loads, response):
            self.events.append(event)
            if self.on_event(event):
                continue
            if event == {"event": "phase", "phase": "join"} and "vllm" in live and not live["vllm"]["formed"]:
                live["vllm"]["formed"] = True
                self.take_part(live["vllm"], "init")
            for group in live.values() if event["event"] == "bucket" else ():
                group["count"] += 1
                self.take_part(group, group["count"], f"{request['version']}.{event['index']}")
            if event["event"] == "group_failed":
                self.fabric.abort(("trainer", live.pop(event["kind"])["port"]))
        connection.close()
        return self.events[-1]

    def sync(self, version, **more):
        return self.run(self.sync_request(version, **more))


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
