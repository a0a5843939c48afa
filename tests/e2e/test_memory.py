"""TAILGATE_MAX_MEMORY holds for whatever grows with the data, and no sample is lost or held for ever because of it."""

import base64
import contextlib
import io
import json
import re
from pathlib import Path

import msgpack
import pytest
from harness import COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, receive, wait_for
from http_stub import SAMPLE, STREAM_HEAD, chunk
from replies import outcome
from scripted import ScriptedEngine

KIB, MIB = 2**10, 2**20
WAVES, SYNC = "/tailgate/v1/waves", "/tailgate/v1/sync"
TINY = {"max_memory": "256KiB"}
CHUNKED_HEAD = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"


def memory(daemon):
    return daemon.status["memory"]


def await_all_given_back(daemon):
    def is_idle():
        left = memory(daemon)
        counts = ("request_bytes", "spilled_bytes", "unread_bytes", "waiting_requests")
        return left["used_bytes"] < 32 * KIB and not any(left[name] for name in counts)

    wait_for(is_idle, "the memory to be given back")


def peak_mib(daemon):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.process.popen.pid}/status").read_text())[1]) / KIB


def long_body(route, tokens, prompt=(11, 12, 13), **more):
    asked = {"top": {"return_logprob": True, "return_routed_experts": True}}
    if route != SGLANG_GENERATE:
        asked = {"logprobs": 1, "routed_experts_prompt_start": 0}
    return body_for(route, prompt, tokens, temperature=0, ignore_eos=True, **asked, **more)


def wave_of(items, samples):
    requests = [{"body": body_for(VLLM_GENERATE, [300 + i], 2), "samples": samples} for i in range(items)]
    return {"route": VLLM_GENERATE, "requests": requests}


def results_of(reply, items, samples):
    *results, done = map(json.loads, reply.body.splitlines())
    assert sorted((r["index"], r["sample"]) for r in results) == [(i, k) for i in range(items) for k in range(samples)]
    assert done["samples"] == items * samples
    return results


@pytest.mark.parametrize(
    ("dialect", "route", "stream", "spill"),
    [
        ("vllm", VLLM_GENERATE, False, "auto"),
        ("vllm", COMPLETIONS, False, "16KiB"),
        ("vllm", COMPLETIONS, True, "auto"),
        ("sglang", SGLANG_GENERATE, False, "auto"),
        ("sglang", SGLANG_GENERATE, True, "auto"),
        ("sglang", COMPLETIONS, False, "auto"),
    ],
)
def test_samples_whose_tokens_were_spilled_between_cuts_are_unchanged(lab, dialect, route, stream, spill):
    engines = lab.engines(2, dialect=dialect)
    daemon = lab.daemon(engines, cut_every=170, max_spill=spill, **TINY)
    bodies = [long_body(route, 400 if stream else 900, [300 + i], stream=stream) for i in range(8 if stream else 16)]
    with daemon.connect() as filler:  # This request takes half of the budget, so that all else is spilled.
        filler.sendall(b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n{" % (route.encode(), 128 * KIB))
        wait_for(lambda: memory(daemon)["request_bytes"])
        replies = daemon.post_all(route, bodies)
    assert list(map(outcome, replies)) == list(map(outcome, engines[0].post_all(route, bodies)))
    daemon.await_log("are spilled to" if spill == "auto" else "has reached TAILGATE_MAX_SPILL")
    assert daemon.metric("tailgate_cuts_total") >= 2 * len(bodies)
    await_all_given_back(daemon)


def test_held_tokens_are_on_disk_while_the_next_call_runs(lab):
    engine = ScriptedEngine(lab, "vllm", {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}})
    daemon = lab.daemon([engine], cut_every=2, **TINY)
    client = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, max_tokens=9))
    content = [{"token": letter * MIB} for letter in "abc"]
    engine.next_call().reply(piece([5, 6], "length", logprobs={"content": content[:2]}))
    last = engine.next_call()
    assert memory(daemon)["spilled_bytes"] >= 2 * MIB and memory(daemon)["used_bytes"] < 256 * KIB
    last.reply(piece([7], "stop", logprobs={"content": content[2:]}))
    assert receive(client).json["choices"][0]["logprobs"]["content"] == content


def piece(ids, finish, **more):
    return {"choices": [{"index": 0, "token_ids": ids, "finish_reason": finish} | more]}


@pytest.mark.parametrize("spill", ["auto", "16KiB"])
def test_a_split_request_larger_than_the_budget_is_merged_in_order(lab, spill):
    engines = lab.engines(2)
    daemon = lab.daemon(engines, max_spill=spill, **TINY)
    prompts = [[300 + i] for i in range(50)]
    body = body_for(COMPLETIONS, prompts, 30, n=12, temperature=0, logprobs=1, seed=3)
    assert outcome(daemon.post(COMPLETIONS, body)) == outcome(engines[0].post(COMPLETIONS, body))
    await_all_given_back(daemon)


def test_short_bodies_that_stand_for_many_samples_take_turns_within_the_budget(lab):
    daemon = lab.daemon([lab.engine(faults="stall", slots=4)], max_memory="1MiB")
    asked = [(COMPLETIONS, body_for(COMPLETIONS, n=2**17)), (WAVES, wave_of(1, 2**20))] * 2
    clients = [daemon.send("POST", route, body) for route, body in asked]
    wait_for(lambda: memory(daemon)["waiting_requests"] == 3)
    status = daemon.status
    assert status["memory"]["used_bytes"] <= MIB and 0 < status["queued"] < 1000
    assert "3 more requests wait for room in TAILGATE_MAX_MEMORY" in status["waiting_for"]
    assert daemon.metric("tailgate_memory_waiting_requests") == 3
    for client in clients:
        client.close()
    await_all_given_back(daemon)


def test_a_msgpack_wave_counts_at_its_decoded_size(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], max_memory="2MiB")
    wave = {"route": VLLM_GENERATE, "requests": [{"body": body_for(VLLM_GENERATE, [127] * 100_000, 2)}]}
    client = daemon.send("POST", WAVES, msgpack.packb(wave), {"Content-Type": "application/msgpack"})
    wait_for(lambda: memory(daemon)["request_bytes"] > 400_000)
    engine.fault("")
    assert list(msgpack.Unpacker(io.BytesIO(receive(client).body)))[-1]["failed"] == 0
    await_all_given_back(daemon)


@pytest.mark.parametrize(("items", "samples"), [(1, 600), (200, 3)])
@pytest.mark.parametrize("ending", ["drain", "carry", "abort", "stop"])
def test_samples_that_have_no_room_yet_share_the_fate_of_their_wave(lab, items, samples, ending):
    engine = lab.engine(faults="stall", slots=8)
    daemon = lab.daemon([engine], shutdown_timeout="10ms", **TINY)
    client = daemon.send("POST", WAVES, wave_of(items, samples))
    daemon.await_status(in_flight=8)
    assert daemon.status["queued"] < 200 and memory(daemon)["request_bytes"] < 384 * KIB
    if ending == "stop":
        daemon.process.popen.terminate()
        assert {result["status"] for result in results_of(receive(client), items, samples)} == {503}
        assert daemon.process.wait() == 0
        return
    if ending == "abort":
        admin = daemon.send("POST", "/abort_requests", {})
        daemon.await_status(queued=0)
    else:
        admin = daemon.send("POST", SYNC, {"version": "1", "path": "/weights/1", "mode": ending})
        wait_for(lambda: daemon.status["sync"] or daemon.status["last_sync"])
    engine.fault("")
    results = results_of(receive(client), items, samples)
    assert receive(admin).status == 200 and {result["status"] for result in results} == {200}
    if ending == "abort":
        assert sum(r["body"]["choices"][0]["finish_reason"] == "abort" for r in results) >= len(results) - 8
    elif ending == "drain":
        assert {result["version"] for result in results} == {"0"}
    else:
        assert results[-1]["version"] == "1"
    await_all_given_back(daemon)


def test_a_split_request_that_has_no_room_counts_the_tokens_of_each_version(lab):
    engine = lab.engine(slots=1, speed=30)
    daemon = lab.daemon([engine], **TINY)
    client = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, max_tokens=4, ignore_eos=True, n=400))
    wait_for(lambda: daemon.metric('tailgate_requests_total{finish_reason="length"}'))
    engine.fault("stall")
    sync = daemon.send("POST", SYNC, {"version": "1", "path": "/weights/1", "mode": "carry"})
    wait_for(lambda: daemon.status["sync"] or daemon.status["last_sync"])
    engine.fault("")
    reply = receive(client)
    spans = json.loads(reply.headers["X-Tailgate-Version-Spans"])
    assert receive(sync).status == 200 and len(reply.json["choices"]) == 400
    assert {span["version"] for span in spans} == {"0", "1"} and sum(span["tokens"] for span in spans) == 1600


def test_replies_that_nobody_reads_go_to_disk_and_hold_nobody_up(lab):
    engine = ScriptedEngine(lab)
    daemon = lab.daemon([engine], max_memory="1MiB")
    deaf, reply = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)), {"choices": [{"text": "xyz" * 8 * MIB}]}
    engine.next_call().reply(reply)
    wait_for(lambda: memory(daemon)["unread_bytes"] > 8 * MIB)
    assert memory(daemon)["used_bytes"] < MIB and daemon.metric("tailgate_memory_spilled_bytes") > 8 * MIB
    other = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    engine.next_call().reply(SAMPLE)
    assert receive(other).status == 200 and receive(deaf).json == reply
    await_all_given_back(daemon)


def test_with_no_disk_a_wave_waits_for_its_reader(lab):
    engine = ScriptedEngine(lab)
    daemon = lab.daemon([engine], max_inflight=1, max_memory="1MiB", max_spill="16KiB")
    client = daemon.send("POST", WAVES, {"route": COMPLETIONS, "requests": [{"body": {"prompt": "a"}, "samples": 2}]})
    engine.next_call().reply({"choices": [{"text": "x" * 24 * MIB}]})
    wait_for(lambda: "wait for clients to read" in daemon.status["waiting_for"])
    assert daemon.status["queued"] == 1 and "TAILGATE_MAX_SPILL" in memory(daemon)["problem"]
    assert daemon.metric("tailgate_memory_exhausted") == 1
    response = client.getresponse()
    assert len(response.readline()) > 24 * MIB
    engine.next_call().reply(SAMPLE)
    assert json.loads(response.read().splitlines()[-1])["failed"] == 0
    client.close()


@pytest.mark.parametrize("framing", [b"Content-Length: 100000000\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n"])
def test_the_health_route_takes_no_large_body(lab, framing):
    with lab.daemon([], token="secret").connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n" + framing + chunk(b" " * 70_000))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_admin_body_arrives_on_disk_and_is_served_whole(lab):
    daemon = lab.daemon([lab.engine()], max_memory="1MiB", max_body="6MiB")
    body, head = b'{"version":' + b" " * 4 * MIB + b'"7"}', b"POST %s/plan HTTP/1.1\r\n" % SYNC.encode()
    with daemon.connect() as connection:
        connection.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body[:-1])
        wait_for(lambda: memory(daemon)["spilled_bytes"] > 3 * MIB)
        assert memory(daemon)["used_bytes"] < MIB
        connection.sendall(body[-1:])
        assert connection.recv(12) == b"HTTP/1.1 200"
    with daemon.connect() as connection:
        connection.sendall(head + b"Transfer-Encoding: chunked\r\n\r\n" + chunk(body) * 2)
        assert connection.recv(12) == b"HTTP/1.1 413"
    await_all_given_back(daemon)


def test_with_no_disk_only_one_large_admin_body_arrives_at_a_time(lab):
    daemon = lab.daemon([], max_spill="16KiB", **TINY)
    start = b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (SYNC.encode(), 2 * MIB) + b" " * MIB
    with daemon.connect() as first, daemon.connect() as second:
        first.sendall(start)
        wait_for(lambda: memory(daemon)["used_bytes"] > 900 * KIB)
        second.sendall(start)
        assert second.recv(12) == b"HTTP/1.1 503"
        first.sendall(b" " * MIB)
        assert first.recv(12) == b"HTTP/1.1 400"


FRAME = b'data: {"choices":[{"index":0,"text":"%s"}]}\n\n' % (b"x" * 60_000)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        pytest.param(b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n", b"", id="announced"),
        pytest.param(CHUNKED_HEAD % 200, chunk(b" " * 60_000), id="chunked"),
        pytest.param(CHUNKED_HEAD % 400, chunk(b" " * 60_000), id="error"),
        pytest.param(b"HTTP/1.1 200 OK\r\n\r\n", b" " * 60_000, id="unframed"),
        pytest.param(STREAM_HEAD, chunk(b"x" * 60_000), id="frame"),
        pytest.param(STREAM_HEAD, chunk(FRAME), id="frames"),
        pytest.param(STREAM_HEAD + chunk(b"data: [DONE]\n\n"), chunk(FRAME), id="after the end"),
    ],
)
def test_a_reply_beyond_the_limit_fails_that_call_alone(lab, start, repeated):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], max_reply="1MiB", retries=0, **TINY)
    bystander, its_call = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)), engine.next_call()
    client = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, stream=start.startswith(STREAM_HEAD)))
    call = engine.next_call()
    with contextlib.suppress(OSError):
        call.socket.sendall(start + repeated * 20)
    assert b"TAILGATE_MAX_REPLY" in receive(client).body
    its_call.reply(SAMPLE)
    assert receive(bystander).status == 200
    await_all_given_back(daemon)


def test_a_frame_larger_than_the_budget_arrives_on_disk_and_is_passed_on_whole(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], **TINY)
    client, call = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, stream=True)), engine.next_call()
    frame = b"data: %s\r\n\r\n" % json.dumps(SAMPLE | {"pad": "abc" * MIB}).encode()
    call.socket.sendall(STREAM_HEAD + chunk(frame[:-1]))
    wait_for(lambda: memory(daemon)["spilled_bytes"] > 2 * MIB)
    assert memory(daemon)["used_bytes"] < 256 * KIB
    call.finish(chunk(frame[-1:]) + chunk(b""))
    assert receive(client).body == frame


def test_a_metrics_page_beyond_its_limit_is_left_out(lab):
    engine = ScriptedEngine(lab, "vllm", {"/metrics": b"vllm:num_requests_running 0\n"})
    daemon = lab.daemon([engine], poll_interval="1h", **TINY)
    engine.pages["/metrics"] = b"vllm:some_figure 1\n" + b"\n" * MIB
    assert b"vllm:some_figure" in daemon.get("/metrics").body
    engine.pages["/metrics"] += b"\n" * 32 * MIB
    reply = daemon.get("/metrics")
    assert reply.status == 200 and b"vllm:some_figure" not in reply.body
    await_all_given_back(daemon)


@pytest.mark.parametrize("offset", range(3))
def test_an_engines_text_is_shortened_between_characters(lab, offset):
    engine, text = ScriptedEngine(lab, "vllm"), "x" * offset + "\u20ac" * 2000
    daemon = lab.daemon([engine], retries=0)
    client = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    engine.next_call().reply(text.encode())
    assert receive(client).error.endswith("\u20ac")
    client = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    engine.next_call().reply(json.dumps(SAMPLE | {"metadata": {"weight_version": text}}, ensure_ascii=False).encode())
    assert receive(client).headers["X-Tailgate-Version"].encode("latin-1").decode().endswith("\u20ac")
    daemon.await_log("failed: ")
    assert "\\x" not in daemon.process.log_path.read_bytes().decode()


@pytest.mark.plain_only
@pytest.mark.parametrize("kind", ["merged", "logprobs", "experts", "wave"])
def test_a_merged_or_joined_reply_costs_at_most_twice_its_size(lab, kind):
    engine = ScriptedEngine(lab, "vllm", {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}})
    daemon = lab.daemon([engine], cut_every="none" if kind == "merged" else 2)
    before, body = peak_mib(daemon), body_for(VLLM_GENERATE, [9], 9, n=2 if kind == "merged" else 1)
    if kind == "wave":
        client = daemon.send("POST", WAVES, {"route": VLLM_GENERATE, "requests": [{"body": body}]})
    else:
        client = daemon.send("POST", VLLM_GENERATE, body)
    for ids, finish, letter in ([5, 6], "length", b"a"), ([7, 8], "stop", b"b"):
        large = {"logprobs": {"content": [{"token": letter.decode() * 10 * MIB}] * 2}}
        if kind == "experts":
            large = {"routed_experts": base64.b64encode(letter * 15 * MIB).decode()}
        engine.next_call().reply(piece(ids, finish, **large))
    reply = receive(client)
    size, cost = len(reply.body) // MIB, peak_mib(daemon) - before
    assert size == 40 and cost < 2 * size + 6
    if kind == "experts":
        assert base64.b64decode(reply.json["choices"][0]["routed_experts"]) == b"a" * 15 * MIB + b"b" * 15 * MIB
