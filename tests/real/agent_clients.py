"""The `openai` and `anthropic` clients, through tailgate. check_conformance.py runs these on its engines."""

import anthropic
import openai
import pytest
from harness import wait_for

QUESTION = [{"role": "user", "content": "question [1]"}]
TOKEN = "secret"


def turns_of(daemon, count):
    records = wait_for(lambda: len(found := daemon.traces(kind="request")) == count and found, "the records")
    assert len({record["episode"] for record in records}) == 1
    return [(record["turn"], record["output_tokens"]) for record in records]


def test_the_openai_client_holds_a_conversation(fleet):
    fleet.require("responses")
    daemon, how = fleet.daemon(token=TOKEN, policy="least_in_flight"), {"model": "simulated", "max_output_tokens": 5}
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=TOKEN, max_retries=0) as client:
        first = client.responses.create(input=QUESTION, **how)
        events = list(client.responses.create(input="go on", previous_response_id=first.id, stream=True, **how))
        second = events[-1].response
        third = client.responses.create(input="and on", previous_response_id=second.id, **how)
        assert client.responses.retrieve(third.id).output_text == third.output_text
        assert turns_of(daemon, 3) == [(i, r.usage.output_tokens) for i, r in enumerate([first, second, third])]
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve("resp_unknown")


def test_the_anthropic_client_holds_a_conversation(fleet):
    daemon, how = fleet.daemon(token=TOKEN), {"model": "simulated", "system": "be brief"}
    with anthropic.Anthropic(base_url=daemon.url, api_key=TOKEN, max_retries=0) as client:
        first = client.messages.create(messages=QUESTION, max_tokens=8, **how)
        messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": "go on"}]
        with client.messages.stream(messages=messages, max_tokens=8, **how) as stream:
            second = stream.get_final_message()
        assert turns_of(daemon, 2) == [(0, first.usage.output_tokens), (1, second.usage.output_tokens)]
        counted = client.messages.count_tokens(messages=messages, **how)
        assert counted.input_tokens == daemon.traces(kind="request")[1]["prompt_tokens"]


def test_a_generating_model_scores_through_tailgate(fleet):
    path = "/generative_scoring" if fleet.kind == "vllm" else "/v1/score"
    body = {"model": "simulated", "query": "is it", "items": [" so", " not"], "label_token_ids": [40, 41]}
    daemon, field = fleet.daemon(), "data" if fleet.kind == "vllm" else "scores"
    reply = daemon.post(path, body)
    assert reply.status == 200 and len(reply.json[field]) == 2, reply.body
    [record] = daemon.traces(kind="request")
    assert (record["route"], record["prompt_tokens"]) == (path, reply.json["usage"]["prompt_tokens"])
