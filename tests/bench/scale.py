"""The daemon at the size of a large run: the memory of waiting connections, and one very large wave."""

import argparse
import contextlib
import json
import re
import resource
import socket
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from routers import RNG, TOOLS, bodies, reply
from trace_cost import TAILGATE, cpu_seconds, running


def memory(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def status(url):
    with urllib.request.urlopen(f"{url}/tailgate/v1/status", timeout=60) as answer:
        return json.load(answer)


@contextlib.contextmanager
def daemon(*options):
    with tempfile.TemporaryDirectory() as state:
        serve = ["serve", "--listen", 0, "--state-dir", state, "--log-level", "error", "--shutdown-timeout", "1ms"]
        with running(TAILGATE, *serve, *options) as (process, url):
            while any(replica["state"] != "ready" for replica in status(url)["replicas"]):
                time.sleep(0.1)
            yield process.pid, url, ("127.0.0.1", int(url.rpartition(":")[2]))


def waiting_connections(count):
    """Bytes for each beyond its body. There are no engines, so all wait; eight share a prompt."""
    with daemon() as (pid, url, address), contextlib.ExitStack() as stack:
        before, sent = memory(pid), 0
        for index in range(count):
            if index % 8 == 0:
                body = json.dumps({"input_ids": [RNG.randrange(150000) for _ in range(270)]}).encode()
            head = b"POST /generate HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            stack.enter_context(socket.create_connection(address)).sendall(head % len(body) + body)
            sent += len(body)
        while status(url)["queued"] < count:
            time.sleep(0.1)
        return (memory(pid) - before - sent) / count


def watch(pid, address, over, stalls):
    """Asks for /health again and again. A stall is what the loop's thread spent on the CPU before it answered."""
    with socket.create_connection(address) as connection, open(f"/proc/{pid}/task/{pid}/schedstat") as clock:
        while not over.wait(0.002):
            clock.seek(0)
            began, spent = time.monotonic(), int(clock.read().split()[0])
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            connection.recv(1000)
            waited = time.monotonic() - began
            clock.seek(0)
            stalls.append((min((int(clock.read().split()[0]) - spent) / 1e9, waited), waited))


def wave(engines, samples):
    template = json.loads(bodies(False).partition("\n")[0])
    items = [
        {"samples": 8, "body": template | {"input_ids": [group, *template["input_ids"]]}}
        for group in range(samples // 8)
    ]
    body = json.dumps({"route": "/generate", "requests": items}).encode()
    with daemon("--engines", engines, "--max-inflight", 32) as (pid, _, address):
        over, stalls = threading.Event(), []
        before, spent, began = memory(pid), cpu_seconds(pid), time.monotonic()
        watcher = threading.Thread(target=watch, args=(pid, address, over, stalls))
        watcher.start()
        with socket.create_connection(address) as connection:
            connection.sendall(b"POST /tailgate/v1/waves HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body))
            connection.sendall(body)
            last = b""
            while data := connection.recv(1 << 20):
                last = (last + data[-200:])[-200:]
        seconds = time.monotonic() - began
        time.sleep(1)  # the wave's record and history are written after its gap
        over.set()
        watcher.join()
        if b'"samples":%d,"failed":0' % samples not in last:
            sys.exit(f"the wave failed: {last}")
        stall, waited = map(max, zip(*stalls, strict=True))
        return seconds, cpu_seconds(pid) - spent, (memory(pid, "VmHWM") - before) / 2**20, stall * 1e3, waited * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=15000)
    parser.add_argument("--samples", type=int, default=131072)
    parser.add_argument("--replicas", type=int, default=256)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(0.0002)
    each = waiting_connections(arguments.connections)
    print(f"{arguments.connections:,} waiting connections: {each:,.0f} bytes each beyond the body\n")
    print(
        "| Samples | Seconds | CPU seconds | Peak MiB | Longest stall, ms | Slowest /health, ms |\n" + "|---" * 6 + "|"
    )
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(reply(180))
        file.flush()
        with running(TOOLS / "instant", arguments.replicas, file.name) as (_, engines):
            for samples in (arguments.samples // 80 * 8, arguments.samples):
                figures = wave(engines, samples)
                print(f"| {samples:,} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)
    return int(each > 4096 or figures[3] > 10)


if __name__ == "__main__":
    sys.exit(main())
