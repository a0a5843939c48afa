"""The engine's side: a Llama-family model as a GGUF file, and llama-server processes that can reload it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf

CONTEXT_TOKENS = 256


def _describe(writer: gguf.GGUFWriter, config: Any, tokenizer: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    # Prompts travel as token ids, so llama-server needs the vocabulary only to print text and to know where to stop.
    tokens, special = tokenizer.convert_ids_to_tokens(range(config.vocab_size)), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def write_gguf(model: Any, tokenizer: Any, path: Path) -> Path:
    """In float32: half precision would round away much of one step's update."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, config, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's first half against its second, and llama.cpp rotates neighbours.
            weights = weights.view(-1, 2, config.head_dim // 2, weights.shape[1]).transpose(1, 2).reshape(weights.shape)
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def llama_server(weights: Path, folder: Path, log: Path, slots: int) -> Iterator[str]:
    """Gives its URL. It runs as a router over `folder`, since only a router can reload."""
    program = shutil.which("llama-server") or sys.exit("llama-server is not on the PATH; conda-forge has llama.cpp")
    folder.mkdir()
    (folder / "policy.gguf").symlink_to(weights)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "models-dir": folder,
        "host": "127.0.0.1",
        "port": port,
        "threads": max(len(os.sched_getaffinity(0)) // 2, 1),
        "parallel": slots,
        "ctx-size": CONTEXT_TOKENS * slots,
        "cache-ram": 0,
        # With these, its logprobs can be held to float32's precision.
        "cache-type-k": "f32",
        "cache-type-v": "f32",
        "flash-attn": "off",
    }
    command = [program, "--metrics", "--offline", "--no-warmup"]
    command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    no_other_models = dict.fromkeys(["LLAMA_CACHE", "HF_HOME", "HF_HUB_CACHE"], str(folder.parent / "cache"))
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | no_other_models, stdout=output, stderr=output) as process,
    ):
        try:
            yield f"http://127.0.0.1:{port}?model=policy"
        finally:
            process.terminate()
