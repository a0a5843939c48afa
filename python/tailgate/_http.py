"""One HTTP call to the daemon, on a connection of its own that any thread can end."""

import contextlib
import http.client
import json
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from .errors import TailgateError

# A call with no deadline still ends about a minute after the daemon's host has vanished.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def keep_alive(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in _KEEPALIVE.keys() & vars(socket).keys():
        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])


def _as_list(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays and tensors
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be sent as JSON")


def encode(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":"), default=_as_list).encode()


def error_message(reply: Any) -> str | None:
    """The message of an error in OpenAI's shape, or in the flatter ones that engines use."""
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    message = error.get("message") if isinstance(error, dict) else error
    return message if isinstance(message, str) else None


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str | None = field(repr=False)
    timeout: float
    model: str | None = None

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        try:
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("the daemon's URL must have the form http://host:port")
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("the token must be printable ASCII")

    def ask(self, path: str, body: Any = None) -> Any:
        with Call(self) as call:
            call.start(path, body)
            return call.json()


class Call:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._socket: socket.socket | None = None
        self._response: http.client.HTTPResponse | None = None
        self.cancelled = False

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise TailgateError(f"the daemon at {self._endpoint.url} has gone silent", code="timeout") from error
        except (OSError, http.client.HTTPException) as error:
            raise TailgateError(f"{verb} the daemon at {self._endpoint.url}: {error}", code="connection") from error
        except ValueError as error:
            raise TailgateError(f"{self._endpoint.url} sent broken JSON: {error}", code="connection") from error

    def start(self, path: str, body: Any = None) -> None:
        """Sends a POST, or a GET if there is no body, and waits for the status. Any but 200 raises."""
        data = None if body is None else encode(body)
        parts = urlsplit(self._endpoint.url)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if self._endpoint.token:
            headers["Authorization"] = f"Bearer {self._endpoint.token}"
        if self._endpoint.model:
            headers["X-Tailgate-Model"] = self._endpoint.model.encode().decode("latin-1")  # It travels as UTF-8.
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=self._endpoint.timeout)
        with self._explained("cannot reach"):
            connection.connect()
        with self._explained("lost"):
            self._socket = sock = connection.sock
            keep_alive(sock)
            if self.cancelled:
                raise TailgateError("the call was cancelled")
            method = "GET" if data is None else "POST"
            # A refusal can come before the body has been read. It says more than the broken pipe does.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, parts.path.rstrip("/") + path, data, headers)
            # Not getresponse(), which would take the socket away from cancel().
            self._response = response = http.client.HTTPResponse(sock, method=method)
            response.begin()
            if response.status != 200:
                raise self._refusal(response.status, response.read())

    def _refusal(self, status: int, body: bytes) -> TailgateError:
        try:
            error = json.loads(body)["error"]
            return TailgateError(error["message"], status=status, code=error["code"])
        except (ValueError, LookupError, TypeError):
            return TailgateError(f"{self._endpoint.url} answered {status}, and may not be tailgate", status=status)

    def allow_silence(self, seconds: float | None) -> None:
        assert self._socket
        self._socket.settimeout(seconds)

    def read(self) -> bytes:
        assert self._response
        with self._explained("lost"):
            return self._response.read()

    def json(self) -> Any:
        with self._explained("lost"):
            return json.loads(self.read())

    def lines(self) -> Iterator[Any]:
        """The reply's lines of JSON, as they come. It may stop short without an error: look for the last one."""
        assert self._response
        with self._explained("lost"):
            for line in self._response:
                yield json.loads(line)

    def cancel(self) -> None:
        """From any thread. Unlike a close, it also reaches the daemon while forked children hold the socket."""
        self.cancelled = True
        if self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.cancel()
        if self._response:
            self._response.close()
        if self._socket:
            self._socket.close()
