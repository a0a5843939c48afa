"""An engine that is removed stays in the fleet while an admin call to it is out, and can be added again at any time."""

import time

import pytest
from harness import receive, wait_for
from scripted import Vllm

POLL_SECONDS = 0.05


def operate(daemon, action, engine):
    assert daemon.post("/tailgate/v1/replicas", {"action": action, "url": engine.url}).status == 200


def hold(engine, path):
    """Waits for the next call to `path`, and leaves it unanswered. Later ones are answered as usual."""
    call = wait_for(lambda: engine.unanswered and engine.unanswered.pop(), f"a call to {path}")
    del engine.pages[path]
    return call


@pytest.mark.parametrize("path", ["/pause", "/resume", "/reset_prefix_cache", "/wake_up"])
def test_an_engine_removed_during_a_trainers_call_leaves_after_it_and_can_come_back(lab, path):
    engine = Vllm(lab)
    daemon = lab.daemon([engine], poll_interval=f"{POLL_SECONDS}s")
    if path != "/pause":
        assert daemon.post("/pause").status == 200
    engine.pages[path] = None
    connection = daemon.send("POST", path, {})
    call = hold(engine, path)
    operate(daemon, "remove", engine)
    time.sleep(6 * POLL_SECONDS)  # An engine that nothing holds leaves at its next poll.
    assert len(daemon.states) == 1

    engine.paused = path != "/resume"
    call.reply({"success": True})
    assert receive(connection).status == 200
    if path != "/resume":
        daemon.post("/resume")
    daemon.await_states()
    engine.paused = False
    operate(daemon, "add", engine)
    daemon.await_states("ready")


def test_an_engine_is_added_again_while_the_poll_that_follows_a_resume_is_out(lab):
    engine = Vllm(lab)
    daemon = lab.daemon([engine], poll_interval=f"{POLL_SECONDS}s")
    assert daemon.post("/pause").status == 200
    engine.pages["/resume"] = None
    connection = daemon.send("POST", "/resume", {})
    resume = hold(engine, "/resume")
    operate(daemon, "remove", engine)
    time.sleep(6 * POLL_SECONDS)

    engine.paused, engine.pages["/is_paused"] = False, None
    resume.reply({})
    poll = hold(engine, "/is_paused")
    operate(daemon, "add", engine)
    poll.reply({"is_paused": False})
    assert receive(connection).status == 200
    daemon.await_states("ready")
