"""What a request says of its episode, its priority and whether it is evaluation."""

import json

import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, receive
from http_stub import SAMPLE, STREAM_HEAD, chunk
from scripted import ScriptedEngine

import tailgate

WAVES = "/tailgate/v1/waves"


def record_of(daemon, reply):
    assert reply.status == 200, reply.body
    (record,) = [r for r in daemon.traces(kind="request") if r["id"] == reply.headers["X-Tailgate-Request"]]
    return record


def turn(daemon, prompt, headers=None, **top):
    """No prompt here begins with another, so only a name can join two turns."""
    body = body_for(COMPLETIONS, prompt, 8, top=top)
    record = record_of(daemon, daemon.post(COMPLETIONS, body, {"X-Tailgate-Wave": "w"} | (headers or {})))
    return record["episode"], record["turn"]


def test_each_session_header_names_an_episode(lab):
    daemon = lab.daemon([lab.engine()])
    names = "X-Tailgate-Episode X-Session-ID X-Dynamo-Session-ID X-Claude-Code-Session-Id Thread-Id Session-Id"
    for i, name in enumerate(f"{names} session_id X-Session-Affinity X-SMG-Routing-Key".split()):
        episode, _ = turn(daemon, [i, 1], {name: f"e{i}"})
        assert turn(daemon, [i, 2, 3], {name: f"other{i}"})[1] == 0, name
        assert turn(daemon, [i, 3, 4], {name: f"e{i}"}) == (episode, 1), name
    episode, _ = turn(daemon, [50, 1], session_id="in the body")
    assert turn(daemon, [50, 2, 3], session_id="in the body") == (episode, 1)


def test_a_subagent_is_an_episode_of_its_own(lab):
    daemon = lab.daemon([lab.engine()])
    parent = {"X-Claude-Code-Session-Id": "s"}
    episode, _ = turn(daemon, [1, 1], parent)
    assert turn(daemon, [2, 2, 2], parent | {"X-Claude-Code-Agent-Id": "a"})[1] == 0
    assert turn(daemon, [3, 3, 3], parent) == (episode, 1)


def test_the_choices_of_a_request_are_not_the_turns_of_its_session(lab):
    daemon = lab.daemon([lab.engine()])
    session = {"X-Session-ID": "s", "X-Tailgate-Wave": "w"}
    episode, _ = turn(daemon, [1, 1], session)
    assert daemon.post(COMPLETIONS, body_for(COMPLETIONS, [2, 2, 2], 8, n=3), session).status == 200
    assert len({record["episode"] for record in daemon.traces(kind="request")}) == 4
    assert turn(daemon, [3, 3, 3], session) == (episode, 1)


def test_a_finished_session_has_no_further_turn(lab):
    daemon = lab.daemon([lab.engine()])
    turn(daemon, [1, 1], {"X-Session-ID": "a b/c"})
    assert daemon.post("/finish_session?session_id=a+b%2Fc", None).status == 200
    assert turn(daemon, [2, 2, 2], {"X-Session-ID": "a b/c"})[1] == 0
    turn(daemon, [3, 3], {"X-Dynamo-Session-ID": "d", "X-Dynamo-Session-Final": "true"})
    assert turn(daemon, [4, 4, 4], {"X-Dynamo-Session-ID": "d"})[1] == 0


def said(i):
    return f"a long enough answer,\nwhich is number {i} of its group"


def called(i):
    return {"role": "assistant", "content": "the same", "tool_calls": [{"id": f"call-{i}", "type": "function"}]}


QUESTION = {"role": "user", "content": "what now?"}
FORMS = {
    "ids": (
        VLLM_GENERATE,
        lambda i: {"token_ids": [7, 8, 9, *([] if i is None else [*range(100 * i, 100 * i + 30), 5])]},
        lambda i, _: {"token_ids": [*range(100 * i, 100 * i + 30), 2]},
    ),
    "text": (
        COMPLETIONS,
        lambda i: {"prompt": "what now?" + ("" if i is None else f"{said(i)} and then?")},
        lambda i, _: {"text": said(i)},
    ),
    "chat": (
        CHAT,
        lambda i: {"messages": [QUESTION, *([] if i is None else [{"role": "assistant", "content": said(i)}])]},
        lambda i, key: {key: {"content": said(i), "reasoning": "not sent back"}},
    ),
    "tool call": (
        CHAT,
        lambda i: {"messages": [QUESTION, *([] if i is None else [called(i), {"role": "tool", "content": said(0)}])]},
        lambda i, key: {key: called(i)},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_siblings_without_sessions_are_told_apart_by_their_answers(lab, form, stream):
    route, prompt, output = FORMS[form]
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], cut="off")

    def answer(connection, call, i):
        reply = {"choices": [{"index": 0, "finish_reason": "stop"} | output(i, "delta" if stream else "message")]}
        if stream:
            frames = b"data: %s\n\ndata: [DONE]\n\n" % json.dumps(reply).encode()
            call.finish(STREAM_HEAD + chunk(frames) + chunk(b""))
        else:
            call.reply(reply)
        record = record_of(daemon, receive(connection))
        return record["episode"], record["turn"]

    def ask(i):
        return daemon.send("POST", route, prompt(i) | {"stream": stream}, {"X-Tailgate-Wave": "w"}), engine.next_call()

    first_turns = [ask(None) for _ in range(3)]
    episodes = [answer(*asked, i)[0] for i, asked in enumerate(first_turns)]
    assert [answer(*ask(i), 9) for i in (1, 0, 2)] == [(episodes[i], 1) for i in (1, 0, 2)]


def order_of(lab, engine, requests, route=COMPLETIONS):
    """The order in which requests, each a body's fields and headers, leave the queue for an engine with one slot."""
    daemon = lab.daemon([f"{engine.url}?slots=1"], max_inflight=1, cut="off")
    connections = [daemon.send("POST", route, body_for(route, [99]))]
    call = engine.next_call()
    for i, (top, headers) in enumerate(requests):
        connections.append(daemon.send("POST", route, body_for(route, [i], top=top), headers))
        daemon.await_status(queued=i + 1)
    order = []
    for _ in requests:
        call.reply(SAMPLE)
        call = engine.next_call()
        order += call.json.get("prompt") or call.json["input_ids"]
        assert requests[order[-1]][0].items() <= call.json.items()
    call.reply(SAMPLE)
    assert all(receive(connection).status == 200 for connection in connections)
    return order


@pytest.mark.parametrize(
    ("kind", "flags", "order"),
    [
        ("vllm", {}, [3, 0, 2, 1]),
        ("sglang", {}, [1, 2, 0, 3]),
        ("sglang", {"enable_priority_scheduling": True}, [1, 2, 3, 0]),
        ("sglang", {"enable_priority_scheduling": True, "default_priority_value": 3}, [1, 0, 2, 3]),
        ("sglang", {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [3, 2, 1, 0]),
    ],
)
def test_a_priority_is_read_as_the_engine_would(lab, kind, flags, order):
    engine = ScriptedEngine(lab, kind, {"/server_info": flags})
    requests = [({}, {}), ({"priority": 5}, {}), ({"priority": 2}, {}), ({"priority": -5}, {})]
    assert order_of(lab, engine, requests, SGLANG_GENERATE if kind == "sglang" else COMPLETIONS) == order


def test_a_priority_in_a_header_overrides_that_in_the_body(lab):
    requests = [
        ({"priority": -9}, {"X-Tailgate-Priority": "1", "X-Vllm-Priority": "-9"}),
        ({}, {"X-Vllm-Priority": "soon"}),
        ({"priority": 9}, {"X-Vllm-Priority": "-1"}),
        ({"nvext": {"agent_hints": {"priority": 2}}}, {}),
        ({}, {"X-Dynamo-Request-Priority": "3"}),
        ({}, {"X-Tailgate-Priority": "-4"}),
    ]
    assert order_of(lab, ScriptedEngine(lab, "vllm"), requests) == [5, 4, 3, 2, 1, 0]


def test_engines_that_disagree_on_priority_leave_it_to_the_header(lab):
    daemon = lab.daemon([lab.engine(), lab.engine(dialect="sglang")])
    body = body_for(COMPLETIONS, top={"priority": 4})
    assert record_of(daemon, daemon.post(COMPLETIONS, body))["priority"] == 0
    assert record_of(daemon, daemon.post(COMPLETIONS, body, {"X-Tailgate-Priority": "7"}))["priority"] == 7


def test_evaluation_is_marked_by_a_header(lab):
    daemon = lab.daemon([lab.engine()])
    for value, marked in ("true", True), ("False", False), ("1", True):
        reply = daemon.post(CHAT, body_for(CHAT, [value]), {"X-Tailgate-Evaluation": value})
        assert record_of(daemon, reply)["evaluation"] == marked


def test_a_wave_and_its_items_take_the_same_hints(lab):
    daemon = lab.daemon([lab.engine()])
    items = [
        {"group": "a", "body": body_for(COMPLETIONS, [1], top={"priority": 9})},
        {"group": "b", "body": body_for(COMPLETIONS, [2]), "priority": -2, "evaluation": False, "episode": "e"},
    ]
    wave = tailgate.Client(daemon.url).wave(COMPLETIONS, items, name="w", priority=3, evaluation=True)
    assert [result.status for result in wave] == [200, 200]
    records = {record["group"]: record for record in daemon.traces(kind="request")}
    assert [(records[g]["priority"], records[g]["evaluation"]) for g in "ab"] == [(3, True), (-2, False)]
    assert turn(daemon, [2, *range(900)], {"X-Tailgate-Episode": "e"}) == (records["b"]["episode"], 1)


def test_bad_hints_are_refused_by_name(lab):
    daemon = lab.daemon([lab.engine()])
    body = body_for(COMPLETIONS)
    for name, value in ("Priority", "high"), ("Priority", "1.5"), ("Evaluation", "maybe"), ("Episode", "e" * 257):
        reply = daemon.post(COMPLETIONS, body, {f"X-Tailgate-{name}": value})
        assert reply.status == 400 and f"X-Tailgate-{name} must be" in reply.error
    reply = daemon.post(COMPLETIONS, body | {"priority": "high"})
    assert (reply.status, reply.error) == (400, "the field priority must be a whole number")
    for item in {"priority": "high"}, {"evaluation": 1}, {"episode": "e", "samples": 2}:
        reply = daemon.post(WAVES, {"route": COMPLETIONS, "requests": [item | {"body": body}]})
        assert reply.status == 400 and reply.error.startswith(f"requests[0]: the field {next(iter(item))} ")
    assert daemon.post(COMPLETIONS, body, {"X-Session-ID": "e" * 257}).status == 200


def test_an_engine_without_a_prefix_cache_is_noticed(lab):
    pages = [
        ("sglang", {"/server_info": {"disable_radix_cache": False}}),
        ("sglang", {"/server_info": {"disable_radix_cache": True}}),
        ("vllm", {"/metrics": b'vllm:cache_config_info{enable_prefix_caching="False",engine="0"} 1\n'}),
        ("vllm", {"/server_info": {"vllm_config": {"cache_config": {"enable_prefix_caching": False}}}}),
    ]
    engines = [ScriptedEngine(lab, *how) for how in pages]
    daemon = lab.daemon(engines)
    daemon.process.stop()
    assert [f"{engine.url} has its prefix cache off" in daemon.process.log for engine in engines] == [
        False,
        True,
        True,
        True,
    ]
