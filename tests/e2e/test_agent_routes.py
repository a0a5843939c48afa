"""The Responses API, the Messages API, SkyRL's route and the pooling routes. conformance/agents.py has the rest."""

import json

import pytest
from conformance.syncs import record_of
from harness import MESSAGES, RESPONSES, SKYRL_GENERATE, body_for, lasting, receive, wait_for
from http_stub import STREAM_HEAD, chunk
from scripted import ScriptedEngine

import tailgate

USAGE = {"input_tokens": 3, "output_tokens": 2}
GOOD = {
    RESPONSES: {"id": "resp_1", "status": "completed", "output": [], "error": None, "usage": USAGE},
    MESSAGES: {"type": "message", "content": [], "stop_reason": "end_turn", "usage": USAGE},
    SKYRL_GENERATE: {"choices": [{"token_ids": [5, 6], "finish_reason": "stop"}]},
    "/classify": {"data": [{"probs": [0.7]}], "usage": {"prompt_tokens": 3}},
}
CREATED = {"type": "response.created", "response": {"id": "resp_1", "status": "in_progress"}}
STARTED = {"type": "message_start", "message": {"content": [], "stop_reason": None, "usage": USAGE}}
ENDED = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}


def events(*frames):
    return chunk(b"".join(b"event: %s\ndata: %s\n\n" % (f["type"].encode(), json.dumps(f).encode()) for f in frames))


def begin(daemon, engine, path, headers=None, **more):
    return daemon.send("POST", path, body_for(path, **more), headers), engine.next_call()


@pytest.fixture
def engine(lab):
    return ScriptedEngine(lab, "vllm")


@pytest.mark.parametrize(
    ("path", "broken", "flaw"),
    [
        (RESPONSES, b'{"id":"resp_1","status":"comp', "is not whole JSON"),
        (RESPONSES, {"text": {}}, "holds no sample"),
        (RESPONSES, GOOD[RESPONSES] | {"status": "in_progress"}, "has not ended"),
        (RESPONSES, GOOD[RESPONSES] | {"status": "failed", "error": {"code": "server_error"}}, "is an error"),
        (MESSAGES, b"", "is empty"),
        (MESSAGES, {"content": []}, "has not ended"),
        (MESSAGES, {"type": "error", "error": {"type": "api_error"}}, "is an error"),
        (SKYRL_GENERATE, {"choices": []}, "holds no sample"),
        ("/classify", {}, "holds no result"),
        ("/classify", b"<html>", "is not whole JSON"),
    ],
)
def test_a_broken_200_is_made_again(lab, engine, path, broken, flaw):
    daemon = lab.daemon([engine])
    connection, call = begin(daemon, engine, path)
    call.reply(broken)
    engine.next_call().reply(GOOD[path])
    reply = receive(connection)
    record = record_of(daemon, reply)
    assert (reply.json, record["redraws"], record["finish_reason"]) == (GOOD[path], 1, "stop")
    assert (record["prompt_tokens"], record["output_tokens"]) == (3, 0 if path == "/classify" else 2)
    daemon.await_log(flaw)


def test_what_an_engine_has_aborted_is_not_drawn_again(lab, engine):
    daemon = lab.daemon([engine])
    for path, how in (
        (RESPONSES, {"status": "failed", "error": {"message": "Aborted"}}),
        (MESSAGES, {"stop_reason": None}),
    ):
        connection, call = begin(daemon, engine, path)
        call.reply(GOOD[path] | how)
        reply = receive(connection)
        assert (reply.json, record_of(daemon, reply)["finish_reason"]) == (GOOD[path] | how, "abort")


def test_a_clients_own_metadata_is_no_label_of_the_weights(lab, engine):
    daemon = lab.daemon([engine])
    connection, call = begin(daemon, engine, RESPONSES)
    call.reply(GOOD[RESPONSES] | {"metadata": {"weight_version": "mine"}})
    assert receive(connection).headers["X-Tailgate-Version"] == "0"


@pytest.mark.parametrize(("path", "first"), [(RESPONSES, CREATED), (MESSAGES, STARTED)])
def test_a_stream_is_made_again_only_until_it_has_begun(lab, engine, path, first):
    daemon = lab.daemon([engine])
    connection, call = begin(daemon, engine, path, stream=True)
    call.finish(STREAM_HEAD + events({"type": "error", "error": {"type": "overloaded_error"}}) + chunk(b""))
    engine.next_call().finish(STREAM_HEAD + events(first) + chunk(b""))
    reply = receive(connection)
    assert not reply.complete and reply.frames[0] == first and b"event: error\n" in reply.body
    assert "the stream ended before the sample had" in reply.frames[1]["error"]["message"]
    assert record_of(daemon, reply)["finish_reason"] == "error"


def test_a_message_that_lacks_only_its_last_event_is_completed(lab, engine):
    daemon = lab.daemon([engine])
    connection, call = begin(daemon, engine, MESSAGES, stream=True)
    usage = USAGE | {"cache_read_input_tokens": 20, "cache_creation_input_tokens": 10}
    call.finish(STREAM_HEAD + events(STARTED | {"message": {"usage": usage}}, ENDED), close=True)
    reply = receive(connection)
    assert reply.complete and reply.frames[1:] == [ENDED, {"type": "message_stop"}]
    record = record_of(daemon, reply)
    assert (record["prompt_tokens"], record["output_tokens"], record["finish_reason"]) == (33, 5, "stop")
    assert record["cached_tokens"] == 20


@pytest.mark.parametrize("form", ["response", "function call", "message", "tool use"])
def test_siblings_that_send_their_turns_again_are_told_apart(lab, engine, form):
    daemon, path = lab.daemon([engine]), RESPONSES if form in ("response", "function call") else MESSAGES
    question, output = [{"role": "user", "content": "what now?"}], "output" if path == RESPONSES else "content"

    def said(i):
        text = {"type": "text", "text": f"answer {i}, which is long enough"}
        calls = {"function call": {"call_id": f"call-{i}"}, "tool use": {"type": "tool_use", "id": f"call-{i}"}}
        return calls.get(form, {"role": "assistant", "content": [text]} if path == RESPONSES else text)

    def ask(turns):
        preamble = (
            {"instructions": "be brief", "input": turns}
            if path == RESPONSES
            else {"system": "be brief", "messages": turns}
        )
        return daemon.send("POST", path, preamble, {"X-Tailgate-Wave": "w"}), engine.next_call()

    def answer(connection, call, i):
        call.reply(GOOD[path] | {output: [said(i)]})
        record = record_of(daemon, receive(connection))
        return record["episode"], record["turn"]

    episodes = [answer(*asked, i)[0] for i, asked in enumerate([ask(question) for _ in range(3)])]
    later = [answer(*ask([*question, said(i), {"role": "user", "content": "on " * 30}]), 9) for i in (1, 0, 2)]
    assert later == [(episodes[i], 1) for i in (1, 0, 2)]


def test_a_turn_whose_engine_has_gone_fails_and_holds_up_no_other(lab):
    engines = {engine.url: engine for engine in (lab.engine(speed=1), lab.engine(speed=1))}
    daemon = lab.daemon(engines.values(), max_inflight=1)
    first = daemon.post(RESPONSES, body_for(RESPONSES, max_tokens=2))
    home, later = (
        engines[first.headers["X-Tailgate-Replica"]],
        body_for(RESPONSES, previous_response_id=first.json["id"]),
    )
    connections = [daemon.send("POST", RESPONSES, later, lasting(9999)) for _ in range(2)]
    daemon.await_status(in_flight=1, queued=1)
    behind = daemon.send("POST", RESPONSES, body_for(RESPONSES, [5], 2))
    home.process.kill()
    for reply in (
        *map(receive, connections),
        daemon.post(RESPONSES, later),
        daemon.get(f"{RESPONSES}/{first.json['id']}"),
    ):
        assert (reply.status, reply.json["error"]["code"]) == (503, "response_unreachable") and home.url in reply.error
    assert receive(behind).status == 200


def test_a_chain_of_responses_goes_on_through_a_rolling_sync(lab):
    daemon = lab.daemon(lab.engines(3, speed=50), max_inflight=2)
    replies = daemon.post_all(RESPONSES, [body_for(RESPONSES, [i], 8) for i in range(12)])
    connections = [
        daemon.send("POST", RESPONSES, body_for(RESPONSES, previous_response_id=reply.json["id"]), lasting(300))
        for reply in replies
    ]
    assert daemon.sync("1", mode="rolling").json["outcome"] == "committed"
    for before, after in zip(replies, map(receive, connections), strict=True):
        assert (after.status, after.headers["X-Tailgate-Replica"]) == (200, before.headers["X-Tailgate-Replica"])


def test_calls_by_id_reach_only_the_engine_that_has_the_response(lab, engine):
    other = ScriptedEngine(lab, "vllm")
    engine.pages |= {f"{RESPONSES}/resp_1{action}": {"action": action} for action in ("", "/cancel", "/input_items")}
    daemon = lab.daemon([other, engine])
    for method, action in ("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items"):
        reply = receive(daemon.send(method, f"{RESPONSES}/resp_1{action}?limit=2"))
        assert (reply.json, reply.headers["X-Tailgate-Replica"]) == ({"action": action}, engine.url)
        assert (method, f"{RESPONSES}/resp_1{action}?limit=2") in [(c.method, c.target) for c in engine.received]
    assert [call.method for call in other.received if "resp_1" in call.path] == ["GET"]
    assert daemon.get(f"{RESPONSES}/resp_1/cancel").status == 405
    assert [daemon.post(f"{RESPONSES}/{path}").status for path in ("../cancel", "a%2Fb/cancel", "a/b")] == [
        400,
        400,
        404,
    ]

    engine.pages[f"{RESPONSES}/resp_1"] = None
    connection = daemon.send("GET", f"{RESPONSES}/resp_1?stream=true")
    [call] = wait_for(lambda: engine.unanswered)
    call.socket.sendall(STREAM_HEAD + events(CREATED))
    response = connection.getresponse()
    assert response.readline() == b"event: response.created\n"
    call.finish(chunk(b""))
    assert b"in_progress" in response.read()
    connection.close()


def test_a_background_stream_goes_on_when_its_client_leaves_and_ends_with_the_daemon(lab):
    engine = lab.engine(speed=1)
    daemon = lab.daemon([engine], shutdown_timeout="50ms")
    connection = daemon.send("POST", RESPONSES, body_for(RESPONSES, stream=True, background=True), lasting(9999))
    response = connection.getresponse()
    response.readline()
    created = json.loads(response.readline().removeprefix(b"data: "))["response"]
    connection.close()
    wait_for(lambda: engine.state["disconnects"])
    assert daemon.get(f"{RESPONSES}/{created['id']}").json["status"] == "in_progress"
    assert (daemon.status["in_flight"], engine.state["generations"]) == (1, 1)
    daemon.process.stop()
    wait_for(lambda: engine.get(f"{RESPONSES}/{created['id']}").json["status"] == "cancelled")


def test_requests_that_wait_are_aborted_in_their_routes_own_shape(lab):
    daemon = lab.daemon([lab.engine(speed=1)], max_inflight=1)
    running = daemon.send("POST", SKYRL_GENERATE, body_for(SKYRL_GENERATE), lasting(9999))
    daemon.await_status(in_flight=1)
    asked = [(RESPONSES, True), (MESSAGES, True), (SKYRL_GENERATE, False), ("/classify", False)]
    connections = [daemon.send("POST", path, body_for(path, stream=stream)) for path, stream in asked]
    daemon.await_status(queued=4)
    assert daemon.post("/abort_requests", {"request_ids": []}).status == 200
    response, message, tokens, pooled = map(receive, connections)
    assert [frame["response"]["status"] for frame in response.frames] == ["in_progress", "cancelled"]
    assert [frame["type"] for frame in message.frames] == ["message_start", "message_delta", "message_stop"]
    assert [reply.json["choices"][0]["finish_reason"] for reply in (tokens, receive(running))] == ["abort"] * 2
    assert (pooled.status, pooled.json["error"]["code"]) == (503, "aborted")


def test_skyrls_route_is_passed_whole_and_its_sessions_are_followed(lab):
    engine = lab.engine()
    daemon = lab.daemon([lab.engine(dialect="sglang"), engine], cut_every=3)
    request = SKYRL_GENERATE, body_for(SKYRL_GENERATE, temperature=0, n=2), lasting(20) | {"X-Session-ID": "4_0"}
    reply = daemon.post(*request)
    record = record_of(daemon, reply)
    assert (reply.body, record["cuts"], record["output_tokens"], record["group"]) == (
        engine.post(*request).body,
        0,
        20,
        "4",
    )
    later = body_for(SKYRL_GENERATE, [11, 12, 13, *reply.json["choices"][0]["token_ids"], 14])
    assert record_of(daemon, daemon.post(SKYRL_GENERATE, later, request[2]))["turn"] == 1


def test_each_pooling_path_passes_whole_to_an_engine_that_has_it(lab):
    both = ["/v1/embeddings", "/v2/embed", "/classify", "/v1/score", "/v1/rerank"]
    own = {
        "vllm": ["/pooling", "/score", "/rerank", "/v2/rerank", "/generative_scoring"],
        "sglang": ["/encode", "/v1/classify"],
    }
    engines = [ScriptedEngine(lab, kind, dict.fromkeys(both + paths, b"[NaN]")) for kind, paths in own.items()]
    daemon, body = lab.daemon(engines, policy="least_in_flight"), b'{"input": ["a", "b"], "n": 2,  "stream": 7}'
    for path in 2 * sorted(both + own["vllm"] + own["sglang"]):
        reply = daemon.post(path, body)
        assert (reply.status, reply.body, record_of(daemon, reply)["route"]) == (200, b"[NaN]", path)
        assert body in [call.body for engine in engines for call in engine.received if call.path == path]
    assert daemon.post("/classify", b"[]").status == 400 and daemon.status["history_prompts"] == 0


def test_embeddings_may_be_raw_bytes(lab, engine):
    connection, call = begin(lab.daemon([engine]), engine, "/classify")
    call.reply(b"\0\xff{", content_type=b"application/octet-stream")
    assert receive(connection).body == b"\0\xff{"


def test_pooling_waits_at_the_gate_and_holds_up_a_drain(lab, engine):
    daemon = lab.daemon([engine])
    engine.pages |= {"/pause": {}, "/resume": {}}
    earlier, call = begin(daemon, engine, "/classify")
    pause = daemon.send("POST", "/pause?mode=wait")
    daemon.await_status(admission="closed")
    later = daemon.send("POST", "/classify", {"input": "later"})
    assert "/pause" not in engine.calls
    call.reply(GOOD["/classify"])
    assert receive(earlier).status == receive(pause).status == 200
    assert engine.generations.empty() and daemon.post("/resume").status == 200
    engine.next_call().reply(GOOD["/classify"])
    assert receive(later).status == 200


def test_an_anthropic_clients_key_is_the_token_and_reaches_no_engine(lab, engine):
    daemon = lab.daemon([engine], token="secret")
    daemon.headers = {}
    assert daemon.post(MESSAGES, body_for(MESSAGES), {"X-Api-Key": "wrong"}).status == 401
    connection, call = begin(daemon, engine, MESSAGES, {"X-Api-Key": "secret", "Anthropic-Version": "2023-06-01"})
    call.reply(GOOD[MESSAGES])
    assert receive(connection).status == 200
    assert "x-api-key" not in call.headers and call.headers["anthropic-version"] == "2023-06-01"


def test_a_wave_takes_the_agents_routes(lab):
    daemon = lab.daemon(lab.engines(2))
    first = daemon.post(RESPONSES, body_for(RESPONSES))
    items = [{"route": path, "body": body_for(path), "samples": 2} for path in (MESSAGES, SKYRL_GENERATE)]
    items.append({"body": body_for(RESPONSES, previous_response_id=first.json["id"]), "samples": 4})
    assert [result.status for result in tailgate.Client(daemon.url).wave(RESPONSES, items)] == [200] * 8
    with pytest.raises(tailgate.TailgateError, match="must not ask for a background response"):
        tailgate.Client(daemon.url).wave(RESPONSES, [{"body": body_for(RESPONSES, background=True)}])


def test_bad_bodies_are_refused_by_name(lab, engine):
    daemon = lab.daemon([engine])
    for path, body, said in [
        (RESPONSES, {"input": 5}, "input must be a string or an array"),
        (RESPONSES, {"input": "a", "max_output_tokens": "many"}, "max_output_tokens must be a whole number"),
        (RESPONSES, {"input": "a", "background": "yes"}, "background must be true or false"),
        (MESSAGES, {"max_tokens": 5}, "messages is missing"),
        (SKYRL_GENERATE, {"token_ids": "a"}, "token_ids must be an array of token ids"),
    ]:
        assert daemon.post(path, body).error == f"the field {said}"


def test_sglangs_model_keeps_its_name_through_a_trainers_reload(lab):
    engine = lab.engine(dialect="sglang")
    daemon = lab.daemon([engine], poll_interval="1h")
    assert daemon.post("/update_weights_from_disk", {"model_path": "/weights/1", "weight_version": "1"}).status == 200
    assert [server.post(RESPONSES, body_for(RESPONSES)).status for server in (engine, daemon)] == [404, 200]
    assert daemon.post(RESPONSES, body_for(RESPONSES) | {"model": "another"}).status == 404


@pytest.mark.parametrize(("counted", "traced"), [(7, (7, False)), (0, (2, True))])
def test_an_old_sglangs_usage_is_read_unless_it_is_all_zeros(lab, engine, counted, traced):
    daemon, usage = lab.daemon([engine]), {"prompt_tokens": counted, "completion_tokens": counted}
    connection, call = begin(daemon, engine, RESPONSES)
    call.reply(GOOD[RESPONSES] | {"output": [{"content": [{"text": "12345678"}]}], "usage": usage})
    record = record_of(daemon, receive(connection))
    assert (record["output_tokens"], record["tokens_estimated"]) == traced
