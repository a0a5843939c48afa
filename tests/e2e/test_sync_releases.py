"""Syncs on engines whose release or flags change what is right."""

import itertools

import pytest
from collective import SYNC, TENSORS, Trainer
from harness import COMPLETIONS, body_for, receive, run, wait_for
from outcomes import weights
from scripted import EagerSglang, Sglang, Vllm

EAGLE = {"model_path": "m", "speculative_algorithm": "EAGLE", "speculative_draft_model_path": "draft"}


def await_polls(engine, count=10):
    """Waits until the daemon has asked for the engine's metrics this many more times."""
    polls = itertools.count(1)
    seen = [0]

    def count_poll(_):
        seen[0] = next(polls)
        return 200, getattr(engine, "metrics", b"")

    engine.on_metrics = count_poll
    wait_for(lambda: seen[0] >= count)


class Watched:
    def on_metrics(self, _):
        return 200, b""


class ManyWorkers(Watched, Sglang):
    """Two API processes answer in turn. Only the one that takes an update learns its label."""

    def restart(self):
        super().restart()
        self.turns, self.started = itertools.cycle([0, 1]), getattr(self, "started", 0) + 1000

    def on_model_info(self, _):
        return {"model_path": "m", "weight_version": [self.label, "default"][next(self.turns)]}

    def on_server_info(self, query):
        scheduler = {"weight_version": self.label} if self.tells == "label" else {}
        return super().on_server_info(query) | {"tokenizer_worker_num": 2, "internal_states": [scheduler]}

    def on_v1_loads(self, _):
        return {"loads": []} | (
            {"process_start_time": self.started + next(self.turns)} if self.tells == "start" else {}
        )


@pytest.mark.parametrize(("release", "tells"), [("1.0.1", "label"), ("1.0.1", "start"), ("0.5.12", None)])
def test_api_processes_that_disagree_on_the_label_are_no_restart(lab, fabric, release, tells):
    engine = ManyWorkers(lab, fabric, info={"version": release})
    engine.tells = tells
    daemon = lab.daemon([engine])
    assert daemon.post("/update_weights_from_disk", {"model_path": "/own"}).status == 200
    assert daemon.states == ["ready"] and daemon.sync("2").status == 200
    await_polls(engine)
    assert len(engine.sent("/update_weights_from_disk")) == 2 and weights(daemon) == {("2", "/weights/2")}
    if tells:
        engine.restart()
        wait_for(lambda: engine.words == ["/weights/2"], "the catch-up")


@pytest.mark.parametrize(
    ("release", "mode"), [("0.5.12", "carry"), ("0.5.20", "carry"), ("7.0", "carry"), ("0.5.21", "keep")]
)
def test_keep_carries_where_sglang_cannot_flush_under_waiting_requests(lab, fabric, release, mode):
    engine = Sglang(lab, fabric, info={"version": release})
    engine.on_flush_cache = lambda _: (400, "requests wait") if engine.paused and mode == "carry" else None
    daemon = lab.daemon([engine])
    assert daemon.sync("1", mode="keep").status == 200 and ("/pause_generation" in engine.calls) == (mode == "keep")
    assert wait_for(lambda: daemon.traces(kind="sync"))[0]["mode"] == mode


def test_a_resume_that_failed_is_made_again_on_an_sglang_that_shows_no_pause(lab, fabric):
    engine = Sglang(lab, fabric, info={"version": "0.5.12"})
    daemon = lab.daemon([engine])
    engine.faults["/continue_generation"] = "fail"
    assert (daemon.post("/pause_generation").status, daemon.post("/continue_generation").status) == (200, 502)
    wait_for(lambda: not engine.paused)


@pytest.mark.parametrize(
    ("info", "selector"), [(EAGLE, "target"), (EAGLE | {"speculative_draft_model_path": "m"}, None), ({}, None)]
)
def test_a_draft_model_of_its_own_gets_none_of_the_policy(lab, fabric, info, selector):
    engine = Sglang(lab, fabric, info=info)
    assert Trainer(lab.daemon([engine]), fabric).sync(1)["outcome"] == "committed"
    bodies = engine.sent("/begin_weight_update") + engine.sent("/update_weights_from_distributed")
    assert [body.get("selector") for body in bodies] == [selector] * 4


CHANNELS = {"NCCL_MIN_NCHANNELS": "8", "NCCL_MAX_NCHANNELS": "8"}


@pytest.mark.parametrize(
    ("info", "environment"),
    [
        ({"enable_symm_mem": True}, {"NCCL_CUMEM_ENABLE": "1"}),
        ({"moe_a2a_backend": "deepep_v2"}, {"NCCL_CUMEM_ENABLE": "1"}),
        ({"nnodes": 2}, {"NCCL_CUMEM_ENABLE": "1"}),
        ({"enable_deterministic_inference": True}, CHANNELS),
        ({"enable_deterministic_inference": True, "tp_size": 1}, {}),
        ({"enable_deterministic_inference": True, "nnodes": 2, "version": "0.5.12"}, {}),
    ],
)
def test_the_plan_names_the_nccl_settings_that_sglangs_flags_imply(lab, fabric, info, environment):
    engine, plain = Sglang(lab, fabric, 2, info=info), Sglang(lab, fabric, 2)
    engine.on_v1_loads = lambda _: {"accelerator": "NVIDIA GB200", "loads": []}
    daemon = lab.daemon([engine, plain])
    [group] = Trainer(daemon, fabric).plan(1, from_disk=[plain.url])["groups"]
    assert group["environment"] == environment
    together = daemon.post(f"{SYNC}/plan", {"version": 1, "method": "nccl"})
    assert "their group would hang" in together.error if environment else together.status == 200


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2", "bool", "int16", "uint32"])
def test_a_dtype_that_vllm_takes_only_packed_is_refused_before_the_pause(lab, fabric, dtype):
    engine = Vllm(lab, fabric)
    trainer = Trainer(lab.daemon([engine]), fabric)
    buckets = [TENSORS, [{"name": "odd", "dtype": dtype, "shape": [16]}]]
    done = trainer.sync(1, buckets=buckets)
    assert done["outcome"] == "aborted" and "packed" in done["error"]["message"] and not engine.calls
    assert trainer.sync(1, buckets=buckets, packed=True)["outcome"] == "committed"


def test_the_transfer_lasts_until_the_sender_has_finished(lab, fabric):
    engine = EagerSglang(lab, fabric)
    daemon = lab.daemon([engine])
    request = Trainer(daemon, fabric).sync_request(1, reports_sent=True, events=False)
    sync = daemon.send("POST", SYNC, request)
    for sent in range(3):
        wait_for(lambda sent=sent: f"yet to finish bucket {sent}" in (daemon.status["waiting_for"] or ""))
        assert daemon.status["sync"]["phase"] == "transfer" and "/end_weight_update" not in engine.calls
        assert daemon.post(f"{SYNC}/bucket", {"version": 1, "sent": 4}).status == 400
        assert daemon.post(f"{SYNC}/bucket", {"version": 1, "sent": sent + 1}).status == 200
    assert receive(sync).status == 200


def test_a_sender_that_never_finishes_commits_nothing(lab, fabric):
    daemon = lab.daemon([EagerSglang(lab, fabric)], sync_timeout="1s")
    reply = daemon.post(SYNC, Trainer(daemon, fabric).sync_request(1, reports_sent=True, events=False))
    assert reply.status == 502 and daemon.states == ["fenced"] and daemon.status["version"] == "0"


@pytest.mark.parametrize(
    "route", ["end_weight_update", "flush_cache", "destroy_weights_update_group", "continue_generation"]
)
def test_the_senders_abort_counts_until_the_commit(lab, fabric, route):
    engine = EagerSglang(lab, fabric)
    daemon, answer = lab.daemon([engine]), getattr(engine, f"on_{route}")

    def abort_meanwhile(body):
        daemon.post(f"{SYNC}/abort", {"version": 1, "reason": "its kernel failed"})
        return answer(body)

    setattr(engine, f"on_{route}", abort_meanwhile)
    reply = daemon.post(SYNC, Trainer(daemon, fabric).sync_request(1, events=False, mode="keep"))
    assert reply.json["outcome"] == "failed_needs_restart" and "its kernel failed" in reply.error
    assert daemon.states == ["fenced"] and daemon.status["version"] == "0"


@pytest.mark.parametrize(
    ("kind", "more", "ending"),
    [(Sglang, {}, "abort"), (Sglang, {"abort_all_requests": False}, "stop"), (Vllm, {}, "stop")],
)
def test_a_new_label_aborts_what_waits_where_the_engine_would(lab, fabric, kind, more, ending):
    engine = kind(lab, fabric)
    daemon = lab.daemon([engine])
    daemon.post("/tailgate/v1/replicas", {"action": "drain", "url": engine.url})
    waiting = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    daemon.await_status(queued=1)
    assert daemon.post("/update_weight_version", {"new_version": "5"} | more).status == 200
    daemon.post("/tailgate/v1/replicas", {"action": "add", "url": engine.url})
    assert receive(waiting).json["choices"][0]["finish_reason"] == ending


class SleepyVllm(Watched, Vllm):
    """As vLLM does, it says that it sleeps whenever it is paused."""

    pauses_between_questions = False

    def on_is_sleeping(self, _):
        self.paused |= self.pauses_between_questions
        return {"is_sleeping": self.paused}


def test_a_pause_that_begins_during_a_probe_is_not_taken_for_sleep(lab, fabric):
    engine = SleepyVllm(lab, fabric)
    daemon = lab.daemon([engine])
    engine.pauses_between_questions = True
    daemon.await_log("is paused")
    assert "asleep" not in daemon.process.log


def test_a_metric_that_missed_the_end_of_a_sleep_holds_nothing_back(lab, fabric):
    engine = SleepyVllm(lab, fabric)
    daemon = lab.daemon([engine])
    engine.metrics = b'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0\n'
    await_polls(engine, 3)
    assert daemon.states == ["ready"]


@pytest.mark.parametrize(("release", "outcome"), [("0.25.1", "aborted"), ("0.28.0", "committed")])
def test_a_vllm_that_cannot_reload_under_lora_is_found_before_the_pause(lab, release, outcome):
    engine = Vllm(lab, release=release, pages={"/server_info": {"vllm_config": {"lora_config": {"max_loras": 1}}}})
    daemon = lab.daemon([engine])
    reply, refused = daemon.sync("1"), outcome == "aborted"
    assert (reply.json["outcome"], daemon.states) == (outcome, ["ready"])
    assert any("pause" in path for path, _ in engine.posts) != refused
    assert (b"--enable-lora" in reply.body) == ("--enable-lora" in run("doctor", engines=engine.url).stdout) == refused
