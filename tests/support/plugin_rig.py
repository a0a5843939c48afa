"""Stand-ins for what surrounds the plugin in vLLM, built on the real classes that load without its dependencies.

tests/real runs the plugin in whole, real engines.
"""

import importlib.util
import os
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tailgate.vllm_plugin.settings import read_settings
from tailgate.vllm_plugin.watcher import Watcher


def load_vllm_module(monkeypatch, name, *unneeded):
    """One file of the pinned release. What it imports from `unneeded` is a mock."""
    path = Path(os.environ.get("ENGINE_SOURCES", "/nonexistent"), *name.split(".")).with_suffix(".py")
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NOT TESTED: ENGINE_SOURCES does not hold vllm")
    for other in unneeded:
        monkeypatch.setitem(sys.modules, other, MagicMock())
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


class Runner:
    def __init__(self, note):
        self.note = note

    def execute_model(self, output, dummy_run=False):
        self.note("execute")

    def sample_tokens(self):
        self.note("sample")


class Core:
    """An engine core whose scheduler gives the outputs that it is told to, `ahead` steps before their results."""

    def __init__(self, lab, outputs, workers=1, ahead=0, rank=0, **settings):
        self.outputs, self.ahead, self.flying, self.next = outputs, ahead, deque(), None
        self.calls = [[] for _ in range(workers)]
        self.workers = [
            SimpleNamespace(model_runner=Runner(calls.append), device=SimpleNamespace(type="cuda", note=calls.append))
            for calls in self.calls
        ]
        self.model_executor = self
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_index=rank))
        self.scheduler = SimpleNamespace(
            schedule=self.schedule,
            update_from_output=lambda output, ending: self.scheduler.finished_req_ids.update(ending) or "results",
            shutdown=lambda: None,
            finished_req_ids=set(),
            get_request_counts=lambda: (9, 3),
            get_kv_cache_usage=lambda: 0.25,
        )
        variables = {f"TAILGATE_{name.upper()}": str(value) for name, value in ({"plugin": "all"} | settings).items()}
        self.watcher = Watcher(self, read_settings(variables))
        self.watcher.start()
        lab.cleanups.append(self.scheduler.shutdown)

    def collective_rpc(self, function, args):
        return [function(worker, *args) for worker in self.workers]

    def schedule(self):
        self.next.finished_req_ids, self.scheduler.finished_req_ids = self.scheduler.finished_req_ids, set()
        return self.next

    def output(self, new=(), cached=(), drafts=None, preempted=()):
        """Each request is (id, tokens computed before, tokens to compute, output tokens)."""
        output = self.outputs.SchedulerOutput.make_empty()
        for name, computed, _, _ in new:
            output.scheduled_new_reqs.append(
                self.outputs.NewRequestData(name, [], [], None, None, (), computed, None, [])
            )
        for name, computed, _, made in cached:
            output.scheduled_cached_reqs.req_ids.append(name)
            output.scheduled_cached_reqs.num_computed_tokens.append(computed)
            output.scheduled_cached_reqs.num_output_tokens.append(made)
        output.num_scheduled_tokens = {name: tokens for name, _, tokens, _ in (*cached, *new)}
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        output.scheduled_spec_decode_tokens, output.preempted_req_ids = drafts or {}, set(preempted)
        return output

    def step(self, ending=(), **batch):
        self.next = self.output(**batch or {"cached": [("a", 10, 1, 1)]})
        assert self.scheduler.schedule() is self.next
        for worker in self.workers:
            worker.model_runner.execute_model(self.next)
            if self.next.total_num_scheduled_tokens:
                worker.model_runner.sample_tokens()
        self.flying.append((self.next, ending))
        self.drain(self.ahead)

    def drain(self, left=0):
        while len(self.flying) > left:
            assert self.scheduler.update_from_output(*self.flying.popleft()) == "results"
