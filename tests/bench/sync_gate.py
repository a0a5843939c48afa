"""How long a sync keeps admission closed when the engines answer at once. Exits with 1 if the median is over 20 ms."""

import argparse
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from trace_cost import TAILGATE, running

MOST_SECONDS = 0.020


def call(url, body=None):
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=60) as reply:
        return [json.loads(line) for line in reply]


def measure(dialect, arguments):
    engine = ["engine", "--listen", 0, "--count", arguments.replicas, "--dialect", dialect, "--log-level", "warn"]
    with tempfile.TemporaryDirectory() as state, running(TAILGATE, *engine) as (_, engines):
        serve = ["serve", "--listen", 0, "--engines", engines, "--state-dir", state, "--log-level", "warn"]
        with running(TAILGATE, *serve) as (_, url):
            for version in range(arguments.syncs):
                time.sleep(0.1)
                path = Path(state, f"{version}.safetensors")
                if not arguments.unseen:
                    path.write_bytes(b"weights")
                call(f"{url}/tailgate/v1/sync", {"version": version, "path": str(path)})
            return call(f"{url}/tailgate/v1/traces?kind=sync")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--syncs", type=int, default=50)
    parser.add_argument("--unseen", action="store_true", help="hide the checkpoints, so that one engine tries each")
    arguments, missed = parser.parse_args(), False
    print("| Engines | Closed, ms: median | Worst | Medians of the phases |\n|---|---|---|---|")
    for dialect in ("vllm", "sglang"):
        records, phases = measure(dialect, arguments), defaultdict(list)
        for phase in (phase for record in records for phase in record["phases"][1:-1]):
            phases[phase["name"]].append(phase["seconds"])
        closed = [record["closed_seconds"] for record in records]
        parts = ", ".join(f"{name} {statistics.median(times) * 1e3:.1f}" for name, times in phases.items())
        print(f"| {dialect} | {statistics.median(closed) * 1e3:.1f} | {max(closed) * 1e3:.1f} | {parts} |")
        missed |= statistics.median(closed) > MOST_SECONDS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
