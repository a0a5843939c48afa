"""Engines whose collectives block until every rank has joined, and a trainer that is their rank 0.

The routes, their order and the rank arithmetic follow vLLM 0.35.0 and SGLang 1.0.1. No bytes move: a broadcast hands
over a word, and an engine's completions say which words it holds.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from harness import PATIENCE

SYNC = "/tailgate/v1/sync"
TENSORS = [{"name": f"layers.{i}.weight", "dtype": "bfloat16", "shape": [8, 4]} for i in range(3)]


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


class Engine:
    """`faults` maps a path to what happens once: "fail", "busy", "hang", "drop" the reply, or "restart" after it.

    `refusals` maps a path to the status with which it is always turned away.
    """

    def __init__(self, lab, fabric, host="127.0.0.1"):
        self.fabric, self.faults, self.posts, self.released = fabric, {}, [], threading.Event()
        self.refusals = {}
        self.restart()
        engine = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True
            wbufsize = -1

            def do_GET(self):
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                answer = engine.answer(self.command, self.path, json.loads(data or "{}"), self.headers)
                if not answer:
                    self.close_connection = True
                    return
                data = answer[1].encode() if isinstance(answer[1], str) else json.dumps(answer[1]).encode()
                self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\n" % answer[0])
                self.wfile.write(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                pass

        self.server = Listener((host, 0), Handler)
        self.url = f"http://{host}:{self.server.server_address[1]}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        lab.cleanups.append(self.close)

    def restart(self):
        self.words, self.label, self.paused, self.updating, self.groups = ["initial"], "default", False, False, {}

    def close(self):
        self.released.set()
        self.server.shutdown()
        self.server.server_close()

    @property
    def calls(self):
        return [urlsplit(target).path for target, _ in self.posts if not target.endswith("/render")]

    def sent(self, path):
        return [body for target, body in self.posts if urlsplit(target).path == path]

    def answer(self, method, target, body, headers):
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        route = getattr(self, "on" + path.replace("/", "_"), None)
        if method == "POST" and path != "/v1/completions":
            self.posts.append((target, body))
        if path in self.refusals:
            return self.refusals[path], {"error": "turned away"}
        fault = self.faults.pop(path, None)
        if fault == "hang":
            self.released.wait(PATIENCE)
            return None
        if not route or fault in ("fail", "busy"):
            return {"fail": 500, "busy": 503, None: 404}[fault], {"error": f"no {path} here"}
        try:
            reply = route(body | query)
        except RefusedError as refusal:
            return self.refusal_status, {"success": False, "message": str(refusal)}
        if fault == "restart":
            self.restart()
        return None if fault == "drop" else reply if isinstance(reply, tuple) else (200, reply or {"success": True})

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

    def on_health(self, _):
        pass

    def on_v1_models(self, _):
        return {"data": [{"id": "m", "owned_by": self.kind, "max_model_len": 4096}]}

    def on_v1_completions(self, _):
        text = "during an update" if self.updating or self.paused else " ".join(self.words)
        return {"choices": [{"index": 0, "text": text, "finish_reason": "stop"}], "usage": {"completion_tokens": 2}}

    def on_update_weight_version(self, body):
        self.label = body["new_version"]


class Vllm(Engine):
    """`dp` ranks in all. With `dp_rank` it is the server of just that one, as under an external load balancer."""

    kind, refusal_status = "vllm", 500

    def __init__(self, lab, fabric, tp=1, pp=1, dp=1, dp_rank=None, moe=False, port=29550, release="0.35.0", **more):
        self.tp, self.pp, self.dp, self.dp_rank, self.moe, self.port, self.release = (
            tp,
            pp,
            dp,
            dp_rank,
            moe,
            port,
            release,
        )
        self.transfer_config = {"backend": "nccl"}
        super().__init__(lab, fabric, **more)

    def ranks(self, offset):
        size = self.tp * self.pp
        indices = range(self.dp) if self.dp_rank is None else [self.dp_rank]
        return [offset + index * size + rank for index in indices for rank in range(size)]

    def on_version(self, _):
        return {"version": self.release}

    def on_server_info(self, _):
        alone = self.dp_rank is not None and not self.moe  # a dense rank calls itself a deployment of one
        parallel = {
            "tensor_parallel_size": self.tp,
            "pipeline_parallel_size": self.pp,
            "data_parallel_size": 1 if alone else self.dp,
            "data_parallel_rank": 0 if alone else self.dp_rank or 0,
            "data_parallel_index": self.dp_rank or 0,
            "data_parallel_external_lb": self.dp_rank is not None,
            "data_parallel_master_ip": "10.0.0.1",
            "data_parallel_rpc_port": self.port,
            "is_moe_model": self.moe,
        }
        return {"vllm_config": {"parallel_config": parallel, "weight_transfer_config": self.transfer_config}}

    def on_get_world_size(self, query):
        return {"world_size": self.tp * self.pp * (1 if query.get("include_dp") == "false" else self.dp)}

    def step_together(self, what):
        if self.moe and self.dp_rank is not None:
            self.steps = getattr(self, "steps", 0) + 1
            self.fabric.meet(self.port, (what, self.steps), [self.dp_rank], self.dp)

    def on_pause(self, _):
        self.step_together("pause")
        self.paused = True

    def on_resume(self, _):
        self.step_together("resume")
        self.paused = False

    def on_is_paused(self, _):
        return {"is_paused": self.paused}

    def on_weight_info(self, _):
        return {"weight_version": self.label}

    def on_reset_prefix_cache(self, _):
        pass

    def on_init_weight_transfer_engine(self, body):
        info = body["init_info"]
        key = info.get("nccl_unique_id_b64") or (info["master_address"], info["master_port"])
        self.join(None, key, self.ranks(info["rank_offset"]), info["world_size"])

    def on_shutdown_weight_transfer_engine(self, _):
        if self.updating:
            raise RefusedError("an update is open")
        self.groups.clear()

    def on_start_weight_update(self, _):
        self.begin()

    def on_update_weights(self, _):
        if not self.updating:
            raise RefusedError("no update is open")
        self.receive(None)

    def on_finish_weight_update(self, body):
        self.end()
        self.label = body.get("weight_version") or self.label

    def on_collective_rpc(self, body):
        return {"results": [getattr(self, f"rpc_{body['method']}")(*body.get("args", []), **body.get("kwargs", {}))]}

    def rpc_reload_weights(self, weights_path):
        self.words = [weights_path]

    def rpc_init_broadcaster(self, host, port, rank_offset, inference_world_size, timeout):
        """As prime-rl's, whose offset and size leave the trainer out."""
        self.join(None, (host, port), self.ranks(1 + rank_offset), inference_world_size + 1)

    def rpc_update_weights_from_path(self, weight_dir):
        self.words = []
        self.receive(None)

    def rpc_nixl_init(self, rank_offset, world_size, transfer_id):
        self.join(None, transfer_id, self.ranks(rank_offset), world_size)

    def rpc_nixl_pull(self, transfer_id):
        self.receive(None)
        self.words = [transfer_id]


class Sglang(Engine):
    kind, refusal_status = "sglang", 400

    def __init__(self, lab, fabric, tp=1, bracket=True, info=None, **more):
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


class Trainer:
    """Rank 0 of each group, going by the daemon's events. Bucket i of version V is the word "V.i"."""

    def __init__(self, daemon, fabric):
        self.daemon, self.fabric, self.groups, self.ports = daemon, fabric, {}, iter(range(20000, 30000))
        self.on_event = lambda event: None

    def plan(self, version, **more):
        reply = self.daemon.post(f"{SYNC}/plan", {"version": version, "method": "nccl"} | more)
        assert reply.status == 200, reply.body
        return reply.json

    def order(self, version, **more):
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
        order = {"version": version, "method": "nccl", "topology": plan["topology"], "groups": groups, "events": True}
        return order | {"buckets": [[tensor] for tensor in TENSORS]} | more

    def take_part(self, group, step, word=None):
        def run():
            try:
                self.fabric.meet(("trainer", group["port"]), step, [0], group["world_size"], word)
            except RefusedError:
                group["name"] = ""

        threading.Thread(target=run, daemon=True).start()

    def run(self, order):
        """The last event. `self.events` has them all."""
        connection = self.daemon.send("POST", SYNC, order)
        response, self.events = connection.getresponse(), []
        assert response.status == 200, response.read()
        live = {group["kind"]: self.groups[group["kind"]] for group in order["groups"]}
        for event in map(json.loads, response):
            self.events.append(event)
            if self.on_event(event):
                continue
            if event == {"event": "phase", "phase": "join"} and "vllm" in live and not live["vllm"]["formed"]:
                live["vllm"]["formed"] = True
                self.take_part(live["vllm"], "init")
            for group in live.values() if event["event"] == "bucket" else ():
                group["count"] += 1
                self.take_part(group, group["count"], f"{order['version']}.{event['index']}")
            if event["event"] == "group_failed":
                self.fabric.abort(("trainer", live.pop(event["kind"])["port"]))
        connection.close()
        return self.events[-1]

    def sync(self, version, **more):
        return self.run(self.order(version, **more))
