"""Writes a random 0.5 MB llama model as a Hugging Face folder, so that vLLM runs with no download."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaForCausalLM

WIDTH, FEED_FORWARD, LAYERS, CONTEXT = 64, 128, 2, 2048
BOS, EOS, VOCABULARY = 256, 257, 258


def write_tokenizer(folder):
    """A token for each byte, so that random output splits characters at every turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant: "
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def weights(seed):
    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns, deviation=0.2):
        return torch.randn(rows, columns, generator=generator) * deviation

    found = {"lm_head": matrix(VOCABULARY, WIDTH, 0.4), "model.embed_tokens": matrix(VOCABULARY, WIDTH, 1)}
    found["model.norm"] = torch.ones(WIDTH)
    for layer in range(LAYERS):
        block = {f"self_attn.{name}_proj": matrix(WIDTH, WIDTH) for name in "qkvo"}
        block |= {f"mlp.{name}_proj": matrix(FEED_FORWARD, WIDTH) for name in ("gate", "up")}
        block["mlp.down_proj"] = matrix(WIDTH, FEED_FORWARD)
        block |= {f"{name}_layernorm": torch.ones(WIDTH) for name in ("input", "post_attention")}
        found |= {f"model.layers.{layer}.{name}": tensor for name, tensor in block.items()}
    return {f"{name}.weight": tensor for name, tensor in found.items()}


def write_checkpoint(folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "hidden_size": WIDTH,
        "intermediate_size": FEED_FORWARD,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "vocab_size": VOCABULARY,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    save_file(weights(seed), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def greedy_run(folder, prompt, tokens):
    """How many of `tokens`, from the first, another implementation of the model also finds the likeliest.

    Kernels round differently, so nearly the likeliest counts. Logits have a deviation of 3, so few others are.
    """
    model = LlamaForCausalLM.from_pretrained(folder).requires_grad_(False)
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 :]
    return next((i for i, token in enumerate(tokens) if logits[i, token] < logits[i].max() - 0.6), len(tokens))
