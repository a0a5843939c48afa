"""Importing this lets vLLM's own NCCL weight transfer run on a CPU, in an engine or in a trainer.

None of vLLM's functions is replaced. Its modules for the transfer only get a view of torch in which the current GPU is
the CPU and streams do nothing. Its communicator then calls the library that VLLM_NCCL_SO_PATH names.
"""

import contextlib
from types import SimpleNamespace

import torch
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import nccl_engine, packed_tensor

try:
    from vllm.distributed.weight_transfer import nccl_common
except ImportError:  # vLLM 0.24 has that code in nccl_engine.
    nccl_common = nccl_engine


def nothing(*arguments, **options):
    """Every call of the stand-in NCCL is complete when it returns, so there is nothing to order or to wait for."""


class Stream:
    cuda_stream = None
    __init__ = synchronize = wait_stream = wait_event = nothing


class Event:
    __init__ = synchronize = record = nothing


class TorchWithoutCuda:
    Event = Event
    cuda = SimpleNamespace(Stream=Stream, current_stream=Stream, stream=contextlib.nullcontext)
    accelerator = SimpleNamespace(
        current_device_index=lambda: "cpu",
        device_index=contextlib.nullcontext,
        current_stream=Stream,
        synchronize=nothing,
        empty_cache=nothing,
    )

    def empty(self, *shape, device=None, **options):
        return torch.empty(*shape, **options)

    def __getattr__(self, name):
        return getattr(torch, name)


for module in (pynccl, nccl_common, nccl_engine, packed_tensor):
    module.torch = TorchWithoutCuda()
pynccl.current_stream = Stream


class Worker:
    """Naming this as `--worker-extension-cls` makes each of an engine's workers import the module."""
