"""A real engine whose core hangs, while the process that serves its HTTP goes on answering."""

import os
import signal
from pathlib import Path

import pytest
from harness import SGLANG_GENERATE, VLLM_GENERATE, body_for, receive, wait_for
from servers import ADMIN_KEY, RealEngine

pytestmark = pytest.mark.thorough


def signal_children(engine, number):
    """Its schedulers and workers are in its process group."""
    leader = engine.process.popen.pid
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if (pid := int(stat.parent.name)) != leader and os.getpgid(pid) == leader:
                os.kill(pid, number)
        except ProcessLookupError:
            continue


def test_a_frozen_core_loses_its_work_and_a_long_generation_does_not(lab, release, checkpoints):
    good, bad = engines = [RealEngine(lab, release, checkpoints[0]) for _ in range(2)]
    route = VLLM_GENERATE if good.kind == "vllm" else SGLANG_GENERATE
    settings = {"engine_timeout": "8s", "probe_timeout": "2s", "poll_interval": "300ms", "engine_token": ADMIN_KEY}
    daemon = lab.daemon([engine.await_start() for engine in engines], policy="least_in_flight", **settings)

    def begin(tokens):
        return [daemon.send("POST", route, body_for(route, [40 + i], tokens, ignore_eos=True)) for i in range(4)]

    def served_by(clients):
        replies = [receive(client) for client in clients]
        assert {reply.status for reply in replies} == {200}, [reply.body for reply in replies]
        return {reply.headers["X-Tailgate-Replica"] for reply in replies}

    assert served_by(begin(1500)) == {good.url, bad.url}
    assert "stalled" not in daemon.process.log

    clients = begin(300)
    wait_for(lambda: [replica["in_flight"] for replica in daemon.status["replicas"]] == [2, 2])
    signal_children(bad, signal.SIGSTOP)
    assert served_by(clients) == {good.url}
    assert daemon.states == ["ready", "stalled"], daemon.status
    signal_children(bad, signal.SIGCONT)
    daemon.await_states("ready", "ready")
    wait_for(lambda: bad.url in served_by(begin(20)))
