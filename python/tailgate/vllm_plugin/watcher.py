"""Stands around a scheduler's two calls of each step. It changes nothing that they take or give."""

import weakref
from collections import deque
from time import monotonic
from typing import Any

from . import log
from .batch import Batch, read_batch
from .link import Link
from .profile import Profiler
from .settings import Settings


class Watcher:
    def __init__(self, core: Any, settings: Settings) -> None:
        self.scheduler = scheduler = core.scheduler
        self.schedule, self.update, self.shutdown = scheduler.schedule, scheduler.update_from_output, scheduler.shutdown
        self.every = settings.every if "steps" in settings.parts else 0
        # The link's thread must not keep a discarded engine, and so its model, alive.
        self.profiler = Profiler(weakref.proxy(core.model_executor))
        self.link = Link(settings, core.vllm_config.parallel_config.data_parallel_index, self.profiler)
        weakref.finalize(core, self.link.close, wait=False)
        self.flying: deque[tuple[Any, int, float, Batch | None, int]] = deque()  # scheduled, and not yet processed
        self.steps = self.preempted = self.finished = 0
        self.last_ended = 0.0
        self.broken = False

    def start(self) -> None:
        self.link.start()
        self.scheduler.schedule = self.on_schedule
        self.scheduler.update_from_output = self.on_update
        self.scheduler.shutdown = self.on_shutdown

    def on_schedule(self, *args: Any, **kwargs: Any) -> Any:
        began = monotonic()
        output = self.schedule(*args, **kwargs)
        if not self.broken:
            try:
                self.note_scheduled(output, began)
            except Exception:
                self.give_up()
        return output

    def on_update(self, output: Any, *args: Any, **kwargs: Any) -> Any:
        results = self.update(output, *args, **kwargs)
        if output.total_num_scheduled_tokens and not self.broken:
            try:
                self.note_processed(output)
            except Exception:
                self.give_up()
        return results

    def on_shutdown(self) -> None:
        self.link.close()
        self.shutdown()

    def give_up(self) -> None:
        log.exception("The tailgate plugin has failed, and the engine goes on without it")
        self.broken = True
        self.flying.clear()
        self.link.close(wait=False)

    def note_scheduled(self, output: Any, began: float) -> None:
        self.preempted += len(output.preempted_req_ids or ())
        self.finished += len(output.finished_req_ids)
        if not output.total_num_scheduled_tokens:
            return
        number = self.steps
        self.steps += 1
        if self.link.replica is None:
            self.link.introduce(output.num_scheduled_tokens)
        if self.profiler.order or self.profiler.capture:
            self.profiler.before_step(number)
            began = max(began, self.profiler.resumed)
        kept = self.every and number % self.every == 0
        self.flying.append((output, number, began, read_batch(output) if kept else None, self.preempted))
        self.preempted = 0 if kept else self.preempted

    def note_processed(self, output: Any) -> None:
        ended = monotonic()
        while self.flying[0][0] is not output:  # vLLM drops the steps in flight when it recovers from a fault
            self.flying.popleft()
        _, number, began, batch, preempted = self.flying.popleft()
        if batch:
            # The next schedule() hands these ids over again, so what is counted here is taken off in advance.
            scheduler = self.scheduler
            pending = len(scheduler.finished_req_ids)
            seconds, waiting = ended - max(began, self.last_ended), scheduler.get_request_counts()[1]
            usage = scheduler.get_kv_cache_usage()
            self.link.add((ended, number, seconds, *batch, waiting, usage, preempted, self.finished + pending))
            self.finished = -pending
        self.last_ended = ended
        if self.profiler.capture:
            self.profiler.after_step(number)
