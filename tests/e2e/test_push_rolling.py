"""Rolling pushes over the stand-in NCCL, pushes in the background, and catching engines up afterwards."""

import json
import logging
import os
import re
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import COMPLETIONS, TAILGATE, body_for, receive, wait_for
from ports import free_port
from pushing import SENDER_TOOLS, Receiver, environment, hashes, hashes_of, model, save, use_environment

from tailgate import Sender, SyncFailed, TailgateError

pytestmark = pytest.mark.threads

KINDS = pytest.mark.parametrize("kind", ["vllm", "sglang"])


def begin_push(lab, daemon, version, *flags, **settings):
    folder = lab.folder / f"checkpoint-{version}"
    if not folder.exists():
        save(folder, model(seed=version))
    return lab.spawn([TAILGATE, "push", folder, "--version", version, *flags], environment(daemon, **settings))


def roll(lab, daemon, version, **settings):
    return begin_push(lab, daemon, version, "--mode", "rolling", **settings)


def outcome(pusher):
    reply = json.loads(pusher.first_line())
    assert pusher.wait() == (reply["outcome"] != "committed") and "Sanitizer" not in pusher.log
    return reply["outcome"], [replica["result"] for replica in reply["replicas"]]


def hold_a_request(daemon, engines):
    """It cannot be cut, and stays on its engine until that one's fault is lifted. Returns it and that engine."""
    for engine in engines:
        engine.behind.fault("stall")
    held = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, max_tokens=20, presence_penalty=1))
    daemon.await_status(in_flight=1)
    busy = engines[[replica["in_flight"] for replica in daemon.status["replicas"]].index(1)]
    for engine in engines:
        engine.behind.fault("stall" if engine is busy else "")
    return held, busy


def version_of(reply):
    assert reply.status == 200, reply.body
    return reply.headers["X-Tailgate-Version"]


def version_served(daemon):
    return version_of(daemon.post(COMPLETIONS, body_for(COMPLETIONS, max_tokens=5)))


def joins(engine):
    return sum(entry.startswith("init") for entry in engine.log)


@pytest.fixture
def sender_for(monkeypatch):
    senders = []

    def make(daemon, **settings):
        use_environment(monkeypatch, daemon)
        senders.append(Sender(**settings))
        return senders[-1]

    yield make
    for sender in senders:
        sender.close()


def tensors(seed):
    import torch

    return {f"layers.{layer}.weight": torch.full([64, 128], layer + seed / 8) for layer in range(12)}


@KINDS
def test_free_engines_serve_the_new_weights_while_an_earlier_request_ends_on_the_old(lab, kind):
    engines = [Receiver(lab, kind, size) for size in (2, 1, 2)]
    daemon = lab.daemon(engines)
    held, busy = hold_a_request(daemon, engines)
    pusher = roll(lab, daemon, 1)
    daemon.await_status(version="1")
    assert version_served(daemon) == "1" and busy.log == []
    busy.behind.fault("")
    assert version_of(receive(held)) == "0"
    assert outcome(pusher) == ("committed", ["updated"] * 3)
    assert all(engine.holds(hashes(model(seed=1))) and engine.log[-1] == "leave" for engine in engines)
    init = busy.get("/init").json
    assert (init["rank_offset"], init["world_size"]) == (1, 1 + busy.size)
    (record,) = daemon.traces(kind="sync")
    assert (record["method"], record["mode"]) == ("nccl", "rolling") and record["replica_seconds"] > 0


def test_each_kind_has_rounds_of_its_own_and_colocated_engines_read_files(lab):
    engines = [Receiver(lab, "vllm", 2), Receiver(lab, "sglang"), Receiver(lab, "vllm"), Receiver(lab, "vllm")]
    daemon = lab.daemon(engines)
    pusher = roll(lab, daemon, 1, update_transport="auto", colocated=engines[3].url)
    assert outcome(pusher) == ("committed", ["updated"] * 4) and joins(engines[3]) == 0
    assert all(engine.holds(hashes(model(seed=1))) for engine in engines)
    assert [engine.get("/init").json["world_size"] for engine in engines[:3]] == [4, 2, 4]
    assert outcome(roll(lab, daemon, 1)) == ("committed", ["current"] * 4)


@pytest.mark.parametrize(
    ("kind", "fault", "place"),
    [("vllm", "die", "bucket 1"), ("vllm", "die", "join"), ("sglang", "die", "bucket 0"), ("vllm", "hang", "bucket 1")],
)
@pytest.mark.parametrize("broken", [0, 1])
def test_an_engine_that_fails_costs_only_its_own_group(lab, kind, fault, place, broken):
    engines = [Receiver(lab, kind, **({"fault": fault, "fault_at": place} if n == broken else {})) for n in range(3)]
    daemon = lab.daemon(engines, sync_timeout="3s" if fault == "hang" else "1m")
    result, replicas = outcome(roll(lab, daemon, 1, rolling_groups="engine"))
    assert result == "partially_committed" and replicas.count("updated") == 2 and replicas[broken] != "updated"
    assert all(engine.holds(hashes(model(seed=1))) for n, engine in enumerate(engines) if n != broken)
    assert version_served(daemon) == "1" and daemon.states[broken] in ("fenced", "dead")


def test_weights_that_fail_in_two_rounds_are_kept_from_the_rest(lab):
    engines = [Receiver(lab, "vllm", fault="miscount", fault_at="bucket 1") for _ in range(4)]
    daemon = lab.daemon(engines)
    result = outcome(roll(lab, daemon, 1, rolling_groups="engine"))
    assert result == ("failed_needs_restart", ["failed", "failed", "untouched", "untouched"])
    assert version_served(daemon) == "0" and engines[2].log == engines[3].log == []


def test_groups_that_cannot_form_touch_nothing(lab):
    daemon = lab.daemon([Receiver(lab, "vllm") for _ in range(3)])
    pusher = roll(lab, daemon, 1, rolling_groups="engine", machine={"nccl_version": 23007})
    assert outcome(pusher) == ("aborted", ["untouched"] * 3) and "Mismatched NCCL version" in pusher.log
    daemon.await_states("ready", "ready", "ready")
    assert version_served(daemon) == "0"


@pytest.mark.parametrize("how", ["killed", "overwritten"])
def test_an_earlier_request_still_ends_on_its_weights_when_the_rest_cannot_be_sent(lab, how):
    engines = [Receiver(lab, "vllm") for _ in range(2)]
    daemon = lab.daemon(engines, sync_timeout="3s")
    held, busy = hold_a_request(daemon, engines)
    pusher = roll(lab, daemon, 1)
    daemon.await_status(version="1")
    if how == "killed":
        pusher.kill()
    else:
        with next((lab.folder / "checkpoint-1").iterdir()).open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(b"the next")
    busy.behind.fault("")
    assert version_of(receive(held)) == "0"
    (record,) = wait_for(lambda: daemon.traces(kind="sync"), "the sync's end")
    assert record["outcome"] == "partially_committed" and daemon.states[engines.index(busy)] == "fenced"
    assert ("named no group" if how == "killed" else "it was written to") in record["error"]
    assert version_served(daemon) == "1" and pusher.wait() != 0


def test_a_push_that_is_cancelled_before_any_round_changes_nothing(lab):
    engines = [Receiver(lab, "vllm")]
    daemon = lab.daemon(engines)
    held, busy = hold_a_request(daemon, engines)
    pusher = roll(lab, daemon, 1)
    daemon.await_status(admission="closed")
    pusher.popen.send_signal(signal.SIGINT)
    assert outcome(pusher) == ("aborted", ["untouched"]) and busy.log == []
    busy.behind.fault("")
    assert version_of(receive(held)) == version_served(daemon) == "0"


def test_a_trainer_in_c_gets_its_tensors_back_before_the_first_round(lab):
    engines = [Receiver(lab, "vllm"), Receiver(lab, "sglang")]
    daemon = lab.daemon(engines)
    held, busy = hold_a_request(daemon, engines)
    command = [SENDER_TOOLS / "push_tensors", save(lab.folder / "a", model()), 1, "rolling"]
    pusher = lab.spawn(command, environment(daemon))
    assert pusher.first_line() == "under way" and version_served(daemon) == "1"
    busy.behind.fault("")
    assert outcome(pusher)[0] == "committed" and version_of(receive(held)) == "0"
    assert all(engine.holds(hashes(model())) for engine in engines)


def test_the_trainer_goes_on_and_its_next_version_waits_for_this_one(lab, sender_for):
    engines = [Receiver(lab, "vllm") for _ in range(2)]
    daemon = lab.daemon(engines)
    sender, weights = sender_for(daemon), tensors(1)
    held, busy = hold_a_request(daemon, engines)
    first = sender.start(weights, 1)
    for tensor in weights.values():
        tensor += 1 / 8
    assert version_served(daemon) == "1" and not first.done()
    with pytest.raises(TimeoutError):
        first.result(timeout=0.1)
    busy.behind.fault("")
    assert first.result()["outcome"] == "committed" and version_of(receive(held)) == "0"
    assert all(engine.holds(hashes_of(tensors(1).items())) for engine in engines)

    held, busy = hold_a_request(daemon, engines)
    second = sender.start(iter(weights.items()), 2)
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(sender.start, tensors(3), 3)
        assert version_served(daemon) == "2" and not third.done()
        busy.behind.fault("")
        assert [push.result()["version"] for push in (second, third.result())] == ["2", "3"]
    assert version_of(receive(held)) == "1" and all(engine.holds(hashes_of(tensors(3).items())) for engine in engines)


def test_a_failure_in_the_background_is_raised_by_its_handle_or_else_logged(lab, sender_for, caplog):
    engines = [Receiver(lab, "vllm")]
    daemon = lab.daemon(engines)
    sender = sender_for(daemon)
    held, busy = hold_a_request(daemon, engines)
    sender.start(tensors(1), 1).cancel()
    pending = sender.start(tensors(2), 2, mode="drain")
    pending.cancel()
    with pytest.raises(SyncFailed, match="aborted: the push was cancelled"):
        pending.result()
    sender.close()
    assert [(record.levelno, record.args[0]) for record in caplog.records] == [(logging.ERROR, 1)]
    busy.behind.fault("")
    assert version_of(receive(held)) == "0"


@pytest.mark.parametrize("given", [dict, lambda weights: iter(weights.items())])
def test_a_snapshot_past_its_limit_is_refused_before_any_engine_is_touched(lab, sender_for, given):
    engine = Receiver(lab, "vllm")
    sender = sender_for(lab.daemon([engine]), snapshot_limit="256KiB")
    with pytest.raises(TailgateError, match=r"TAILGATE_SNAPSHOT_LIMIT allows 0\.2 MiB") as refusal:
        sender.start(given(tensors(1)), 1)
    assert not isinstance(refusal.value, SyncFailed) and engine.log == []
    assert sender.push(given(tensors(1)), 1)["outcome"] == "committed"


def test_a_snapshot_may_by_default_take_half_of_what_the_process_is_limited_to(lab, sender_for):
    """A limit on the address space stands in for a container's, since a test cannot make a cgroup."""
    import torch

    sender, mebibyte = sender_for(lab.daemon([Receiver(lab, "vllm")])), torch.zeros(2**18)
    limit_mib = (int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() >> 20) + 512
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (limit_mib << 20, usual[1]))
    try:
        with pytest.raises(TailgateError, match="TAILGATE_SNAPSHOT_LIMIT allows") as refusal:
            sender.start({f"layers.{layer}.weight": mebibyte for layer in range(limit_mib)}, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    assert float(re.search(r"allows (\S+) MiB", str(refusal.value))[1]) <= limit_mib / 2


@KINDS
def test_a_group_for_each_engine_is_kept_until_a_push_needs_all_in_one(lab, sender_for, kind):
    engines = [Receiver(lab, kind) for _ in range(2)]
    daemon = lab.daemon(engines)
    sender = sender_for(daemon, rolling_groups="engine")
    for version, (mode, formed) in enumerate([("rolling", 1), ("rolling", 1), ("drain", 2), ("rolling", 3)], 1):
        sender.push(tensors(version), version, mode=mode)
        assert all(engine.holds(hashes_of(tensors(version).items())) for engine in engines)
        assert [(joins(engine), engine.log.count("leave")) for engine in engines] == [(formed, formed - 1)] * 2
    sender.close()
    assert [engine.log.count("leave") for engine in engines] == [3, 3]


@pytest.mark.parametrize(("kind", "mode"), [("vllm", "drain"), ("sglang", "rolling")])
def test_a_restarted_engine_and_a_new_one_are_caught_up_while_the_others_serve(lab, sender_for, kind, mode):
    engines = [Receiver(lab, kind, 2), Receiver(lab, kind)]
    daemon = lab.daemon(engines)
    sender, weights = sender_for(daemon, snapshots="always"), tensors(1)
    sender.push(weights, 1, mode=mode)
    weights["layers.0.weight"] += 1
    held, busy = hold_a_request(daemon, engines)
    log, (other,) = busy.log, [engine for engine in engines if engine is not busy]
    other.restart()
    wait_for(lambda: len(daemon.traces(kind="sync")) == 2, "the catch-up")
    engines.append(Receiver(lab, "vllm", 3))
    assert daemon.post("/tailgate/v1/replicas", {"action": "add", "url": engines[2].url}).status == 200
    records = wait_for(lambda: len(found := daemon.traces(kind="sync")) == 3 and found, "the second catch-up")
    assert [(r["mode"], r["method"], r["outcome"], r["closed_seconds"]) for r in records[1:]] == [
        ("catch_up", "nccl", "committed", 0)
    ] * 2
    assert busy.log == log and all(engine.holds(hashes_of(tensors(1).items())) for engine in engines)
    busy.behind.fault("")
    assert version_of(receive(held)) == "1" and sender.push(tensors(2), 2, mode=mode)["outcome"] == "committed"


def test_the_command_stays_through_a_restart_of_the_daemon_until_another_version_comes(lab):
    engines = [Receiver(lab, "vllm") for _ in range(2)]
    daemon = lab.daemon(engines, listen=free_port())
    pusher = begin_push(lab, daemon, 1, "--stay", "on")
    assert json.loads(pusher.first_line())["outcome"] == "committed"
    wait_for(lambda: "staying" in pusher.log)
    daemon.process.stop()
    engines[1].restart()
    daemon = lab.daemon(engines, listen=daemon.address[1])
    wait_for(lambda: engines[1].log and daemon.states == ["ready", "ready"], "the catch-up")
    assert engines[1].holds(hashes(model(seed=1)))
    assert outcome(roll(lab, daemon, 2))[0] == "committed" and pusher.wait() == 0


def test_a_push_that_repeats_a_version_and_so_sends_nothing_catches_nothing_up(lab, sender_for):
    engines = [Receiver(lab, "vllm") for _ in range(2)]
    daemon = lab.daemon(engines)
    sender_for(daemon).push(tensors(2), 1)
    pusher = begin_push(lab, daemon, 1, "--stay", "on")
    assert {replica["result"] for replica in json.loads(pusher.first_line())["replicas"]} == {"current"}
    assert pusher.wait() == 0 and "staying" not in pusher.log


def test_a_checkpoint_that_has_been_written_to_catches_nothing_up(lab):
    engines = [Receiver(lab, "vllm") for _ in range(2)]
    daemon = lab.daemon(engines)
    pusher = begin_push(lab, daemon, 1, "--stay", "on")
    pusher.first_line()
    file = next((lab.folder / "checkpoint-1").iterdir())
    file.write_bytes(file.read_bytes()[:-8] + b"the next")
    engines[1].restart()
    assert pusher.wait() == 0 and joins(engines[1]) == 0
    daemon.await_states("ready", "fenced")


def test_a_standby_is_refused_unless_it_has_the_fleets_weights(lab):
    daemon = lab.daemon([lab.engine()])
    offer = {"version": 1, "method": "nccl", "mode": "rolling", "events": True, "transfer_id": "t"}
    offer |= {"tensors": [{"name": "w", "dtype": "bfloat16", "shape": [8]}]}
    assert "not the fleet's" in daemon.post("/tailgate/v1/sync/standby", offer).error
    assert daemon.sync(1).status == 200
    assert "with a transfer_id" in daemon.post("/tailgate/v1/sync/standby", offer | {"transfer_id": None}).error
    assert "no sync" in daemon.post("/tailgate/v1/sync/round", {"version": 1, "transfer_id": "t", "round": 1}).error
    stream = daemon.send("POST", "/tailgate/v1/sync/standby", offer).getresponse()
    assert json.loads(stream.readline()) == {"event": "standing_by"}
    relabelled = {"method": "reload_weights", "kwargs": {"weights_path": "/other"}}
    for route, body in (
        ("/pause", {}),
        ("/collective_rpc", relabelled),
        ("/update_weight_version", {"new_version": "1"}),
    ):
        assert daemon.post(route, body).status == 200
    assert daemon.post("/resume").status == 200 and daemon.status["version"] == "1"
    assert json.loads(stream.read().splitlines()[-1]) == {"event": "done"}
    assert daemon.post("/tailgate/v1/sync/standby", offer).status == 409
