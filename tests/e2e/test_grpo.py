"""The GRPO example, with real llama-servers and a random model that needs no download."""

import csv
import importlib.util
import json
import os
import sys
from xml.etree import ElementTree

import numpy
import pytest
import safetensors.numpy
from dumps import page_data
from harness import BUILD, ROOT, clean_environment, program

pytestmark = pytest.mark.plain_only

EXAMPLE = ROOT / "examples/grpo"
SPECIAL = ["<|im_start|>", "<|im_end|>"]
TOKENS = [*SPECIAL, "\u010a", "\u0120", "at", *"0123456789+?Waehinrstu"]  # with byte-level BPE's newline and space
WIDTH, FEED_FORWARD, LAYERS = 64, 128, 2


def write_model(folder):
    config = {"model_type": "llama", "vocab_size": len(TOKENS), "tie_word_embeddings": True}
    config |= {"hidden_size": WIDTH, "intermediate_size": FEED_FORWARD, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "added_tokens": [{"id": i, "content": token, "special": True} | flags for i, token in enumerate(SPECIAL)],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(TOKENS)}, "merges": [["a", "t"]]},
    }
    ends = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIAL[0], "eos_token": SPECIAL[1]}
    folder.mkdir()
    for name, contents in {"config": config, "tokenizer": tokenizer, "tokenizer_config": ends}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))

    layer = {f"self_attn.{x}_proj": (WIDTH // 2 if x in "kv" else WIDTH, WIDTH) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (FEED_FORWARD, WIDTH), "mlp.up_proj": (FEED_FORWARD, WIDTH)}
    layer |= {"mlp.down_proj": (WIDTH, FEED_FORWARD), "input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}
    shapes = {"embed_tokens": (len(TOKENS), WIDTH), "norm": WIDTH}
    shapes |= {f"layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    rng = numpy.random.default_rng(0)
    weights = {
        f"model.{n}.weight": rng.normal("norm" in n, 0.1, shape).astype("float32") for n, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def test_the_engines_logprobs_follow_the_trainers_through_two_syncs(lab):
    program("llama-server")
    if not os.environ.get("CI") and not all(map(importlib.util.find_spec, ["transformers", "gguf"])):
        pytest.skip("NOT TESTED: transformers or gguf is not installed")
    output = lab.folder / "output"
    script = f"import tailgate, train; tailgate._native.folders[:] = [train.Path({str(BUILD)!r})]; train.main()"
    options = ["--model", write_model(lab.folder / "model"), "--steps", 2, "--learning-rate", 1e-3, "--output", output]
    environment = clean_environment() | {"PYTHONPATH": f"{ROOT / 'python'}:{EXAMPLE}", "HF_HUB_OFFLINE": "1"}
    environment["OMP_NUM_THREADS"] = "1"
    trainer = lab.spawn([sys.executable, "-c", script, *options], environment)
    lab.cleanups.append(lambda: (trainer.popen.terminate(), trainer.wait()))  # so that it stops its engines
    printed = trainer.popen.stdout.read()
    assert trainer.wait() == 0, printed

    rows = list(csv.DictReader((output / "steps.csv").read_text().splitlines()))
    assert [(row["version"], row["replicas"]) for row in rows] == [(version, "2") for version in "012"]
    assert all(float(row["gap"]) < 0.002 < 0.02 < float(row["gap_to_previous"]) for row in rows[1:])
    assert len(ElementTree.parse(output / "reward.svg").find("{*}polyline").get("points").split()) == 3
    assert [wave["requests"] for wave in page_data((output / "report.html").read_bytes())["waves"]] == [32] * 3
    assert not [path for path in output.iterdir() if path.is_dir()], "checkpoints were left behind"
