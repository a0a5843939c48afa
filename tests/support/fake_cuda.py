"""Stands in for the part of torch.cuda that a profile uses, and tells `note` of each call."""

import contextlib
from types import SimpleNamespace


def fake_cuda(note):
    return SimpleNamespace(
        device=lambda _: contextlib.nullcontext(),
        synchronize=lambda: note("synchronize"),
        profiler=SimpleNamespace(start=lambda: note("start"), stop=lambda: note("stop")),
        nvtx=SimpleNamespace(range_start=lambda name: note(name) or 1, range_end=lambda _: note("end")),
    )
