"""The thread that talks to the daemon: steps go up in batches, and a profile's order comes down in the reply."""

import http.client
import itertools
import json
import threading
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Any

from . import log
from .profile import Order, Profiler
from .settings import Settings

FORMAT = 1
FIELDS = (
    "time",
    "step",
    "seconds",
    "prefill_requests",
    "prefill_tokens",
    "prefill_context",
    "decode_requests",
    "decode_tokens",
    "decode_context",
    "waiting",
    "kv_usage",
    "preempted",
    "finished",
)
INTERVAL, LONGEST_BACKOFF, TIMEOUT = 1.0, 5.0, 5.0
STEPS_KEPT = 16384
STEPS_PER_REPORT = 512  # encoding them holds the interpreter's lock, which the engine needs, for about a millisecond
IDS_SHOWN = 4
PATIENCE = 30  # reports


class Rejected(Exception):
    pass


def explain(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return "it may not be tailgate"


class Link:
    def __init__(self, settings: Settings, rank: int, profiler: Profiler) -> None:
        self.settings, self.rank, self.profiler = settings, rank, profiler
        self.steps: deque[tuple[float, ...]] = deque(maxlen=STEPS_KEPT)
        self.add = self.steps.append
        self.replica: str | None = None  # the daemon's name for this engine
        self.request_ids: list[str] = []
        self.expected = 0  # the number of the next step, unless some have been lost
        self.offsets: deque[float] = deque(maxlen=32)  # of the daemon's clock, each too large by a report's transit
        self.unrecognised = 0  # reports whose requests the daemon did not know
        self.problem: str | None = None
        self.closing = False
        self.wake = threading.Event()
        self.connection = http.client.HTTPConnection(settings.daemon.netloc, timeout=TIMEOUT)
        self.thread = threading.Thread(target=self.run, name="tailgate", daemon=True)

    def start(self) -> None:
        log.info("The tailgate plugin reports to %s", self.settings.daemon.netloc)
        self.thread.start()

    def close(self, wait: bool = True) -> None:
        self.closing = True
        self.wake.set()
        if wait:
            self.thread.join(1)

    def introduce(self, request_ids: Iterable[str]) -> None:
        """The daemon knows an engine by the calls that it is running, so they are reported at once."""
        first = not self.request_ids
        self.request_ids = list(itertools.islice(request_ids, IDS_SHOWN))
        if first and not self.problem:
            self.wake.set()

    def run(self) -> None:
        pause, last = INTERVAL, False
        while not last:
            last = self.closing
            self.wake.clear()
            try:
                self.report()
                while self.replica and len(self.steps) > (0 if last else STEPS_PER_REPORT):
                    self.report()
                self.note_problem(None)
                pause = INTERVAL / 10 if self.profiler.order else INTERVAL
            except Exception as failure:
                self.connection.close()
                self.note_problem(str(failure) or type(failure).__name__)
                pause = min(2 * pause, LONGEST_BACKOFF)
            if not self.closing:
                self.wake.wait(pause)
        self.connection.close()

    def note_problem(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("The tailgate plugin cannot report to %s: %r", self.settings.daemon.netloc, problem)
        elif self.problem and not problem:
            log.info("The tailgate plugin reports again")
        self.problem = problem

    def post(self, report: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        if self.settings.token:
            headers["Authorization"] = f"Bearer {self.settings.token}"
        body = json.dumps(report, separators=(",", ":")).encode()
        self.connection.request("POST", f"{self.settings.daemon.path.rstrip('/')}/tailgate/v1/steps", body, headers)
        response = self.connection.getresponse()
        text = response.read()
        if response.status != 200:
            raise Rejected(f"status {response.status}: {explain(text)}")
        return json.loads(text)

    def report(self) -> None:
        """Steps wait while the daemon is away. Those of a failed report are dropped, so that none counts twice."""
        ready = self.replica and not self.problem
        steps = [self.steps.popleft() for _ in range(min(len(self.steps), STEPS_PER_REPORT) if ready else 0)]
        sent = monotonic()
        report = {
            "format": FORMAT,
            "time": sent,
            "offset": min(self.offsets, default=None),
            "replica": self.replica,
            "engine": self.settings.engine,
            "rank": self.rank,
            "request_ids": [] if self.replica else self.request_ids,
            "profiles": "profile" in self.settings.parts,
            "profile": self.profiler.progress,
            "fields": FIELDS,
            "steps": steps,
        }
        reply = self.post(report)
        self.offsets.append(reply["time"] - sent)
        if reply["replica"] and not self.replica:
            log.info("tailgate knows this engine as %r", reply["replica"])
            self.wake.set()
        elif not reply["replica"] and self.request_ids:
            self.unrecognised += 1
            if self.unrecognised == PATIENCE:
                log.warning("tailgate has not recognised this engine by its requests; set TAILGATE_PLUGIN_ENGINE")
        self.replica = reply["replica"]
        order = reply["profile"]
        self.profiler.take(order and Order(order["id"], order["start"], order["stop"], monotonic() + order["seconds"]))
        if steps:
            lost = int(steps[-1][1] - self.expected) // self.settings.every + 1 - len(steps)
            self.expected = int(steps[-1][1]) + self.settings.every
            if lost:
                log.warning("%d steps did not reach tailgate", lost)
