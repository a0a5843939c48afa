"""Trace records as a DataFrame."""

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from . import _native
from .errors import TailgateError

if TYPE_CHECKING:
    import pandas


def query(kind: str | None, filters: Mapping[str, object]) -> dict[str, str]:
    given = {"kind": kind, **filters, "format": "jsonl"}
    return {name: str(value) for name, value in given.items() if value is not None}


def frame(jsonl: bytes) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise TailgateError("traces as a DataFrame need pandas: pip install pandas") from error
    # Not read_json, which would turn the wave "007" into 7, and guess at dates.
    return pandas.json_normalize([json.loads(line) for line in jsonl.splitlines()])


def read_traces(source: str | os.PathLike[str], kind: str | None = "request", **filters: object) -> "pandas.DataFrame":
    """As `Client.traces`, with no daemon: from a state folder, or from a msgpack dump."""
    flags = {"state-dir" if Path(source).is_dir() else "input": os.fspath(source), **query(kind, filters)}
    command = [str(_native.binary()), "trace", *(f"--{name}={value}" for name, value in flags.items())]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TAILGATE_")}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if done.returncode:
        raise TailgateError(done.stderr.decode(errors="replace").strip())
    return frame(done.stdout)
