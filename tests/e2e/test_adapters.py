"""A trainer's LoRA adapters: loads, unloads, versions, and engines that must be given them later."""

import json

import pytest
from harness import COMPLETIONS, body_for, lasting, receive, wait_for
from outcomes import served, weights
from own_updates import RELOAD, form_group, send, succeed
from scripted.adapters import LoraSglang, LoraVllm

pytestmark = pytest.mark.threads

BOTH_KINDS = pytest.mark.parametrize("kind", [LoraVllm, LoraSglang], ids=["vllm", "sglang"])


def load(kind, name, path, **more):
    return kind.load_route, {"lora_name": name, "lora_path": path} | more


def unload(kind, name):
    return kind.unload_route, {"lora_name": name}


def ask(daemon, **top):
    return daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, top={"model": "m"} | top))


def made_by(connection):
    reply = receive(connection)
    assert reply.status == 200, reply.body
    return reply.headers["X-Tailgate-Version"], reply.json["choices"][0]["text"]


def listed(daemon):
    return [model["id"] for model in daemon.get("/v1/models").json["data"]]


def await_adapters(engines, **adapters):
    wait_for(lambda: all(engine.adapters == adapters for engine in engines), f"the adapters {adapters}")


@pytest.mark.parametrize(
    ("kind", "naming"),
    [(LoraVllm, {"model": "a"}), (LoraSglang, {"model": "m:a"}), (LoraSglang, {"lora_path": "a"})],
    ids=["model", "model and adapter", "lora_path"],
)
@pytest.mark.parametrize("loaded_at_start", [False, True])
def test_an_unload_waits_for_the_requests_that_name_the_adapter(lab, kind, naming, loaded_at_start):
    engine = kind(lab)
    engine.adapters |= {"a": "/a"} if loaded_at_start else {}
    daemon = lab.daemon([engine], max_inflight=1)
    succeed(daemon, load(kind, "ba", "/b"), *[load(kind, "a", "/a")] * (not loaded_at_start))
    engine.running.clear()
    pending = [ask(daemon, **naming) for _ in range(3)]
    daemon.await_status(in_flight=1, queued=2)
    assert daemon.post(*unload(kind, "ba")).json == {"success": True}
    unloading = daemon.send("POST", *unload(kind, "a"))
    wait_for(lambda: listed(daemon) == ["m"], "the unload to begin")
    assert engine.adapters == {"a": "/a"} and daemon.status["admission"] == "open"
    engine.running.set()
    assert [made_by(connection) for connection in pending] == [("0", "initial /a")] * 3
    assert receive(unloading).json == {"success": True} and not engine.adapters
    assert daemon.post(*unload(kind, "a")).status == kind.not_found


@BOTH_KINDS
def test_an_unload_within_a_pause_is_answered_and_done_after_the_held_requests(lab, kind):
    engines = [kind(lab), kind(lab)]
    daemon = lab.daemon(engines)
    succeed(daemon, load(kind, "a", "/a"), kind.pause_call)
    held = ask(daemon, model="a")
    daemon.await_status(queued=1)
    assert daemon.post(*unload(kind, "a")).json == {"success": True, "deferred": True}
    assert listed(daemon) == ["m"] and all(engine.adapters for engine in engines)
    succeed(daemon, kind.resume_call)
    assert made_by(held) == ("0", "initial /a")
    await_adapters(engines)
    assert daemon.states == ["ready"] * 2


def test_an_unload_that_waits_does_not_hold_up_the_trainers_next_call(lab):
    engine = LoraVllm(lab)
    daemon = lab.daemon([engine], max_inflight=1)
    succeed(daemon, load(engine, "a", "/a"))
    engine.running.clear()
    pending = [ask(daemon, model="a") for _ in range(2)]
    daemon.await_status(in_flight=1, queued=1)
    unloading = daemon.send("POST", *unload(engine, "a"))
    wait_for(lambda: listed(daemon) == ["m"], "the unload to begin")
    succeed(daemon, load(engine, "b", "/b"))
    assert receive(unloading).json["deferred"]

    reloading = daemon.send("POST", *load(engine, "a", "/a2"))  # This one does wait.
    engine.running.set()
    assert [made_by(connection) for connection in pending] == [("0", "initial /a")] * 2
    assert receive(reloading).status == 200 and weights(daemon, "a") == {("0+1", "initial /a2")}


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_requests_that_outlast_the_deadline_of_an_unload_are_aborted(lab, dialect):
    kind, naming = (LoraVllm, {"model": "a"}) if dialect == "vllm" else (LoraSglang, {"lora_path": "a"})
    daemon = lab.daemon([lab.engine(dialect=dialect, speed=1)], max_inflight=2, drain_timeout="100ms")
    succeed(daemon, load(kind, "a", "/a"))
    bodies = [body_for(COMPLETIONS, max_tokens=20000, top=top) for top in ({}, naming, naming)]
    other, *pending = [daemon.send("POST", COMPLETIONS, body, lasting(20000)) for body in bodies]
    daemon.await_status(in_flight=2, queued=1)
    succeed(daemon, unload(kind, "a"))
    assert [receive(connection).json["choices"][0]["finish_reason"] for connection in pending] == ["abort"] * 2
    daemon.await_status(in_flight=1, queued=0)
    other.close()


@BOTH_KINDS
def test_nothing_goes_on_with_an_adapter_that_was_unloaded_and_loaded_anew_in_one_pause(lab, kind):
    engine = kind(lab)
    daemon = lab.daemon([engine], max_inflight=1)
    succeed(daemon, load(kind, "a", "/old"))
    engine.running.clear()
    pending = [ask(daemon, model="a") for _ in range(2)]
    daemon.await_status(in_flight=1, queued=1)
    succeed(daemon, kind.pause_call, unload(kind, "a"), load(kind, "a", "/new"), kind.resume_call)
    engine.running.set()
    assert [made_by(connection) for connection in pending] == [("0+1", "initial /new")] * 2


@BOTH_KINDS
def test_a_load_that_one_engine_cannot_see_yet_is_tried_again_there(lab, kind):
    prompt, late = engines = [kind(lab), kind(lab)]
    daemon = lab.daemon(engines)
    prompt.unseen, late.unseen = {"/nowhere"}, {"/nowhere", "/a"}
    assert daemon.post(*load(kind, "a", "/nowhere")).status == kind.not_found
    assert daemon.states == ["ready"] * 2 and listed(daemon) == ["m"] and len(late.sent(kind.load_route)) == 1

    succeed(daemon, kind.pause_call)
    loading = daemon.send("POST", *load(kind, "a", "/a"))
    wait_for(lambda: len(late.sent(kind.load_route)) >= 3, "a second try")
    late.unseen.clear()
    assert receive(loading).status == 200 and late.adapters == {"a": "/a"}
    succeed(daemon, kind.resume_call)
    daemon.await_states("ready", "ready")
    assert len(prompt.sent(kind.load_route)) == 2 and daemon.post(*load(kind, "a", "/a")).status == 400
    assert [record["outcome"] for record in daemon.traces(kind="sync")] == ["committed"]


def test_an_engine_that_misses_a_replacement_makes_no_more_tokens_until_it_has_it(lab):
    good, late = engines = [LoraVllm(lab), LoraVllm(lab)]
    daemon = lab.daemon(engines, sync_timeout="1s", max_inflight=1)
    succeed(daemon, load(good, "a", "/old"))
    for engine in engines:
        engine.running.clear()
    pending = [ask(daemon, model="a") for _ in range(2)]
    daemon.await_status(in_flight=2)
    late.unseen.add("/new")
    succeed(daemon, load(good, "a", "/new", load_inplace=True))
    assert daemon.states == ["ready", "fenced"] and "nothing is at /new" in json.dumps(daemon.status["replicas"][1])
    for engine in engines:
        engine.running.set()
    assert {receive(connection).headers["X-Tailgate-Replica"] for connection in pending} == {good.url}
    assert served(daemon, "a") == {(good.url, "0+1", "initial /new")}
    assert [record["outcome"] for record in daemon.traces(kind="sync")] == ["committed", "partially_committed"]
    late.unseen.clear()
    daemon.await_states("ready", "ready")
    assert late.adapters == {"a": "/new"} and weights(daemon, "a") == {("0+1", "initial /new")}


def test_a_replacement_that_breaks_everywhere_leaves_no_old_adapter_in_service(lab):
    engine = LoraVllm(lab)
    daemon = lab.daemon([engine])
    succeed(daemon, load(engine, "a", "/old"))
    engine.refusals[engine.load_route] = 500
    assert daemon.post(*load(engine, "b", "/b")).status == 502 and daemon.states == ["ready"]
    assert daemon.post(*load(engine, "a", "/new", load_inplace=True)).status == 502 and daemon.states == ["fenced"]
    engine.refusals.clear()
    assert weights(daemon, "a") == {("0+1", "initial /new")} and listed(daemon) == ["m", "a"]


@BOTH_KINDS
def test_an_engine_that_restarts_or_joins_is_given_the_current_adapters(lab, kind):
    first, second, third = engines = [kind(lab) for _ in range(3)]
    daemon = lab.daemon([first, second])
    succeed(daemon, load(kind, "a", "/a"), load(kind, "b", "/step_5"), load(kind, "c", "/c"), unload(kind, "a"))
    second.restart()
    third.adapters["b"] = "/from-its-command-line"
    succeed(daemon, ("/workers", {"url": third.url}))
    await_adapters(engines, b="/step_5", c="/c")
    daemon.await_states(*["ready"] * 3)
    assert weights(daemon, "b") == {("5", "initial /step_5")} and len(first.sent(kind.load_route)) == 3


def test_an_engine_that_was_away_during_an_unload_serves_when_it_is_added_again(lab):
    stays, leaves = LoraVllm(lab), LoraVllm(lab)
    daemon = lab.daemon([stays, leaves], sync_timeout="1s")
    leaves.unseen.add("/b")
    succeed(daemon, load(stays, "a", "/a"), load(stays, "b", "/b"), ("/remove_worker", {"url": leaves.url}))
    daemon.await_log("has left the fleet")
    succeed(daemon, unload(stays, "a"), unload(stays, "b"), ("/workers", {"url": leaves.url}))
    daemon.await_states("ready", "ready")
    await_adapters([stays, leaves])


def test_an_adapter_that_can_no_longer_be_given_is_named_and_its_unload_frees_the_engine(lab):
    engine = LoraVllm(lab)
    daemon = lab.daemon([engine])
    succeed(daemon, load(engine, "a", "/deleted"), load(engine, "b", "/b"))
    engine.unseen.add("/deleted")
    engine.restart()
    wait_for(lambda: "nothing is at /deleted" in json.dumps(daemon.status["replicas"]), "the cause")
    assert daemon.states == ["fenced"]
    succeed(daemon, unload(engine, "a"))
    assert weights(daemon, "b") == {("0", "initial /b")}


@BOTH_KINDS
def test_a_restarted_engine_gets_the_base_weights_from_disk_and_then_the_adapters(lab, kind):
    engines, folder = [kind(lab), kind(lab)], lab.checkpoint("base")
    daemon = lab.daemon(engines)
    assert daemon.sync(7, folder).status == 200
    succeed(daemon, load(kind, "a", "/a"), unload(kind, "a"), load(kind, "a", "/a2"))
    engines[1].restart()
    await_adapters(engines, a="/a2")
    daemon.await_states("ready", "ready")
    assert engines[1].words == [str(folder)] and weights(daemon, "a") == {("7+1", f"{folder} /a2")}


def test_adapters_do_not_bring_back_an_engine_that_lacks_the_base_weights(lab, fabric):
    kept, restarted = engines = [LoraVllm(lab, fabric=fabric), LoraVllm(lab, fabric=fabric)]
    daemon = lab.daemon(engines)
    assert send(daemon, form_group(daemon, fabric), "w1") == [200] * 3
    restarted.restart()
    daemon.await_states("ready", "fenced")
    succeed(daemon, load(kept, "a", "/a"))
    assert served(daemon, "a") == {(kept.url, "1", "w1 /a")} and not restarted.adapters
    assert daemon.sync(2).status == 200
    daemon.await_states("ready", "ready")
    assert restarted.adapters == {"a": "/a"}


@BOTH_KINDS
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_adapters_outlast_a_restart_of_the_daemon(lab, kind, ending):
    kept, restarted = engines = [kind(lab), kind(lab)]
    daemon = lab.daemon(engines)
    succeed(daemon, load(kind, "a", "/old"), unload(kind, "a"), load(kind, "a", "/a"), load(kind, "b", "/b"))
    getattr(daemon.process, ending)()
    restarted.restart()
    daemon = lab.daemon(engines)
    assert weights(daemon, "a") == {("0+1", "initial /a")} and listed(daemon) == ["m", "a", "b"]
    await_adapters(engines, a="/a", b="/b")
    daemon.await_states("ready", "ready")
    assert len(kept.sent(kind.load_route)) == 3


def test_a_load_that_a_crash_of_the_daemon_interrupts_is_taken_back(lab):
    quick, slow = engines = [LoraVllm(lab), LoraVllm(lab)]
    daemon = lab.daemon(engines)
    succeed(daemon, load(quick, "a", "/old"))
    slow.faults[slow.load_route] = "hang"
    loading = daemon.send("POST", *load(quick, "a", "/new", load_inplace=True))
    wait_for(lambda: quick.adapters == {"a": "/new"} and not slow.faults, "the load to reach both")
    daemon.process.kill()
    loading.close()
    daemon = lab.daemon(engines)
    assert weights(daemon, "a") == {("0", "initial /old")}
    await_adapters(engines, a="/old")


def test_a_new_run_after_a_clean_stop_has_no_adapters(lab):
    engines = [LoraVllm(lab), LoraVllm(lab)]
    daemon = lab.daemon(engines)
    succeed(daemon, load(LoraVllm, "a", "/step_9"))
    daemon.process.stop()
    for engine in engines:
        engine.restart()
    daemon = lab.daemon(engines)
    daemon.await_states("ready", "ready")
    assert weights(daemon) == {("0", "initial None")} and listed(daemon) == ["m"]
    succeed(daemon, load(LoraVllm, "a", "/a"))


@BOTH_KINDS
def test_the_list_of_models_has_the_adapters(lab, kind):
    daemon = lab.daemon([kind(lab), kind(lab)])
    succeed(daemon, load(kind, name := 'a "b"\n', "/a"))
    card = {"id": name, "object": "model", "root": "/a", "parent": "m", "owned_by": kind.kind, "max_model_len": 4096}
    assert daemon.get("/v1/models").json["data"][1:] == [card]


@pytest.mark.parametrize("path", ["/a", "/step_1"])
def test_a_load_leaves_the_next_version_to_the_trainer(lab, path):
    engine = LoraVllm(lab)
    daemon = lab.daemon([engine])
    assert daemon.sync(0).status == 200
    succeed(daemon, load(engine, "a", path))
    assert daemon.sync(1).status == 200 and weights(daemon, "a") == {("1", f"/weights/1 {path}")}
    for version in ("1+1", "1+2"):
        succeed(daemon, load(engine, "a", f"/{version}", load_inplace=True))
        assert weights(daemon, "a") == {(version, f"/weights/1 /{version}")}
    succeed(daemon, ("/collective_rpc", RELOAD))
    assert weights(daemon, "a") == {("2", "/new /1+2")}
