"""HTTP as clients speak it, and bytes that must come through unchanged."""

import http.client
import json
import signal
import socket
import struct
import threading

import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, free_port, lasting, receive, wait_for
from http_stub import SAMPLE, STREAM_HEAD, chunk
from scripted import ScriptedEngine

SMALL = json.dumps(body_for(COMPLETIONS, max_tokens=3)).encode()


def read_reply(reader):
    status = int(reader.readline().split()[1])
    headers = http.client.parse_headers(reader)
    return status, reader.read(int(headers.get("Content-Length", 0)))


def post_head(*headers):
    return b"\r\n".join([b"POST /v1/completions HTTP/1.1", b"Host: x", *headers, b"", b""])


@pytest.fixture
def daemon(lab):
    return lab.daemon(lab.engines(1))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dialect", "route"),
    [(dialect, route) for dialect in ("vllm", "sglang") for route in (COMPLETIONS, CHAT)]
    + [("vllm", VLLM_GENERATE), ("sglang", SGLANG_GENERATE)],
)
def test_every_route_generates_and_is_counted(lab, dialect, route, stream):
    engine = lab.engine(dialect=dialect)
    daemon = lab.daemon([engine])
    body = body_for(route, stream=stream, top={"stream_options": {"include_usage": True}} if stream else {})
    reply = daemon.post(route, body, lasting(25))
    assert (reply.status, reply.headers["X-Tailgate-Replica"], reply.headers["X-Tailgate-Version"]) == (
        200,
        engine.url,
        "0",
    )
    assert (
        reply.body.endswith(b"data: [DONE]\n\n") if stream else int(reply.headers["Content-Length"]) == len(reply.body)
    )
    [record] = daemon.traces(kind="request")
    assert (record["output_tokens"], record["finish_reason"], record["route"]) == (25, "stop", route)
    assert record["id"] == reply.headers["X-Tailgate-Request"] and not record["tokens_estimated"]


def test_bytes_pass_both_ways_unchanged(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine])
    sent = b'{ "prompt" : [1,  2],\n"big":123456789012345678901234567890, '
    sent += b'"odd":[NaN,-Infinity,1.10,1E5],"s":"\\u00e9\xc3\xa9\\/"} '
    answer = b'{"choices":[{"logprobs":{"token_logprobs":[-Infinity, NaN, -0.10000000000000001]}}],  '
    answer += b'"x":18446744073709551617}'
    headers = {"X-Session-ID": "7_0", "X-Tailgate-Group": "g", "Accept-Encoding": "gzip", "Authorization": "Bearer k"}
    client = daemon.send("POST", f"{COMPLETIONS}?a=1&b=%20", sent, headers)
    call = engine.next_call()
    assert (call.target, call.body) == (f"{COMPLETIONS}?a=1&b=%20", sent)
    assert (call.headers["x-session-id"], call.headers["authorization"]) == ("7_0", "Bearer k")
    assert not {"x-tailgate-group", "accept-encoding"} & call.headers.keys()
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nX-Engine: yes\r\n\r\n"
    call.finish(head + chunk(answer[:9]) + chunk(answer[9:]) + chunk(b""))
    reply = receive(client)
    assert (reply.body, reply.headers["X-Engine"], reply.headers["Content-Length"]) == (answer, "yes", str(len(answer)))


def test_sglang_gets_only_an_id_spliced_in(lab):
    engine = ScriptedEngine(lab, "sglang")
    client = lab.daemon([engine]).send("POST", SGLANG_GENERATE, b'{"text": "a" , "z":1.50 }\n')
    call = engine.next_call()
    assert call.body == b'{"text": "a" , "z":1.50 ,"rid":"%s"}\n' % call.json["rid"].encode()
    assert len(call.json["rid"]) == 32
    call.reply(answer := b'{"text": "b" , "z":1.50 }\n')
    assert receive(client).body == answer


def test_a_stream_passes_unchanged_however_it_is_chopped(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine])
    stream = b': ping\n\nevent: x\r\ndata: {"choices":[{"delta":{"content":"\xe4\xb8\x96"}}]}\r\n\r\n'
    stream += b'data:{"choices":[{"delta":{"content":"b"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\nodd end'
    client = daemon.send("POST", CHAT, body_for(CHAT, stream=True))
    call = engine.next_call()
    call.socket.sendall(STREAM_HEAD)
    for byte in stream:
        call.socket.sendall(chunk(bytes([byte])))
    call.finish(chunk(b""))
    assert receive(client).body == stream
    [record] = daemon.traces(kind="request")
    assert (record["output_tokens"], record["tokens_estimated"]) == (2, True)


def test_a_stalled_reader_holds_back_the_engine_and_loses_nothing(lab):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine]).send("POST", CHAT, body_for(CHAT, stream=True))
    call, frame, count = engine.next_call(), b'data: {"pad":"%s"}\n\n' % (b"x" * 65536), 0
    call.socket.sendall(STREAM_HEAD)
    call.socket.settimeout(1)
    unsent = b""
    with pytest.raises(TimeoutError):
        while count < 4096:  # 256 MiB, which only a daemon that buffers without bound could take
            if not unsent:
                unsent, count = chunk(frame), count + 1
            unsent = unsent[call.socket.send(unsent) :]
    call.socket.settimeout(None)
    last = b"data: %s\n\n" % json.dumps(SAMPLE).encode()
    threading.Thread(target=call.finish, args=(unsent + chunk(last) + chunk(b""),)).start()
    assert receive(client).body == frame * count + last


def test_one_connection_carries_many_requests_even_pipelined(daemon):
    request = post_head(b"Content-Length: %d" % len(SMALL)) + SMALL
    with daemon.connect() as sock, sock.makefile("rb") as reader:
        sock.sendall(request + b"GET /health HTTP/1.1\r\n\r\nGET /nowhere HTTP/1.1\r\n\r\n" + request)
        assert [read_reply(reader)[0] for _ in range(4)] == [200, 200, 404, 200]
        for byte in request:
            sock.sendall(bytes([byte]))
        assert read_reply(reader)[0] == 200


def test_engine_connections_are_reused(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon, sockets = lab.daemon([engine], poll_interval="1h"), set()
    for _ in range(5):
        client = daemon.send("POST", COMPLETIONS, SMALL)
        call = engine.next_call()
        sockets.add(call.socket.getpeername())
        call.reply(SAMPLE)
        receive(client)
    assert len(sockets) == 1


def test_chunked_body_with_extension_and_trailer(daemon):
    with daemon.connect() as sock:
        sock.sendall(post_head(b"Transfer-Encoding: chunked") + b"5;x=y\r\n" + SMALL[:5] + b"\r\n" + chunk(SMALL[5:]))
        sock.sendall(b"0\r\nX-Tailgate-Wave: late\r\n\r\n")
        assert read_reply(sock.makefile("rb"))[0] == 200
    assert daemon.traces(kind="request")[0]["wave"] != "late"


def test_expect_continue(lab):
    daemon = lab.daemon(lab.engines(1), max_body="1KiB")
    with daemon.connect() as sock, sock.makefile("rb") as reader:
        sock.sendall(post_head(b"Expect: 100-continue", b"Content-Length: %d" % len(SMALL)))
        assert read_reply(reader)[0] == 100
        sock.sendall(SMALL)
        assert read_reply(reader)[0] == 200
        sock.sendall(post_head(b"Expect: 100-continue", b"Content-Length: 1025"))
        status, body = read_reply(reader)
        assert status == 413 and b"1024 bytes" in body and b"TAILGATE_MAX_BODY" in body


def test_http_1_0_stream_ends_by_closing(daemon):
    body = json.dumps(body_for(COMPLETIONS, stream=True)).encode()
    with daemon.connect() as sock:
        sock.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        answer = sock.makefile("rb").read()
    assert b"chunked" not in answer and answer.endswith(b"data: [DONE]\n\n")


def test_large_bodies_both_ways(lab):
    engine = ScriptedEngine(lab, "vllm")
    body = b'{"messages":[],"choices":[{"image":"%s"}]}' % (b"A" * 40_000_000)
    client = lab.daemon([engine]).send("POST", CHAT, body)
    call = engine.next_call()
    assert call.body == body
    call.reply(body)
    assert receive(client).body == body


def test_a_body_over_the_limit_is_told_so_while_it_is_still_being_sent(lab):
    daemon = lab.daemon(lab.engines(1), max_body="64KiB")
    assert daemon.post(COMPLETIONS, b" " * 8_000_000).status == 413
    with daemon.connect() as sock:
        sock.sendall(post_head(b"Transfer-Encoding: chunked") + chunk(b" " * 70_000))
        assert read_reply(sock.makefile("rb"))[0] == 413


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        (COMPLETIONS, b'{"prompt":[1,,2]}', "byte offset 13"),
        (COMPLETIONS, b"", "byte offset 0"),
        (COMPLETIONS, b'{"prompt":"a"', "ends too soon"),
        (COMPLETIONS, b'{"prompt":"\xff"}', "UTF-8"),
        (COMPLETIONS, b"[1]", "JSON object"),
        (COMPLETIONS, b'{"prompt":"a","x":' + b"[" * 200, "128 levels"),
        (COMPLETIONS, b'{"max_tokens":1}', "prompt is missing"),
        (COMPLETIONS, b'{"prompt":5}', "field prompt"),
        (COMPLETIONS, b'{"prompt":"a","max_tokens":"many"}', "field max_tokens"),
        (COMPLETIONS, b'{"prompt":"a","n":0}', "field n"),
        (COMPLETIONS, b'{"prompt":"a","n":1e15}', "field n"),
        (COMPLETIONS, b'{"prompt":"a","stream":"yes"}', "field stream"),
        (CHAT, b'{"messages":"hi"}', "field messages"),
        (VLLM_GENERATE, b'{"token_ids":[1],"sampling_params":{"max_tokens":1.5}}', "sampling_params.max_tokens"),
        (VLLM_GENERATE, b'{"token_ids":[1],"sampling_params":3}', "field sampling_params"),
    ],
    ids=range(15),
)
def test_a_malformed_body_is_named_and_keeps_its_connection(daemon, route, body, named):
    connection = daemon.send("POST", route, body)
    response = connection.getresponse()
    error = json.loads(response.read())["error"]
    assert response.status == 400 and named in error["message"] and error.keys() == {"message", "type", "code"}
    connection.request("POST", COMPLETIONS, SMALL)
    assert not response.will_close and receive(connection).status == 200


def test_malformed_http_costs_nobody_else(daemon):
    cases = {
        b"\x16\x03\x01\x02\x00": 400,
        post_head(b"Content-Length: 2", b"Content-Length: 3"): 400,
        post_head(b"Content-Length: 2", b"Transfer-Encoding: chunked"): 400,
        post_head(b"Content-Length : 2"): 400,
        post_head(b"X: \x00a"): 400,
        post_head(b"Transfer-Encoding: chunked") + b"zz\r\n": 400,
        post_head(b"X: " + b"a" * 70_000): 431,
        post_head(b"Content-Encoding: gzip", b"Content-Length: 1"): 415,
        b"GET /v1/completions HTTP/1.1\r\n\r\n": 405,
    }
    for request, status in cases.items():
        with daemon.connect() as sock:
            sock.sendall(request)
            assert read_reply(sock.makefile("rb"))[0] == status, request[:80]
    assert daemon.post(COMPLETIONS, SMALL).status == 200


CHUNKED = post_head(b"Transfer-Encoding: chunked")


@pytest.mark.parametrize(
    ("request_bytes", "named"),
    [
        (post_head(b"Host: y", b"Content-Length: %d" % len(SMALL)) + SMALL, b"Host"),
        (CHUNKED + chunk(SMALL)[:-2] + b"XX" + chunk(b""), b"followed by CRLF"),
        (CHUNKED + chunk(SMALL).replace(b"\r\n", b";a\nb\r\n", 1) + chunk(b""), b"end in CRLF"),
        (
            CHUNKED.replace(b"HTTP/1.1", b"HTTP/1.0\r\nConnection: keep-alive") + chunk(SMALL) + chunk(b""),
            b"HTTP/1.0",
        ),
    ],
    ids=["two hosts", "no CRLF after data", "bare LF in an extension", "chunks in kept HTTP/1.0"],
)
def test_a_request_with_two_readings_reaches_no_engine_and_ends_its_connection(lab, request_bytes, named):
    engine = ScriptedEngine(lab, "vllm")
    with lab.daemon([engine]).connect() as sock, sock.makefile("rb") as reader:
        sock.sendall(request_bytes + b"GET /health HTTP/1.1\r\n\r\n")
        status, body = read_reply(reader)
        assert status == 400 and named in body and reader.read() == b"" and engine.generations.empty()


def test_an_absolute_target_is_guarded_routed_and_forwarded_by_its_path(lab):
    engine = ScriptedEngine(lab, "vllm", {"/reset_prefix_cache": {}})
    daemon, base = lab.daemon([engine], token="s3cret"), "http://tailgate.invalid:81"
    client = daemon.send("POST", f"{base}{COMPLETIONS}?a=%20", SMALL)
    call = engine.next_call()
    call.reply(SAMPLE)
    assert receive(client).status == 200
    assert (call.target, call.headers["host"]) == (f"{COMPLETIONS}?a=%20", f"127.0.0.1:{engine.server.server_port}")
    assert daemon.post(f"{base}/reset_prefix_cache?b=1").status == 200
    assert "/reset_prefix_cache?b=1" in dict(engine.posts)
    assert base in daemon.get(f"{base}/list_workers", {"Host": "ignored"}).json["urls"]
    no_token = {"Authorization": ""}
    assert daemon.get(f"{base}/health", no_token).status == 200
    assert {daemon.get(target, no_token).status for target in (f"{base}/metrics", "http://health")} == {401}


@pytest.mark.parametrize("framing", [b"2\r\n{}XX0\r\n\r\n", b"2;a\nb\r\n{}\r\n0\r\n\r\n"], ids=["no CRLF", "bare LF"])
def test_an_engines_reply_with_faulty_chunks_is_asked_for_again(lab, framing):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine]).send("POST", COMPLETIONS, SMALL)
    engine.next_call().finish(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + framing)
    engine.next_call().reply(SAMPLE)
    assert receive(client).json == SAMPLE


def test_bad_hints_and_unserved_routes_are_named(daemon):
    for header, value in [
        ("X-Tailgate-Predicted-Tokens", "-3"),
        ("X-Tailgate-Exact-Tokens", "x"),
        ("X-Tailgate-Wave", "w" * 300),
    ]:
        reply = daemon.post(COMPLETIONS, SMALL, {header: value})
        assert reply.status == 400 and header in reply.error
    reply = daemon.post(SGLANG_GENERATE, body_for(SGLANG_GENERATE))
    assert reply.status == 404 and "serves /generate" in reply.error


@pytest.mark.parametrize("reset", [False, True], ids=["close", "reset"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_client_that_leaves_frees_its_place_and_its_generation(lab, dialect, stream, reset):
    engine = lab.engine(dialect=dialect, slots=1, faults="stall")
    daemon = lab.daemon([engine])
    running = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, stream=stream))
    wait_for(lambda: engine.state["generations"] == 1)
    queued = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, stream=stream))
    daemon.await_status(queued=1, in_flight=1)
    for client, left in [(queued, 1), (running, 0)]:
        if reset:
            client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        daemon.await_status(queued=0, in_flight=left)
    wait_for(lambda: engine.state["generations"] == 0 and engine.state["aborts"] == 1)
    assert engine.state["calls"] == [1]
    assert [record["finish_reason"] for record in daemon.traces(kind="request")] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("route", "engine_id"), [(VLLM_GENERATE, "generate-tokens-{}"), (COMPLETIONS, "cmpl-{}-0"), (CHAT, "chatcmpl-{}")]
)
def test_vllm_is_aborted_by_its_own_form_of_our_id_and_never_by_a_clients(lab, route, engine_id):
    engine = ScriptedEngine(lab, "vllm", {"/version": {"version": "0.35.0"}, "/server_info": {}, "/abort_requests": {}})
    daemon, ids = lab.daemon([engine]), []
    for headers in ({"X-Request-Id": "mine"}, {}):
        client = daemon.send("POST", route, body_for(route), headers)
        ids.append(engine.next_call().headers["x-request-id"])
        client.close()
        daemon.await_status(in_flight=0)
    aborts = wait_for(lambda: engine.sent("/abort_requests"))
    assert ids[0] == "mine" and aborts == [{"request_ids": [engine_id.format(ids[1])]}]


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="NOT TESTED: this host has no IPv6 loopback")
def test_ipv6(lab):
    daemon = lab.daemon([lab.engine(listen="[::1]:0")], listen="[::1]:0")
    assert daemon.url.startswith("http://[::1]:")
    assert daemon.post(COMPLETIONS, SMALL).headers["X-Tailgate-Replica"].startswith("http://[::1]:")


@pytest.mark.threads
def test_host_names_and_openai_base_urls(lab):
    port = lab.engine().address[1]
    daemon = lab.daemon([f"http://localhost:{port}/v1/"], listen="localhost:0")
    assert daemon.post(COMPLETIONS, SMALL).headers["X-Tailgate-Replica"] == f"http://localhost:{port}"
    assert [model["id"] for model in daemon.get("/v1/models").json["data"]] == ["simulated"]


def test_the_token_guards_all_but_health_and_stays_here(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], token="s3cret", engine_token="other")
    for wrong in ("", "Bearer s3cre", "Bearer s3crets3cret", "Basic OnMzY3JldA=="):
        headers = {"Authorization": wrong}
        assert daemon.get("/health", headers).status == 200
        assert {daemon.get(path, headers).status for path in ("/metrics", "/tailgate/v1/status", "/x")} == {401}
        assert daemon.post(COMPLETIONS, SMALL, headers).status == 401
    assert daemon.get("/tailgate/", {"Authorization": "Basic OnMzY3JldA=="}).status == 200
    client = daemon.send("POST", COMPLETIONS, SMALL)
    engine.next_call().reply(SAMPLE)
    assert receive(client).status == 200
    assert {call.headers["authorization"] for call in engine.received} == {"Bearer other"}
    assert "s3cret" not in daemon.process.log


def test_sigterm_finishes_what_was_accepted(lab):
    engine = lab.engine(slots=1, faults="stall")
    daemon = lab.daemon([engine])
    clients = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)) for _ in range(3)]
    daemon.await_status(queued=2, in_flight=1)
    daemon.process.popen.terminate()
    daemon.await_status(admission="closed")
    assert daemon.post(COMPLETIONS, SMALL).status == daemon.get("/health").status == 503
    engine.fault("")
    assert [receive(client).status for client in clients] == [200] * 3
    assert daemon.process.wait() == 0
    assert [record["kind"] for record in lab.daemon([engine]).traces(kind="request,wave")] == ["request"] * 3 + ["wave"]


@pytest.mark.parametrize("by_timeout", [False, True])
def test_a_second_signal_or_the_timeout_ends_the_rest(lab, by_timeout):
    daemon = lab.daemon([f"127.0.0.1:{free_port()}"], shutdown_timeout="50ms" if by_timeout else "none")
    client = daemon.send("POST", COMPLETIONS, SMALL)
    daemon.await_status(queued=1)
    daemon.process.popen.terminate()
    if not by_timeout:
        daemon.await_status(admission="closed")
        daemon.process.popen.send_signal(signal.SIGINT)
    reply = receive(client)
    assert reply.status == 503 and "shut down" in reply.error and daemon.process.wait() == 0
