"""Runs the same RL waves through tailgate under each policy, on simulated engines, with a weight sync between waves."""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BASELINE = "least_in_flight"
POLICIES = [BASELINE, "auto", "fcfs", "lfs", "history_lfs", "predicted_lfs", "oracle_probe_lfs", "exact_length_lpt"]
HINTS = {
    "predicted_lfs": "given a guess",
    "oracle_probe_lfs": "given true lengths",
    "exact_length_lpt": "given true lengths",
}

REPLICAS, SLOTS, SPEED = 4, 32, 250
WAVES, PROMPTS, SAMPLES, PROMPT_TOKENS = 3, 64, 8, 100
MEDIAN_TOKENS, MAX_TOKENS = 2000, 16384
PROMPT_SPREAD, SAMPLE_SPREAD, GUESS_SPREAD = 0.9, 0.35, 0.3  # standard deviations of the log of length


@dataclass(frozen=True)
class Sample:
    prompt: int
    tokens: int
    guess: int


def make_waves(seed: int) -> list[list[Sample]]:
    """The same prompts in each wave, in a new order and with new samples."""
    rng = random.Random(seed)

    def around(tokens: float, spread: float) -> int:
        return min(max(round(tokens * math.exp(rng.gauss(0, spread))), 2), MAX_TOKENS)

    typical = [MEDIAN_TOKENS * math.exp(rng.gauss(0, PROMPT_SPREAD)) for _ in range(PROMPTS)]
    guesses = [around(tokens, GUESS_SPREAD) for tokens in typical]
    orders = [rng.sample(range(PROMPTS), PROMPTS) for _ in range(WAVES)]
    return [
        [Sample(p, around(typical[p], SAMPLE_SPREAD), guesses[p]) for p in order for _ in range(SAMPLES)]
        for order in orders
    ]


@contextlib.contextmanager
def running(*command: object) -> Iterator[str]:
    """Gives the last word of the program's first line, which is its URL or URLs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TAILGATE_")}
    words = [*map(str, command), "--listen", "0", "--log-level", "error"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            line = process.stdout.readline().split() or sys.exit(f"{words[0]} {words[1]} did not start")
            yield line[-1]
        finally:
            process.terminate()


class Call:
    """One request, on a connection of its own as most trainers have it."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def connect(self, url: str) -> "Call":
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        return self

    def send(self, path: str, body: Any = None, headers: dict[str, int] | None = None) -> None:
        data = json.dumps(body).encode() if body else b""
        lines = [f"{name}: {value}\r\n" for name, value in ((headers or {}) | {"Content-Length": len(data)}).items()]
        self.writer.write(f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\n{''.join(lines)}\r\n".encode() + data)

    async def reply(self) -> bytes:
        head, _, body = (await self.reader.read()).partition(b"\r\n\r\n")
        self.writer.close()
        if head.split()[1:2] != [b"200"]:
            sys.exit(f"tailgate answered: {head[:40]!r} {body[:300]!r}")
        return body


async def ask(url: str, path: str, body: Any = None) -> bytes:
    call = await Call().connect(url)
    call.send(path, body)
    return await call.reply()


async def run_wave(url: str, policy: str, wave: list[Sample]) -> float:
    """Returns simulated seconds. X-Sim-Tokens tells the engine each sample's length, so all policies get the same."""
    calls = [await Call().connect(url) for _ in wave]
    began = time.monotonic()
    for call, sample in zip(calls, wave, strict=True):
        headers = {"X-Sim-Tokens": sample.tokens}
        if policy in HINTS:
            headers |= {"X-Tailgate-Predicted-Tokens": sample.guess, "X-Tailgate-Exact-Tokens": sample.tokens}
        body = {"token_ids": [1000 + sample.prompt] * PROMPT_TOKENS, "sampling_params": {"max_tokens": MAX_TOKENS}}
        call.send("/inference/v1/generate", body, headers)
    for done, reply in enumerate(asyncio.as_completed([call.reply() for call in calls]), 1):
        await reply
        if sys.stdout.isatty() and done % 16 == 0:
            print(f"\0337  {done}/{len(wave)}\0338", end="", flush=True)
    return (time.monotonic() - began) * SPEED


async def run_policy(url: str, policy: str, waves: list[list[Sample]], report: Path) -> float:
    await ask(url, "/v1/models")
    print(f"{policy:17}", end="", flush=True)
    total = 0.0
    for step, wave in enumerate(waves):
        if step:
            await ask(url, "/tailgate/v1/sync", {"version": str(step), "method": "disk", "path": f"/weights/{step}"})
            print(f"  sync to v{step}", end="", flush=True)
        seconds = await run_wave(url, policy, wave)
        total += seconds
        print(f"{seconds:8.0f} s", end="", flush=True)
    while policy == "auto" and (await ask(url, "/tailgate/v1/traces?kind=wave")).count(b"\n") < len(waves):
        await asyncio.sleep(0.1)
    if policy == "auto":
        report.write_bytes(await ask(url, "/tailgate/v1/traces?format=html"))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailgate", default="build/tailgate")
    parser.add_argument("--report", type=Path, default=Path("report.html"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(
        f"The engines are SIMULATED: {REPLICAS} replicas of Qwen3-8B on an H100, {SLOTS} slots each, "
        f"at {SPEED} times its speed.\n"
        f"{WAVES} waves of {PROMPTS} prompts x {SAMPLES} samples, seed {arguments.seed}. "
        f"Lengths are log-normal, capped at {MAX_TOKENS}:\n"
        f"median {MEDIAN_TOKENS}, sigma {PROMPT_SPREAD} between prompts and {SAMPLE_SPREAD} within. "
        "Times are simulated seconds.\n"
    )
    waves, totals = make_waves(arguments.seed), {}
    for policy in POLICIES:
        with (
            tempfile.TemporaryDirectory() as state,
            running(arguments.tailgate, "engine", "--count", REPLICAS, "--slots", SLOTS, "--speed", SPEED) as engines,
            running(
                arguments.tailgate,
                "serve",
                "--engines",
                engines,
                "--policy",
                policy,
                "--state-dir",
                state,
                "--poll-interval",
                "10ms",
            ) as url,
        ):
            totals[policy] = asyncio.run(run_policy(url, policy, waves, arguments.report))
        print(f"   {totals[BASELINE] / totals[policy]:.2f}x {BASELINE}  {HINTS.get(policy, '')}".rstrip())
    print(f"\nThe report of the `auto` run: {arguments.report}")


if __name__ == "__main__":
    main()
