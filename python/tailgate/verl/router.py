"""The class that verl's `router_config_path` names. It keeps the daemon's fleet equal to verl's."""

import asyncio
import collections
import contextlib
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._client import Client
from .._daemon import serve
from ..errors import TailgateError
from . import bridge, wire
from .bridge import Description, State, log
from .handle import Handle, episode_name

_REMEMBERED_CONVERSATIONS = 10_000
_RETRY_SECONDS = 1
_DETECTION_POLLS = 600
_BEST_GATE_FIRST = ("open", "closed", "rejecting", "unreachable")


@dataclass
class _Replica:
    server: Any
    description: Description
    state: State
    watcher: "asyncio.Task[None] | None" = None


def _own_address() -> str:
    import ray

    host = ray.util.get_node_ip_address().strip("[]")
    return f"[{host}]:0" if ":" in host else f"{host}:0"


class Router:
    """Implements verl's `RequestLoadBalancer`, as an async Ray actor.

    Nothing starts until the first request, since verl's `separate_async` trainer makes a second router from the same
    file and never uses it. No method waits for a gate: Ray runs only so many of an actor's calls at once, and a
    thousand that waited would keep out the trainer's own.
    """

    def __init__(self, servers: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self._settings = {name: value for name, value in config.items() if name != "router_class" and value is not None}
        self._servers = dict(servers)
        self._replicas: dict[str, _Replica] = {}  # These are the servers that the daemon has been given.
        self._loads: collections.Counter[str] = collections.Counter()
        self._homes: collections.OrderedDict[str, str] = collections.OrderedDict()
        self._cleanup = contextlib.ExitStack()
        self._daemon: asyncio.Task[Client] | None = None
        self._changing: asyncio.Lock | None = None
        self._halted = False

    async def acquire_server(self, request_id: str) -> tuple[str, Handle]:
        """The server that is picked here gets only what does not go through tailgate."""
        if not self._daemon:
            self._changing = asyncio.Lock()
            self._daemon = asyncio.create_task(self._start())
        daemon = await asyncio.shield(self._daemon)
        if not (addresses := [address for address in self._replicas if address in self._servers]):
            raise RuntimeError("No available servers in load balancer")  # verl's client matches these words.
        home = self._homes.pop(request_id, None)
        address = min(addresses, key=lambda a: (self._gate_rank(a), a != home, self._loads[a]))
        self._homes[request_id] = address
        if len(self._homes) > _REMEMBERED_CONVERSATIONS:
            self._homes.popitem(last=False)
        self._loads[address] += 1
        replica, headers = self._replicas[address], self._authorization(daemon)
        if replica.description.has_turns:
            headers["X-Tailgate-Episode"] = episode_name(request_id)
        return address, Handle(daemon.url, headers, replica.server, replica.description, replica.state)

    async def release_server(self, server_id: str, request_id: str | None = None) -> None:
        self._loads -= collections.Counter([server_id])

    async def require_acquire_fields(self) -> list[str]:
        return []

    async def require_release_fields(self) -> list[str]:
        return []

    async def add_servers(self, servers: Mapping[str, Any]) -> None:
        self._servers.update(servers)
        await self._follow_change()

    async def remove_servers(self, server_ids: Iterable[str]) -> None:
        for address in server_ids:
            self._servers.pop(address, None)
        await self._follow_change()

    async def get_all_servers(self) -> list[str]:
        return list(self._servers)

    async def get_total_inflight(self) -> int:
        """A request still counts after its server has been removed, since it may run on any other."""
        return self._loads.total()

    async def clear_sticky_cache(self) -> dict[str, Any]:
        cleared = len(self._homes)
        self._homes.clear()
        return {"cleared_entries": cleared, "server_loads": self._server_loads()}

    async def get_status(self) -> dict[str, Any]:
        daemon = self._daemon
        return {
            "servers": self._server_loads(),
            "total_inflight": self._loads.total(),
            "active_servers": len(self._servers),
            "registered_handles": list(self._servers),
            "tailgate_url": daemon.result().url if daemon and daemon.done() and not daemon.exception() else None,
        }

    async def close(self) -> None:
        """Stops the daemon if this router started it. So does the end of the router's process."""
        for replica in self._replicas.values():
            if replica.watcher:
                replica.watcher.cancel()
        await asyncio.to_thread(self._cleanup.close)

    def _server_loads(self) -> dict[str, int]:
        return {address: self._loads[address] for address in self._servers}

    def _gate_rank(self, address: str) -> int:
        return _BEST_GATE_FIRST.index(self._replicas[address].state["gate"])

    def _authorization(self, daemon: Client) -> dict[str, str]:
        return {"Authorization": f"Bearer {daemon.token}"} if daemon.token else {}

    def _find_or_start_daemon(self) -> Client:
        settings = dict(self._settings)
        if url := settings.pop("url", None) or os.environ.get("TAILGATE_URL"):
            token = settings.pop("token", None)
            if settings:
                raise TailgateError(f"the daemon at {url} runs already, so it cannot be given {', '.join(settings)}")
            return Client(url, token and str(token))
        # Only those who have the token can add an engine, and verl may place one on any node.
        defaults = {"token": secrets.token_hex(16), "allowed_hosts": "0.0.0.0/0,::/0", "poll_interval": "250ms"}
        if "listen" not in settings and not os.environ.get("TAILGATE_LISTEN"):
            defaults["listen"] = _own_address()
        defaults = {name: value for name, value in defaults.items() if not os.environ.get(f"TAILGATE_{name.upper()}")}
        return self._cleanup.enter_context(serve(**(defaults | settings)))

    async def _start(self) -> Client:
        daemon = await asyncio.to_thread(self._find_or_start_daemon)
        ours = {description.url for description in await self._install(self._servers.values())}
        for listed in (await asyncio.to_thread(daemon.status))["replicas"]:
            if listed["url"] in ours:
                continue
            if listed["state"] not in ("dead", "detecting", "draining"):
                raise TailgateError(f"verl needs a daemon of its own, and {daemon.url} serves {listed['url']}")
            await self._tell(daemon, "remove", listed["url"])  # An earlier run has left it behind.
        await self._reconcile(daemon)
        # A request that comes before any engine is known cannot be cut.
        for _ in range(_DETECTION_POLLS):
            if all(listed["state"] != "detecting" for listed in (await asyncio.to_thread(daemon.status))["replicas"]):
                break
            await asyncio.sleep(0.05)
        return daemon

    async def _install(self, servers: Iterable[Any]) -> list[Description]:
        return list(await asyncio.gather(*(server.__ray_call__.remote(bridge.install) for server in servers)))

    async def _follow_change(self) -> None:
        if self._daemon:
            await self._reconcile(await asyncio.shield(self._daemon))

    async def _reconcile(self, daemon: Client) -> None:
        assert self._changing
        async with self._changing:
            for address, replica in list(self._replicas.items()):
                if self._servers.get(address) != replica.server:
                    del self._replicas[address]
                    assert replica.watcher
                    replica.watcher.cancel()
                    await self._tell(daemon, "remove", replica.description.url)
            joining = {address: server for address, server in self._servers.items() if address not in self._replicas}
            for address, description in zip(joining, await self._install(joining.values()), strict=True):
                await self._tell(daemon, "add", f"{description.url}?{description.options}")
                replica = self._replicas[address] = _Replica(joining[address], description, description.state)
                replica.watcher = asyncio.create_task(self._watch(daemon, replica))
            await self._abort_if_halted(daemon)

    async def _tell(self, daemon: Client, action: str, url: str) -> None:
        """A daemon that has gone does not stop the trainer, whose generations then go to verl's own servers."""
        try:
            await wire.call(
                f"{daemon.url}/tailgate/v1/replicas", {"action": action, "url": url}, self._authorization(daemon)
            )
        except TailgateError as error:
            if error.status not in (None, 404, 503):
                raise
            log.warning("tailgate could not %s %s: %s", action, url, error)

    async def _watch(self, daemon: Client, replica: _Replica) -> None:
        while True:
            try:
                replica.state = await bridge.next_state(replica.description.url, replica.state)
            except TailgateError:
                replica.state = State(gate="unreachable", global_steps=replica.state["global_steps"])
            await self._abort_if_halted(daemon)
            if replica.state["gate"] == "unreachable":
                await asyncio.sleep(_RETRY_SECONDS)

    async def _abort_if_halted(self, daemon: Client) -> None:
        """verl aborts only what runs on its servers. Once it has stopped them all, the daemon's queue ends too."""
        gates = {replica.state["gate"] for replica in self._replicas.values()}
        was_halted, self._halted = self._halted, "open" not in gates and gates != {"unreachable"}
        if self._halted and not was_halted and self._loads:
            try:
                await asyncio.shield(wire.call(f"{daemon.url}/abort_requests", {}, self._authorization(daemon)))
            except TailgateError as error:
                log.warning("verl's abort may not have reached tailgate's queue: %s", error)
