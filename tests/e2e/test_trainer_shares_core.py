"""What a trainer's own update shares with a sync: staleness, escalation, checks beforehand, catch-up, and Dynamo."""

import json

import pytest
from conformance.dialects import metric
from harness import COMPLETIONS, VLLM_GENERATE, body_for, lasting, receive, wait_for
from outcomes import served, weights
from own_updates import KEEP, RELOAD, form_group, init_info, send, succeed
from scripted import PrimeVllm, Sglang, Vllm
from scripted.dynamo import Frontend, PlainWorker, SystemWorker


def spans(reply):
    return json.loads(reply.headers.get("X-Tailgate-Version-Spans", "[]"))


def start_sample(daemon, engine, tokens):
    running = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, max_tokens=30000), lasting(tokens))
    wait_for(lambda: engine.state["generations"])
    return running


def test_a_sample_at_the_limit_of_staleness_finishes_before_the_next_pause(lab):
    engine = lab.engine(speed=10)
    daemon = lab.daemon([engine], max_staleness=1, policy="fcfs")
    running = start_sample(daemon, engine, 4000)
    wait_for(lambda: metric(engine, "vllm:generation_tokens_total"), "its first token")
    for step in (1, 2):
        succeed(daemon, KEEP)
        assert daemon.status["in_flight"] == 2 - step
        succeed(daemon, ("/collective_rpc", RELOAD), "/resume")
    reply = receive(running)
    assert [span["version"] for span in spans(reply)] == ["0", "1"]
    assert len(reply.json["choices"][0]["token_ids"]) == 4000


def test_a_drain_that_is_cancelled_harms_no_request_and_reaches_no_engine(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], drain_timeout="100ms", drain_escalation="cancel_sync", policy="fcfs")
    holdout = start_sample(daemon, engine, 30)
    reply = daemon.post("/pause?mode=wait", None)
    assert (reply.status, reply.json["error"]["code"]) == (503, "drain_timeout") and engine.url in reply.error
    assert engine.get("/is_paused").json == {"is_paused": False}
    assert {"admission": "open", "version": "0", "trainer": None}.items() <= daemon.status.items()
    engine.fault("")
    assert len(receive(holdout).json["choices"][0]["token_ids"]) == 30
    succeed(daemon, "/pause?mode=wait", "/resume")


def test_a_drain_that_escalates_to_carry_keeps_its_holdouts_tokens(lab):
    engine = lab.engine(speed=10)
    daemon = lab.daemon([engine], drain_timeout="200ms", drain_escalation="carry")
    holdout = start_sample(daemon, engine, 4000)
    succeed(daemon, ("/collective_rpc", RELOAD))
    reply = receive(holdout)
    assert [(span["version"], span["estimated"]) for span in spans(reply)] == [("0", False), ("1", False)]
    assert sum(span["tokens"] for span in spans(reply)) == len(reply.json["choices"][0]["token_ids"])
    assert reply.json["choices"][0]["finish_reason"] != "abort"


def lacking_a_transfer_engine(lab, fabric):
    engine = Vllm(lab, fabric)
    engine.transfer_config = None
    return [Vllm(lab, fabric), engine], ("/init_weight_transfer_engine", init_info(3)), "--weight-transfer-config"


def with_other_nccl_settings(lab, fabric):
    engines = [Sglang(lab, fabric), Sglang(lab, fabric, info={"enable_symm_mem": True})]
    return engines, ("/init_weights_update_group", init_info(3)["init_info"] | {"group_name": "g"}), "NCCL_CUMEM_ENABLE"


def with_lora_that_hides_the_weights(lab, fabric):
    pages = {"/server_info": {"vllm_config": {"lora_config": {"max_loras": 1}}}}
    return [Vllm(lab), Vllm(lab, release="0.25.1", pages=pages)], ("/collective_rpc", RELOAD), "--enable-lora"


@pytest.mark.parametrize(
    "unfit", [lacking_a_transfer_engine, with_other_nccl_settings, with_lora_that_hides_the_weights]
)
def test_what_would_fail_or_hang_is_refused_before_any_engine_is_called(lab, fabric, unfit):
    engines, call, remedy = unfit(lab, fabric)
    daemon = lab.daemon(engines)
    reply = daemon.post(*call)
    assert (reply.status, reply.json["error"]["code"]) == (409, "engine_unfit")
    assert engines[1].url in reply.error and remedy in reply.error
    assert not any(call[0] in engine.calls for engine in engines)
    assert daemon.states == ["ready"] * 2 and daemon.status["admission"] == "open"


FROM_DISK = {
    "vllm": (Vllm, lambda path: ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})),
    "sglang": (Sglang, lambda path: ("/update_weights_from_disk", {"model_path": path})),
    "prime-rl": (PrimeVllm, lambda path: ("/update_weights", {"weight_dir": path})),
}


@pytest.mark.parametrize("server", FROM_DISK)
def test_engines_that_restart_or_join_are_caught_up_from_the_trainers_checkpoint(lab, fabric, server):
    kind, call = FROM_DISK[server]
    engines, path = [kind(lab, fabric) for _ in range(3)], str(lab.checkpoint("step_1"))
    daemon = lab.daemon(engines[:2])
    succeed(daemon, call(path))
    engines[0].restart()
    succeed(daemon, ("/workers", {"url": engines[2].url}))
    wait_for(lambda: [engine.words for engine in engines] == [[path]] * 3, "the catch-ups")
    daemon.await_states(*["ready"] * 3)
    assert weights(daemon) == {("1", path)}
    assert wait_for(lambda: [each for each in daemon.traces(kind="sync") if each["mode"] == "catch_up"])


def test_a_checkpoint_that_has_been_overwritten_catches_nothing_up(lab, fabric):
    engines, path = [Sglang(lab, fabric), Sglang(lab, fabric)], lab.checkpoint("latest")
    daemon = lab.daemon(engines)
    succeed(daemon, ("/update_weights_from_disk", {"model_path": str(path)}))
    (path / "model.safetensors").write_text("the next step's weights")
    engines[0].restart()
    daemon.await_log("have changed or gone")
    assert engines[0].words == ["initial"] and served(daemon) == {(engines[1].url, "1", str(path))}


def test_a_collective_makes_the_last_checkpoint_useless(lab, fabric):
    engines = [Vllm(lab, fabric), Vllm(lab, fabric)]
    daemon = lab.daemon(engines)
    succeed(daemon, FROM_DISK["vllm"][1](str(lab.checkpoint("step_1"))))
    assert send(daemon, form_group(daemon, fabric), "w") == [200] * 3
    engines[0].restart()
    daemon.await_states("fenced", "ready")
    polls = len(engines[0].received)
    wait_for(lambda: len(engines[0].received) > polls + 20, "some more polls")
    assert engines[0].words == ["initial"] and served(daemon) == {(engines[1].url, "2", "w")}


@pytest.mark.parametrize(
    "dialects", [[SystemWorker] * 2, [PlainWorker] * 2, [SystemWorker, PlainWorker]], ids=["system", "vllm", "both"]
)
def test_dynamos_workers_take_a_trainers_updates(lab, fabric, dialects):
    workers = [dialect(lab, fabric, tp=size) for size, dialect in enumerate(dialects, 1)]
    daemon = Frontend(lab, workers).daemon()
    rank0 = form_group(daemon, fabric)
    assert rank0.world_size == 4
    succeed(daemon, KEEP)
    assert send(daemon, rank0, "w") == [200] * 3
    succeed(daemon, "/resume")
    assert weights(daemon) == {("1", "w")}
    succeed(daemon, "/pause?mode=wait", ("/collective_rpc", RELOAD), "/resume")
    assert weights(daemon) == {("2", "/new")}
    assert [(worker.label, worker.paused) for worker in workers] == [("2", False)] * 2


def test_an_error_in_a_200_of_the_system_port_reaches_the_trainer_and_fences_the_worker(lab, fabric):
    good, bad = SystemWorker(lab, fabric), SystemWorker(lab, fabric)
    daemon = Frontend(lab, [good, bad]).daemon(catch_up="off")
    bad.faults["/engine/update_weights_from_disk"] = "error"
    succeed(daemon, KEEP)
    reply = daemon.post("/collective_rpc", RELOAD)
    assert reply.status == 502 and bad.url in reply.error and "out of memory" in reply.error
    succeed(daemon, "/resume")
    assert served(daemon) == {(good.url, "1", "/new")} and bad.paused


def test_what_the_system_port_cannot_do_is_refused(lab, fabric):
    worker = SystemWorker(lab, fabric)
    daemon = Frontend(lab, [worker]).daemon()
    unpaused = daemon.post("/collective_rpc", RELOAD)
    assert unpaused.status == 409 and "/pause" in unpaused.error
    assert daemon.post("/sleep?level=1", None).status == 501
    assert daemon.post("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/a"}).status == 501
    assert not worker.mutations and weights(daemon) == {("0", "initial")}


def test_an_aborting_pause_ends_a_sample_behind_dynamo_as_aborted(lab, fabric):
    """The frontend would report the worker's own abort as "stop", which is a sample that ended by itself."""
    frontend = Frontend(lab, [SystemWorker(lab, fabric)], scripted=True)
    daemon = frontend.daemon()
    running = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, top={"model": "m"}))
    frontend.next_call()
    succeed(daemon, "/pause?mode=abort")
    assert receive(running).json["choices"][0]["finish_reason"] == "abort"
    succeed(daemon, "/resume")
