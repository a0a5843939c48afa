"""tailgate posing as one engine. The call sequences are those in each trainer's source: see docs/trainers.md."""

import pytest
from collective import Rank0
from harness import COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, lasting, receive, wait_for
from outcomes import served, weights
from own_updates import BUCKET, KEEP, RELOAD, form_group, init_info, send, succeed
from scripted import ArealVllm, PrimeVllm, Sglang, Vllm

pytestmark = pytest.mark.threads

ASK = body_for(COMPLETIONS)


def held_request(daemon):
    connection = daemon.send("POST", COMPLETIONS, ASK)
    daemon.await_status(admission="closed", queued=1, in_flight=0)
    return connection


def test_engines_of_every_shape_form_one_group_and_take_identical_updates(lab, fabric):
    engines = [Vllm(lab, fabric, tp=2), Vllm(lab, fabric, tp=2, pp=2, dp=2)]
    engines += [Vllm(lab, fabric, tp=2, dp=2, dp_rank=rank, moe=True) for rank in range(2)]
    daemon = lab.daemon(engines, detect=False)
    rank0 = form_group(daemon, fabric)
    assert rank0.world_size == 15
    for step in "123":
        succeed(daemon, KEEP)
        waiting = held_request(daemon)
        assert send(daemon, rank0, f"w{step}") == [200] * 3
        assert daemon.status["admission"] == "closed" and daemon.get("/is_paused").json == {"is_paused": True}
        succeed(daemon, "/resume")
        assert receive(waiting).json["choices"][0]["text"] == f"w{step}"
        assert weights(daemon) == {(step, f"w{step}")} and daemon.get("/weight_info").json["weight_version"] == step
    for engine in engines:
        assert engine.sent("/update_weights") == [BUCKET] * 3 and (KEEP, {}) in engine.posts and engine.label == "3"
    records = wait_for(lambda: len(found := daemon.traces(kind="sync")) == 3 and found)
    assert {(r["method"], r["mode"], r["outcome"]) for r in records} == {("trainer", "keep", "committed")}


def test_prime_rl(lab, fabric):
    engines = [PrimeVllm(lab, fabric, tp=2) for _ in range(3)]
    daemon, rank0 = lab.daemon(engines), Rank0(fabric, 7)
    init = {"host": "trainer", "port": 29500, "rank_offset": 0, "inference_world_size": 6, "timeout": 9}
    assert rank0.join(lambda: daemon.post("/init_broadcaster", init)).status == 200
    assert sorted(engine.sent("/init_broadcaster")[0]["rank_offset"] for engine in engines) == [0, 2, 4]
    succeed(daemon, KEEP)
    assert rank0.broadcast("w", lambda: daemon.post("/update_weights", {"weight_dir": "/b/step_40"})).status == 200
    succeed(daemon, "/resume")
    assert weights(daemon) == {("40", "w")}


def test_prime_rl_retries_a_failed_load_from_disk_within_its_pause(lab, fabric):
    engines = [PrimeVllm(lab, fabric) for _ in range(2)]
    daemon, update = lab.daemon(engines), ("/update_weights", {"weight_dir": "/b/step_1"})
    engines[1].faults["/update_weights"] = "fail"
    succeed(daemon, KEEP)
    failed = daemon.post(*update)
    assert failed.status == 502 and engines[1].url in failed.error
    succeed(daemon, update, "/resume")
    assert daemon.states == ["ready"] * 2 and weights(daemon) == {("1", "/b/step_1")}


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
def test_areal(lab, fabric, backend):
    tensors = {"names": ["w"], "dtypes": ["bfloat16"], "shapes": [[2]], "group_name": "g"}
    group = {"master_address": "trainer", "master_port": "29500", "rank_offset": 1, "world_size": 5, "group_name": "g"}
    prefix = "/" if backend == "sglang" else "/areal_"
    engines = [Sglang(lab, fabric, 2, False) if prefix == "/" else ArealVllm(lab, fabric, tp=2) for _ in range(2)]
    daemon, rank0 = lab.daemon(engines), Rank0(fabric, 5)
    succeed(daemon, (f"{prefix}init_weights_update_group", group), (f"{prefix}pause_generation", {}))
    waiting = held_request(daemon)
    for word in "ab":
        update = ("/update_weights_from_distributed", tensors | {"abort_all_requests": True})
        if backend == "vllm":
            succeed(daemon, ("/areal_set_update_weight_meta", tensors))
            update = ("/areal_update_weights_xccl", {})
        assert rank0.broadcast(word, lambda update=update: daemon.post(*update)).status == 200
    succeed(daemon, (f"{prefix}continue_generation", {}))
    assert receive(waiting).json["choices"][0]["text"] == "a b" and weights(daemon) == {("1", "a b")}


def test_an_update_with_no_pause_is_gated_from_its_start_to_its_finish(lab, fabric):
    daemon = lab.daemon([Vllm(lab, fabric), Vllm(lab, fabric)])
    rank0 = form_group(daemon, fabric)
    succeed(daemon, "/start_weight_update")
    waiting = held_request(daemon)
    assert "finish its update" in daemon.status["waiting_for"]
    for word in "ab":
        assert rank0.broadcast(word, lambda: daemon.post("/update_weights", BUCKET)).status == 200
    succeed(daemon, ("/finish_weight_update", {"weight_version": "step-9"}))
    reply = receive(waiting)
    assert (reply.json["choices"][0]["text"], reply.headers["X-Tailgate-Version"]) == ("a b", "step-9")


def test_buckets_with_neither_pause_nor_finish_are_one_update(lab, fabric):
    daemon, rank0 = lab.daemon([Sglang(lab, fabric, bracket=False)]), Rank0(fabric, 2)
    succeed(daemon, ("/init_weights_update_group", init_info(2)["init_info"] | {"group_name": "g"}))
    rank0.broadcast("a", lambda: daemon.post("/update_weights_from_distributed", {"group_name": "g"}))
    assert daemon.status["admission"] == "closed"
    rank0.broadcast("b", lambda: daemon.post("/update_weights_from_distributed", {"group_name": "g"}))
    assert {text for _, text in weights(daemon)} == {"a b"}


def test_an_unpaused_update_lets_earlier_requests_finish_even_if_its_caller_leaves(lab):
    engine = lab.engine()
    daemon = lab.daemon([engine], max_inflight=1, cut_every=16)
    earlier = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, max_tokens=9000), lasting(4000)) for _ in "ab"]
    wait_for(lambda: (status := daemon.status)["queued"] + status["in_flight"] == 2)
    caller = daemon.send("POST", "/collective_rpc", RELOAD)
    wait_for(lambda: daemon.status["trainer"] or daemon.status["version"] == "1")
    caller.close()
    assert daemon.post(COMPLETIONS, ASK).headers["X-Tailgate-Version"] == "1"
    for reply in map(receive, earlier):
        assert reply.headers["X-Tailgate-Version"] == "0" and reply.json["usage"]["completion_tokens"] == 4000


def test_frozen_requests_are_not_waited_for_and_report_both_versions(lab):
    engine = lab.engine(speed=20)
    daemon = lab.daemon([engine], policy="fcfs", pause_warning="50ms")
    running = daemon.send("POST", COMPLETIONS, ASK, lasting(1999))
    wait_for(lambda: engine.state["generations"])
    assert daemon.post(KEEP, None, {"User-Agent": "trainer/7"}).status == 200
    succeed(daemon, ("/collective_rpc", RELOAD))
    status = daemon.status
    assert {"state": "paused", "route": KEEP, "client": "trainer/7"}.items() <= status["trainer"].items()
    assert status["in_flight"] == 1 and daemon.sync("9").json["error"]["code"] == "trainer_busy"
    daemon.await_log("it has yet to resume")
    succeed(daemon, "/resume")
    reply = receive(running)
    assert (
        reply.json["usage"]["completion_tokens"] == 1999
        and '"version":"0"' in reply.headers["X-Tailgate-Version-Spans"]
    )
    assert daemon.sync("9").status == 200


def test_a_trainer_is_refused_while_a_sync_runs(lab, fabric):
    engine = Vllm(lab, fabric)
    daemon = lab.daemon([engine])
    engine.faults["/collective_rpc"] = "hang"
    sync = daemon.send("POST", "/tailgate/v1/sync", {"version": "1", "method": "disk", "path": "/w"})
    wait_for(lambda: engine.sent("/collective_rpc"))
    assert daemon.post("/resume").status == 409 and engine.paused
    engine.released.set()
    receive(sync)


@pytest.mark.parametrize("fault", ["fail", "drop", "restart"])
def test_an_engine_that_missed_an_update_is_neither_resumed_nor_used(lab, fabric, fault):
    good, bad = Vllm(lab, fabric), Vllm(lab, fabric)
    daemon = lab.daemon([good, bad], catch_up="off")
    bad.faults["/collective_rpc"] = fault
    succeed(daemon, KEEP)
    daemon.post("/collective_rpc", RELOAD)
    succeed(daemon, "/resume")
    assert served(daemon) == {(good.url, "1", "/new")} and "/resume" not in bad.calls
    assert daemon.states == ["ready", "fenced"] and daemon.status["last_sync"]["outcome"] == "partially_committed"
    succeed(daemon, ("/collective_rpc", RELOAD))
    daemon.await_states("ready", "ready")
    assert weights(daemon) == {("2", "/new")}


def test_a_trainer_that_ignores_a_failed_collective_gets_no_tokens_until_it_sends_again(lab, fabric):
    engines = [Vllm(lab, fabric), Vllm(lab, fabric)]
    daemon = lab.daemon(engines, hold_timeout="100ms")
    rank0 = form_group(daemon, fabric)
    engines[1].faults["/update_weights"] = "fail"
    succeed(daemon, KEEP)
    assert send(daemon, rank0, "w")[1] == 502 and daemon.post("/resume").status == 502
    assert daemon.states == ["fenced"] * 2 and all(engine.paused for engine in engines)
    assert "half-loaded" in daemon.post(COMPLETIONS, ASK).error
    fabric.broken.clear(), fabric.rounds.clear()
    rank0 = form_group(daemon, fabric)
    succeed(daemon, KEEP)
    assert send(daemon, rank0, "w") == [200] * 3
    succeed(daemon, "/resume")
    assert weights(daemon) == {("2", "w")}


@pytest.mark.parametrize("ending", ["/resume", "silence", "crash"])
def test_an_update_that_is_left_open_fences_its_engines(lab, fabric, ending):
    engine = Vllm(lab, fabric)
    daemon = lab.daemon([engine], sync_timeout="2s" if ending == "silence" else "1m")
    succeed(daemon, *[KEEP] * (ending == "/resume"), "/start_weight_update")
    if ending == "/resume":
        assert daemon.post("/resume").status == 502
    elif ending == "crash":
        daemon.process.kill()
        daemon = lab.daemon([engine])
    daemon.await_states("fenced")
    daemon.await_status(admission="open")
    assert daemon.post("/finish_weight_update").status == 409 and daemon.states == ["fenced"]
    assert send(daemon, form_group(daemon, fabric), "w") == [200] * 3
    assert {text for _, text in weights(daemon)} == {"w"}


def test_a_bucket_that_is_refused_spoils_its_update(lab, fabric):
    daemon = lab.daemon([Vllm(lab, fabric)])
    rank0 = form_group(daemon, fabric)
    succeed(daemon, "/start_weight_update")
    assert rank0.broadcast("a", lambda: daemon.post("/update_weights", BUCKET)).status == 200
    assert daemon.post("/update_weights", b'{"update_info":').status == 400
    daemon.post("/finish_weight_update")
    assert daemon.states == ["fenced"] and "malformed" in daemon.status["last_sync"]["error"]["message"]


def test_a_drain_that_lasts_too_long_aborts_its_holdouts(lab):
    engine = lab.engine(speed=1)
    daemon = lab.daemon([engine], drain_timeout="100ms", policy="fcfs")
    holdout = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, max_tokens=30000), lasting(30000))
    wait_for(lambda: engine.state["generations"])
    succeed(daemon, ("/collective_rpc", RELOAD))
    reply = receive(holdout)
    assert (reply.json["choices"][0]["finish_reason"], reply.headers["X-Tailgate-Version"]) == ("abort", "0")
    assert "X-Tailgate-Version-Spans" not in reply.headers and daemon.status["version"] == "1"


def test_engines_that_join_late_or_restart_are_fenced(lab, fabric):
    first, late = Vllm(lab, fabric), Vllm(lab, fabric)
    daemon = lab.daemon([first])
    rank0 = form_group(daemon, fabric)
    succeed(daemon, ("/workers", {"url": late.url}))
    daemon.await_states("ready", "ready")
    assert send(daemon, rank0, "w") == [200] * 3
    assert served(daemon) == {(first.url, "1", "w")} and "/start_weight_update" not in late.calls
    succeed(daemon, ("/update_weight_version", {"new_version": "named"}))
    assert served(daemon) == {(first.url, "named", "w")} and late.label == "default"
    first.restart()
    daemon.await_states("fenced", "fenced")


def test_a_group_that_could_never_form_is_refused_at_once(lab, fabric):
    engines = [Vllm(lab, fabric, tp=2), Vllm(lab, fabric, tp=2)]
    reply = lab.daemon(engines).post("/init_weight_transfer_engine", init_info(3))
    assert reply.status == 409 and "expects 2 GPUs" in reply.error and "have 4" in reply.error
    assert not any(engine.calls for engine in engines)


@pytest.mark.parametrize(("level", "updates", "state"), [(1, False, "ready"), (2, True, "ready"), (2, False, "fenced")])
def test_sleep_holds_requests_until_the_last_wake(lab, fabric, level, updates, state):
    daemon = lab.daemon([Vllm(lab, fabric), Vllm(lab, fabric)], hold_timeout="1s")
    succeed(daemon, f"/sleep?level={level}")
    waiting = held_request(daemon)
    succeed(daemon, "/wake_up?tags=weights", *[("/collective_rpc", RELOAD)] * updates)
    assert daemon.get("/is_sleeping").json == {"is_sleeping": True} and daemon.status["queued"] == 1
    succeed(daemon, "/wake_up?tags=kv_cache")
    daemon.await_states(state, state)
    reply = receive(waiting)
    assert (
        reply.status == 503 if state == "fenced" else reply.json["choices"][0]["text"] == ["initial", "/new"][updates]
    )


def test_prime_rl_names_its_versions_by_its_adapters_folders(lab, fabric):
    steady, flaky = PrimeVllm(lab, fabric), PrimeVllm(lab, fabric)
    daemon = lab.daemon([steady, flaky])
    for step in "56":
        flaky.faults["/load_lora_adapter"] = "fail"
        succeed(daemon, ("/load_lora_adapter", {"lora_name": "a", "lora_path": f"/step_{step}"}))
        assert daemon.states == ["ready"] * 2 and weights(daemon, "a") == {(step, f"/step_{step}")}


def test_other_calls_reach_every_engine_or_none(lab, fabric):
    engines = [Vllm(lab, fabric, tp=2), Vllm(lab, fabric, tp=4)]
    daemon = lab.daemon(engines)
    refused = [
        ("/update_weights_from_tensor", {}, {}, 404),
        ("/collective_rpc", {"method": "init_group", "args": [1]}, {}, 400),
        ("/pause?mode=later", {}, {}, 400),
        ("/update_weights", b"{", {}, 400),
        ("/pause", {}, {"Origin": "http://localhost"}, 403),
        ("/workers", {"url": engines[0].url}, {"Origin": "http://localhost"}, 403),
    ]
    assert [daemon.post(*call[:3]).status for call in refused] == [call[3] for call in refused]
    assert daemon.get("/flush_cache", {"Sec-Fetch-Site": "cross-site"}).status == 403
    assert daemon.get("/pause").status == 405 and not any(engine.calls for engine in engines)
    assert "/update_weights_from_tensor" in wait_for(lambda: "reached no engine" in (log := daemon.process.log) and log)
    assert daemon.post("/collective_rpc", {"method": "count_workers"}).json == {"results": [2, 4]}
    succeed(daemon, "/reset_prefix_cache?reset_running_requests=true")
    assert all(engine.posts[-1][0] == "/reset_prefix_cache?reset_running_requests=true" for engine in engines)
    assert daemon.post("/pause_generation").status == 404
    assert daemon.status["admission"] == "open" and daemon.status["version"] == "0"


def test_admin_routes_need_the_token(lab, fabric):
    daemon = lab.daemon([engine := Vllm(lab, fabric)], token="t")
    assert daemon.post("/pause", headers={"Authorization": ""}).status == 401 and not engine.paused
    assert daemon.post("/pause").status == 200 and engine.paused


@pytest.mark.parametrize(
    ("salts", "flushes", "warning"),
    [("...", False, "sends no cache_salt"), ("aaa", False, "stayed the same"), ("abc", False, ""), ("...", True, "")],
)
def test_a_cache_that_outlives_the_weights_draws_a_warning(lab, salts, flushes, warning):
    daemon = lab.daemon(lab.engines(1))
    for salt in salts:
        succeed(daemon, (VLLM_GENERATE, body_for(VLLM_GENERATE, top={} if salt == "." else {"cache_salt": salt})))
        succeed(daemon, KEEP, ("/collective_rpc", RELOAD), "/resume", *["/reset_prefix_cache"] * flushes)
    daemon.process.stop()
    assert warning in daemon.process.log and daemon.process.log.count("did not flush") == bool(warning)


def test_sglang_updates_from_disk_under_the_trainers_label(lab):
    engines = lab.engines(2, dialect="sglang")
    daemon = lab.daemon(engines)
    succeed(daemon, ("/update_weights_from_disk", {"model_path": "/w", "weight_version": "12"}))
    assert daemon.get("/flush_cache").status == 200 and [engine.state["flushes"] for engine in engines] == [2, 2]
    assert daemon.post(SGLANG_GENERATE, body_for(SGLANG_GENERATE)).json["meta_info"]["weight_version"] == "12"
