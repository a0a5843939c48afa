"""Ports on which nothing else listens, however many tests run side by side.

A port that the kernel has handed out can go to another test as soon as it is closed, while this one still counts on
a refusal there, or is about to start a server on it. So these lie below the kernel's range, and each is claimed.
"""

import collections
import contextlib
import random
import socket

LOWEST, HIGHEST = 10_000, 20_000
MOST_CLAIMS = 200  # One test needs fewer, and the oldest is given up for each new one.

claims = collections.deque()


def claim(port):
    """Raises OSError if it is taken. An abstract socket's name has one owner on the host, and dies with its process."""
    claims.append(socket.socket(socket.AF_UNIX))
    if len(claims) > MOST_CLAIMS:
        claims.popleft().close()
    claims[-1].bind(f"\0tailgate-test-port-{port}")
    socket.create_server(("127.0.0.1", port)).close()


def free_port(count=1):
    """The first of `count` ports in a row."""
    for _ in range(1000):
        first = random.SystemRandom().randrange(LOWEST, HIGHEST - count)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                claim(port)
            return first
    raise OSError(f"there are no {count} free ports in a row between {LOWEST} and {HIGHEST}")
