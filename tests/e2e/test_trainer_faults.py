"""Faults whose timing is narrow, in the midst of an update. Each is a kind that tests/faults has found."""

import contextlib
import os
import threading

import pytest
from collective import Trainer
from harness import PATIENCE, receive, wait_for
from outcomes import results, served
from scripted import Sglang, Vllm

KEEP = "/pause?mode=keep"
RELOAD = ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "/new"}})


def succeed(daemon, *calls):
    for call in calls:
        reply = daemon.post(*call) if isinstance(call, tuple) else daemon.post(call)
        assert reply.status == 200, (call, reply.body)


class Delay:
    """Keeps the engine's next call to `path` from taking effect until release()."""

    def __init__(self, engine, path):
        self.arrived, self.released = threading.Event(), threading.Event()
        self.release, route = self.released.set, engine.route

        def delayed(call):
            if call.path == path and not self.arrived.is_set():
                self.arrived.set()
                self.released.wait(PATIENCE)
            return route(call)

        engine.route = delayed


@contextlib.contextmanager
def stalled_disk(daemon):
    """Opening a FIFO blocks the thread that saves the state."""
    stall = daemon.state_dir / "state.json.new"

    def make_fifo():
        with contextlib.suppress(FileExistsError):
            os.mkfifo(stall)
            return True

    wait_for(make_fifo)
    yield
    stall.read_bytes()


def twins(lab, fabric):
    """Two ranks that step together. Their pauses are left to succeed alone, so that nothing waits."""
    pair = [Vllm(lab, fabric, dp=2, dp_rank=rank, moe=True) for rank in range(2)]
    for engine in pair:
        engine.step_together = lambda what: None
    return pair


def test_an_engine_that_joins_while_a_deep_sleep_is_journaled_keeps_its_weights(lab):
    first, late = Vllm(lab), Vllm(lab)
    daemon = lab.daemon([first])
    with stalled_disk(daemon):
        sleep = daemon.send("POST", "/sleep?level=2", {})
        daemon.await_states("updating")
        succeed(daemon, ("/workers", {"url": late.url}))
        daemon.await_states("updating", "ready")
    assert receive(sleep).status == 200
    succeed(daemon, "/wake_up")
    assert served(daemon) == {(late.url, "0", "initial")}


@pytest.mark.parametrize("call", [("/sleep?level=2", {}), RELOAD])
def test_a_deployment_that_lacks_a_rank_is_not_touched(lab, fabric, call):
    alone, rank = Vllm(lab, fabric), twins(lab, fabric)[0]
    daemon = lab.daemon([alone, rank])
    assert daemon.get("/get_world_size").json == {"world_size": 1}
    succeed(daemon, call)
    assert rank.words == ["initial"] and alone.words != ["initial"]
    daemon.await_log("a rank of its deployment is missing")


def test_a_rank_that_refused_a_deep_sleep_is_fenced_with_the_one_that_slept(lab, fabric):
    pair = twins(lab, fabric)
    daemon = lab.daemon(pair)
    pair[0].refusals["/sleep"] = 401
    assert daemon.post("/sleep?level=2").status == 401
    succeed(daemon, "/wake_up")
    daemon.await_states("fenced", "fenced")


def test_ranks_that_failed_to_say_that_they_step_together_are_asked_again(lab, fabric):
    pair = twins(lab, fabric)
    for engine in pair:
        engine.refusals["/server_info"] = 500
    daemon = lab.daemon(pair)
    for engine in pair:
        engine.refusals.clear()
    pair[0].faults["/collective_rpc"] = "fail"
    assert daemon.post(*RELOAD).status == 502
    daemon.await_states("fenced", "fenced")


def test_a_label_does_not_hide_a_restart_that_came_while_another_engine_was_slow(lab):
    slow, restarts = Vllm(lab), Vllm(lab)
    daemon = lab.daemon([slow, restarts])
    succeed(daemon, KEEP, RELOAD)
    reading, answered = Delay(slow, "/weight_info"), threading.Event()

    def answer_and_restart(_):
        del restarts.on_weight_info
        label = restarts.label
        restarts.restart()
        answered.set()
        return {"weight_version": label}

    restarts.on_weight_info = answer_and_restart
    naming = daemon.send("POST", "/update_weight_version", {"new_version": "named"})
    assert answered.wait(PATIENCE)
    held = daemon.status["trainer"]["seconds"]
    wait_for(lambda: daemon.status["trainer"]["seconds"] > held + 0.1)
    reading.release()
    assert receive(naming).status == 200
    succeed(daemon, "/resume")
    assert served(daemon) == {(slow.url, "named", "/new")} and restarts.label == "default"


def test_a_refused_update_gives_no_old_label_to_an_engine_that_may_have_restarted(lab):
    engine = Vllm(lab)
    daemon = lab.daemon([engine], catch_up="off")
    succeed(daemon, RELOAD)
    engine.refusals["/collective_rpc"] = 401
    with stalled_disk(daemon):
        update = daemon.send("POST", *RELOAD)
        daemon.await_states("updating")
        engine.restart()
        held = daemon.status["trainer"]["seconds"]
        wait_for(lambda: daemon.status["trainer"]["seconds"] > held + 1)
    assert receive(update).status == 401
    assert daemon.states == ["fenced"] and engine.label != "1"


@pytest.mark.parametrize("later_pauses", [0, 1])
def test_a_pause_that_takes_effect_after_the_resume_is_ended(lab, later_pauses):
    engine = Vllm(lab)
    daemon = lab.daemon([engine])
    engine.faults["/pause"] = "drop"
    assert daemon.post(KEEP).status == 502
    succeed(daemon, "/resume", *[KEEP, "/resume"] * later_pauses)
    engine.paused = True
    wait_for(lambda: not engine.paused)
    daemon.await_states("ready")


def test_an_engine_that_seems_dead_at_the_wake_is_woken_all_the_same(lab):
    engines = [Sglang(lab), Sglang(lab)]
    for engine in engines:
        engine.pages |= {"/release_memory_occupation": {}, "/resume_memory_occupation": {}}
    daemon = lab.daemon(engines)
    succeed(daemon, "/release_memory_occupation")
    engines[1].refusals["/model_info"] = 503
    wait_for(lambda: daemon.states[1] == "dead")
    succeed(daemon, "/resume_memory_occupation")
    wait_for(lambda: engines[1].sent("/resume_memory_occupation"))


def test_an_engine_that_drops_out_of_a_sync_is_not_labelled_when_another_group_goes_on(lab, fabric):
    goes_on, refuses, drops_out = Vllm(lab, fabric), Sglang(lab, fabric), Sglang(lab, fabric)
    daemon = lab.daemon([goes_on, refuses, drops_out])
    refuses.refusals["/begin_weight_update"] = 422
    trainer, start = Trainer(daemon, fabric), Delay(drops_out, "/begin_weight_update")

    def answer_last(event):
        if event["event"] == "group_failed":
            wait_for(lambda: goes_on.updating)
            daemon.await_status(admission="closed")
            start.release()

    trainer.on_event = answer_last
    assert results(trainer.sync(1)) == ["updated", "untouched", "untouched"]
    assert drops_out.label == "default"
