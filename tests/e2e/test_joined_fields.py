"""What a joined reply says beside its tokens: experts, unknown fields, cached tokens and versions."""

import base64
import json

import pytest
from harness import COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, receive, wait_for
from http_stub import STREAM_HEAD, chunk
from scripted import ScriptedEngine, Sglang

PROMPT, LENGTH = [11, 12, 13], 10
SGLANG = {"/server_info": {"version": "1.0.1"}, "/model_info": {"weight_version": "default"}, "/ready": {}}


def serve(engine, extra):
    """Answers vLLM calls until one ends the sample. `extra(known, made, call)` gives a choice's other fields."""
    for number in range(LENGTH):
        call = engine.next_call()
        known = len(call.json["token_ids"])
        left = len(PROMPT) + LENGTH - known
        made = min(call.json["sampling_params"]["max_tokens"], left)
        choice = {"finish_reason": "stop" if made == left else "length", "token_ids": [5] * made}
        call.reply({"choices": [choice | extra(known, made, number)]})
        if made == left:
            return


def generate(lab, extra, cut_every=4):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], cut_every=cut_every, policy="fcfs")
    client = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, PROMPT))
    serve(engine, extra)
    return daemon, engine, client


def experts(marks, start):
    data = base64.b64encode(bytes(mark for mark in marks for _ in range(4))).decode()
    return {"data": data, "shape": [len(marks), 2, 2], "start": start, "dtype": "uint8"}


@pytest.mark.parametrize("skips_rows", [True, False])
def test_experts_in_an_object_come_from_the_calls_that_sampled_their_tokens(lab, skips_rows):
    def extra(known, made, number):
        start = known - 1 if number and skips_rows else 0
        return {"routed_experts": experts([number] * (known + made - 1 - start), start)}

    daemon, _, client = generate(lab, extra)
    assert receive(client).json["choices"][0]["routed_experts"] == experts([0] * 6 + [1] * 4 + [2] * 2, 0)
    assert daemon.traces(kind="request")[0]["unjoined"] is None


UNJOINABLE = {
    "experts in lists": ("routed_experts", lambda known, made: [[1, 2]] * (known + made - 1)),
    "experts with a row too many": ("routed_experts", lambda known, made: experts([0] * (known + made), 0)),
    "a list": ("entropies", lambda known, made: [0.5] * made),
    "a nested list": ("entropies", lambda known, made: {"entropies": [0.5] * made}),
    "a list of another length": ("marks", lambda known, made: list(range(known, known + 2 * made))),
    "a blob": ("states", lambda known, made: base64.b64encode(bytes([known]) * 32 * made).decode()),
}


@pytest.mark.parametrize("form", UNJOINABLE)
def test_a_field_that_cannot_be_joined_is_drawn_again_whole_and_ends_cutting(lab, form):
    name, value = UNJOINABLE[form]
    daemon, engine, client = generate(lab, lambda known, made, _: {name: value(known, made)})
    assert receive(client).json["choices"][0][name] == value(len(PROMPT), LENGTH)
    client = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, PROMPT))
    serve(engine, lambda *_: {})
    receive(client)
    first, second = daemon.traces(kind="request")
    assert (first["unjoined"], first["redraws"], first["output_tokens"]) == (name, 1, LENGTH)
    assert "cannot be joined" in second["whole_because"]
    daemon.await_log(f"the field {name} in the replies")


def test_experts_that_a_cut_call_left_out_are_not_taken_from_a_later_prefill(lab):
    def extra(known, made, number):
        return {"routed_experts": experts([number] * (known + made - 1), 0) if number else None}

    daemon, _, client = generate(lab, extra)
    assert receive(client).json["choices"][0]["routed_experts"] == experts([2] * 12, 0)
    assert [p["output_tokens"] for p in daemon.traces(kind="request")[0]["placements"]] == [4, 0, LENGTH]


def test_unknown_fields_that_do_not_grow_are_the_last_calls(lab):
    def extra(known, made, number):
        return {"trace": f"{number:036}", "host": "n" * (number + 1), "tags": ["a", "b"], "times": {"queue": number}}

    daemon, _, client = generate(lab, extra)
    assert receive(client).json["choices"][0].items() >= {"host": "nnn", "token_ids": [5] * LENGTH}.items()
    assert [(record["cuts"], record["unjoined"]) for record in daemon.traces(kind="request")] == [(2, None)]


def sglang_reply(ids, finish="stop", **meta):
    meta = {"finish_reason": {"type": finish}, "prompt_tokens": 3, "completion_tokens": len(ids)} | meta
    return {"output_ids": ids, "meta_info": meta}


def test_a_stream_with_such_a_field_goes_on_and_is_marked(lab):
    engine = ScriptedEngine(lab, "sglang", SGLANG)
    daemon = lab.daemon([engine], cut_every=4, policy="fcfs")
    client = daemon.send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE, stream=True))
    for finish in ("length", "stop"):
        frame = json.dumps(sglang_reply([5] * 4, finish, entropies=[0.5] * 4)).encode()
        engine.next_call().finish(STREAM_HEAD + chunk(b"data: %s\n\ndata: [DONE]\n\n" % frame) + chunk(b""))
    assert receive(client).frames[-1]["output_ids"] == [5] * 8
    assert daemon.traces(kind="request")[0]["unjoined"] == "entropies"


@pytest.mark.parametrize("first", [{"cached_tokens": 2, "cached_tokens_details": {"device": 2}}, {"cached_tokens": 0}])
def test_cached_tokens_and_their_details_come_from_one_call(lab, first):
    engine = ScriptedEngine(lab, "sglang", SGLANG)
    client = lab.daemon([engine], cut_every=1).send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE))
    engine.next_call().reply(sglang_reply([5], "length", **first))
    engine.next_call().reply(sglang_reply([6], cached_tokens=3, cached_tokens_details={"device": 3}))
    assert receive(client).json == sglang_reply([5, 6], **first)


@pytest.mark.parametrize("first", [None, {"cached_tokens": 2}])
def test_so_do_those_in_an_openai_usage(lab, first):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine], cut_every=1).send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE))
    for finish, details in [("length", first), ("stop", {"cached_tokens": 3})]:
        usage = {"prompt_tokens": 3, "completion_tokens": 1, "prompt_tokens_details": details}
        engine.next_call().reply({"choices": [{"finish_reason": finish, "token_ids": [5]}], "usage": usage})
    assert receive(client).json["usage"]["prompt_tokens_details"] == first


@pytest.mark.parametrize(("positions", "joined"), [([None, 2, 1], 6), ([None, None, 1], 9), ([None] * 3, None)])
def test_the_first_end_token_that_was_ignored_keeps_its_position(lab, positions, joined):
    engine = ScriptedEngine(lab, "sglang", SGLANG)
    body = body_for(SGLANG_GENERATE, max_tokens=12, ignore_eos=True)
    client = lab.daemon([engine], cut_every=4).send("POST", SGLANG_GENERATE, body)
    for position in positions:
        finish = {"type": "length", "length": 4, "ignored_stop": position and {"position": position}}
        engine.next_call().reply(sglang_reply([5] * 4, finish_reason=finish))
    assert receive(client).json["meta_info"]["finish_reason"]["ignored_stop"] == (joined and {"position": joined})


@pytest.mark.parametrize(("release", "offset"), [("0.25.1", len("\u4e16")), ("0.32.0", len("token_id:5"))])
def test_a_streams_text_offsets_go_on_as_its_release_counts_them(lab, release, offset):
    engine = ScriptedEngine(lab, "vllm", {"/version": {"version": release}, "/detokenize": {"prompt": "\u4e16"}})
    client = lab.daemon([engine], cut_every=1).send("POST", COMPLETIONS, body_for(COMPLETIONS, stream=True))
    for finish in ("length", "stop"):
        logprobs = {"text_offset": [0], "tokens": ["token_id:5"]}
        choice = {"text": "\u4e16", "token_ids": [5], "logprobs": logprobs, "finish_reason": finish}
        frames = b"data: %s\n\ndata: [DONE]\n\n" % json.dumps({"choices": [choice]}).encode()
        engine.next_call().finish(STREAM_HEAD + chunk(frames) + chunk(b""))
    assert [frame["choices"][0]["logprobs"]["text_offset"] for frame in receive(client).frames] == [[0], [offset]]


def engines_spans(*spans):
    starts = [0] + [end for _, end in spans]
    listed = [{"version": name, "start": start, "end": end} for (name, end), start in zip(spans, starts, strict=False)]
    return {"weight_versions": listed, "weight_version": spans[-1][0]}


def versions_of(reply):
    spans = json.loads(reply.headers.get("X-Tailgate-Version-Spans", "[]"))
    return reply.headers["X-Tailgate-Version"], [tuple(span.values()) for span in spans]


def assert_versions(daemon, reply, version, spans):
    assert versions_of(reply) == (version, spans)
    [record] = daemon.traces(kind="request")
    assert (record["version"], [tuple(span.values()) for span in record["version_spans"] or []]) == (version, spans)


def updating_sglang(lab, **info):
    return Sglang(lab, info=info, pages={"/ready": {}, "/abort_request": {}})


@pytest.mark.parametrize(
    ("told", "version", "spans"),
    [
        ([("default", 13), ("1", 20)], "1", [("0", 13, False), ("1", 7, False)]),
        ([("default", 20)], "0", []),
        ([("1", 20)], "1", []),
    ],
)
def test_the_spans_of_a_kept_sample_are_the_engines_own(lab, told, version, spans):
    engine = updating_sglang(lab)
    daemon = lab.daemon([engine], policy="fcfs")
    client, call = daemon.send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE)), engine.next_call()
    assert daemon.sync("1", mode="keep").json["outcome"] == "committed"
    call.reply(sglang_reply([5] * 20, **engines_spans(*told)))
    assert_versions(daemon, receive(client), version, spans)


def test_so_are_those_of_an_update_that_went_around_us(lab):
    engine = updating_sglang(lab)
    daemon = lab.daemon([engine], policy="fcfs")
    client = daemon.send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE))
    engine.next_call().reply(sglang_reply([5] * 20, **engines_spans(("default", 4), ("a", 9), ("b", 20))))
    assert_versions(daemon, receive(client), "b", [("0", 4, False), ("a", 5, False), ("b", 11, False)])


def test_the_label_of_one_api_process_among_several_is_not_believed(lab):
    engine = updating_sglang(lab, version="0.5.12", tokenizer_worker_num=2)
    daemon = lab.daemon([engine], policy="fcfs")
    assert [daemon.sync(version).json["outcome"] for version in "12"] == ["committed"] * 2
    client = daemon.send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE))
    engine.next_call().reply(sglang_reply([5], weight_version="1"))
    assert_versions(daemon, receive(client), "2", [])


def carry(daemon, engine, calls, reply):
    sync = daemon.send("POST", "/tailgate/v1/sync", {"version": "1", "path": "/weights/1", "mode": "carry"})
    for call in calls:
        wait_for(lambda rid=call.json["rid"]: any(rid in str(body) for _, body in engine.posts), "its abort")
        call.reply(reply)
    assert receive(sync).json["outcome"] == "committed"


@pytest.mark.parametrize("ending", ["abort", "client leaves", "error"])
def test_new_weights_that_made_no_token_get_no_credit(lab, ending):
    engine = updating_sglang(lab)
    daemon = lab.daemon([engine], policy="fcfs")
    client = daemon.send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE))
    carry(daemon, engine, [engine.next_call()], sglang_reply([5] * 8, "abort", **engines_spans(("default", 8))))
    call = engine.next_call()
    if ending == "client leaves":
        client.close()
        [record] = wait_for(lambda: daemon.traces(kind="request"))
        assert (record["version"], record["output_tokens"]) == ("0", 7)
        return
    call.reply(sglang_reply([], "abort", **engines_spans(("1", 0))), 200 if ending == "abort" else 400)
    assert_versions(daemon, reply := receive(client), "0", [])
    assert ending == "error" or reply.json == sglang_reply([5] * 7, "abort", **engines_spans(("default", 7)))


@pytest.mark.parametrize(
    ("made", "version", "spans"),
    [((0, 0), "0", []), ((2, 0), "1", [("0", 14, False), ("1", 2, False)])],
)
def test_a_split_request_has_the_version_of_its_newest_token(lab, made, version, spans):
    engine = updating_sglang(lab)
    daemon = lab.daemon([engine], policy="fcfs")
    client = daemon.send("POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE, n=2))
    carry(daemon, engine, [engine.next_call(), engine.next_call()], sglang_reply([5] * 8, "abort"))
    for count in made:
        engine.next_call().reply(sglang_reply([6] * count, "stop" if count else "abort"))
    assert versions_of(receive(client)) == (version, spans)
    assert sorted(record["version"] for record in daemon.traces(kind="request")) == ["0", version]


def test_a_sample_that_is_aborted_in_our_queue_keeps_its_experts_and_its_version(lab):
    engine = ScriptedEngine(lab, "vllm", {"/abort_requests": {}, "/is_paused": {"is_paused": False}})
    daemon = lab.daemon([engine], cut_every=4, policy="fcfs")
    body = {"route": COMPLETIONS, "requests": [{"body": body_for(COMPLETIONS, PROMPT, return_token_ids=True)}]}
    client, call = daemon.send("POST", "/tailgate/v1/waves", body), engine.next_call()
    engine.pages["/is_paused"] = {"is_paused": True}
    daemon.await_states("paused")
    kept = {"token_ids": [5] * 4, "routed_experts": experts([7] * 6, 0)}
    call.reply({"choices": [{"finish_reason": "length"} | kept]})
    daemon.await_status(queued=1)
    assert daemon.post("/abort_requests", {"request_ids": []}).status == 200
    result = json.loads(receive(client).body.splitlines()[0])
    assert result["version"] == "0" and result["body"]["choices"][0].items() >= kept.items()
