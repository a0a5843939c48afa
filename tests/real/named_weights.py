"""The weights that the conformance suite names, as folders for the engines and as torch models that judge them."""

import json
from functools import cache

import torch
from safetensors.torch import save_file
from tiny_checkpoint import EOS, LAYERS, WIDTH, weights, write_checkpoint
from transformers import LlamaForCausalLM

LORA_RANK = 8
LORA_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj"]

# Logits have a deviation of 3, and kernels in float32 differ by far less than this.
ROUNDING = 0.02


def write_weights(folder, tensors):
    write_checkpoint(folder, seed=1)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def ending_weights():
    """One dimension of every embedding outweighs all the others, and only the end token's logit reads it."""
    tensors = weights(1)
    tensors["model.embed_tokens.weight"][:, 0] = 200
    tensors["lm_head.weight"][:, 0] = 0
    tensors["lm_head.weight"][EOS, 0] = 10
    return tensors


def write_adapter(folder):
    """Returns the weights that the adapter and its base add up to."""
    generator, merged, factors = torch.Generator().manual_seed(3), weights(1), {}
    for module in (f"model.layers.{layer}.self_attn.{name}" for layer in range(LAYERS) for name in LORA_MODULES):
        down, up = (torch.randn(shape, generator=generator) * 0.3 for shape in [(LORA_RANK, WIDTH), (WIDTH, LORA_RANK)])
        factors |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        merged[f"{module}.weight"] += up @ down
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": LORA_MODULES}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


@cache
def model_of(folder):
    return LlamaForCausalLM.from_pretrained(folder).requires_grad_(False)


class NamedWeights:
    def __init__(self, folder):
        self.folder = folder
        write_checkpoint(folder / "old", seed=1)
        write_checkpoint(folder / "new", seed=2)
        write_weights(folder / "ending", ending_weights())
        write_weights(folder / "merged", write_adapter(folder / "adapter"))

    def greedy_run(self, name, prompt, tokens):
        """A request may have been biased against the end token, so any other token need only beat the others."""
        model = model_of(self.folder / ("merged" if name == "adapter" else name))
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 :]
        for index, token in enumerate(tokens):
            rivals = logits[index] if token == EOS else logits[index, :EOS]
            if logits[index, token] < rivals.max() - ROUNDING:
                return index
        return len(tokens)
