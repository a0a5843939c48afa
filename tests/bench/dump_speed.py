"""Records a second, and peak extra memory, of `tailgate trace` in every format. Exits with 1 if one misses a target."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(os.environ.get("BUILD_DIR", "build"))
FORMATS = ["jsonl", "csv", "msgpack", "perfetto", "html"]
LEAST_RECORDS_PER_SECOND = 200_000
MOST_EXTRA_MIB = 64

# Options of make_trace. Requests are the dearest records, and many waves or replicas press on the report's budgets.
STORES = {
    "typical": "--replicas 8 --groups 256",
    "requests only": "--replicas 8 --groups 256 --steps off",
    "256 replicas": "--replicas 256 --groups 512 --poll-interval 5s",
    "small waves": "--replicas 8 --groups 8 --poll-interval 5s",
}


def dump(store: Path, form: str) -> tuple[float, float, int]:
    """Wall seconds, peak resident MiB, and bytes written. GNU time keeps Python's own memory out of it."""
    command = ["/usr/bin/time", "-f", "%M", str(BUILD / "tailgate"), "trace", "--input", str(store), "--format", form]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        size = 0
        while piece := os.read(process.stdout.fileno(), 1 << 16):
            size += len(piece)
        report = process.stderr.read().decode()
    if process.returncode:
        sys.exit(report)
    return time.perf_counter() - began, int(report) / 1024, size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--store", choices=STORES, action="append", help="all by default")
    arguments = parser.parse_args()
    missed = False
    print("| Store | Format | Records a second | Extra MiB | Output MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store.msgpack"
        _, idle_mib, _ = dump(Path(os.devnull), "jsonl")
        for name in arguments.store or STORES:
            options = f"--waves 1000000000 --records {arguments.records} {STORES[name]}".split()
            subprocess.run([BUILD / "tests/make_trace", "--output", store, *options], check=True)
            for form in FORMATS:
                seconds, peak_mib, size = dump(store, form)
                rate, extra_mib = arguments.records / seconds, peak_mib - idle_mib
                missed |= rate < LEAST_RECORDS_PER_SECOND or extra_mib >= MOST_EXTRA_MIB
                print(f"| {name} | {form} | {rate:,.0f} | {extra_mib:.1f} | {size / 1e6:.1f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
