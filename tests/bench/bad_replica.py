"""Waves on eight simulated replicas of which one is bad. Exits with 1 if a sample fails, or a wave takes over 1.25x."""

import argparse
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from trace_cost import TAILGATE, running

MOST_RATIO = 1.25
FAULTS = ["", "error", "garble", "drop", "stall", "freeze"]
BAD = 3
STALLS = {"stall", "freeze"}


def call(url, body=None):
    with urllib.request.urlopen(url, body, timeout=600) as reply:
        return [json.loads(line) for line in reply]


def run_wave(url, number, arguments):
    """Seeds fix the lengths. Without them the longest sample, and so the wave's time, would differ from run to run."""
    bodies = (
        {"token_ids": [1000 * number + group] * 200, "sampling_params": {"max_tokens": 16000, "seed": 8 * group + i}}
        for group in range(arguments.groups)
        for i in range(8)
    )
    wave = {"route": "/inference/v1/generate", "requests": [{"body": body} for body in bodies]}
    began = time.monotonic()
    failed = call(f"{url}/tailgate/v1/waves", json.dumps(wave).encode())[-1]["failed"]
    return time.monotonic() - began, failed


def detection_seconds(url, fault):
    """The time until the bad replica has been found stalled and relieved of its requests."""
    began = time.monotonic()
    while fault in STALLS and time.monotonic() < began + 60:
        replica = call(f"{url}/tailgate/v1/status")[0]["replicas"][BAD]
        if replica["state"] in ("stalled", "benched") and not replica["in_flight"]:
            return time.monotonic() - began
        time.sleep(0.02)
    return 0


def measure(fault, arguments):
    """The fault begins after a wave that warms the fleet up. Every run gets the same waves."""
    engine = ["engine", "--listen", 0, "--count", 8, "--speed", arguments.speed, "--slots", arguments.slots]
    engine += ["--median-tokens", 1500, "--log-level", "error"]
    with tempfile.TemporaryDirectory() as state, running(TAILGATE, *engine) as (_, engines):
        serve = ["serve", "--listen", 0, "--engines", engines, "--state-dir", state, "--log-level", "error"]
        serve += ["--policy", arguments.policy, "--poll-interval", "50ms", "--probe-timeout", "200ms"]
        with running(TAILGATE, *serve, "--engine-timeout", f"{arguments.timeout_ms}ms") as (_, url):
            run_wave(url, 0, arguments)
            call(f"{engines.split(',')[BAD]}/sim/faults", fault.encode())
            with ThreadPoolExecutor(1) as pool:
                detection = pool.submit(detection_seconds, url, fault)
                waves = [run_wave(url, number, arguments) for number in range(1, arguments.waves + 1)]
            return waves, detection.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--groups", type=int, default=64, help="of eight samples, in each wave")
    parser.add_argument("--slots", type=int, default=256)
    parser.add_argument("--waves", type=int, default=3)
    parser.add_argument("--speed", type=int, default=60)
    parser.add_argument("--timeout-ms", type=int, default=1000, help="TAILGATE_ENGINE_TIMEOUT")
    parser.add_argument("--rounds", type=int, default=3, help="the faults take turns, and each time is a median")
    arguments, missed, sound = parser.parse_args(), False, None
    rounds = [{fault: measure(fault, arguments) for fault in FAULTS} for _ in range(arguments.rounds)]
    print("| Fault | Failed samples | First wave, s | Detection, s | First wave beyond that | Later waves |")
    print("|---|---|---|---|---|---|")
    for fault in FAULTS:
        waves = list(zip(*(runs[fault][0] for runs in rounds), strict=True))
        detection = statistics.median(runs[fault][1] for runs in rounds)
        seconds = [statistics.median(taken for taken, _ in wave) for wave in waves]
        failed = sum(count for wave in waves for _, count in wave)
        sound = sound or seconds
        first = (seconds[0] - detection) / sound[0]
        later = statistics.mean(taken / usual for taken, usual in zip(seconds[1:], sound[1:], strict=True))
        print(f"| {fault or 'none'} | {failed} | {seconds[0]:.2f} | {detection:.2f} | {first:.2f}x | {later:.2f}x |")
        missed |= failed > 0 or max(first, later) > MOST_RATIO
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
