"""Stands in for SGLang's compiled kernels, of which PyPI has no CPU build.

SGLang imports many of them as it starts, and with its torch backends it calls only the hash for seeded sampling, which
has a substitute here. Every other submodule and name exists, and a call raises.
"""

import importlib.machinery
import sys

import numpy
import torch

__path__ = []

# SGLang computes with these two as it is imported, and has its own substitutes for when they are missing.
MISSING = {"ScalarType", "scalar_types"}


def kernel(name):
    if name.startswith("__") or name in MISSING:
        raise AttributeError(name)

    def refuse(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel's {name} has no CPU build")

    return refuse


class Submodules:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = kernel


def hash_noise(seeds, positions, tokens):
    """It is another hash than SGLang's, of the same three inputs."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    rows = [numpy.random.default_rng(key).integers(2**32, size=len(tokens), dtype=numpy.uint32) for key in keys]
    return torch.from_numpy(numpy.stack(rows))


operators = torch.library.Library("sgl_kernel", "FRAGMENT")
operators.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor tokens) -> Tensor")
operators.impl("murmur_hash32_cpu", hash_noise, "CPU")

__getattr__ = kernel
sys.meta_path.insert(0, Submodules())
