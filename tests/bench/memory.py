"""The daemon's peak memory under a small budget, and how its CPU time grows with the size of one group."""

import argparse
import json
import socket
import sys
import time

from scale import daemon, memory, status
from trace_cost import TAILGATE, cpu_seconds, running

BUDGET_MIB = 16


def engines(*flags):
    return running(TAILGATE, "engine", "--listen", 0, "--log-level", "error", "--kv-tokens", 10**8, *flags)


def send_wave(address, items):
    body = json.dumps({"route": "/generate", "requests": items}).encode()
    connection = socket.create_connection(address)
    connection.sendall(b"POST /tailgate/v1/waves HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    return connection


def read_wave(connection):
    """Returns the number of bytes."""
    total, last = 0, b""
    with connection:
        while data := connection.recv(1 << 22):
            total, last = total + len(data), (last + data[-200:])[-200:]
    if b'"failed":0' not in last:
        sys.exit(f"the wave failed: {last}")
    return total


def item(prompt, samples, tokens, **more):
    params = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"samples": samples, "body": {"input_ids": [1000 + prompt], "sampling_params": params} | more}


def peak(items, reads_late):
    """The MiB of the replies, and the daemon's peak."""
    with (
        engines("--count", 4, "--dialect", "sglang", "--speed", 200, "--slots", 1000) as (_, urls),
        daemon("--engines", urls, "--max-memory", f"{BUDGET_MIB}MiB") as (pid, url, address),
    ):
        connection = send_wave(address, items)
        while reads_late and not (status(url)["memory"]["unread_bytes"] and not status(url)["in_flight"]):
            time.sleep(0.2)
        return read_wave(connection) / 2**20, memory(pid, "VmHWM") / 2**20


def group_cost(samples):
    """CPU microseconds for each sample of one group."""
    with (
        engines("--count", 2, "--dialect", "sglang", "--speed", 3000, "--slots", 64) as (_, urls),
        daemon("--engines", urls) as (pid, _, address),
    ):
        read_wave(send_wave(address, [item(0, samples, 40)]))
        return cpu_seconds(pid) / samples * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4000, help="how many long samples are held at once")
    count = parser.parse_args().samples
    long = [item(i, 4, 8000, return_logprob=True, return_routed_experts=True) for i in range(count // 4)]
    loads = {
        f"{count:,} samples of 8,000 tokens, with logprobs and experts": (long, False),
        f"{count // 10:,} of those, read only at the end": (long[: count // 40], True),
        "One item of 200,000 short samples": ([item(0, 200_000, 2)], False),
    }
    print("| Wave | Replies, MiB | Peak, MiB |\n|---|---|---|")
    peaks = []
    for name, load in loads.items():
        replies, most = peak(*load)
        peaks.append(most)
        print(f"| {name} | {replies:,.0f} | {most:.0f} |", flush=True)
    costs = {samples: group_cost(samples) for samples in (10_000, 20_000, 40_000)}
    print("\n| Samples in one group | CPU µs for each |\n|---|---|")
    print("\n".join(f"| {samples:,} | {cost:.0f} |" for samples, cost in costs.items()))
    return int(max(peaks) > 64 + BUDGET_MIB or costs[40_000] > 1.5 * costs[10_000])


if __name__ == "__main__":
    sys.exit(main())
