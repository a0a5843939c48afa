"""POST /tailgate/v1/sync, and the promise that no token comes from stale weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import (
    COMPLETIONS,
    SGLANG_GENERATE,
    block_with_fifo,
    body_for,
    free_port,
    lasting,
    occupy,
    receive,
    wait_for,
)
from scripted import ScriptedEngine, Vllm

pytestmark = pytest.mark.threads

GREEDY = body_for(COMPLETIONS, temperature=0)
SYNC = "/tailgate/v1/sync"
DIALECTS = pytest.mark.parametrize("dialect", ["vllm", "sglang"])


def sync_request(version):
    return {"version": version, "path": f"/weights/{version}"}


def text(reply):
    return reply.json["choices"][0]["text"]


def version(reply):
    return reply.headers["X-Tailgate-Version"]


def results(reply):
    return [replica["result"] for replica in reply.json["replicas"]]


@DIALECTS
def test_earlier_requests_end_on_the_old_weights_and_later_ones_wait(lab, dialect):
    engine = lab.engine(dialect=dialect, slots=1)
    daemon = lab.daemon([engine])
    old = text(daemon.post(COMPLETIONS, GREEDY))
    engine.fault("stall")
    earlier = [daemon.send("POST", COMPLETIONS, GREEDY) for _ in range(3)]
    daemon.await_status(queued=2, in_flight=1)
    sync = daemon.send("POST", SYNC, sync_request("7"))
    daemon.await_status(admission="closed")
    later = [daemon.send("POST", COMPLETIONS, GREEDY) for _ in range(2)]
    daemon.await_status(queued=4)
    status = daemon.status
    assert (status["sync"]["phase"], status["sync"]["held"], engine.state["reloads"]) == ("drain", 2, 0)
    assert status["oldest_running"][0]["id"] in status["waiting_for"] and daemon.get("/health").status == 200

    engine.fault("")
    assert {(version(reply), text(reply)) for reply in map(receive, earlier)} == {("0", old)}
    outcome = receive(sync)
    assert (outcome.status, outcome.json["outcome"], results(outcome)) == (200, "committed", ["updated"])
    new = text(engine.post(COMPLETIONS, GREEDY))
    assert new != old and {(version(reply), text(reply)) for reply in map(receive, later)} == {("7", new)}
    assert engine.state.items() >= {"weights_path": "/weights/7", "flushes": 1, "paused": False}.items()

    [record] = daemon.traces(kind="sync")
    phases = ["check", "drain", "journal", "pause", "transfer", "flush", "verify", "resume", "commit"]
    assert [phase["name"] for phase in record["phases"]] == phases and record["previous_version"] == "0"
    requests = daemon.traces(kind="request")
    assert {r["wave"] for r in requests[:4]}.isdisjoint(r["wave"] for r in requests[4:])
    assert [wave["version"] for wave in wait_for(lambda: daemon.traces(kind="wave", wave=requests[3]["wave"]))] == ["0"]


def test_the_calls_that_vllm_gets(lab):
    engine = Vllm(lab)
    daemon = lab.daemon([engine])
    engine.received.clear()
    assert daemon.sync(3, '/a "b"').status == 200
    assert engine.posts == [
        ("/pause?mode=wait&clear_cache=true", {}),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": '/a "b"'}}),
        ("/reset_prefix_cache", {}),
        ("/update_weight_version", {"new_version": "3"}),
        ("/resume", {}),
    ]


def test_no_reply_is_mislabelled_under_load(lab):
    engines = lab.engines(2, slots=4) + lab.engines(1, slots=4, dialect="sglang", ranks=2)
    daemon = lab.daemon(engines, cut_every=9)
    truth = {"0": text(engines[0].post(COMPLETIONS, GREEDY))}
    replies = []

    def generate():
        while not replies or version(replies[-1]) != "5":
            replies.append(daemon.post(COMPLETIONS, GREEDY))

    with ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(generate) for _ in range(12)]
        for step in "12345":
            wait_for(lambda: replies and version(replies[-1]) == daemon.status["version"])
            assert daemon.sync(step).status == 200
            truth[step] = text(engines[0].post(COMPLETIONS, GREEDY))
        for client in clients:
            client.result()
    assert len(set(truth.values())) == 6
    assert {(version(reply), text(reply)) for reply in replies} == set(truth.items())


@DIALECTS
def test_a_replica_whose_update_failed_is_fenced_until_a_later_sync(lab, dialect):
    good, bad = lab.engine(dialect=dialect), lab.engine(dialect=dialect, faults="reload_fails:1")
    daemon = lab.daemon([good, bad])
    reply = daemon.sync("1")
    assert (reply.status, reply.json["outcome"], results(reply)) == (502, "partially_committed", ["updated", "failed"])
    assert "simulated failure" in reply.error and daemon.states == ["ready", "fenced"]
    assert bad.state["paused"] == (dialect == "vllm")
    assert {version(reply) for reply in daemon.post_all(COMPLETIONS, [GREEDY] * 10)} == {"1"} and bad.state[
        "calls"
    ] == [0]

    assert results(daemon.sync("1")) == ["current", "updated"]
    daemon.await_states("ready", "ready")
    assert (good.state["reloads"], bad.state["paused"]) == (1, False)


@pytest.mark.parametrize(
    ("fault", "outcome"), [("reload_fails", "failed_needs_restart"), ("reload_hangs", "unknown_transfer_state")]
)
def test_when_every_update_fails_requests_wait_for_a_good_one(lab, fault, outcome):
    daemon = lab.daemon([lab.engine(faults=f"{fault}:1")], sync_timeout="2s")
    assert daemon.sync("1").json["outcome"] == outcome
    client = daemon.send("POST", COMPLETIONS, GREEDY)
    daemon.await_status(queued=1, version="0", admission="open")
    assert "half-loaded" in daemon.status["waiting_for"]
    assert daemon.sync("2").status == 200 and version(receive(client)) == "2"


def test_a_drain_that_runs_out_of_time_names_its_holdout_and_touches_nothing(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], drain_timeout="100ms")
    client = daemon.send("POST", COMPLETIONS, GREEDY, {"X-Tailgate-Group": "slowpoke"})
    daemon.await_status(in_flight=1)
    reply = daemon.sync("1")
    assert reply.json["outcome"] == "aborted" and "slowpoke" in reply.error and engine.url in reply.error
    engine.fault("")
    assert version(receive(client)) == "0" and engine.state["reloads"] == 0 and daemon.status["admission"] == "open"


def test_a_failed_check_or_pause_aborts_and_undoes(lab):
    good, plain = lab.engine(), ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([good, plain])
    assert "VLLM_SERVER_DEV_MODE=1" in daemon.sync("1").error
    plain.pages |= {"/is_paused": {}, "/pause": 500, "/resume": {}}
    reply = daemon.sync("1")
    assert (reply.json["outcome"], results(reply)) == ("aborted", ["untouched"] * 2)
    daemon.await_states("ready", "ready")
    assert (good.state["paused"], good.state["reloads"], daemon.status["version"]) == (False, 0, "0")


def test_a_pause_that_is_not_ours_is_left_alone(lab):
    engine = lab.engine()
    daemon = lab.daemon([engine])
    engine.post("/pause?mode=keep")
    assert daemon.sync("1").status == 200
    assert engine.state["paused"] and daemon.states == ["paused"]


def test_a_sync_brings_back_an_engine_that_came_both_stale_and_paused(lab):
    daemon, abandoned = lab.daemon([lab.engine()]), lab.engine()
    assert daemon.sync("1").status == 200
    abandoned.post("/pause?mode=keep")
    assert daemon.post("/tailgate/v1/replicas", {"action": "add", "url": abandoned.url}).status == 200
    daemon.await_log(f"{abandoned.url} is paused")
    assert daemon.sync("2").json["outcome"] == "committed"
    daemon.await_states("ready", "ready")


def test_callers_join_conflict_and_leave(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine])
    client = daemon.send("POST", COMPLETIONS, GREEDY)
    daemon.await_status(in_flight=1)
    first = daemon.send("POST", SYNC, sync_request("1"))
    daemon.await_status(admission="closed")
    first.close()
    second = daemon.send("POST", SYNC, sync_request("1"))
    assert daemon.sync("2").status == 409
    engine.fault("")
    assert receive(second).status == receive(client).status == 200
    assert results(daemon.sync("1")) == ["current"] and engine.state["reloads"] == 1
    reply = daemon.sync("1", "/other")
    assert reply.status == 409 and "another version" in reply.error


@DIALECTS
@pytest.mark.parametrize("noticed_by", ["a poll", "the closed connection"])
def test_a_restarted_engine_is_fenced(lab, dialect, noticed_by):
    port = free_port()
    engine = lab.engine(dialect=dialect, listen=port)
    daemon = lab.daemon([engine], poll_interval="50ms" if noticed_by == "a poll" else "2s", catch_up="off")
    assert daemon.sync("1").status == daemon.post(COMPLETIONS, GREEDY).status == 200
    engine.process.kill()
    engine = lab.engine(dialect=dialect, listen=port)
    client = daemon.send("POST", COMPLETIONS, GREEDY)
    daemon.await_states("fenced")
    assert engine.state["calls"] == [0]
    assert daemon.sync("1").status == 200 and version(receive(client)) == "1"


def test_an_engine_that_was_dead_during_a_sync_comes_back_fenced(lab):
    good, away = lab.engine(), lab.engine(faults="dead")
    daemon = lab.daemon([good, away], catch_up="off")
    assert results(daemon.sync("1")) == ["updated", "absent"]
    away.fault("")
    daemon.await_states("ready", "fenced")


@DIALECTS
def test_a_sync_around_us_is_observed_and_holds_nothing_back(lab, dialect):
    engine = lab.engine(dialect=dialect)
    daemon = lab.daemon([engine])
    engine.post("/update_weight_version", {"new_version": "step 4\r\nX-Evil: 1"})
    wait_for(lambda: daemon.status["replicas"][0]["version_observed"])
    reply = daemon.post(COMPLETIONS, GREEDY)
    assert version(reply).startswith("step 4") and "X-Evil" not in reply.headers
    assert daemon.traces(kind="request")[0]["version_observed"]


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_the_version_survives_the_daemon(lab, how):
    engines = lab.engines(2)
    daemon = lab.daemon(engines)
    assert daemon.sync("9").status == 200
    getattr(daemon.process, how)()
    daemon = lab.daemon(engines)
    assert daemon.states == ["ready"] * 2 and version(daemon.post(COMPLETIONS, GREEDY)) == "9"


def test_after_a_crash_in_a_transfer_the_engine_is_in_doubt(lab):
    engine = lab.engine(faults="reload_hangs:1")
    daemon = lab.daemon([engine])
    caller = daemon.send("POST", SYNC, sync_request("1"))
    wait_for(lambda: (daemon.status["sync"] or {}).get("phase") == "transfer")
    assert daemon.status["sync"]["awaiting"] == [engine.url]
    daemon.process.kill()
    caller.close()
    engine.fault("")
    daemon = lab.daemon([engine])
    assert daemon.states == ["fenced"]
    assert daemon.sync("1").status == daemon.post(COMPLETIONS, GREEDY).status == 200


@pytest.mark.parametrize(("how", "state", "after"), [("stop", "ready", "0"), ("kill", "fenced", "9")])
def test_fresh_engines_are_a_new_run_only_after_a_clean_stop(lab, how, state, after):
    port = free_port()
    engine = lab.engine(listen=port)
    daemon = lab.daemon([engine])
    assert daemon.sync("9").status == 200
    getattr(daemon.process, how)()
    engine.process.kill()
    daemon = lab.daemon([lab.engine(listen=port)])
    assert (daemon.states, daemon.status["version"]) == ([state], after)


def test_a_bad_request_is_named(lab):
    daemon = lab.daemon(lab.engines(1))
    cases = [
        (b"{", "byte offset 1"),
        ({"path": "/w"}, "field version"),
        ({"version": "a\r\nb", "path": "/w"}, "field version"),
        ({"version": "1"}, "field path"),
        (sync_request("1") | {"method": "pigeon"}, '"disk"'),
        (sync_request("1") | {"mode": "later"}, '"drain"'),
        (sync_request("1") | {"pth": "x"}, "pth"),
    ]
    for body, named in cases:
        reply = daemon.post(SYNC, body)
        assert reply.status == 400 and named in reply.error
    assert daemon.post(SYNC, sync_request("1"), {"Origin": "http://example.test"}).status == 403
    assert daemon.status["version"] == "0"


def test_a_replys_own_label_is_fresher_than_the_last_poll(lab):
    engine = lab.engine(dialect="sglang")
    daemon = lab.daemon([engine], poll_interval="1h")
    engine.post("/update_weight_version", {"new_version": "8"})
    assert version(daemon.post(SGLANG_GENERATE, body_for(SGLANG_GENERATE))) == "8"
    daemon.await_status(version="8")


def test_a_drain_behind_someone_elses_pause_is_aborted_at_once(lab):
    engine = lab.engine()
    daemon = lab.daemon([engine])
    engine.post("/pause?mode=keep")
    daemon.await_states("paused")
    client = daemon.send("POST", COMPLETIONS, GREEDY)
    daemon.await_status(queued=1)
    reply = daemon.sync("1")
    assert reply.json["outcome"] == "aborted" and "someone else paused it" in reply.error
    engine.post("/resume")
    assert version(receive(client)) == "0"


def test_a_version_name_that_is_used_again_does_not_revive_old_weights(lab):
    good, away = lab.engine(), lab.engine()
    daemon = lab.daemon([good, away], catch_up="off")
    assert daemon.sync("5").status == 200
    away.fault("dead")
    assert results(daemon.sync("6")) == results(daemon.sync("5", "/after a rollback")) == ["updated", "absent"]
    away.fault("")
    daemon.await_states("ready", "fenced")


def test_a_run_is_not_new_while_an_engine_that_held_its_version_is_away(lab):
    port, away = free_port(), lab.engine()
    restarted = lab.engine(listen=port)
    daemon = lab.daemon([restarted, away])
    assert daemon.sync("9").status == 200
    daemon.process.stop()
    restarted.process.kill()
    away.fault("dead")
    daemon = lab.daemon([lab.engine(listen=port), away], catch_up="off")
    away.fault("")
    daemon.await_states("fenced", "ready")


def test_the_choices_of_one_reply_never_mix_versions(lab):
    port = free_port()
    engine = lab.engine(listen=port, speed=1, slots=1)
    daemon = lab.daemon([engine], policy="fcfs", catch_up="off")
    assert daemon.sync("1").status == 200
    client = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, n=2), lasting(100))
    wait_for(lambda: engine.state["calls"] == [2])
    engine.process.kill()
    lab.engine(listen=port)
    daemon.await_states("fenced")
    assert daemon.sync("2").status == 200 and receive(client).json["error"]["code"] == "weights_lost"


def test_a_sync_that_could_not_be_journalled_goes_on_and_is_doubted_after_a_crash(lab):
    engine = lab.engine(dialect="sglang")
    daemon = lab.daemon([engine])
    occupy(daemon.state_dir / "state.json.new", Path.mkdir)
    assert daemon.sync("1").status == 200 and "state.json" in daemon.status["state_problem"]
    daemon.process.kill()
    (daemon.state_dir / "state.json.new").rmdir()
    daemon = lab.daemon([engine])
    assert daemon.states == ["fenced"] and daemon.sync("1").status == 200
    daemon.process.kill()
    assert lab.daemon([engine]).states == ["ready"]


def test_a_disk_that_hangs_aborts_the_sync_and_reopens_admission(lab):
    engine = lab.engine()
    daemon = lab.daemon([engine], sync_timeout="500ms")
    block_with_fifo(daemon.state_dir / "state.json.new")
    reply = daemon.sync("1")
    assert reply.json["outcome"] == "aborted" and "disk" in reply.error
    assert version(daemon.post(COMPLETIONS, GREEDY)) == "0" and engine.state["reloads"] == 0
    daemon.process.kill()
