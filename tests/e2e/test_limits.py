"""Descriptors, memory, slow senders, and who may reach the daemon."""

import json
import resource
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import COMPLETIONS, TAILGATE, body_for, clean_environment, receive, run, wait_for
from http_stub import SAMPLE, chunk
from scripted import ScriptedEngine

BODY = body_for(COMPLETIONS)
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\n"


def with_descriptors(soft, hard):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))}


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def test_with_more_clients_than_descriptors_admin_calls_get_through_and_every_client_is_served(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], popen=with_descriptors(64, 256), policy="fcfs")
    daemon.await_log("256 descriptors")
    clients = [daemon.send("POST", COMPLETIONS, BODY) for _ in range(400)]
    wait_for(lambda: daemon.status["in_flight"] and "wait, unread, for descriptors" in daemon.process.log)
    assert daemon.status["queued"] < 256 and daemon.states in (["ready"], ["busy"])
    assert daemon.post("/tailgate/v1/sync/plan", {"version": 1}).json["engines"][0]["via"] == "disk"
    with daemon.connect() as late:  # it is parked before it speaks
        since = daemon.status["uptime_seconds"]
        wait_for(lambda: daemon.status["uptime_seconds"] > since + 0.5)
        late.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert late.recv(12) == b"HTTP/1.1 200"
    engine.fault("")
    assert [receive(client).status for client in clients] == [200] * 400
    daemon.await_status(queued=0, in_flight=0)


def test_it_survives_when_accept_itself_fails(lab):
    daemon = lab.daemon([lab.engine()])
    pid = daemon.process.popen.pid
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    client = daemon.send("POST", COMPLETIONS, BODY)
    daemon.await_log("cannot accept connections for now")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
    assert receive(client).status == 200


@pytest.mark.parametrize(("size", "chunked"), [(1000, False), (300_000, False), (300_000, True), (3_000_000, False)])
def test_senders_beyond_the_memory_budget_wait_and_admin_calls_do_not(lab, size, chunked):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], max_memory="512KiB" if size < 2000 else "2MiB")
    data, count = json.dumps(BODY | {"user": "x" * size}).encode(), 200 if size < 2000 else 24
    framed = b"Transfer-Encoding: chunked\r\n\r\n" + chunk(data) + chunk(b"")

    def send(_):
        with daemon.connect() as connection:
            rest = framed if chunked else b"Content-Length: %d\r\n\r\n%s" % (len(data), data)
            connection.sendall(HEAD + b"Connection: close\r\n" + rest)
            return read_to_end(connection).split()[1]

    with ThreadPoolExecutor(count) as pool:
        statuses = pool.map(send, range(count))
        try:
            wait_for(lambda: "wait, unread, for memory" in daemon.process.log and daemon.status["in_flight"])
            held = daemon.status["queued"] + daemon.status["in_flight"]
            assert held <= (512 * 1024 // 4000 if size < 2000 else 2 * 2**20 // size + 1)
        finally:
            engine.fault("")
        assert list(statuses) == [b"200"] * count


def test_a_generation_with_an_absolute_target_waits_for_a_descriptor_like_any_other(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], popen=with_descriptors(64, 128), policy="fcfs")
    target = f"http://{'long-name.' * 12}invalid{COMPLETIONS}"
    clients = [daemon.send("POST", target, BODY) for _ in range(200)]
    daemon.await_log("wait, unread, for descriptors")
    assert daemon.status["queued"] + daemon.status["in_flight"] < 80
    engine.fault("")
    assert [receive(client).status for client in clients] == [200] * 200


@pytest.mark.parametrize("sent", [HEAD, HEAD + b"Content-Length: 100\r\n\r\n{"])
def test_a_sender_that_stops_is_told_so(lab, sent):
    with lab.daemon([], read_timeout="100ms").connect() as connection:
        connection.sendall(sent)
        answer = read_to_end(connection)
    assert answer.startswith(b"HTTP/1.1 408") and b"TAILGATE_READ_TIMEOUT" in answer


def test_a_sender_that_trickles_is_too(lab):
    with lab.daemon([], read_timeout="300ms").connect() as connection:
        connection.sendall(HEAD + b"Content-Length: 100000\r\n\r\n")
        wait_for(lambda: select.select([connection], [], [], 0)[0] or not connection.send(b" "))
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_an_idle_connection_is_closed_and_one_that_awaits_its_reply_is_not(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], read_timeout="300ms", idle_timeout="1s")
    waiting = daemon.send("POST", COMPLETIONS, BODY)
    with daemon.connect() as idle:
        assert read_to_end(idle) == b""
    engine.fault("")
    assert receive(waiting).status == 200


@pytest.mark.parametrize(
    "lengths",
    [
        b"Content-Length: 2\r\nContent-Length: 3",
        b"Content-Length: 2, 3",
        b"Content-Length: 2\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: chunked\r\nContent-Length: 2",
        b"Transfer-Encoding: chunked\r\nTransfer-Encoding: identity",
    ],
)
def test_conflicting_lengths_are_refused_and_end_the_connection(lab, lengths):
    with lab.daemon([]).connect() as connection:
        connection.sendall(HEAD + lengths + b"\r\n\r\n" + chunk(b"{}") + chunk(b"") + b"GET /health HTTP/1.1\r\n\r\n")
        answer = read_to_end(connection)
    assert answer.startswith(b"HTTP/1.1 400") and b"bad_http" in answer and answer.count(b"HTTP/1.1") == 1


def test_listening_beyond_loopback_takes_a_token_or_an_explicit_setting(lab):
    refused = run("serve", listen="0.0.0.0:0", state_dir=lab.folder)
    assert refused.returncode == 2 and "TAILGATE_ALLOW_NO_TOKEN" in refused.stderr
    (lab.folder / "file").touch()  # so that it stops at the next step, and never opens the port
    for allowed in ({"token": "secret"}, {"allow_no_token": "on"}):
        result = run("serve", listen="0.0.0.0:0", state_dir=lab.folder / "file/state", **allowed)
        assert result.returncode == 1 and "cannot create the folder" in result.stderr


def test_it_can_end_with_its_parent(lab):
    starter = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    environment = clean_environment(listen=0, state_dir=lab.folder, exit_with_parent="on")
    with subprocess.Popen(
        [sys.executable, "-c", starter, TAILGATE, "serve"],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as parent:
        assert parent.stdout.readline().startswith(b"listening")
        parent.kill()
        assert select.select([parent.stdout], [], [], 30)[0] and parent.stdout.read() == b""
    assert json.loads((lab.folder / "state.json").read_text())["stopped_cleanly"]


def test_a_client_that_never_reads_its_reply_does_not_hold_the_budget_for_ever(lab):
    engine = ScriptedEngine(lab)
    daemon = lab.daemon([engine], max_memory="1MiB", max_spill="1MiB", idle_timeout="1s")
    deaf = daemon.send("POST", COMPLETIONS, BODY)
    engine.next_call().reply({"choices": [{"text": "x" * 30_000_000}]})
    daemon.await_status(in_flight=0)
    held = daemon.send("POST", COMPLETIONS, BODY)
    engine.next_call().reply(SAMPLE)
    assert receive(held).status == 200 and not receive(deaf).complete
