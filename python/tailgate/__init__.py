"""Drives tailgate, the rollout dispatcher, from Python."""

from .errors import SyncFailed, TailgateError

__all__ = ["SyncFailed", "TailgateError"]
