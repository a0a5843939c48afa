"""Engines that are named by host name share one pool of threads for their lookups."""

from pathlib import Path

import pytest
from harness import wait_for

pytestmark = pytest.mark.threads

ENGINES = 40


def count(daemon, what):
    return len(list(Path(f"/proc/{daemon.process.popen.pid}/{what}").iterdir()))


def test_engines_with_host_names_keep_no_thread_and_no_descriptor(lab):
    urls = [engine.url.replace("127.0.0.1", "localhost") for engine in lab.engines(ENGINES)]
    assert all("//localhost:" in url for url in urls)
    daemon = lab.daemon([], poll_interval="500ms")
    threads, descriptors = count(daemon, "task"), count(daemon, "fd")

    for url in urls:
        assert daemon.post("/tailgate/v1/replicas", {"action": "add", "url": url}).status < 300
        assert count(daemon, "task") <= threads + 8
    daemon.await_states(*["ready"] * ENGINES)
    wait_for(lambda: count(daemon, "task") <= threads + 1, "the threads of the lookups to end")  # One may be TSan's.

    for url in urls:
        assert daemon.post("/tailgate/v1/replicas", {"action": "remove", "url": url}).status < 300
    daemon.await_states()
    wait_for(lambda: count(daemon, "fd") <= descriptors + 1, "the descriptors to close")
    daemon.process.stop()
