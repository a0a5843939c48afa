"""`python -m tailgate`, and the `tailgate` command that pip installs."""

import os
import signal
import sys

from . import _native
from .errors import TailgateError


def main() -> None:
    try:
        binary = _native.binary()
    except TailgateError as error:
        sys.exit(f"tailgate: {error}")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(binary, [str(binary), *sys.argv[1:]])


if __name__ == "__main__":
    main()
