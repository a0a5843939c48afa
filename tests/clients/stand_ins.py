"""What the clients need around them here: engines with no GPU, vLLM's NCCL calls, and a tokenizer."""

import importlib.abc
import importlib.machinery
import json
import sys
import types

from collective import Rank0
from harness import COMPLETIONS, VLLM_GENERATE
from http_stub import forward
from scripted import PrimeVllm, Vllm

MODEL = "simulated"


class Engine(PrimeVllm):
    """Its admin routes block in collectives, and a simulated engine makes its tokens.

    `generated` has the weights that it held at each generation. With `prime`, it has prime-rl's /update_weights and the
    logprobs of vLLM before 0.32, which are the only ones that verifiers 0.4.0 reads.
    """

    def __init__(self, lab, fabric, prime=False, **shape):
        self.simulated, self.prime, self.generated = lab.engine(median_tokens=30), prime, []
        super().__init__(lab, fabric, **shape)

    def reply_to(self, call):
        if call.target in (COMPLETIONS, VLLM_GENERATE):
            self.generated.append("torn" if self.updating or self.paused or self.asleep else " ".join(self.words))
        elif call.target not in ("/detokenize", "/v1/models", "/metrics"):
            return super().reply_to(call)
        status, reply = forward(self.simulated.address, call.method, call.target, call.body)
        if not (self.prime and call.target == VLLM_GENERATE):
            return status, reply
        older = json.loads(reply)
        for entry in older["choices"][0]["logprobs"]["content"]:
            entry["token"] = f"token_id:{entry.pop('token_id')}"
        return status, older

    def on_update_weights(self, body):
        (PrimeVllm if self.prime else Vllm).on_update_weights(self, body)

    def on_server_info(self, query):
        info = super().on_server_info(query)
        info["vllm_config"]["model_config"] = {"dtype": "torch.float32"}
        return info

    def on_tokenize(self, body):
        return {"tokens": list(body["prompt"].encode())}

    on_skyrl_v1_load_lora_adapter = Vllm.on_v1_load_lora_adapter


class Nccl:
    """Rank 0's side, under the names that TRL imports from vLLM. A broadcast hands over its tensors' sum."""

    fabric = None

    @classmethod
    def trainer_init(cls, info):
        key = (info["master_address"], info["master_port"])
        group = Rank0(cls.fabric, info["world_size"], key)
        group.group = types.SimpleNamespace(store=None)
        cls.fabric.meet(key, "init", [0], group.world_size)
        return group

    @classmethod
    def packed_nccl_broadcast_producer(cls, iterator, group, src, post_iter_func):
        group.count += 1
        word = str(sum(int(post_iter_func(item).sum()) for item in iterator))
        cls.fabric.meet(group.key, group.count, [src], group.world_size, word)

    get_ip = staticmethod(lambda: "trainer")
    get_open_port = staticmethod(lambda: 29500)


class VllmModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Any module of `vllm`. A name that Nccl lacks is an empty class."""

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "vllm" else None

    def exec_module(self, module):
        def find(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(Nccl, name, None) or type(name, (), {})

        module.__getattr__ = find


def install_vllm(folder):
    (folder / "vllm-0.35.0.dist-info").mkdir()
    (folder / "vllm-0.35.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.35.0\n")
    (folder / "vllm-0.35.0.dist-info/top_level.txt").write_text("vllm\n")
    sys.path.append(str(folder))
    sys.meta_path.insert(0, VllmModules())


def save_tokenizer(folder):
    """One token for each byte, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer
