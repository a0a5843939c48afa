"""Runs an engine's module, with its schedulers and workers forked: python -m forking MODULE ARGUMENT...

On a CPU, both engines spawn these processes, and each then imports torch and the engine anew. Those imports are nearly
all that a start costs.
"""

import gc
import multiprocessing
import runpy
import sys

if __name__ == "__main__":
    gc.set_threshold(100_000)  # Imports make millions of objects and little garbage.
    multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
