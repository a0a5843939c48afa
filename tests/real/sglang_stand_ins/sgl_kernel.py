"""Stands in for SGLang's compiled kernels, of which PyPI has no CPU build.

SGLang imports many of them as it starts, and with its torch backends it calls none. So every submodule and every name
exists, and a call raises.
"""

import importlib.machinery
import sys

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


__getattr__ = kernel
sys.meta_path.insert(0, Submodules())
