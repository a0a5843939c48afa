"""No sample goes on past its end, however it is cut, and no cut gives it a second chance to end."""

import pytest
from harness import COMPLETIONS, SGLANG_GENERATE, body_for, receive, wait_for
from http_stub import SAMPLE
from scripted import ScriptedEngine
from scripted.ending_sglang import END, EndingSglang, rows_of, text_of, tokens_of

OLD, CURRENT = "0.5.10.post1", "1.0.1"


def ask(length, **top):
    return body_for(SGLANG_GENERATE, [length], top=top)


def assert_whole(reply, length):
    tokens, meta = tokens_of(length), reply.json["meta_info"]
    assert (reply.json["output_ids"], reply.json["text"]) == (tokens, text_of(tokens))
    assert (meta["finish_reason"], meta["completion_tokens"]) == ({"type": "stop", "matched": END}, length)
    assert [token for _, token, _ in meta["output_token_logprobs"]] == tokens


@pytest.mark.parametrize("step", [1, 39, 40])
def test_the_step_on_which_an_abort_lands_is_drawn_again(lab, step):
    engine = EndingSglang(lab, CURRENT, waits_at=step)
    daemon = lab.daemon([engine], cut_after="200ms")
    assert_whole(daemon.post(SGLANG_GENERATE, ask(40)), 40)
    assert engine.asked[1]["input_ids"] == [40, *tokens_of(40)[: step - 1]]
    [record] = daemon.traces(kind="request")
    assert (record["output_tokens"], record["redraws"], record["text_unrepaired"]) == (40, 0, False)


@pytest.mark.parametrize(
    ("release", "limit_first"), [(OLD, True), ("0.5.17", True), ("0.5.18", False), ("9.0.0", True), (None, False)]
)
def test_an_end_token_at_the_limit_of_a_piece_ends_the_sample(lab, release, limit_first):
    daemon = lab.daemon([EndingSglang(lab, release, limit_first)], cut_every=4, policy="fcfs")
    for length in range(1, 14):
        assert_whole(daemon.post(SGLANG_GENERATE, ask(length)), length)
    assert daemon.traces(kind="request")[-1]["cuts"] == 3


@pytest.mark.parametrize(("release", "calls"), [("9.0.0", [(1, 5), (5, 5)]), (CURRENT, [(1, 4), (5, 4)])])
def test_only_an_unchecked_step_is_drawn_again_and_then_whatever_it_holds(lab, release, calls):
    engine = EndingSglang(lab, release)
    assert_whole(lab.daemon([engine], cut_every=4, policy="fcfs").post(SGLANG_GENERATE, ask(5)), 5)
    assert [(len(body["input_ids"]), body["sampling_params"]["max_new_tokens"]) for body in engine.asked] == calls


def test_under_speculation_nothing_is_cut_where_the_last_step_is_unchecked(lab):
    old = lab.daemon([EndingSglang(lab, OLD, True, speculative_algorithm="EAGLE")], cut_every=4)
    assert_whole(old.post(SGLANG_GENERATE, ask(9)), 9)
    assert "speculation" in old.traces(kind="request")[0]["whole_because"]
    old.process.stop()

    engine = ScriptedEngine(lab, "sglang", {"/server_info": {"version": CURRENT, "speculative_algorithm": "EAGLE"}})
    daemon = lab.daemon([engine], cut_after="1ms", cut_every=4, policy="fcfs")
    client, call = daemon.send("POST", SGLANG_GENERATE, ask(9)), engine.next_call()
    polls = len(engine.received)
    wait_for(lambda: len(engine.received) > polls + 10, "more polls")
    call.reply(SAMPLE)
    receive(client)
    assert call.json["sampling_params"]["max_new_tokens"] == 4 and not engine.posts


def test_a_stop_token_inside_an_unannounced_speculative_step_is_not_passed(lab):
    engine = ScriptedEngine(lab, "sglang")
    client = lab.daemon([engine], cut_every=4).send(
        "POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE, [9], stop_token_ids=[7, END])
    )
    for ids, finish in [([5, 6, END, 8, 8], "length"), ([END], "stop")]:
        call = engine.next_call()
        call.reply({"output_ids": ids, "meta_info": {"finish_reason": {"type": finish}, "completion_tokens": len(ids)}})
    assert (call.json["input_ids"], receive(client).json["output_ids"]) == ([9, 5, 6], [5, 6, END])


def test_a_retracted_request_keeps_its_tokens_and_gets_its_held_back_text(lab):
    pages = {"/server_info": {"version": CURRENT}, "/abort_request": {}, "/detokenize": {"text": "a\u4e16"}}
    engine = ScriptedEngine(lab, "sglang", pages)
    daemon = lab.daemon([engine], cut_after="1ms", policy="fcfs")
    client, call = daemon.send("POST", SGLANG_GENERATE, ask(9)), engine.next_call()
    wait_for(lambda: engine.posts, "the abort")
    finish = {"type": "abort", "message": "Abort in waiting queue"}
    call.reply({"text": "a", "output_ids": [5, 6], "meta_info": {"finish_reason": finish, "completion_tokens": 2}})
    call = engine.next_call()
    call.reply({"text": "b", "output_ids": [7], "meta_info": {"finish_reason": "stop", "completion_tokens": 1}})
    reply = receive(client).json
    assert (call.json["input_ids"], reply["output_ids"], reply["text"]) == ([9, 5, 6], [5, 6, 7], "a\u4e16b")
    assert daemon.traces(kind="request")[0]["redraws"] == 1


@pytest.mark.parametrize(("release", "skips_rows"), [(OLD, False), ("0.5.12", True), (None, False), (CURRENT, True)])
def test_each_position_has_one_row_of_experts(lab, release, skips_rows):
    daemon = lab.daemon([EndingSglang(lab, release, release != CURRENT, skips_rows=skips_rows)], cut_every=4)
    for start in (0, 1) if release else (0,):
        reply = daemon.post(SGLANG_GENERATE, ask(14, return_routed_experts=True, routed_experts_start_len=start))
        assert reply.json["meta_info"]["routed_experts"] == rows_of(range(start * skips_rows, 14))
    assert {(record["cuts"], record["unjoined"]) for record in daemon.traces(kind="request")} == {(3, None)}


def test_a_release_that_gives_no_ids_on_completions_is_not_cut_there(lab):
    engine = ScriptedEngine(lab, "sglang", {"/server_info": {"version": "0.5.12"}})
    daemon, body = lab.daemon([engine], cut_every=4), body_for(COMPLETIONS)
    client, call = daemon.send("POST", COMPLETIONS, body), engine.next_call()
    call.reply(SAMPLE)
    receive(client)
    assert call.json["max_tokens"] == 2000 and "token ids" in daemon.traces(kind="request")[0]["whole_because"]


@pytest.mark.parametrize("info", [{"max_req_len": 500}, {"max_req_input_len": 495}, {"max_total_num_tokens": 500}])
def test_a_request_beyond_sglangs_kv_pool_reaches_it_whole(lab, info):
    engine = EndingSglang(lab, CURRENT, **info)
    daemon = lab.daemon([engine], cut_every=4)
    for most in (500, 499):
        daemon.post(SGLANG_GENERATE, body_for(SGLANG_GENERATE, [3], most))
    assert [body["sampling_params"]["max_new_tokens"] for body in engine.asked] == [500, 4]
