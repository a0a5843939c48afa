"""A sync around the trainer's own collectives.

The trainer's thread may be stuck inside one at any time. So a second thread follows the daemon's events, and calls a
group's `abort` as soon as its collective can no longer complete. Every wait here is for an event, and the events end
when the daemon's phase times out or the daemon falls silent.
"""

import contextlib
import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from ._http import Call, Endpoint
from ._sync import events, start_sync, verdict
from .errors import SyncFailed, TailgateError

Bucket = Mapping[str, Any]
"""Names and tensors. Only each one's `dtype` and `shape` are read."""
Buckets = Bucket | Iterable[Bucket]

_GRACE_SECONDS = 5
_log = logging.getLogger("tailgate")


class Group:
    """The engines of one kind, and the caller as their rank 0."""

    def __init__(self, kind: str, world_size: int, master_address: str, master_port: int) -> None:
        self.kind, self.world_size = kind, world_size
        self.name = f"tailgate_{uuid.uuid4().hex}"
        self.master_address, self.master_port = master_address, master_port
        self.communicator: Any = None
        self.failed = False
        self._extension: Any = None  # which also knows how to leave
        self._aborting: threading.Thread | None = None
        self._lock = threading.Lock()
        self._ends: dict[str, Callable[[], object] | None] = {}

    def attach(
        self, communicator: Any, *, abort: Callable[[], object] | None = None, close: Callable[[], object] | None = None
    ) -> None:
        """Keeps the caller's communicator. In the end one of the two is called, once.

        `abort` is for a group that has failed, and must unblock a collective: it is called from another thread.
        """
        with self._lock:
            self.communicator, self._ends = communicator, {"abort": abort, "close": close}
        if self.failed:
            self._end("abort")

    def _end(self, how: str) -> None:
        with self._lock:
            self.failed |= how == "abort"
            ends, self._ends = self._ends, {}
        try:
            if end := ends.get(how):
                end()
        except Exception:
            _log.exception("could not %s the communicator of the %s engines", how, self.kind)

    def _abort(self) -> None:
        """On a thread of its own, since an abort can block too."""
        self.failed = True
        thread = threading.Thread(target=self._end, args=["abort"], name="tailgate-abort", daemon=True)
        thread.start()
        self._aborting = thread


def _manifest(bucket: Bucket) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": [*map(int, tensor.shape)]}
        for name, tensor in bucket.items()
    ]


def _address_towards(urls: Iterable[str]) -> str:
    """This host's address on the route to the first of them that is not on its loopback. Nothing is sent."""
    for url in urls:
        try:
            family, kind, _, _, address = socket.getaddrinfo(urlsplit(url).hostname, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                own = str(probe.getsockname()[0])
        except OSError as error:
            raise TailgateError(f"give master_address, since this host has no route to {url}: {error}") from error
        if not own.startswith("127.") and own != "::1":
            return own
    return "127.0.0.1"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as probes:
        return [probes.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]


def _check_environment(needed: Mapping[str, str]) -> None:
    """NCCL has most likely read its variables already, so setting them here would not help."""
    for name, value in needed.items():
        if "NCHANNELS" in name:
            value = os.environ.get("SGLANG_DETERMINISTIC_NCCL_NCHANNELS", value)
        if os.environ.get(name) != value:
            raise TailgateError(
                f"the engines' flags give them {name}={value}, and a group whose ranks differ in that hangs: "
                f"start this process with {name}={value} in its environment"
            )


class Broadcast:
    """Entering returns once the engines are joining. Iterating gives each bucket when they expect it."""

    def __init__(
        self,
        endpoint: Endpoint,
        order: dict[str, Any],
        tensors: Buckets,
        master_address: str | None,
        master_port: int | None,
        kept: dict[str, Group],
    ) -> None:
        self._endpoint, self._order, self._kept = endpoint, order, kept
        self._buckets: Iterable[Bucket] = [tensors] if isinstance(tensors, Mapping) else tensors
        self._address, self._port = master_address, master_port
        self._call = Call(endpoint)
        self._groups: list[Group] = []
        self._new: list[Group] = []
        self._begun = self._sent_all = False
        self._reports = False  # Some engines answer for a bucket before they have its bytes.

        self._changed = threading.Condition()  # guards the next four
        self._phases: set[str] = set()
        self._due = 0  # buckets that the engines have been told to receive
        self._done: dict[str, Any] | None = None
        self._lost: SyncFailed | None = None

        self.plan: dict[str, Any] = {}
        self.reply: dict[str, Any] = {}

    @property
    def groups(self) -> list[Group]:
        """Those to broadcast in: the ones that have not failed."""
        return [group for group in self._groups if not group.failed]

    @property
    def new_groups(self) -> list[Group]:
        """Those to join first: the ones that an earlier sync has not left standing."""
        return [group for group in self._new if not group.failed]

    def __enter__(self) -> "Broadcast":
        if self.plan:
            raise TailgateError("a broadcast can be entered only once")
        order = dict(self._order)
        if isinstance(self._buckets, Sequence):
            order["buckets"] = [_manifest(bucket) for bucket in self._buckets]
        else:
            order["more"] = True
        asked = {name: order[name] for name in ("version", "method", "from_disk", "extension") if name in order}
        self.plan = self._endpoint.ask("/tailgate/v1/sync/plan", asked)
        for entry in self.plan["groups"]:
            _check_environment(entry["environment"])
            self._reports |= entry["wants_sent"]
        self._make_groups()
        order["reports_sent"] = self._reports
        order["topology"] = self.plan["topology"]
        fields = ("kind", "name", "master_address", "master_port")
        order["groups"] = [{field: getattr(group, field) for field in fields} for group in self._groups]
        try:
            start_sync(self._call, order)
        except BaseException as error:
            self._call.close()
            if not (isinstance(error, TailgateError) and error.status):  # it may have begun
                self._give_up(error)
            raise
        threading.Thread(target=self._follow, name="tailgate-sync", daemon=True).start()
        try:
            self._await(lambda: not self._groups or "join" in self._phases or self._due > 0)
        except BaseException as error:
            self._fail(error)
            raise
        return self

    def _make_groups(self) -> None:
        planned = self.plan["groups"]
        if not planned:
            return
        joining = [engine["url"] for engine in self.plan["engines"] if engine["via"] == "nccl"]
        address = self._address or _address_towards([*joining, self._endpoint.url])
        ports = range(self._port, self._port + len(planned)) if self._port else _free_ports(len(planned))
        for entry, port in zip(planned, ports, strict=True):
            group = self._kept.get(entry["kind"])
            if not group or group.failed or group.name != entry["kept"]:
                if group:  # the fleet has changed, and its ranks will not come back
                    self._kept.pop(group.kind)._abort()
                group = Group(entry["kind"], entry["world_size"], address, port)
                group._extension = self._order.get("extension")
                self._new.append(group)
            self._groups.append(group)

    def _follow(self) -> None:
        with self._call:
            try:
                for event in events(self._call):
                    with self._changed:
                        self._see(event)
                        self._changed.notify_all()
            except Exception as error:
                with self._changed:
                    self._lost = error if isinstance(error, SyncFailed) else SyncFailed(f"a broken event: {error!r}")
                    self._abort_groups()
                    self._changed.notify_all()

    def _see(self, event: dict[str, Any]) -> None:
        if event["event"] == "phase":
            self._phases.add(event["phase"])
        elif event["event"] == "bucket":
            self._due = event["index"] + 1
        elif event["event"] == "group_failed":
            _log.warning("the %s engines have left the sync: %s", event["kind"], event["message"])
            self._abort_groups(event["kind"])
        elif event["event"] == "done":
            if not self._due and "join" not in self._phases:  # no engine has been asked for anything
                self._groups, self._new = [], []
            elif event["outcome"] not in ("committed", "partially_committed"):
                self._abort_groups()
            self._done = event

    def _abort_groups(self, kind: str | None = None) -> None:
        # Before the first bucket, a kept group is idle and sound. The next plan says whether the engines still have it.
        for group in self.groups if kind or self._due else self.new_groups:
            if kind in (None, group.kind):
                group._abort()

    def _await(self, condition: Callable[[], bool]) -> None:
        """Raises instead if the sync has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._done or self._lost or condition())
        if self._lost:
            raise self._lost
        if self._done:
            self.reply = verdict(self._done)

    def __iter__(self) -> Iterator[Bucket]:
        if self._begun or not self.plan:
            raise TailgateError("iterate over a broadcast once, inside its `with` block")
        self._begun = True
        announce = not isinstance(self._buckets, Sequence)
        count = 0
        for bucket in self._buckets if self._groups else ():
            if announce and not bucket:
                continue
            if announce:
                self._tell(tensors=_manifest(bucket), more=True)
            count += 1
            self._await(lambda: self._due >= count or not self.groups)  # noqa: B023
            if not self.groups:
                break
            yield bucket
            if self._reports and self.groups:
                self._tell(sent=count)
        if announce and self.groups:
            self._tell(tensors=[], more=False)
        self._sent_all = True

    def _tell(self, **progress: object) -> None:
        body = {"version": self._order["version"]} | progress
        try:
            self._endpoint.ask("/tailgate/v1/sync/bucket", body)
        except TailgateError as error:
            if error.code != "no_such_sync":
                raise
            self._await(lambda: False)  # its last event says how it ended

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error:
            self._fail(error)
            return
        try:
            if self.groups and not self._sent_all:
                raise SyncFailed("the `with` block ended before every bucket was broadcast")
            with self._changed:
                self._changed.wait_for(lambda: self._done or self._lost or "leave" in self._phases)
            if "leave" not in self._phases:  # Otherwise sound groups are closed, even if the verdict is in already.
                self._await(lambda: True)
            if self._order.get("keep_groups") and "leave" not in self._phases:
                self._kept.update({group.kind: group for group in self.groups})
            else:
                self._close_groups()
            self._await(lambda: False)
        except BaseException as failure:
            self._fail(failure)
            raise

    def _close_groups(self) -> None:
        for group in self.groups:
            self._kept.pop(group.kind, None)
            group._end("close")

    def _give_up(self, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}"[:300].encode(errors="replace").decode()
        with contextlib.suppress(TailgateError):  # it is over already, or the daemon is gone
            self._endpoint.ask("/tailgate/v1/sync/abort", {"version": self._order["version"], "reason": reason})

    def _fail(self, error: BaseException) -> None:
        """Ends the sync, so that the caller may try another as soon as it has caught `error`."""
        if not self._done and not self._lost:
            self._give_up(error)
        try:
            with self._changed:
                self._abort_groups()
                patience = None if isinstance(error, Exception) else _GRACE_SECONDS  # as for Ctrl-C
                self._changed.wait_for(lambda: self._done or self._lost, patience)
            for group in self._groups:
                if group._aborting:
                    group._aborting.join(_GRACE_SECONDS)
        finally:
            self._call.cancel()
        self.reply = {name: value for name, value in (self._done or {}).items() if name != "event"}
        if isinstance(error, SyncFailed) and not error.reply:
            error.reply = self.reply


def leave_groups(endpoint: Endpoint, kept: dict[str, Group]) -> None:
    while kept:
        _, group = kept.popitem()
        if group.failed:
            continue
        # A communicator may close only when every rank closes it, so both sides go at once.
        body = {"name": group.name} | ({"extension": group._extension} if group._extension else {})
        with ThreadPoolExecutor(1) as pool:
            engines = pool.submit(endpoint.ask, "/tailgate/v1/sync/teardown", body)
            group._end("close")
            engines.result()
