"""What TRL's trainers need from a GPU, done on the CPU. Their NCCL is that of vllm_without_cuda."""

import itertools
from types import SimpleNamespace

import torch


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's causal call for sequences laid end to end. The last query of each sees all of its keys."""
    outputs = []
    for (first, end), keys in zip(*(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        q, k, v = (x.transpose(0, 1) for x in (query[first:end], key[slice(*keys)], value[slice(*keys)]))
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=softmax_scale))
    return torch.cat(outputs, dim=1).transpose(0, 1)


def prepare_grpo_trainer():
    import vllm_without_cuda  # noqa: F401
    from trl.generation.vllm_client import VLLMClient

    # TRL refuses to form a group on any device but one named "cuda", and makes no other use of the name.
    init_communicator = VLLMClient.init_communicator
    VLLMClient.init_communicator = lambda client, device: init_communicator(client, "cuda")


def prepare_async_grpo_trainer():
    import vllm_without_cuda  # noqa: F401
    from trl.trainer import async_grpo_trainer

    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    torch.cuda.get_device_name = lambda device: "CPU"  # It is only looked up in a table of peak speeds.
