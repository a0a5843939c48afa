"""What the package raises."""

from collections.abc import Mapping
from typing import Any


class TailgateError(Exception):
    """The base of every error here. `status` and `code` are the daemon's, if it answered."""

    def __init__(self, message: str, *, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class SyncFailed(TailgateError):
    """A weight sync did not commit on every replica. `reply` is the daemon's account of it, if it gave one."""

    def __init__(self, message: str, reply: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.reply: Mapping[str, Any] = reply or {}

    @property
    def outcome(self) -> str:
        """As in docs/sync.md, or `unknown` if the daemon was lost before it said."""
        return str(self.reply.get("outcome", "unknown"))
