"""What a stop or a crash of the daemon leaves behind."""

import pytest
from harness import COMPLETIONS, body_for
from outcomes import weights
from own_updates import KEEP, RELOAD, succeed
from scripted import Vllm


def test_a_stop_waits_for_the_end_of_a_trainers_update(lab):
    engines = [Vllm(lab), Vllm(lab)]
    daemon = lab.daemon(engines)
    succeed(daemon, KEEP, ("/collective_rpc", RELOAD))
    daemon.process.popen.terminate()
    daemon.await_log("the stop also waits")
    assert daemon.post(COMPLETIONS, body_for(COMPLETIONS)).status == 503
    succeed(daemon, "/resume")
    assert daemon.process.wait() == 0 and not any(engine.paused for engine in engines)
    assert weights(lab.daemon(engines)) == {("1", "/new")}


@pytest.mark.parametrize("limit", ["shutdown_timeout", "sync_timeout"])
def test_a_stop_gives_up_on_a_trainer_and_says_what_it_leaves(lab, limit):
    engine = Vllm(lab)
    daemon = lab.daemon([engine], **{limit: "1s"})
    succeed(daemon, KEEP, ("/collective_rpc", RELOAD))
    daemon.process.popen.terminate()
    assert daemon.process.wait() == 0 and "its engines are fenced" in daemon.process.log
    lab.daemon([engine]).await_states("fenced")


def test_wave_numbers_are_not_used_twice_after_a_crash(lab):
    engine, numbers = lab.engine(), []
    for crashes in (True, True, False, True):
        daemon = lab.daemon([engine])
        assert daemon.post(COMPLETIONS, body_for(COMPLETIONS)).status == 200
        numbers.append(int(daemon.traces(kind="request")[-1]["wave"]))
        daemon.process.kill() if crashes else daemon.process.stop()
    assert numbers[0] == 1 and numbers == sorted(set(numbers)) and numbers[3] == numbers[2] + 1
