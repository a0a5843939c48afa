"""Sends weights to the fleet from inside a trainer, through the C sender. docs/push.md is the manual."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from . import _sender_abi as abi
from .errors import SyncFailed, TailgateError

if TYPE_CHECKING:
    from torch import Tensor

    Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | str | os.PathLike[str]
    Progress = Callable[[str, int, int], object]
    Setting = str | int | os.PathLike[str] | Iterable[str] | None

__all__ = ["Sender", "push"]


def push(
    weights: Weights, version: int | str, *, mode: str = "drain", progress: Progress | None = None, **settings: Setting
) -> dict[str, Any]:
    """Moves the fleet to `weights`, and returns the daemon's account of the sync.

    `weights` is a state dict, an iterable of (name, tensor) that is read once, or the path of a safetensors checkpoint.
    `settings` are the flags of `tailgate push`, as in `update_transport="broadcast"`; TAILGATE_* variables give the
    rest. `progress` is called with the phase, the bytes sent, and the total (0 if it is not known).

    Raises SyncFailed if a sync began and did not commit, and TailgateError if no engine was touched. An exception from
    `weights` or `progress` gives the push up, and is raised again.
    """
    with Sender(keep_groups=False, **settings) as sender:
        return sender.push(weights, version, mode=mode, progress=progress)


class Sender:
    """Pushes again and again, keeping its NCCL groups in between. Closing it, as `with` does, tears them down."""

    def __init__(self, *, keep_groups: bool = True, **settings: Setting) -> None:
        given = {name.replace("_", "-"): value for name, value in settings.items() if value is not None}
        flags = [_c_text(f"--{name}={_spell(value)}") for name, value in given.items()]
        self._library, self._keep_groups, self._lock = abi.library(), keep_groups, threading.Lock()
        self._handle = self._library.tailgate_sender_new((ctypes.c_char_p * (len(flags) + 1))(*flags))
        self._free = weakref.finalize(self, _free, self._library, self._handle, os.getpid(), self._lock)
        if error := self._error():
            self.close()
            raise TailgateError(error)

    def push(
        self, weights: Weights, version: int | str, *, mode: str = "drain", progress: Progress | None = None
    ) -> dict[str, Any]:
        """As the function `push`."""
        feed = _Feed(weights, progress)
        order = feed.order(_c_text(str(version)), _c_text(mode), self._keep_groups)
        with self._alone(), feed.holding_signals():
            if not self._free.alive:
                raise TailgateError("this Sender is closed")
            result = self._library.tailgate_sender_push(self._handle, order)
            reply: dict[str, Any] = json.loads(self._library.tailgate_sender_reply(self._handle) or "{}")
            error = self._error()
        failure = TailgateError(error) if result == abi.REFUSED else SyncFailed(error, reply)
        if feed.raised:
            if result == abi.FAILED:
                raise feed.raised from failure
            raise feed.raised
        if result != abi.COMMITTED:
            raise failure
        return reply

    def close(self) -> None:
        if self._lock.locked():
            raise TailgateError("this Sender is in the middle of a push")
        self._free()

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sender belongs to its process, and cannot be copied or pickled")

    def _error(self) -> str:
        error: bytes = self._library.tailgate_sender_error(self._handle) or b""
        return error.decode(errors="replace")

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise TailgateError("this Sender is in the middle of a push")
        try:
            yield
        finally:
            self._lock.release()


def _free(library: ctypes.CDLL, handle: int, owner: int, lock: threading.Lock) -> None:
    """A forked child has none of the sender's threads, and at exit a daemon thread may still be pushing."""
    if os.getpid() == owner and not lock.locked():
        library.tailgate_sender_free(handle)


def _spell(value: str | int | os.PathLike[str] | Iterable[str]) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, str) or not isinstance(value, Iterable) else ",".join(value)


def _c_text(text: str) -> bytes:
    if "\0" in text:
        raise TailgateError(f"{text!r} holds a NUL character")
    return os.fsencode(text)


class _Feed:
    """The callbacks of one push. No exception may leave them: ctypes would print it, and return garbage to C."""

    def __init__(self, weights: Weights, progress: Progress | None) -> None:
        self.raised: BaseException | None = None
        self._weights, self._progress = weights, progress
        self._held: Tensor | None = None
        self._in_users_code = False

    def order(self, version: bytes, mode: bytes, keep_groups: bool) -> abi.Push:
        order = abi.Push(ctypes.sizeof(abi.Push), version, mode, keep_groups)
        order.progress = abi.ProgressFunction(lambda _, state: self._guard(self._report, state.contents) < 0)
        if isinstance(self._weights, str | os.PathLike):
            order.path = _c_text(os.fspath(self._weights))
            return order
        if isinstance(self._weights, Mapping):
            order.describe = self._giving(iter(self._weights.items()), with_data=False)
        pairs = self._weights.items() if isinstance(self._weights, Mapping) else self._weights
        order.next = self._giving(iter(pairs), with_data=True)
        order.release = abi.ReleaseFunction(lambda *_: setattr(self, "_held", None))
        return order

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Python runs a signal's handler on entering a callback, before any `try`. This keeps what a handler raises."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals() if on_main_thread}
        wrapped = {number: handler for number, handler in handlers.items() if callable(handler)}

        def handle(number: int, frame: Any) -> None:
            try:
                wrapped[number](number, frame)
            except BaseException as raised:
                if self._in_users_code:
                    raise
                self.raised = self.raised or raised

        for number in wrapped:
            _swap_handler(number, handle)
        try:
            yield
        finally:
            for number, handler in wrapped.items():
                if signal.getsignal(number) is handle:
                    _swap_handler(number, handler)

    def _guard(self, callback: Callable[..., int], *arguments: object) -> int:
        try:
            try:
                self._in_users_code = True
                return -1 if self.raised else callback(*arguments)
            finally:
                self._in_users_code = False
        except BaseException as raised:
            self._in_users_code = False
            self.raised = self.raised or raised
            return -1

    def _report(self, state: abi.Progress) -> int:
        if self._progress:
            self._progress(state.phase.decode(errors="replace"), state.sent_bytes, state.total_bytes)
        return 0

    def _giving(self, pairs: Iterator[tuple[str, Tensor]], with_data: bool) -> Any:
        return abi.TensorFunction(lambda _, __, out: self._guard(self._give, pairs, out.contents, with_data))

    def _give(self, pairs: Iterator[tuple[str, Tensor]], out: abi.Tensor, with_data: bool) -> int:
        try:
            name, tensor = next(pairs)
        except StopIteration:
            return 0
        _check(name, tensor)
        dtype = str(tensor.dtype).removeprefix("torch.").encode()
        self._description = _c_text(name), dtype, (ctypes.c_int64 * tensor.dim())(*tensor.shape)
        out.name, out.dtype, out.shape = self._description
        out.dimensions = tensor.dim()
        if with_data:
            self._held = _ready(tensor)
            out.data, out.device = self._held.data_ptr(), self._held.get_device()
        return 1


def _swap_handler(number: int, handler: Callable[[int, Any], object]) -> None:
    """Changes only the function that Python calls. What the kernel calls, which may be faulthandler's, stays."""
    libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(512)  # room for any struct sigaction
    libc.sigaction(number, None, action)
    signal.signal(number, handler)
    libc.sigaction(number, action, None)


def _check(name: str, tensor: Tensor) -> None:
    import torch

    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise TailgateError(f"{name!r} is a {type(tensor).__name__}: weights are pairs of a name and a torch tensor")
    if hasattr(tensor, "full_tensor"):
        raise TailgateError(f"{name} is sharded: push an iterator of (name, tensor.full_tensor())")
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise TailgateError(f"{name} is {tensor.layout} on {tensor.device}, and not a dense tensor on the CPU or a GPU")


def _ready(tensor: Tensor) -> Tensor:
    """The tensor's bytes in order, with nothing on its way to them."""
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if dense.is_cuda:
        torch.cuda.current_stream(dense.device).synchronize()
    return dense
