"""A bounded profile, as the engine core drives it. capture.py is the workers' side.

The link's thread sets `order` and reads `progress`. All else is the engine's thread's, which alone calls the workers.
"""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from . import capture, log


@dataclass(frozen=True)
class Order:
    id: str
    start: int
    stop: int
    deadline: float


@dataclass
class Capture:
    order: Order
    steps: range  # by the engine's numbers
    recording: bool = False


class Profiler:
    def __init__(self, executor: Any) -> None:
        self.executor = executor
        self.order: Order | None = None
        self.progress: dict[str, Any] | None = None
        self.capture: Capture | None = None
        self.concluded_id: str | None = None
        self.resumed = 0.0  # when the workers last came back from starting or stopping

    def take(self, order: Order | None) -> None:
        """The daemon repeats an order until it has the outcome, and withdraws it if its caller leaves."""
        if not order or order.id == self.concluded_id:
            self.order = None
        elif not self.order or self.order.id != order.id:
            self.order = order
            log.info("tailgate has armed a profile of steps %d to %d from now", order.start, order.stop - 1)

    def before_step(self, number: int) -> None:
        order, held = self.order, self.capture
        if held and number >= held.steps.stop:
            self.conclude(held, None)
        elif held and monotonic() > held.order.deadline:
            self.conclude(held, "the time ran out")
        elif held and (not order or order.id != held.order.id):
            self.conclude(held, "the order was withdrawn")
        if not self.capture and order and order.id != self.concluded_id and monotonic() <= order.deadline:
            self.capture = Capture(order, range(number + order.start, number + order.stop))
        held = self.capture
        if held and number == held.steps.start:
            held.recording = True
            _, error = self.call_workers(capture.begin, held.steps, held.order.deadline - monotonic())
            if error:
                self.conclude(held, error)

    def after_step(self, number: int) -> None:
        held = self.capture
        assert held
        if number == held.steps[-1]:
            self.conclude(held, None)
        else:
            self.tell(held, done=False, steps=max(number + 1 - held.steps.start, 0))

    def call_workers(self, function: Any, *args: Any) -> tuple[list[int], str | None]:
        """The steps that each has captured, and the first error."""
        try:
            answers = self.executor.collective_rpc(function, args=args)
        except Exception as failure:
            return [], f"the workers cannot be called: {failure}"
        finally:
            self.resumed = monotonic()
        errors = (f"worker {rank}: {error}" for rank, (_, error) in enumerate(answers) if error)
        return [steps for steps, _ in answers], next(errors, None)

    def conclude(self, held: Capture, error: str | None) -> None:
        counts, failure = self.call_workers(capture.end) if held.recording else ([], None)
        error = error or failure
        if not error and set(counts) != {len(held.steps)}:
            error = f"the workers captured {counts} steps, and not {len(held.steps)}"
        self.tell(held, done=True, steps=min(counts, default=0), workers=len(counts), error=error)
        self.capture, self.concluded_id = None, held.order.id
        log.info("tailgate's profile is %s", f"incomplete: {error}" if error else "complete")

    def tell(self, held: Capture, **news: Any) -> None:
        self.progress = {"id": held.order.id, "first_step": held.steps.start} | news
