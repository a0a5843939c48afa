"""The plugin's variables. cli/config.c documents them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

PARTS = ("steps", "profile", "replay")
VARIABLES = ("TAILGATE_PLUGIN", "TAILGATE_PLUGIN_ENGINE", "TAILGATE_PLUGIN_EVERY", "TAILGATE_URL", "TAILGATE_TOKEN")
DEFAULT_URL = "http://127.0.0.1:8470"


class Refusal(Exception):
    """Why the plugin stays off, in words for the user."""


@dataclass(frozen=True)
class Settings:
    parts: frozenset[str]
    daemon: SplitResult
    engine: str | None
    every: int
    token: str | None = field(repr=False)


def read_url(name: str, text: str) -> SplitResult:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname and url.port != 0 and "@" not in url.netloc and is_plain(text):
            return url
    except ValueError:
        pass
    raise Refusal(f"{name} must be an http://host:port URL")


def is_plain(text: str) -> bool:
    return re.fullmatch("[!-~]*", text) is not None


def read_settings(environment: Mapping[str, str]) -> Settings:
    """An empty variable counts as unset."""
    named, engine, every, url, token = (environment.get(name) or "" for name in VARIABLES)
    parts = {part.strip() for part in named.split(",")}
    if not parts <= {*PARTS, "all"}:
        raise Refusal(f"TAILGATE_PLUGIN is {named!r}; it takes all, or some of {', '.join(PARTS)} with commas")
    if not re.fullmatch("([1-9][0-9]{0,8})?", every):
        raise Refusal(f"TAILGATE_PLUGIN_EVERY is {every!r}; it takes a whole number from 1")
    if not is_plain(token):
        raise Refusal("TAILGATE_TOKEN must be printable ASCII with no spaces")
    if engine:
        read_url("TAILGATE_PLUGIN_ENGINE", engine)
    daemon = read_url("TAILGATE_URL", url or DEFAULT_URL)
    return Settings(
        frozenset(PARTS if "all" in parts else parts), daemon, engine or None, int(every or 1), token or None
    )
