"""Timings of polls that must not bring an engine with stale weights back into service."""

from harness import receive, wait_for
from scripted import ScriptedEngine


def test_a_poll_that_misses_the_label_does_not_let_a_reused_version_name_revive_old_weights(lab):
    behind, away = lab.engine(), ScriptedEngine(lab)
    failing, refused = [], []

    def answer(method, call):
        if call.target.startswith(tuple(failing)):
            refused.append(call.target)
            return call.reply(status=503)
        reply = receive(behind.send(method, call.target, call.body or None))
        return call.reply(reply.body, reply.status)

    away.answer = answer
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
