"""A weight sync, followed through its events. The daemon sends one every few seconds, so silence means it is gone."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._http import Call, Endpoint, error_message
from .errors import SyncFailed, TailgateError


def start_sync(call: Call, order: Mapping[str, Any]) -> None:
    try:
        call.start("/tailgate/v1/sync", {**order, "events": True})
    except TailgateError as error:
        if error.status:  # refused, so nothing has begun
            raise
        raise _lost(error) from error


def events(call: Call) -> Iterator[dict[str, Any]]:
    """Ends with `done`, or raises."""
    try:
        for event in call.lines():
            yield event
            if event.get("event") == "done":
                return
        raise TailgateError("the daemon closed the connection")
    except TailgateError as error:
        raise _lost(error) from error


def _lost(error: TailgateError) -> SyncFailed:
    return SyncFailed(f"the sync's outcome is unknown: {error}")


def verdict(done: Mapping[str, Any]) -> dict[str, Any]:
    """The daemon's reply, if it committed."""
    reply = {name: value for name, value in done.items() if name != "event"}
    if reply["outcome"] != "committed":
        raise SyncFailed(f"the sync ended as {reply['outcome']}: {error_message(reply)}", reply)
    return reply


def run_sync(endpoint: Endpoint, order: Mapping[str, Any]) -> dict[str, Any]:
    with Call(endpoint) as call:
        start_sync(call, order)
        *_, done = events(call)
    return verdict(done)
