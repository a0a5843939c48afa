"""Episodes, prefix hits and evaluation, from a daemon's requests to each format of its trace."""

import csv
import io

import pytest
from dumps import dump, page_data, strict_json, write_records
from harness import COMPLETIONS, body_for, receive, wait_for
from scripted import ScriptedEngine

SESSION = '=cmd|"<script>alert(1)</script>'
WAVE = {"X-Tailgate-Wave": "w"}


def take_turn(daemon, engine, prompt_tokens, cached_tokens, headers):
    connection = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, [7] * prompt_tokens), WAVE | headers)
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 10}
    if cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    engine.next_call().reply({"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": usage})
    assert receive(connection).status == 200


def play(lab, cached):
    """An episode of three turns, with a request of evaluation in its midst. Gives the daemon and its records."""
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], cut="off")
    take_turn(daemon, engine, 100, cached[0], {"X-Session-ID": SESSION})
    take_turn(daemon, engine, 40, 40, {"X-Tailgate-Evaluation": "true"})
    for prompt_tokens, cached_tokens in zip((200, 300), cached[1:], strict=True):
        take_turn(
            daemon,
            engine,
            prompt_tokens,
            cached_tokens,
            {"X-Session-ID": SESSION, "X-Dynamo-Session-Final": str(prompt_tokens == 300)},
        )
    wait_for(lambda: {wave["requests"] for wave in daemon.traces(kind="wave")} == {1, 3})
    return daemon, daemon.traces()


def of_kind(records, kind, evaluation=False):
    return [record for record in records if record["kind"] == kind and record["evaluation"] == evaluation]


def test_every_format_names_the_turns(lab):
    daemon, records = play(lab, [0, 96, 204])
    turns, [wave] = of_kind(records, "request"), of_kind(records, "wave")
    told = [(turn["episode"], turn["session"], turn["turn"], turn["cached_tokens"]) for turn in turns]
    assert told == [(1, SESSION, 0, 0), (1, SESSION, 1, 96), (1, SESSION, 2, 204)]
    tools = [turns[i]["queued"] - turns[i - 1]["ended"] for i in (1, 2)]
    assert [turn["tool_seconds"] for turn in turns] == pytest.approx([None, *tools], abs=1e-5)
    expected = {"episodes": 1, "turns": 3, "longest_turns": 3, "repeated_tokens": 110 + 210, "prompt_tokens": 600}
    assert wave.items() >= (expected | {"prefix_hit_share": 0.5, "prefix_hit_basis": "replies"}).items()
    assert wave["tool_seconds"] == pytest.approx(sum(tools), abs=1e-5)

    trace = write_records(lab.folder, records)
    rows = list(csv.DictReader(io.StringIO(dump(trace, "csv", "--kind", "request").decode())))
    assert [[row[key] for key in ("session", "turn", "cached_tokens", "evaluation", "other")] for row in rows[:3]] == [
        [f"'{SESSION}", "0", "0", "false", ""],
        ["", "0", "40", "true", ""],
        [f"'{SESSION}", "1", "96", "false", ""],
    ]
    begun = [event for event in strict_json(dump(trace, "perfetto"))["traceEvents"] if event["ph"] == "b"]
    calls = [event["args"] for event in begun if event["name"] == "request" and not event["args"]["evaluation"]]
    assert [(call["episode"], call["session"], call["turn"], call["cached_tokens"]) for call in calls] == told
    assert [event["ts"] for event in begun if event["name"] == "tool"] == pytest.approx(
        [turn["ended"] * 1e6 for turn in turns[:2]], abs=10
    )
    assert [event["args"]["requests"] for event in begun if event["name"] == "evaluation"] == [1]

    shown = page_data(dump(trace, "html"))["waves"]
    assert sorted((one["evaluation"], one["name"], one["requests"], one["has_episodes"]) for one in shown) == [
        (False, "w", 3, True),
        (True, "w", 1, False),
    ]
    assert daemon.metric("tailgate_last_wave_seconds") == pytest.approx(wave["wall_seconds"], rel=1e-3)
    totals = ("waves", "evaluation_waves", "evaluation_requests", "evaluation_output_tokens")
    assert [daemon.metric(f"tailgate_{name}_total") for name in totals] == [1, 1, 1, 10]


def test_hits_are_unknown_where_replies_leave_them_out(lab):
    _, records = play(lab, [None, 96, None])
    assert [turn["cached_tokens"] for turn in of_kind(records, "request")] == [None, 96, None]
    [wave] = of_kind(records, "wave")
    assert (wave["prefix_hit_share"], wave["prefix_hit_basis"]) == (None, None)


def test_vllms_counters_stand_in_for_replies(lab):
    counters = b'vllm:prompt_tokens_total{engine="0"} %d\nvllm:prompt_tokens_cached_total{engine="0"} %d\n'
    engine = ScriptedEngine(lab, "vllm", {"/metrics": counters % (5000, 4000)})
    daemon = lab.daemon([engine], cut="off", poll_interval="20ms")

    def await_polls():
        before = sum(call.path == "/metrics" for call in engine.received)
        wait_for(lambda: sum(call.path == "/metrics" for call in engine.received) >= before + 2)

    connection = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, [7] * 200))
    call = engine.next_call()
    await_polls()
    engine.pages["/metrics"] = counters % (5200, 4050)
    await_polls()
    call.reply({"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]})
    assert receive(connection).status == 200
    [wave] = daemon.await_waves(1)
    assert (wave["prefix_hit_share"], wave["prefix_hit_basis"]) == (0.25, "counters")
