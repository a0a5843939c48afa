"""The results of a wave, for `for` and for `async for`."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from ._http import Call, error_message
from .errors import TailgateError

_ROUTE = "/tailgate/v1/waves"


@dataclass(frozen=True)
class Result:
    """Sample number `sample` of request number `index`. `body` is the engine's reply."""

    index: int
    sample: int
    status: int
    replica: str | None
    version: str | None
    body: Any
    version_spans: list[dict[str, Any]] | None = None  # if its tokens are of several versions

    @property
    def error(self) -> str | None:
        """Why the sample failed, or None if it did not."""
        return None if self.status == 200 else error_message(self.body) or f"status {self.status}"


def _results(call: Call) -> Iterator[Result]:
    call.allow_silence(None)  # generation has no deadline
    count = 0
    try:
        for line in call.lines():
            if line.get("done") or call.cancelled:
                return
            count += 1
            yield Result(
                line["index"],
                line["sample"],
                line["status"],
                line["replica"],
                line["version"],
                line["body"],
                line.get("version_spans"),
            )
    except TailgateError:
        if not call.cancelled:
            raise
    # The samples that finish first are the short ones, so part of a wave must never pass for all of it.
    if not call.cancelled:
        raise TailgateError(f"lost the daemon after {count} of the wave's results", code="connection")


class _Submitted:
    def __init__(self, call: Call) -> None:
        self._call, self._begun = call, False

    def _begin(self) -> None:
        if self._begun:
            raise TailgateError("a wave's results can be iterated over only once")
        self._begun = True

    def cancel(self) -> None:
        """Stops the samples that have not finished, and ends the iteration. Any thread may call it."""
        self._call.cancel()


class Wave(_Submitted):
    """A running wave. Leaving its loop, or its `with` block, cancels the rest."""

    @classmethod
    def _submit(cls, call: Call, wave: Any) -> "Wave":
        try:
            call.start(_ROUTE, wave)
        except BaseException:
            call.close()
            raise
        return cls(call)

    def __enter__(self) -> "Wave":
        return self

    def __exit__(self, *_: object) -> None:
        self._call.close()

    def __iter__(self) -> Iterator[Result]:
        self._begin()
        with self._call:
            if not self._call.cancelled:
                yield from _results(self._call)


class AsyncWave(_Submitted):
    """Likewise for asyncio. A thread of its own does the reading and parsing, so the event loop never waits."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._arrived: asyncio.Queue[Result | Exception | None] = asyncio.Queue()

    @classmethod
    async def _submit(cls, call: Call, wave: Any) -> "AsyncWave":
        self, loop = cls(call), asyncio.get_running_loop()
        arrived = self._arrived

        def hand_over(item: Result | Exception | None) -> None:
            try:
                loop.call_soon_threadsafe(arrived.put_nowait, item)
            except RuntimeError:  # the loop has closed
                call.cancel()

        def read() -> None:
            with call:
                try:
                    call.start(_ROUTE, wave)
                    hand_over(None)  # accepted
                    for result in _results(call):
                        hand_over(result)
                    hand_over(None)  # over
                except Exception as error:
                    hand_over(error)

        threading.Thread(target=read, name="tailgate-wave", daemon=True).start()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(call.cancel)
            await self._next()
            on_failure.pop_all()
        return self

    async def _next(self) -> Result | None:
        item = await self._arrived.get()
        if isinstance(item, Exception):
            raise item
        return item

    def __del__(self) -> None:
        self.cancel()

    async def __aenter__(self) -> "AsyncWave":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def __aiter__(self) -> AsyncIterator[Result]:
        self._begin()
        try:
            while result := await self._next():
                yield result
        finally:
            self.cancel()
