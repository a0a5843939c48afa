"""vLLM's own parsers make the same reasoning and tool calls of a chat that was cut as of one that was not."""

import contextlib
import json

import pytest
import torch
from conformance.samples import assert_same
from harness import CHAT, Lab
from safetensors.torch import save_file
from servers import RealEngine
from tiny_checkpoint import EOS, VOCABULARY, WIDTH, weights, write_checkpoint
from tokenizers import Tokenizer

pytestmark = [pytest.mark.thorough, pytest.mark.releases("vllm-0.35.0")]

SCRIPT = ["<think>", "Let ", "me ", "add.", "</think>", "Very ", "well.", "<tool_call>"]
SCRIPT += ['{"name": ', '"sum", ', '"arguments": ', '{"a": ', "12}}", "</tool_call>"]
PARSERS = ["--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
TOOL = {"name": "sum", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = {"tools": [{"type": "function", "function": TOOL}]}


def write_reciting_checkpoint(folder):
    """A model in which each token of the script is followed by the next, and any other token by the first."""
    write_checkpoint(folder, 0)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(SCRIPT)
    tokenizer.save(str(folder / "tokenizer.json"))
    size, script = VOCABULARY + len(SCRIPT), [tokenizer.token_to_id(piece) for piece in SCRIPT]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": size}))

    tensors = {name: tensor if tensor.dim() == 1 else tensor * 0 for name, tensor in weights(0).items()}
    places = torch.tensor([script.index(token) + 1 if token in script else 0 for token in range(size)])
    head = torch.linspace(0, 0.1, size)[:, None].repeat(1, WIDTH)
    head[[*script, EOS], range(len(script) + 1)] = 2
    tensors |= {"model.embed_tokens.weight": torch.eye(WIDTH)[places], "lm_head.weight": head}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def engine(release, tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("parsing"))) as lab:
        model = write_reciting_checkpoint(lab.folder / "model")
        yield RealEngine(lab, release, model, ["--dtype", "float32", *PARSERS]).await_start()


def chat(**fields):
    return {"model": "simulated", "messages": [{"role": "user", "content": "12?"}], "temperature": 0} | fields


@pytest.mark.parametrize("every", [1, 3, 9])
def test_a_cut_chat_is_parsed_as_an_uncut_one(lab, engine, every):
    daemon = lab.daemon([engine], cut_every=every, policy="fcfs", probe_timeout="60s")
    chats = [
        chat(**TOOLS),
        chat(**TOOLS, logprobs=True, top_logprobs=2, return_token_ids=True, return_weight_versions=True),
        chat(**TOOLS, max_tokens=11),
        chat(**TOOLS, tool_choice="none"),
        chat(stop=['"sum", "arg', "me sub"]),
        chat(),
    ]
    replies = [daemon.post(CHAT, body) for body in chats]
    for reply, body in zip(replies, chats, strict=True):
        assert_same(reply, engine.post(CHAT, body))
    [choice] = replies[0].json["choices"]
    message, [call] = choice["message"], choice["message"]["tool_calls"]
    assert (message["reasoning"], message["content"]) == ("Let me add.", "Very well.")
    assert (choice["finish_reason"], json.loads(call["function"]["arguments"])) == ("tool_calls", {"a": 12})
    assert replies[4].json["choices"][0]["stop_reason"] == '"sum", "arg'
    records = daemon.traces(kind="request")
    assert [(bool(record["cuts"]), record["redraws"]) for record in records] == [(True, 0)] * len(chats)


def test_a_limit_past_the_end_of_the_context_ends_a_cut_chat_there(lab, engine):
    daemon = lab.daemon([engine], cut_every=5, policy="fcfs", probe_timeout="60s")
    for letters in (2012, 2015, 2017):
        body = chat(messages=[{"role": "user", "content": "a" * letters}], max_tokens=2000, ignore_eos=True)
        reply = daemon.post(CHAT, body)
        assert_same(reply, engine.post(CHAT, body))
        assert reply.json["usage"]["total_tokens"] == 2048
