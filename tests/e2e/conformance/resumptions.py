"""Seeds, stop strings, prompts of text and chats read the same whether or not they are cut."""

import random
import re

import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, wait_for
from replies import outcome

from .cuts import replace_engine
from .dialects import NATIVE
from .fleet import EACH_ROUTE, PROMPT, STREAMED_OR_NOT, TOKEN_ROUTES, prompts
from .samples import assert_same, choices_of, sample_of


def request_for(fleet, route, prompt, max_tokens, stream=False, **sampling):
    """Returns a path and a body. `prompt` may be text, and `seed` and `min_tokens` get the route's own names."""
    if fleet.path(route) == SGLANG_GENERATE:
        names = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
        sampling = {names.get(name, name): value for name, value in sampling.items()}
    if route == CHAT:  # SGLang would take this from the model.
        sampling["repetition_penalty"] = 1
    path, body = fleet.greedy(route, prompt, max_tokens, stream, **sampling)
    if isinstance(prompt, str) and route != CHAT:
        body.pop("input_ids", None)
        body["text" if path == SGLANG_GENERATE else "prompt"] = prompt
    return path, body


def assert_cuts_change_nothing(fleet, requests, every=3):
    """Returns the uncut replies, and the records of the cut ones."""
    daemon = fleet.daemon(cut_every=every)
    uncut = fleet.post_all(fleet.engines[0], requests)
    for cut, expected in zip(fleet.post_all(daemon, requests), uncut, strict=True):
        assert_same(cut, expected, fleet.unsteady_field)
    records = daemon.traces(kind="request")
    assert {(record["whole_because"], record["redraws"], record["unjoined"]) for record in records} == {(None, 0, None)}
    assert all(record["cuts"] for record in records if record["output_tokens"] > every + 1)
    assert any(record["cuts"] for record in records)
    return uncut, records


def text_of(reply):
    [choice] = choices_of(reply)
    return choice["message"]["content"] if "message" in choice else choice["text"]


def stop_of(reply):
    [choice] = choices_of(reply)
    if meta := choice.get("meta_info"):
        return meta["finish_reason"].get("matched")
    return choice.get("stop_reason", choice.get("matched_stop"))


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_a_cut_seeded_sample_has_the_tokens_of_an_uncut_one(fleet, route, stream):
    fleet.require("seeds")
    # vLLM's kernel for top_k needs a GPU. SGLang draws otherwise for a whole batch if one of its requests has that.
    way = {"temperature": 2, "ignore_eos": True} | ({"top_k": 20} if fleet.kind == "sglang" and stream else {})
    requests = [request_for(fleet, route, PROMPT, 14, stream, seed=seed, **way) for seed in range(6)]
    uncut, _ = assert_cuts_change_nothing(fleet, requests)
    assert len({tuple(sample_of(reply).tokens) for reply in uncut}) > 3


def test_a_cut_seeded_chat_has_the_tokens_of_an_uncut_one(fleet):
    fleet.require("seeds", "chats")
    requests = [request_for(fleet, CHAT, "hello", 14, seed=seed, temperature=2, ignore_eos=True) for seed in range(4)]
    uncut, _ = assert_cuts_change_nothing(fleet, requests)
    assert len(set(map(text_of, uncut))) > 2


def test_a_seeded_sample_runs_whole_where_a_cut_would_change_it(fleet):
    if fleet.has("seeds"):
        pytest.skip("this release draws by position")
    daemon = fleet.daemon(cut_every=3)
    request = request_for(fleet, NATIVE, PROMPT, 14, seed=1, temperature=2, ignore_eos=True)
    assert len(sample_of(daemon.post(*request)).tokens) == 14
    [record] = daemon.traces(kind="request")
    assert record["cuts"] == 0 and record["whole_because"].startswith("a seed, and ")


@EACH_ROUTE
def test_a_stop_string_ends_a_cut_sample_where_it_ends_an_uncut_one(fleet, route):
    """Each string takes several tokens, and the cuts are so close that most of them straddle one."""
    fleet.require("stop strings")
    rng, requests = random.Random(1), []
    with_text = COMPLETIONS if fleet.path(route) == VLLM_GENERATE else route
    keep, foreign = ["include_stop_str_in_output", "no_stop_trim"][:: 1 if fleet.kind == "vllm" else -1]
    plain = [request_for(fleet, with_text, prompt, 20, ignore_eos=True) for prompt in prompts(12)]
    for index, (prompt, reply) in enumerate(zip(prompts(12), fleet.post_all(fleet.engines[0], plain), strict=True)):
        found = re.findall("(?=([^ \ufffd][^\ufffd]{2}))", text_of(reply)[2:])
        if not found:
            continue
        stop, begun = rng.choice(found), rng.choice(found)[:2] + "~~"
        ways = [{"stop": stop}, {"stop": [begun, stop, stop[1:].lstrip() or stop], keep: True}, {"stop": [begun]}]
        ways.append({"stop": [stop, found[-1]], "min_tokens": 10})
        ways[0] |= {} if route == NATIVE else {foreign: True}
        requests.append(request_for(fleet, route, prompt, 20, ignore_eos=True, **ways[index % len(ways)]))
    uncut, records = assert_cuts_change_nothing(fleet, requests, every=2)
    assert sum(isinstance(stop_of(reply), str) for reply in uncut) >= 3
    ended_on_a_bridge = [
        r for r in records if r["finish_reason"] == "stop" and r["placements"][-1]["output_tokens"] == 1
    ]
    assert ended_on_a_bridge


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_a_cut_prompt_of_text_reads_as_an_uncut_one(fleet, route, stream):
    if fleet.path(route) == VLLM_GENERATE:
        pytest.skip("this route takes only ids")
    fleet.require("text prompts")
    ways = [{"logit_bias": {fleet.end_token: 5}}, {"ignore_eos": True}]
    requests = [request_for(fleet, route, f'Say "{n}" 世', 14, stream, **ways[n % 2]) for n in range(6)]
    for _, body in requests[:3]:
        body["return_prompt_token_ids" if route == NATIVE else "return_token_ids"] = route == NATIVE
    _, records = assert_cuts_change_nothing(fleet, requests)
    assert not any(record["tokens_estimated"] for record in records if record["cuts"])


def test_a_cut_chat_reads_as_an_uncut_one(fleet):
    fleet.require("chats")
    # vLLM spells part of a character in its logprobs by what its own call made, so these samples have none.
    letters = {"logit_bias": dict.fromkeys(range(32, 90), 30), "logprobs": True, "top_logprobs": 2}
    ways = [
        {"logit_bias": {fleet.end_token: 5}},
        {"ignore_eos": True, "return_token_ids": True},
        {"ignore_eos": True, "return_token_ids": True} | letters,
        {"min_tokens": 8, "logit_bias": {fleet.end_token: 5}},
    ]
    requests = [request_for(fleet, CHAT, f"number {n}", 14, **ways[n % len(ways)]) for n in range(8)]
    assert_cuts_change_nothing(fleet, requests)


def test_a_chat_that_is_never_cut_has_the_engines_own_bytes(fleet):
    fleet.require("chats")
    daemon, request = fleet.daemon(), request_for(fleet, CHAT, "hello", 8)
    varying = re.compile(rb'"(id|created)":[^,]*')
    own, passed = (varying.sub(b"", server.post(*request).body) for server in (fleet.engines[0], daemon))
    assert passed == own and daemon.traces(kind="request")[0]["whole_because"] is None


def test_an_abort_moves_a_chat_off_a_drained_engine_with_all_its_tokens(fleet):
    fleet.require("chats", "aborts")
    leaving, staying = fleet.engines
    daemon = fleet.daemon([leaving])
    reply = fleet.begin_endless(daemon, CHAT, repetition_penalty=1)
    replace_engine(daemon, leaving, staying)
    wait_for(lambda: fleet.dialect.running(staying), "the sample to move")
    fleet.await_steps([staying])
    fleet.abort(daemon)
    moved, [record] = reply.result(), daemon.traces(kind="request")
    assert {p["replica"] for p in record["placements"] if p["output_tokens"]} == {leaving.url, staying.url}
    path, body, headers = fleet.endless_request(CHAT, repetition_penalty=1)
    uncut = leaving.post(path, body | {"max_completion_tokens": record["output_tokens"]}, headers)
    assert text_of(moved) == text_of(uncut) and outcome(moved)["usage"] == outcome(uncut)["usage"]
