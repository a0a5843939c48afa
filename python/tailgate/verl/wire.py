"""Just enough HTTP on asyncio for the daemon and the bridges. Thousands of calls wait at once, too many for threads."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .._http import encode, error_message, keep_alive
from ..errors import TailgateError

_CONNECT_SECONDS = 60

# What reading a message raises when its sender has gone, or does not speak HTTP.
BROKEN = (OSError, EOFError, ValueError, asyncio.LimitOverrunError, asyncio.TimeoutError)


@dataclass(frozen=True)
class Message:
    """A request or a reply. `words` are those of its first line, and the headers' names are in lower case."""

    words: list[str]
    headers: dict[str, str]
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


async def read_message(reader: asyncio.StreamReader) -> Message:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").rstrip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if len(words := first.split()) < 2 or "transfer-encoding" in headers:
        raise ValueError("the message is not HTTP with a Content-Length")
    return Message(words, headers, await reader.readexactly(int(headers.get("content-length", 0))))


def write_message(writer: asyncio.StreamWriter, first: str, headers: Mapping[str, str], body: bytes) -> None:
    lines = [first, f"Content-Length: {len(body)}", *(f"{name}: {value}" for name, value in headers.items())]
    writer.write("\r\n".join([*lines, "", ""]).encode() + body)


async def call(url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Message:
    """A POST, or a GET if there is no body. Any status but 200 raises. To cancel it closes its connection."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    first = f"{'GET' if body is None else 'POST'} {parts.path} HTTP/1.1"
    headers = {"Host": parts.netloc, "Content-Type": "application/json", "Connection": "close", **(headers or {})}
    try:
        opening = asyncio.open_connection(parts.hostname, parts.port or (443 if secure else 80), ssl=secure)
        reader, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
        try:
            keep_alive(writer.get_extra_info("socket"))
            write_message(writer, first, headers, b"" if body is None else encode(body))
            reply = await read_message(reader)
            status = int(reply.words[1])
        finally:
            writer.transport.abort()
    except BROKEN as error:
        raise TailgateError(f"no answer from {url}: {error!r}", code="connection") from error
    if status != 200:
        raise TailgateError(f"{url} answered {status}: {_reason(reply)}", status=status)
    return reply


def _reason(reply: Message) -> str:
    try:
        message = error_message(reply.json())
    except ValueError:
        message = None
    return message or reply.body[:200].decode(errors="replace")
