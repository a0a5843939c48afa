"""The CPU time that replaying outputs against the drafter takes. Exits with 1 if that is over 2% of the daemon's.

Two daemons, one with replays and one without, take the same load at once, on one core, so that noise hits both alike.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from trace_cost import BODY, SCRIPT, TAILGATE, cpu_seconds, running

MOST_ADDED = 0.02


def drafter_seconds(pid):
    tasks = [task for task in Path(f"/proc/{pid}/task").iterdir() if (task / "comm").read_text() == "drafter\n"]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def replayed(url):
    """The outputs that the last wave record covers."""
    for _ in range(100):
        with urllib.request.urlopen(f"{url}/tailgate/v1/traces?kind=wave") as reply:
            if waves := reply.read().splitlines():
                return json.loads(waves[-1])["speculation"]["samples"]
        time.sleep(0.1)
    sys.exit("no wave has ended")


def measure(engines, script, seconds, order):
    """Returns the CPU time of a request without replays and with them, the thread's share, and the outputs replayed."""
    pinned = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    with contextlib.ExitStack() as stack:
        daemons, loads, costs = {}, {}, {}
        for setting in order:
            state = stack.enter_context(tempfile.TemporaryDirectory())
            serve = ["serve", "--listen", 0, "--engines", engines, "--state-dir", state, "--log-level", "warn"]
            daemons[setting] = stack.enter_context(running(*pinned, TAILGATE, *serve, "--trace-speculation", setting))
        for setting, (_, url) in daemons.items():
            command = ["wrk", "-t1", "-c16", f"-d{seconds}s", "-s", script, url]
            loads[setting] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for setting, load in loads.items():
            printed = load.communicate()[0]
            if load.returncode or "Non-2xx" in printed:
                sys.exit(printed)
            costs[setting] = cpu_seconds(daemons[setting][0].pid) / int(re.search(r"(\d+) requests in", printed)[1])
        daemon, url = daemons["on"]
        return costs["off"], costs["on"], drafter_seconds(daemon.pid) / cpu_seconds(daemon.pid), replayed(url)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=int, default=2)
    arguments = parser.parse_args()
    with (
        tempfile.NamedTemporaryFile("w") as script,
        running(TAILGATE, "engine", "--listen", 0, "--count", 8, "--speed", 1e7, "--log-level", "warn") as (_, engines),
    ):
        script.write(SCRIPT % BODY)
        script.flush()
        orders = [("on", "off") if turn % 2 else ("off", "on") for turn in range(arguments.rounds)]
        rounds = [measure(engines, script.name, arguments.seconds, order) for order in orders]
    off, on, thread, outputs = map(statistics.median, zip(*rounds, strict=True))
    added = [row[1] / row[0] - 1 for row in rounds]
    print("| CPU µs a request, off | On | Added (median of rounds) | Range | The drafter's thread | Outputs replayed |")
    print("|---|---|---|---|---|---|")
    spread = f"{statistics.median(added):.1%} | {min(added):.1%} to {max(added):.1%}"
    print(f"| {off * 1e6:.1f} | {on * 1e6:.1f} | {spread} | {thread:.2%} | {outputs:.0f} |")
    return int(max(statistics.median(added), thread) > MOST_ADDED)


if __name__ == "__main__":
    sys.exit(main())
