"""Makes pinned memory plain memory. SGLang's LoRA code pins its host tensors, which torch can do only with a GPU.

It waits for that code to be imported, since SGLang also starts small processes that must not be slowed by torch.
"""

import functools
import sys


def unpinned(make):
    @functools.wraps(make)
    def make_unpinned(*arguments, pin_memory=False, **options):
        return make(*arguments, **options)

    return make_unpinned


class Watcher:
    def find_spec(self, name, path, target=None):
        if name == "sglang.srt.lora.layers":
            import torch

            torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
            torch.Tensor.pin_memory = lambda tensor: tensor


sys.meta_path.insert(0, Watcher())
