"""Finds the compiled parts: those that the wheel carries, or else those that a source checkout has built."""

from pathlib import Path

from .errors import TailgateError

_PACKAGE = Path(__file__).resolve().parent

# Searched in order. The tests put the build under test here.
folders = [_PACKAGE / "native", _PACKAGE.parents[1] / "build"]


def _find(*names: str) -> Path:
    for folder in folders:
        for name in names:
            if (folder / name).is_file():
                return folder / name
    raise TailgateError(
        f"{names[0]} is not in {' or '.join(map(str, folders))}: install the package with pip, or run ./dev build"
    )


def binary() -> Path:
    return _find("tailgate")


def sender_library() -> Path:
    return _find("libtailgate_sender.so", "sync/sender/libtailgate_sender.so")
