"""The Responses API and the Messages API, called directly and through tailgate."""

import pytest
from harness import MESSAGES, RESPONSES, body_for, lasting, wait_for

from .fleet import GREEDY_CHOICES, SLOTS, STREAMED_OR_NOT
from .syncs import assert_committed, begin_sync, record_of

AGENT_ROUTES = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


def greedy_turn(path, max_tokens=12, stream=False, **more):
    return path, body_for(path, [1], max_tokens, stream=stream, temperature=0, **more)


def directly(fleet, engine, path, body, headers=None):
    """Once SGLang has reloaded its weights, only tailgate knows its model by the old name."""
    name = engine.get("/model_info").json.get("served_model_name") if fleet.kind == "sglang" else None
    return engine.post(path, body | {"model": name or body["model"]}, headers)


def daemon_of_a_full_engine(fleet):
    """These routes cannot forbid the end token, so a turn is made to last by waiting in an engine that is full."""
    fleet.require("aborts")
    daemon = fleet.daemon(fleet.engines[:1])
    fleet.begin(fleet.engines[0], *fleet.endless_request(prompt=[40], n=SLOTS, **GREEDY_CHOICES))
    wait_for(lambda: fleet.running() > 1, "the engine to fill")
    return daemon


def summary(path, reply):
    """Returns the text, how it ended, and the tokens of the prompt and of the output."""
    assert reply.status == 200 and reply.complete, reply.body
    streamed = reply.headers.get_content_type() == "text/event-stream"
    if path == RESPONSES:
        whole = reply.frames[-1]["response"] if streamed else reply.json
        text = "".join(part["text"] for item in whole["output"] for part in item["content"])
        return text, whole["status"], whole["usage"]["input_tokens"], whole["usage"]["output_tokens"]
    if streamed:
        deltas, usage = [frame["delta"] for frame in reply.frames if "delta" in frame], {}
        for frame in reply.frames:
            usage |= frame.get("message", frame).get("usage", {})
        text, reason = "".join(delta.get("text", "") for delta in deltas), deltas[-1].get("stop_reason")
    else:
        text = "".join(block["text"] for block in reply.json["content"])
        reason, usage = reply.json.get("stop_reason"), reply.json["usage"]
    cached = sum(usage.get(f"cache_{how}_input_tokens") or 0 for how in ("read", "creation"))
    return text, reason, usage["input_tokens"] + cached, usage["output_tokens"]


@STREAMED_OR_NOT
@AGENT_ROUTES
def test_an_agents_route_gives_what_the_engine_gives(fleet, path, stream):
    if path == RESPONSES:
        fleet.require("responses")
    daemon, request = fleet.daemon(), (*greedy_turn(path, stream=stream), lasting(99))
    reply = daemon.post(*request)
    assert summary(path, reply) == summary(path, directly(fleet, fleet.engines[0], *request))
    record = record_of(daemon, reply)
    assert (record["prompt_tokens"], record["output_tokens"]) == summary(path, reply)[2:]
    assert (record["route"], record["finish_reason"], record["tokens_estimated"]) == (path, "length", False)


def test_agents_are_served_by_the_weights_that_their_replies_name(fleet):
    fleet.require("responses")
    daemon = fleet.daemon(max_inflight=1)
    requests = [
        (*greedy_turn(path, 24, stream), lasting(99)) for path in (RESPONSES, MESSAGES) for stream in (False, True)
    ]

    def made_directly():
        return [summary(request[0], directly(fleet, fleet.engines[0], *request)) for request in requests]

    expected = {"0": made_directly()}
    replies = [fleet.begin(daemon, *request) for request in requests]
    wait_for(lambda: daemon.status["in_flight"] or any(reply.done() for reply in replies), "a request to run")
    sync = begin_sync(fleet, daemon, "7", "new", "carry")
    wait_for(lambda: daemon.status["admission"] == "closed" or sync.done(), "the sync to begin")
    replies += [fleet.begin(daemon, *request) for request in requests]
    assert_committed(sync)
    versions = [reply.result().headers["X-Tailgate-Version"] for reply in replies]
    expected["7"] = made_directly()
    assert "0" in versions and versions[4:] == ["7"] * 4 and expected["0"][0] != expected["7"][0]
    for i, (reply, version) in enumerate(zip(replies, versions, strict=True)):
        assert summary(requests[i % 4][0], reply.result()) == expected[version][i % 4]


@STREAMED_OR_NOT
@AGENT_ROUTES
def test_an_aborted_turn_does_not_pass_for_one_that_has_ended(fleet, path, stream):
    daemon = daemon_of_a_full_engine(fleet)
    reply = fleet.begin(daemon, *greedy_turn(path, stream=stream))
    wait_for(lambda: daemon.status["in_flight"] or reply.done(), "the request to be sent")
    fleet.abort(daemon)
    assert summary(path, reply.result())[1] == ("cancelled" if path == RESPONSES else None)
    assert record_of(daemon, reply.result())["finish_reason"] == "abort"


def test_a_stored_response_is_found_by_its_later_calls(fleet):
    daemon = fleet.daemon(policy="least_in_flight")
    replies = [daemon.post(*greedy_turn(RESPONSES, 4))]
    for _ in range(2):
        replies.append(daemon.post(*greedy_turn(RESPONSES, 4, previous_response_id=replies[-1].json["id"])))
    records = [record_of(daemon, reply) for reply in replies]
    assert [(r["episode"], r["turn"], r["status"]) for r in records] == [
        (records[0]["episode"], i, 200) for i in range(3)
    ]
    assert records[0]["prompt_tokens"] < records[1]["prompt_tokens"] < records[2]["prompt_tokens"]
    assert all(r["output_tokens"] and r["tokens_estimated"] != fleet.has("responses") for r in records)

    # A daemon that has never seen the responses asks the engines for them.
    for engine in fleet.engines:
        first, second = (directly(fleet, engine, *greedy_turn(RESPONSES, 4)).json for _ in range(2))
        assert daemon.get(f"{RESPONSES}/{first['id']}").json["output"] == first["output"]
        reply = daemon.post(*greedy_turn(RESPONSES, 4, previous_response_id=second["id"]))
        assert (reply.status, reply.headers["X-Tailgate-Replica"]) == (200, engine.url)
    unknown = f"{RESPONSES}/resp_unknown"
    assert daemon.get(unknown).status == fleet.engines[0].get(unknown).status == 404


def test_a_background_response_is_traced_when_it_ends(fleet):
    fleet.require("responses")
    daemon = fleet.daemon()
    short = daemon.post(*greedy_turn(RESPONSES, 6, background=True), lasting(99))
    assert (short.json["status"], short.headers["X-Tailgate-Version"]) == ("queued", "0")
    [record] = wait_for(lambda: daemon.traces(kind="request"), "the record")
    assert (record["output_tokens"], record["finish_reason"]) == (6, "length")
    assert daemon.get(f"{RESPONSES}/{short.json['id']}").json["usage"]["output_tokens"] == 6


def test_a_background_response_holds_up_a_drain_until_it_is_cancelled(fleet):
    daemon = daemon_of_a_full_engine(fleet)
    long = daemon.post(*greedy_turn(RESPONSES, background=True))
    sync = begin_sync(fleet, daemon, "7", "new", "drain")
    wait_for(lambda: daemon.status["admission"] == "closed" or sync.done(), "the sync to begin")
    assert long.headers["X-Tailgate-Request"] in daemon.status["waiting_for"]
    assert daemon.post(f"{RESPONSES}/{long.json['id']}/cancel").json["status"] == "cancelled"
    fleet.abort(fleet.engines[0])
    assert_committed(sync)
    assert record_of(daemon, long)["finish_reason"] == "abort"
