"""An engine that turns a call away keeps its weights and goes on serving, in a sync and under a trainer's calls."""

import pytest
from collective import Rank0, Trainer
from harness import COMPLETIONS, body_for, receive, wait_for
from outcomes import results, served, weights
from scripted import Sglang, Vllm

UNTOUCHED = {("0", "initial")}
GUARDED = "/hicache/storage-backend"
ADMIN_ROUTES = ["/pause_generation", "/continue_generation", "/update_weights_from_disk", "/update_weight_version"]
ADMIN_ROUTES += ["/init_weights_update_group", "/destroy_weights_update_group", "/update_weights_from_distributed"]
RELOADS = {
    Vllm: ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "/new"}}),
    Sglang: ("/update_weights_from_disk", {"model_path": "/new"}),
}
PAUSES = {Vllm: ("/pause?mode=keep", "/resume"), Sglang: ("/pause_generation", "/continue_generation")}
KINDS = pytest.mark.parametrize("kind", [Vllm, Sglang])


def refuse(engines, status, *paths):
    for engine in engines:
        engine.refusals |= dict.fromkeys(paths, status)


def assert_as_before(daemon, engines):
    daemon.await_states(*["ready"] * len(engines))
    assert weights(daemon) == UNTOUCHED
    assert {(engine.label, engine.paused, engine.updating) for engine in engines} == {("default", False, False)}


@pytest.mark.parametrize(
    ("status", "asked", "key", "token", "remedy"),
    [
        (403, [GUARDED], None, "", "start SGLang with --admin-api-key"),
        (401, [GUARDED], "<redacted>", "wrong", "equal to TAILGATE_ENGINE_TOKEN"),
        (403, ADMIN_ROUTES, None, "", "start SGLang with --admin-api-key"),
        (401, ADMIN_ROUTES, "<redacted>", "wrong", "equal to TAILGATE_ENGINE_TOKEN"),
        (404, ADMIN_ROUTES, None, "", "start SGLang with --admin-api-key"),
    ],
)
def test_a_missing_or_wrong_admin_key_is_found_in_the_check(lab, fabric, status, asked, key, token, remedy):
    good, locked = Sglang(lab, fabric), Sglang(lab, fabric, info={"admin_api_key": key})
    refuse([locked], status, *asked)
    daemon = lab.daemon([good, locked], **({"engine_token": token} if token else {}))
    reply = daemon.sync("1")
    assert reply.json["outcome"] == "aborted" and f"{locked.url}: check:" in reply.error and remedy in reply.error
    assert remedy in daemon.post("/tailgate/v1/sync/plan", {"version": "1", "method": "nccl"}).error
    assert reply.json["closed_seconds"] == 0 and not good.calls
    assert_as_before(daemon, [good, locked])
    locked.refusals.clear()
    assert daemon.sync("1").status == 200


@KINDS
@pytest.mark.parametrize(
    ("mode", "status"), [("drain", 403), ("rolling", 401), ("carry", 404), ("keep", 422), ("drain", 405)]
)
def test_a_reload_that_is_turned_away_aborts_the_sync(lab, fabric, kind, mode, status):
    engines = [kind(lab, fabric), kind(lab, fabric)]
    daemon = lab.daemon(engines)
    refuse(engines, status, RELOADS[kind][0])
    reply = daemon.sync("1", lab.checkpoint("1"), mode=mode)
    assert (reply.json["outcome"], results(reply.json)) == ("aborted", ["untouched"] * 2)
    assert f"status {status}" in reply.error and ("TAILGATE_ENGINE_TOKEN" in reply.error) == (status in (401, 403))
    assert_as_before(daemon, engines)


@KINDS
def test_a_pause_that_is_turned_away_is_not_ended(lab, fabric, kind):
    engine = kind(lab, fabric)
    daemon = lab.daemon([engine])
    refuse([engine], 403, PAUSES[kind][0].partition("?")[0], PAUSES[kind][1])
    assert daemon.sync("1", mode="keep").json["outcome"] == "aborted" and PAUSES[kind][1] not in engine.calls
    assert_as_before(daemon, [engine])


@KINDS
def test_an_engine_that_alone_refuses_is_left_behind_and_caught_up_when_it_relents(lab, fabric, kind):
    good, stubborn = kind(lab, fabric), kind(lab, fabric)
    daemon, path = lab.daemon([good, stubborn]), lab.checkpoint("1")
    refuse([stubborn], 401, RELOADS[kind][0])
    reply = daemon.sync("1", path)
    assert (reply.json["outcome"], results(reply.json)) == ("partially_committed", ["updated", "untouched"])
    wait_for(lambda: [r for r in daemon.traces(kind="sync") if (r["mode"], r["outcome"]) == ("catch_up", "aborted")])
    assert served(daemon) == {(good.url, "1", str(path))}
    stubborn.refusals.clear()
    daemon.await_states("ready", "ready")
    assert stubborn.words == [str(path)] and not stubborn.paused


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        (Vllm, "/init_weight_transfer_engine"),
        (Vllm, "/start_weight_update"),
        (Vllm, "/update_weights"),
        (Sglang, "/begin_weight_update"),
        (Sglang, "/update_weights_from_distributed"),
    ],
)
def test_a_collective_that_is_turned_away_before_its_first_bucket_lands_is_aborted(lab, fabric, kind, route):
    engines = [kind(lab, fabric), kind(lab, fabric)]
    daemon = lab.daemon(engines)
    refuse(engines[: 1 if "start" in route or "begin" in route else 2], 403, route)
    trainer = Trainer(daemon, fabric)
    done = trainer.sync(1)
    assert (done["outcome"], results(done)) == ("aborted", ["untouched"] * 2) and route in done["error"]["message"]
    assert_as_before(daemon, engines)
    for engine in engines:
        engine.refusals.clear()
    assert trainer.sync(1)["outcome"] == "committed" and weights(daemon) == {("1", "1.0 1.1 1.2")}


def test_a_refusal_after_the_first_bucket_fences(lab, fabric):
    engine = Sglang(lab, fabric)
    daemon = lab.daemon([engine])
    refuse([engine], 403, "/end_weight_update")
    assert Trainer(daemon, fabric).sync(1)["outcome"] == "failed_needs_restart" and daemon.states == ["fenced"]


@KINDS
@pytest.mark.parametrize(("paused", "label_too"), [(False, False), (True, False), (False, True)])
def test_a_trainers_reload_that_is_turned_away_changes_nothing(lab, fabric, kind, paused, label_too):
    engines = [kind(lab, fabric), kind(lab, fabric)]
    daemon, (pause, resume) = lab.daemon(engines), PAUSES[kind]
    refuse(engines, 403, RELOADS[kind][0], *["/update_weight_version"] * label_too)
    assert not paused or daemon.post(pause).status == 200
    assert daemon.post(*RELOADS[kind]).status == 403
    assert not paused or daemon.post(resume).status == 200
    status = daemon.status
    assert (status["admission"], status["version"], status["last_sync"]["outcome"]) == ("open", "0", "aborted")
    assert_as_before(daemon, engines)
    for engine in engines:
        engine.refusals.clear()
    assert daemon.post(*RELOADS[kind]).status == 200 and weights(daemon) == {("1", "/new")}


def test_an_engine_that_may_yet_take_the_label_of_a_refused_update_is_fenced(lab, fabric):
    engines = [Sglang(lab, fabric), Sglang(lab, fabric)]
    daemon = lab.daemon(engines, sync_timeout="500ms")
    refuse(engines, 403, RELOADS[Sglang][0])
    engines[0].faults["/update_weight_version"] = "hang"
    assert daemon.post(*RELOADS[Sglang]).status == 403
    daemon.await_states("fenced", "ready")
    assert "may yet take the label" in str(daemon.status["last_sync"])


def test_an_engine_that_restarts_during_a_refused_update_does_not_get_the_old_label(lab, fabric):
    engine = Vllm(lab, fabric)
    daemon = lab.daemon([engine])
    assert daemon.post(*RELOADS[Vllm]).status == daemon.post("/pause?mode=keep").status == 200
    refuse([engine], 422, "/collective_rpc")
    assert daemon.post(*RELOADS[Vllm]).status == 422
    engine.restart()
    daemon.post("/resume")
    daemon.await_states("fenced")
    assert engine.label == "default"


@pytest.mark.parametrize("route", ["/begin_weight_update", "/update_weights_from_distributed"])
def test_a_trainers_collective_that_is_turned_away_changes_nothing(lab, fabric, route):
    engines = [Sglang(lab, fabric), Sglang(lab, fabric)]
    daemon = lab.daemon(engines)
    refuse(engines, 401, route)
    group = {"master_address": "trainer", "master_port": 29500, "rank_offset": 1, "world_size": 3, "group_name": "g"}
    assert daemon.post("/init_weights_update_group", group).status == 200
    assert daemon.post("/begin_weight_update").status == 401 or daemon.post(route, {"group_name": "g"}).status == 401
    daemon.await_status(admission="open")
    assert_as_before(daemon, engines)


def test_a_trainer_may_try_a_bracket_that_the_release_lacks(lab, fabric):
    daemon, rank0 = lab.daemon([Sglang(lab, fabric, bracket=False)]), Rank0(fabric, 2)
    group = {"master_address": "trainer", "master_port": 29500, "rank_offset": 1, "world_size": 2, "group_name": "g"}
    assert daemon.post("/init_weights_update_group", group).status == daemon.post("/pause_generation").status == 200
    assert daemon.post("/begin_weight_update").status == 404
    bucket = rank0.broadcast("w", lambda: daemon.post("/update_weights_from_distributed", {"group_name": "g"}))
    assert (bucket.status, daemon.post("/end_weight_update").status) == (200, 404)
    assert daemon.post("/continue_generation").status == 200 and weights(daemon) == {("1", "w")}


def test_a_pause_that_a_locked_sglang_would_refuse_aborts_nothing(lab, fabric):
    engine = Sglang(lab, fabric)
    refuse([engine], 403, GUARDED, *ADMIN_ROUTES)
    daemon = lab.daemon([engine])
    daemon.post("/tailgate/v1/replicas", {"action": "drain", "url": engine.url})
    waiting = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    daemon.await_status(queued=1)
    reply = daemon.post("/pause_generation")
    assert reply.status == 403 and "--admin-api-key" in reply.error
    daemon.post("/tailgate/v1/replicas", {"action": "add", "url": engine.url})
    assert receive(waiting).json["choices"][0]["text"] == "initial"
