"""Timings of polls that must not bring an engine with stale weights back into service."""

from harness import wait_for
from http_stub import forward
from scripted import ScriptedEngine


def test_a_poll_that_misses_the_label_does_not_let_a_reused_version_name_revive_old_weights(lab):
    behind, away = lab.engine(), ScriptedEngine(lab)
    failing, refused = [], []

    def reply_to(call):
        if call.target.startswith(tuple(failing)):
            refused.append(call.target)
            return 503, {}
        return forward(behind.address, call.method, call.target, call.body)

    away.reply_to = reply_to
    daemon = lab.daemon([lab.engine(), away], catch_up="off")
    assert daemon.sync("5").status == 200
    failing.append("/weight_info")
    wait_for(lambda: len(refused) >= 2, "a whole poll with no label")
    failing.append("/")
    daemon.await_states("ready", "dead")
    daemon.sync("6")
    daemon.sync("5", "/after a rollback")
    assert daemon.status["version"] == "5"
    failing.clear()
    assert wait_for(lambda: (states := daemon.states)[1] != "dead" and states) == ["ready", "fenced"]
