"""Runs an engine's module quickly, and on loopback alone: python -m launcher MODULE ARGUMENT..."""

import dataclasses
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import socket
import sys
import time


def fork_in_place_of_spawning():
    """A spawned scheduler or worker imports torch and the engine anew, which is nearly all that a start costs."""
    multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")


def keep_rendezvous_on_its_host():
    """The store through which an engine's ranks meet listens on every interface, unless it is given a socket."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    real = rendezvous.TCPStore

    def store(host_name, port, is_master, **options):
        if is_master:
            options["master_listen_fd"] = socket.create_server((host_name, port)).detach()
        return real(host_name, port, is_master=is_master, **options)

    rendezvous.TCPStore = store


def sleep_in_place_of_spinning():
    """vLLM's core and its worker each spin while they wait for the other, so one engine would fill two cores."""
    os.sched_yield = lambda: time.sleep(0.001)


def hasten_triton_interpreter():
    """Most of its time goes to overflow checks that only its debug mode reads, and to patching Triton for each call."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda scope: None


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Imports make millions of objects and little garbage.
    fork_in_place_of_spawning()
    keep_rendezvous_on_its_host()
    sleep_in_place_of_spinning()
    if os.environ.get("TRITON_INTERPRET"):
        hasten_triton_interpreter()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
