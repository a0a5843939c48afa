"""Runs the daemon for the length of a `with` block."""

import collections
import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TextIO

from . import _native
from ._client import Client
from .errors import TailgateError

_START_SECONDS, _FLUSH_SECONDS = 120, 15

# These go in the environment, since anyone on the host can read a command line.
_SECRETS = {"engines", "dynamo_url", "token", "engine_token", "redis_url"}

# Asks the kernel for a SIGTERM when the parent dies (PR_SET_PDEATHSIG), then becomes the daemon. A preexec_fn could do
# the same, but may deadlock in a trainer that has threads.
_TETHER = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGTERM))
signal.pthread_sigmask(signal.SIG_SETMASK, [])
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)


class _Process:
    """The kernel ties the daemon to the thread that started it, so that is a thread which stays to copy its log."""

    def __init__(self, settings: Mapping[str, str], log: TextIO | None) -> None:
        self._last_lines: collections.deque[str] = collections.deque(maxlen=5)
        self._popen: Future[subprocess.Popen[str]] = Future()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name not in _SECRETS]
        secrets = {f"TAILGATE_{name.upper()}": value for name, value in settings.items() if name in _SECRETS}
        tether = [sys.executable, "-I", "-S", "-c", _TETHER, str(os.getpid())]
        arguments = [*tether, str(_native.binary()), "serve", *flags], os.environ | secrets, log
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._run, args=arguments, name="tailgate-daemon", daemon=True)
        self._thread.start()

    def _run(self, command: list[str], environment: dict[str, str], log: TextIO | None) -> None:
        try:
            # In its own session it does not see Ctrl-C, and so can still abort the sync that was interrupted.
            popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                errors="replace",
                start_new_session=True,
            )
        except Exception as error:
            self._popen.set_exception(error)
            return
        self._popen.set_result(popen)
        assert popen.stderr
        with popen.stderr:
            for line in popen.stderr:
                self._last_lines.append(line)
                with contextlib.suppress(OSError, ValueError):  # a full disk or a closed file costs only the log
                    print(line, end="", file=log or sys.stderr, flush=True)
        popen.wait()

    def await_url(self) -> tuple[str, int]:
        popen = self._popen.result()
        assert popen.stdout
        with popen.stdout:
            poll = select.poll()
            poll.register(popen.stdout, select.POLLIN)
            if not poll.poll(_START_SECONDS * 1000):
                raise TailgateError(f"the daemon did not start in {_START_SECONDS} s")
            if words := popen.stdout.readline().split():
                return words[-1], popen.pid
        self._thread.join(_FLUSH_SECONDS)
        raise TailgateError(f"the daemon did not start: {''.join(self._last_lines).strip()}")

    def stop(self, patience: float) -> None:
        """The first SIGTERM lets work finish, and the second ends it."""
        if os.getpid() != self._owner or self._popen.exception():  # a forked child must leave it alone
            return
        popen = self._popen.result()
        try:
            for seconds in (patience, _FLUSH_SECONDS):
                popen.send_signal(signal.SIGTERM)
                self._thread.join(seconds)
        finally:
            popen.kill()
            self._thread.join(_FLUSH_SECONDS)


class Daemon(Client):
    """The client of a daemon that `serve` has started."""

    pid: int


@contextlib.contextmanager
def serve(
    engines: str | Iterable[str] | None = None, *, log: str | os.PathLike[str] | None = None, **settings: object
) -> Iterator[Daemon]:
    """Starts the daemon, and stops it when the block ends or this process dies.

    Each keyword is a setting: `max_inflight=64` is TAILGATE_MAX_INFLIGHT. The environment gives the rest, except that
    the port is a free one. Its log goes to the file `log`, or else to standard error.
    """
    defaults = {"listen": "0", "shutdown_timeout": "30s"}
    texts = {name: value for name, value in defaults.items() if not os.environ.get(f"TAILGATE_{name.upper()}")}
    texts |= {name: _text(value) for name, value in {"engines": engines, **settings}.items() if value is not None}
    with open(log, "a", encoding="utf-8") if log else contextlib.nullcontext() as file:
        process, patience = _Process(texts, file), 1.0
        try:
            url, pid = process.await_url()
            daemon = Daemon(url, texts.get("token"))
            daemon.pid = pid
            yield daemon
            patience = 30
        finally:
            process.stop(patience)
