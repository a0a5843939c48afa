"""The daemon with Dynamo's real frontend, and workers on its real runtime. worker.py says what else is real."""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from collective import EXTENSION, SYNC, Fabric, Trainer, words
from harness import CHAT, COMPLETIONS, ROOT, VLLM_GENERATE, Server, receive, wait_for
from own_updates import KEEP, RELOAD, form_group, send, succeed
from scripted.dynamo import LIST, PlainWorker, SystemWorker

PIN = "X-Dynamo-Worker-Instance-Id"
BODY = {
    "model": "m",
    "prompt": [1],
    "max_tokens": 100,
    "logprobs": 0,
    "nvext": {"extra_fields": ["completion_token_ids"]},
}


class Core(SystemWorker):
    """The engine inside a worker."""

    reply_to, restart = PlainWorker.reply_to, PlainWorker.restart


def write_model(folder):
    """Token i is the byte i."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    vocab = {chr(byte): byte for byte in plain} | {chr(256 + i): byte for i, byte in enumerate(others)}
    end = {"id": 256, "content": "</s>", "special": True}
    end |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    files = {
        "tokenizer": {"version": "1.0", "added_tokens": [end], "pre_tokenizer": byte_level, "decoder": byte_level}
        | {"model": {"type": "BPE", "vocab": vocab, "merges": []}},
        "tokenizer_config": {
            "eos_token": "</s>",
            "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
        },
        "config": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096}
        | {"vocab_size": 257, "eos_token_id": 256, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


class Dynamo:
    def __init__(self, lab):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "start these tests with tests/dynamo/run"
        self.lab, self.fabric, self.model, self.cores = lab, Fabric(lab), lab.folder / "model", []
        write_model(self.model)
        hosts = ["DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_TCP_RPC_HOST"]
        self.environment = os.environ | dict.fromkeys(hosts, "127.0.0.1")
        self.environment |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(lab.folder / "kv"), "DYN_LOG": "warn"}
        self.environment |= {"DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq", "HF_HUB_OFFLINE": "1"}
        self.environment |= {"HOME": str(lab.folder), "PYTHONPATH": str(ROOT / "tests/support")}
        self.frontend, self.discovery = Server("http://127.0.0.1:8000"), Server("http://127.0.0.1:8001")

    def start_frontend(self, *options, **environment):
        command = [sys.executable, "-m", "dynamo.frontend", "--http-host", "127.0.0.1", "--http-port", 8000, *options]
        self.process = self.lab.spawn(command, self.environment | {"DYN_ENABLE_RL": "true"} | environment)

    def add_worker(self, mode="system", *options, environment=None, **sizes):
        core = Core(self.lab, self.fabric, **sizes)
        core.command = [sys.executable, Path(__file__).with_name("worker.py"), self.model, core.url]
        core.command += [len(core.ranks(0)), mode, *options]
        core.environment = self.environment | {"DYN_SYSTEM_PORT": str(8081 + len(self.cores))} | (environment or {})
        self.cores.append(core)
        self.start_worker(core)
        return core

    def start_worker(self, core):
        core.restart()
        core.process = self.lab.spawn(core.command, core.environment)

    def ids(self):
        with suppress(OSError):
            return [worker["instance_id"] for worker in self.discovery.get(LIST).json["workers"] if "model" in worker]
        return []

    def await_workers(self):
        """Also until the frontend's router has them."""
        wait_for(lambda: len(self.ids()) == len(self.cores), "the workers")
        for worker in self.ids():
            wait_for(lambda pin={PIN: str(worker)}: self.frontend.post(COMPLETIONS, BODY, pin).status == 200)

    def daemon(self, replicas=None, **settings):
        self.await_workers()
        daemon = self.lab.daemon([], dynamo_url=self.discovery.url, **{"poll_interval": "200ms"} | settings)
        daemon.await_states(*["ready"] * (replicas or len(self.cores)))
        return daemon


@pytest.fixture
def dynamo(lab):
    return Dynamo(lab)


def generate(daemon, count=24):
    replies = daemon.post_all(COMPLETIONS, [BODY | {"prompt": [i]} for i in range(count)])
    assert [reply.status for reply in replies] == [200] * count, [reply.body for reply in replies]
    return replies


def assert_served(daemon, version, held):
    text = (f"{' '.join(held)} " * 39)[:39]
    assert {(reply.headers["X-Tailgate-Version"], reply.json["choices"][0]["text"]) for reply in generate(daemon)} == {
        (version, text)
    }


def test_every_method_in_both_dialects(dynamo):
    dynamo.start_frontend()
    cores = [dynamo.add_worker(tp=4), dynamo.add_worker(), dynamo.add_worker("vllm", tp=2, dp=2)]
    daemon = dynamo.daemon(replicas=4)
    assert sorted(replica["kind"] for replica in daemon.status["replicas"]) == ["dynamo"] * 2 + ["dynamo-vllm"] * 2
    trainer = Trainer(daemon, dynamo.fabric)
    nixl = {"method": "nixl", "extension": {"init": "nixl_init", "update": "nixl_pull", "counts_sender": False}}
    for version, sync, held in [
        ("1", lambda: daemon.sync(1).json, ["/weights/1"]),
        ("2", lambda: trainer.sync(2, world_size=10), words(2)),
        ("3", lambda: trainer.sync(3, extension=EXTENSION), words(3)),
        ("4", lambda: daemon.post(SYNC, nixl | {"version": 4, "transfer_id": "t4"}).json, ["t4"]),
        ("5", lambda: daemon.sync(5, mode="rolling").json, ["/weights/5"]),
    ]:
        assert sync()["outcome"] == "committed"
        assert [core.words for core in cores] == [held] * 3
        assert_served(daemon, version, held)


def test_a_trainers_own_calls_reach_both_dialects(dynamo):
    dynamo.start_frontend()
    cores = [dynamo.add_worker(tp=2), dynamo.add_worker("vllm")]
    daemon = dynamo.daemon()
    rank0 = form_group(daemon, dynamo.fabric)
    succeed(daemon, KEEP)
    assert send(daemon, rank0, "sent") == [200] * 3
    succeed(daemon, "/resume")
    assert_served(daemon, "1", ["sent"])
    succeed(daemon, "/pause?mode=wait", ("/collective_rpc", RELOAD), "/reset_prefix_cache", "/resume")
    assert [core.words for core in cores] == [["/new"]] * 2
    assert_served(daemon, "2", ["/new"])


@pytest.mark.parametrize("router", ["round-robin", "kv", "direct"])
def test_the_mock_engines_answer_the_requests_that_are_pinned_to_them(dynamo, router):
    dynamo.start_frontend("--router-mode", router)
    for _ in range(2):
        dynamo.add_worker("mocker", "--speedup-ratio", 10)
    daemon = dynamo.daemon(policy="least_in_flight")
    at = {worker["system_url"]: worker["instance_id"] for worker in dynamo.discovery.get(LIST).json["workers"]}
    replies = generate(daemon)
    pairs = {
        (each.headers["X-Tailgate-Replica"], each.json["nvext"]["worker_id"]["decode_worker_id"]) for each in replies
    }
    assert pairs == set(at.items())
    chat = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 5}
    assert daemon.post(CHAT, chat).json["usage"]["completion_tokens"] == 5
    assert daemon.post(CHAT, chat | {"stream": True}).frames[-1]["choices"][0]["finish_reason"] == "length"
    assert daemon.sync(1).json["outcome"] == "committed"
    assert {reply.headers["X-Tailgate-Version"] for reply in generate(daemon)} == {"1"}


def outcome(reply):
    messages = reply.frames or [reply.json]
    choices = [choice for message in messages for choice in message["choices"]]
    return {
        "ids": [token for each in messages for token in each.get("nvext", {}).get("completion_token_ids", [])],
        "logprobs": [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
        "text": "".join(choice["text"] for choice in choices),
        "finish": [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        "usage": [message["usage"] for message in messages if message["usage"]],
    }


def test_a_generation_that_is_cut_equals_one_that_is_not(dynamo):
    dynamo.start_frontend()
    cores = [dynamo.add_worker(), dynamo.add_worker()]
    daemon = dynamo.daemon(cut_every=7)
    nemo_rl = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "n": 1, "include_stop_str_in_output": True}
    nemo_rl |= {"stop_token_ids": [256]}
    for more in [nemo_rl, {"max_tokens": 20}, {"stream": True, "stream_options": {"include_usage": True}}]:
        whole = outcome(dynamo.frontend.post(COMPLETIONS, BODY | more))
        assert outcome(daemon.post(COMPLETIONS, BODY | more)) == whole
        record = daemon.traces(kind="request")[-1]
        assert record["cuts"] == (len(whole["ids"]) - 1) // 7 and not record.get("text_unrepaired")

    for core in cores:
        core.words = ["é€"]
    whole, cut = (outcome(server.post(COMPLETIONS, BODY)) for server in (dynamo.frontend, daemon))
    assert cut | {"text": ""} == whole | {"text": ""}
    assert daemon.traces(kind="request")[-1]["text_unrepaired"]

    several = daemon.post(COMPLETIONS, BODY | {"n": 3, "nvext": None}).json
    assert [choice["text"] for choice in several["choices"]] == [whole["text"]] * 3


def test_a_worker_that_is_killed_loses_no_request_and_is_caught_up(dynamo):
    dynamo.start_frontend(DYN_RL_REQUEST_TIMEOUT_SECS="3")
    victim, _ = dynamo.add_worker(), dynamo.add_worker()
    daemon = dynamo.daemon(policy="least_in_flight")
    assert daemon.sync(1).json["outcome"] == "committed"
    victim.faults["/v1/completions"] = "hang"
    waiting = [daemon.send("POST", COMPLETIONS, BODY | {"prompt": [i]}) for i in range(8)]
    wait_for(lambda: not victim.faults)
    victim.process.kill()
    assert [receive(each).status for each in waiting] == [200] * 8
    assert_served(daemon, "1", ["/weights/1"])
    dynamo.start_worker(victim)
    wait_for(lambda: victim.words == ["/weights/1"])
    daemon.await_states("ready", "ready")
    assert_served(daemon, "1", ["/weights/1"])
    assert daemon.sync(2).json["outcome"] == "committed"


def test_the_frontend_may_restart(dynamo):
    dynamo.start_frontend()
    dynamo.add_worker()
    daemon = dynamo.daemon()
    assert daemon.sync(1).json["outcome"] == "committed"
    dynamo.process.kill()
    daemon.await_states("dead")
    waiting = daemon.send("POST", COMPLETIONS, BODY)
    dynamo.start_frontend()
    reply = receive(waiting)
    assert (reply.status, reply.headers["X-Tailgate-Version"]) == (200, "1"), reply.body


def test_dynamo_ends_a_worker_whose_sender_never_joins(dynamo):
    dynamo.start_frontend()
    core = dynamo.add_worker(environment={"DYN_RL_INIT_WEIGHTS_TIMEOUT_S": "1"})
    daemon = dynamo.daemon()
    trainer = Trainer(daemon, dynamo.fabric)
    trainer.on_event = lambda event: True
    assert trainer.sync(1)["outcome"] == "unknown_transfer_state" and core.process.wait() == 1
    daemon.await_log("DYN_RL_INIT_WEIGHTS_TIMEOUT_S")
    assert daemon.status["version"] == "0"


@pytest.mark.parametrize("router", ["round-robin", "kv", "direct"])
def test_a_frontend_that_migrates_requests_leaves_pinned_ones_alone(dynamo, router):
    """The daemon relies on this: a reply names only one worker."""
    dynamo.start_frontend("--migration-limit", 3, "--router-mode", router)
    dying, unpinned, _ = dynamo.add_worker(), dynamo.add_worker(), dynamo.add_worker()
    dynamo.await_workers()
    dying.on_v1_completions = lambda _: {"choices": [{"text": "dying"}], "die_after": 3}
    workers = dynamo.discovery.get(LIST).json["workers"]
    (pin,) = (each["instance_id"] for each in workers if each["system_url"].endswith(":8081"))
    reply = dynamo.frontend.post(COMPLETIONS, BODY, {PIN: str(pin)})
    assert reply.status >= 500 and dying.process.wait() == 1, reply.body
    if router == "round-robin":  # the same death does move a request that has no pin
        unpinned.on_v1_completions = dying.on_v1_completions
        wait_for(lambda: b'"text":"dyitial' in dynamo.frontend.post(COMPLETIONS, BODY).body, "a migrated request")


def test_a_frontend_that_ignores_the_pin_gives_no_tokens(dynamo):
    dynamo.start_frontend(DYN_DISABLE_FRONTEND_NVEXT="1")
    dynamo.add_worker()
    daemon = dynamo.daemon()
    for stream in (False, True):
        reply = daemon.post(COMPLETIONS, BODY | {"stream": stream})
        assert reply.status == 502 and "DYN_DISABLE_FRONTEND_NVEXT" in reply.error


def test_the_token_route_still_ignores_the_pin(dynamo):
    """When this fails, the daemon could serve that route."""
    dynamo.start_frontend(DYN_VLLM_ENABLE_INFERENCE_V1_GENERATE="1")
    dynamo.add_worker()
    daemon = dynamo.daemon()
    body = {"model": "m", "token_ids": [1], "sampling_params": {"max_tokens": 2}}
    assert dynamo.frontend.post(VLLM_GENERATE, body, {PIN: "5"}).status == 200
    assert dynamo.frontend.post(COMPLETIONS, BODY, {PIN: "5"}).json["message"] == "Invalid request"
    assert daemon.post(VLLM_GENERATE, body).status == 404
