"""`tailgate replay`, and what the scheduler may know of a forced length."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import COMPLETIONS, body_for, receive, run
from real_servers import Llama
from scripted import ScriptedEngine
from tiny_model import BOS, EOS, FIRST_PIECE

ORACLES = ["oracle_probe_lfs", "exact_length_lpt"]
OTHERS = ["auto", "least_in_flight", "fcfs", "lfs", "predicted_lfs", "history_lfs"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_trace(lab, *requests):
    common = {"format": 1, "kind": "request", "wave": "w", "group": "g", "prompt_tokens": 6, "max_tokens": 500}
    numbered = (common | {"id": f"id{i}", "serial": i} | request for i, request in enumerate(requests))
    return write_lines(lab.folder / "trace.jsonl", numbered)


def replay(daemon, *arguments, **settings):
    done = run("replay", *arguments, "--table", "jsonl", url=daemon.url, **settings)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def work_of(records):
    groups = {}
    for r in records:
        groups.setdefault(r["group"], []).append((r["prompt_tokens"], r["output_tokens"], r["finish_reason"]))
    return sorted(map(sorted, groups.values()))


@pytest.mark.parametrize("cutting", [{}, {"cut_every": 7}])
def test_a_run_on_llama_server_is_replayed_with_its_lengths(lab, cutting):
    daemon = lab.daemon([Llama(lab), Llama(lab)], token="secret", **cutting)
    for wave in "ab":
        bodies = [{"prompt": [BOS] + [FIRST_PIECE + i % 4] * (3 + i % 4), "seed": i + ord(wave)} for i in range(16)]
        common = {"max_tokens": 30, "top_k": 0, "min_p": 0, "logit_bias": [[EOS, 2.5]]}
        sent = [daemon.send("POST", COMPLETIONS, body | common, {"X-Tailgate-Wave": wave}) for body in bodies]
        assert {receive(connection).status for connection in sent} == {200}
    (trace := lab.folder / "run.msgpack").write_bytes(daemon.get("/tailgate/v1/traces?format=msgpack").body)
    rows = replay(daemon, trace, token="secret")
    assert [(row["recorded_wave"], row["requests"], row["differing"]) for row in rows] == [("a", 16, 0), ("b", 16, 0)]
    for row in rows:
        recorded, replayed = (daemon.traces(kind="request", wave=row[key]) for key in ("recorded_wave", "wave"))
        assert work_of(replayed) == work_of(recorded) and len({r["output_tokens"] for r in recorded}) > 4
        assert not any(r["tokens_estimated"] for r in replayed) and {r["max_tokens"] for r in replayed} == {30}


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_conversations_from_a_csv_file_run_turn_by_turn(lab, dialect):
    daemon = lab.daemon(lab.engines(2, dialect=dialect))
    rows = [f"=wave\x1b,g,{sample},{turn},{100 + 80 * turn},{20 + sample}" for sample in range(3) for turn in range(3)]
    (path := lab.folder / "lengths.csv").write_text(
        "\n".join(["wave,group,sample,turn,prompt_tokens,output_tokens", *rows])
    )
    done = run("replay", path, "--tool-time", "30ms", url=daemon.url)
    assert (
        done.returncode == 0
        and "=wave\\x1b" in done.stdout
        and done.stdout.splitlines()[-1].split()[1:3] == ["9", "189"]
    )
    for length in (20, 21, 22):
        turns = [record for record in daemon.traces(kind="request") if record["output_tokens"] == length]
        assert [(turn["prompt_tokens"], turn["later_turn"]) for turn in turns] == [
            (100, False),
            (180, True),
            (260, True),
        ]
        assert turns[1]["queued"] - turns[0]["ended"] >= 0.03


def test_a_turn_waits_for_its_recorded_tool_time_or_else_for_the_flag(lab):
    daemon = lab.daemon(lab.engines(1))
    rows = ["sample,turn,prompt_tokens,output_tokens,tool_seconds", "a,0,100,20,", "a,1,180,20,0.4", "a,2,260,20,"]
    (path := lab.folder / "lengths.csv").write_text("\n".join(rows))
    assert run("replay", path, "--tool-time", "30ms", url=daemon.url).returncode == 0
    first, second, third = daemon.traces(kind="request")
    assert second["queued"] - first["ended"] >= 0.4 and third["queued"] - second["ended"] >= 0.03


def first_decisions(lab, policy, lengths):
    """All that the scheduler thinks of a wave before any of it has ended, and whom it starts."""
    engine = lab.engine(faults="stall")
    engine.post("/pause?mode=keep")
    folder = lab.folder / f"state-{lengths[0]}"
    daemon = lab.daemon([engine], policy=policy, max_inflight=2, trace_decisions=1, state_dir=folder)
    sent = []
    for i, length in enumerate(lengths):
        hints = {"Apparent-Limit": 4000, "Exact-Tokens": length, "Predicted-Tokens": 100 + i // 2, "Wave": "w"}
        body = body_for(COMPLETIONS, [i // 2] * 9, length, ignore_eos=True)
        sent.append(daemon.send("POST", COMPLETIONS, body, {f"X-Tailgate-{k}": str(v) for k, v in hints.items()}))
        daemon.await_status(queued=i + 1)
    engine.post("/resume")
    daemon.await_status(in_flight=len(lengths) if policy == "least_in_flight" else 2)
    decisions = daemon.traces(kind="decision")
    engine.fault("")
    assert [receive(connection).json["usage"]["completion_tokens"] for connection in sent] == lengths
    records = sorted(daemon.traces(kind="request"), key=lambda record: record["serial"])
    assert {(r["max_tokens"], r["finish_reason"]) for r in records} == {(4000, "stop")}
    started = [records[decision["serial"] - 1]["predicted_tokens"] for decision in decisions]
    return started, [
        (d["serial"], d["rank_tokens"], d["chunk_tokens"], d["candidates"][0]["expected_tokens"]) for d in decisions
    ]


@pytest.mark.parametrize("policy", OTHERS + ORACLES)
def test_only_the_oracles_can_read_a_forced_length(lab, policy):
    lengths = [5, 30, 200, 700, 1500, 3000]
    same = first_decisions(lab, policy, lengths) == first_decisions(lab, policy, lengths[::-1])
    assert same == (policy not in ORACLES)


def test_neither_an_oracles_trace_nor_an_earlier_replay_gives_lengths_away(lab):
    rng, daemon = random.Random(0), lab.daemon(lab.engines(1), policy="history_lfs")
    lengths = [rng.randint(1, 300) for _ in range(8)]
    oracles = [{"group": n, "output_tokens": n, "predicted_tokens": n, "predicted_by": "hint"} for n in lengths]
    trace = write_trace(lab, *(request | {"max_tokens": None} for request in oracles))

    def sources(*flags):
        [row] = replay(daemon, trace, *flags)
        records = daemon.traces(kind="request", wave=row["wave"])
        assert {record["max_tokens"] for record in records} == {2**31 - 1}
        return {record["predicted_by"] for record in records}

    assert [sources(), sources()] == [{"prior"}, {"prior"}]
    assert [sources("--salt", "off"), sources("--salt", "off")] == [{"prior"}, {"history"}]
    trace = write_trace(lab, *(request | {"predicted_tokens": 50, "max_tokens": None} for request in oracles))
    assert sources() == {"hint"}


def test_supplied_tokens_are_forced_and_go_on_across_a_cut(lab):
    engine = ScriptedEngine(lab, "vllm", {"/v1/chat/completions/render": {"sampling_params": {"max_tokens": 4096}}})
    daemon, prompt, output = lab.daemon([engine], cut_every=3), [1000 + i for i in range(7)], [9, 8, 7, 6, 5]
    trace = write_trace(lab, {"output_tokens": 4, "choice": 2})
    line = {"id": "id0", "choice": 2, "prompt_token_ids": prompt, "token_ids": output}
    with ThreadPoolExecutor() as pool:
        rows = pool.submit(replay, daemon, trace, "--tokens", write_lines(lab.folder / "tokens.jsonl", [line]))
        for made, most in [(0, 3), (3, 2)]:
            call = engine.next_call()
            sent = call.json["prompt"]
            assert call.json["vllm_xargs"] == {"tailgate_start": 7, "tailgate_tokens": output}
            assert (sent[0], sent[5:], call.json["max_tokens"]) == (1000, prompt[5:] + output[:made], most)
            assert sent[1:5] != prompt[1:5] and not any(name.startswith("x-tailgate") for name in call.headers)
            choice = {"index": 0, "text": "a" * most, "token_ids": output[made:][:most], "finish_reason": "length"}
            call.reply({"choices": [choice], "usage": {"prompt_tokens": len(sent), "completion_tokens": most}})
        assert [(row["output_tokens"], row["differing"]) for row in rows.result()] == [(5, 0)]


def test_a_replay_that_is_not_faithful_fails(lab):
    trace = write_trace(lab, {"output_tokens": 4}, {"output_tokens": 200000, "max_tokens": None})
    daemon = lab.daemon(lab.engines(1))
    done = run("replay", trace, url=daemon.url)
    assert done.returncode == 1 and "the request of record 2 failed: status 400: max_tokens must" in done.stderr

    trace = write_trace(lab, {"output_tokens": 4})
    tokens = write_lines(lab.folder / "tokens.jsonl", [{"id": "id0", "token_ids": [1, 2]}])
    done = run("replay", trace, "--tokens", tokens, url=daemon.url)
    assert done.returncode == 1 and "needs vLLM with TAILGATE_PLUGIN=replay" in done.stderr

    engine = ScriptedEngine(lab)
    daemon = lab.daemon([engine], state_dir=lab.folder / "other")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, "replay", trace, url=daemon.url)
        engine.next_call().reply({"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 3}})
        assert running.result().returncode == 1 and "1 requests did not end at their" in running.result().stderr
    daemon.process.stop()
    assert "cannot reach the daemon" in run("replay", trace, url=daemon.url).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "no line has the id and choice of a request"),
        (b'{"id": "other", "token_ids": [1]}', "no line has the id and choice of a request"),
        (
            b'\xef\xbb\xbf{"id": "id0", "token_ids": [1]}\r\n\r\n{"id": "id0", "token_ids": [1]}',
            "line 3: line 1 has the same",
        ),
        (b'{"id": "id0", "token_ids": [1, -1]}', "line 1: token_ids must be a list"),
        (b'{"id": "id0", "prompt_token_ids": "1 2"}', "line 1: prompt_token_ids must be a list"),
        (b'{"id": "id0", "tokens": [1]}', "line 1: it has neither token_ids nor prompt_token_ids"),
        (b'{"id": "id0", "choice": "1", "token_ids": [1]}', "line 1: choice must be"),
        (b'[{"id": "id0", "token_ids": [1]}]', "line 1: each line must be an object whose id"),
        (b'{\n"id": "id0"}', "each line must be one JSON object"),
        ('{"id": "id0"}'.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_file_of_tokens_names_its_line(lab, text, message):
    (path := lab.folder / "tokens.jsonl").write_bytes(text)
    done = run("replay", write_trace(lab, {"output_tokens": 4}), "--tokens", path, url="127.0.0.1:1")
    assert done.returncode == 1 and message in done.stderr
