"""Faults that other routers have had, where no other test covers them. docs/faults.md lists them all."""

import re
import select

import pytest
from collective import SYNC, Fabric
from harness import COMPLETIONS, PATIENCE, ROOT, body_for, receive, wait_for
from http_stub import SAMPLE
from scripted import ScriptedEngine, Vllm

BODY = body_for(COMPLETIONS)


def test_admission_reopens_only_when_every_engine_has_acknowledged_its_resume(lab):
    fabric = Fabric(lab)
    quick, slow = Vllm(lab, fabric), Vllm(lab, fabric)
    daemon = lab.daemon([quick, slow])
    slow.faults["/resume"] = "hang"
    sync = daemon.send("POST", SYNC, {"version": 1, "path": "/w"})
    wait_for(lambda: "/resume" in quick.calls and daemon.status["sync"]["awaiting"] == [slow.url])
    client = daemon.send("POST", COMPLETIONS, BODY)
    daemon.await_status(queued=1, in_flight=0, admission="closed")
    slow.released.set()
    assert receive(sync).status == 200 and receive(client).json["choices"][0]["text"] == "/w"


def test_polls_never_reset_the_count_of_requests_in_flight(lab):
    metrics = b'vllm:num_requests_running{engine="0"} 0\n'
    engine = ScriptedEngine(lab, "vllm", {"/metrics": metrics})
    daemon = lab.daemon([engine])
    client, call = daemon.send("POST", COMPLETIONS, BODY), engine.next_call()
    polls = len(engine.received)
    wait_for(lambda: len(engine.received) > polls + 10)
    assert [(replica["running"], replica["in_flight"]) for replica in daemon.status["replicas"]] == [(0, 1)]
    call.reply(SAMPLE)
    assert receive(client).status == 200


def test_we_close_an_idle_engine_connection_first_and_keep_a_clients_open(lab):
    engine = ScriptedEngine(lab)
    daemon = lab.daemon([engine], poll_interval="1h")
    client, call = daemon.send("POST", COMPLETIONS, BODY), engine.next_call()
    upstream = call.socket.dup()
    call.reply(SAMPLE)
    client.getresponse().read()
    with upstream:
        assert select.select([upstream], [], [], PATIENCE)[0] and upstream.recv(1) == b""
    assert not select.select([client.sock], [], [], 0)[0]
    client.request("GET", "/health")
    assert receive(client).status == 200


def test_no_timeout_applies_to_a_generation_or_to_its_wait_for_a_sync(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], hold_timeout="50ms", sync_timeout="5s", read_timeout="500ms", idle_timeout="500ms")
    running = daemon.send("POST", COMPLETIONS, BODY)
    daemon.await_status(in_flight=1)
    sync = daemon.send("POST", SYNC, {"version": 1, "path": "/w"})
    daemon.await_status(admission="closed")
    held = daemon.send("POST", COMPLETIONS, BODY)
    wait_for(lambda: daemon.status["sync"]["seconds"] > 1)
    engine.fault("")
    assert [receive(connection).status for connection in (running, sync, held)] == [200] * 3


@pytest.mark.plain_only
def test_every_test_that_the_list_of_faults_names_exists():
    sources = "".join(path.read_text() for path in [*ROOT.glob("tests/e2e/test_*.py"), *ROOT.glob("tests/unit/*.c")])
    rows = re.findall(r"^\| \d+ \|.*`(\w+)` \|$", (ROOT / "docs/faults.md").read_text(), re.M)
    assert (
        len(rows) == 29
        and [name for name in rows if f"def test_{name}" not in sources and f"TEST({name}" not in sources] == []
    )
