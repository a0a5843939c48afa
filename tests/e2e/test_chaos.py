"""A seeded run in which engines and Redis are killed, hung and restarted, clients leave or stall, and syncs go on.

Engines also fail fast, freeze, garble their replies, and serve other clients.

CHAOS_REQUESTS sets its length. The simulated engines' tokens depend on the prompt and the weights, so each reply can be
checked against the version that it claims.
"""

import asyncio
import collections
import itertools
import json
import os
import random
import re
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BUILD, VLLM_GENERATE, body_for, free_port, wait_for
from real_servers import Redis

pytestmark = pytest.mark.threads

REQUESTS, CLIENTS, PROMPTS, TOKENS = int(os.environ.get("CHAOS_REQUESTS", 4000)), 48, 6, 24
MISHAPS_EVERY = min(REQUESTS // 16, 1000)  # requests


def body_of(prompt, stream=False, tokens=TOKENS):
    return body_for(VLLM_GENERATE, prompt, tokens, temperature=0, ignore_eos=True, stream=stream)


class Clients:
    def __init__(self, daemon):
        self.daemon, self.rng, self.begun = daemon, random.Random(1), 0
        self.allowed = 0  # However fast the machine is, the requests never run ahead of the mishaps.
        self.answers, self.endings, self.ids = set(), collections.Counter(), set()

    async def read_reply(self, reader):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        headers = dict(line.split(": ", 1) for line in head.split("\r\n")[1:-2])
        if "Content-Length" in headers:
            return head.split()[1], headers, [json.loads(await reader.readexactly(int(headers["Content-Length"])))]
        data = b""
        while (size := await reader.readline()) and (chunk := await reader.readexactly(int(size, 16) + 2)) != b"\r\n":
            data += chunk[:-2]
        frames = [json.loads(frame[6:]) for frame in data.split(b"\n\n") if frame.startswith(b"data: {")]
        assert data.endswith(b"data: [DONE]\n\n") == bool(size) == ("error" not in frames[-1])
        return head.split()[1], headers, frames

    async def request(self, reader, writer):
        """False if the connection is over."""
        prompt, manner = self.rng.randrange(PROMPTS), self.rng.random()
        body = json.dumps(body_of([prompt], stream=self.rng.random() < 0.3)).encode()
        writer.write(b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (VLLM_GENERATE.encode(), len(body), body))
        if manner < 0.03:
            await asyncio.sleep(self.rng.random() * 0.01)
            self.endings["left"] += 1
            return False
        if manner < 0.04:
            writer.transport.pause_reading()
            await asyncio.sleep(0.2)
            writer.transport.resume_reading()
        status, headers, frames = await asyncio.wait_for(self.read_reply(reader), 120)
        assert headers["X-Tailgate-Request"] not in self.ids
        self.ids.add(headers["X-Tailgate-Request"])
        if "error" in frames[-1]:
            self.endings[frames[-1]["error"]["code"]] += 1
            return False
        ids = tuple(token for frame in frames for choice in frame["choices"] for token in choice["token_ids"])
        assert status == "200" and len(ids) == TOKENS
        spans = json.loads(headers.get("X-Tailgate-Version-Spans", "[]"))
        claim = tuple((span["version"], span["tokens"]) for span in spans) or ((headers["X-Tailgate-Version"], TOKENS),)
        self.answers.add((prompt, claim, ids, "Content-Length" not in headers))
        self.endings["served"] += 1
        return True

    async def client(self):
        while self.begun < REQUESTS:
            reader, writer = await asyncio.open_connection(*self.daemon.address)
            going = True
            while going and self.begun < REQUESTS:
                if self.begun >= self.allowed:
                    await asyncio.sleep(0.01)
                    continue
                self.begun += 1
                going = await self.request(reader, writer)
            writer.transport.abort()

    async def run(self):
        await asyncio.gather(*(self.client() for _ in range(CLIENTS)))


class Mischief:
    def __init__(self, lab):
        self.lab, self.rng, self.redis = lab, random.Random(2), Redis(lab)
        self.engines = [self.start_engine(free_port()) for _ in range(4)]
        self.daemon = lab.daemon(
            self.engines,
            redis_url=self.redis.url,
            cut_every=10,
            retries=20,
            probe_timeout="300ms",
            engine_timeout="500ms",
            sync_timeout="5s",
            trace_buffer="1MiB",
            trace_max_records=20000,
            wave_max_requests=2000,
            log_level="warn",
        )
        self.versions, self.done, self.gauges = itertools.count(1), collections.Counter(), []

    def start_engine(self, port):
        return self.lab.engine(listen=port, slots=8, log_level="warn")

    def kill_engine(self):
        index = self.rng.randrange(len(self.engines))
        self.engines[index].process.kill()
        time.sleep(0.1)
        self.engines[index] = self.start_engine(self.engines[index].address[1])

    def hang(self, process, seconds):
        process.popen.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        process.popen.send_signal(signal.SIGCONT)

    def hang_engine(self):
        self.hang(self.rng.choice(self.engines).process, self.rng.choice([0.2, 1.3]))

    def break_calls(self):
        self.rng.choice(self.engines).fault(self.rng.choice(["drop:5", "drop_midway:5", "busy:5", "reload_fails:1"]))

    def spoil(self, fault, seconds):
        engine = self.rng.choice(self.engines)
        engine.fault(fault)
        time.sleep(seconds)
        engine.fault("")

    def fail_fast(self):
        self.spoil("error", 0.3)

    def garble_replies(self):
        self.spoil("garble", 0.3)

    def freeze_engine(self):
        self.spoil(self.rng.choice(["freeze", "stall"]), 1.5)

    def load_engine(self):
        """Another client takes half of an engine's slots, and much of its KV memory."""
        engine, body = self.rng.choice(self.engines), body_of([7] * 40000, tokens=60000)
        others = [engine.send("POST", VLLM_GENERATE, body) for _ in range(4)]
        time.sleep(0.5)
        for connection in others:
            connection.close()

    def kill_redis(self):
        self.redis.process.kill()
        self.redis.start()

    def hang_redis(self):
        self.hang(self.redis.process, 0.3)

    def sync(self):
        self.done[
            self.daemon.sync(next(self.versions), mode=self.rng.choice(["drain", "rolling", "carry"])).json["outcome"]
        ] += 1

    def gauge(self):
        folder = Path(f"/proc/{self.daemon.process.popen.pid}")
        resident = int(re.search(r"RssAnon:\s+(\d+)", (folder / "status").read_text())[1]) / 1024
        self.gauges.append((resident, len(os.listdir(folder / "fd"))))

    def run(self, clients, over):
        """Syncs run beside the other mishaps, so that some are hit."""
        deeds = [self.kill_engine, self.hang_engine, self.break_calls, self.kill_redis, self.hang_redis]
        deeds += [self.fail_fast, self.freeze_engine, self.garble_replies, self.load_engine]
        with ThreadPoolExecutor(1) as pool:
            for turn, deed in enumerate(itertools.cycle(deeds)):
                while clients.begun < turn * MISHAPS_EVERY and not over.wait(0.01):
                    if not self.daemon.status["in_flight"] and "fenced" in self.daemon.states:
                        self.sync()
                if over.is_set():
                    return
                clients.allowed += MISHAPS_EVERY
                syncing = pool.submit(self.sync) if turn % 2 else None
                deed()
                self.done[deed.__name__] += 1
                self.gauge()
                syncing and syncing.result()


def check_tokens(lab, answers):
    """A stream does not say where it was carried, so there any one later version may take over, at a cut."""
    engine, known = lab.engine(), {}

    def truth(version, prompt, tokens):
        key = (version, *prompt, tokens)
        if key not in known:
            fresh = original if version == "0" else engine
            if version != "0":
                engine.post(
                    "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": f"/weights/{version}"}}
                )
            known[key] = fresh.post(VLLM_GENERATE, body_of(prompt, tokens=tokens)).json["choices"][0]["token_ids"]
        return known[key]

    def follows(version, prompt, rest, may_be_carried):
        expected = truth(str(version), prompt, len(rest))
        same = next((at for at, token in enumerate(rest) if token != expected[at]), len(rest))
        later = range(version + 1, version + 4) if may_be_carried and same else ()
        return expected == rest or any(
            follows(v, prompt + rest[:at], rest[at:], True) for v in later for at in {same, same // 10 * 10} - {0}
        )

    original = lab.engine()
    for prompt, claim, ids, streamed in answers:
        tokens = [prompt]
        for version, count in claim:
            rest = list(ids[len(tokens) - 1 :][:count])
            assert follows(int(version), tokens, rest, streamed), (prompt, claim, ids)
            tokens += rest


@pytest.mark.timeout(180 + REQUESTS // 100)
def test_every_request_gets_one_right_ending_and_nothing_builds_up(lab):
    mischief, over = Mischief(lab), threading.Event()
    daemon, clients = mischief.daemon, Clients(mischief.daemon)
    with ThreadPoolExecutor(1) as pool:
        making = pool.submit(mischief.run, clients, over)
        making.add_done_callback(lambda _: setattr(clients, "allowed", REQUESTS))
        try:
            asyncio.run(clients.run())
        finally:
            over.set()
        making.result()
    daemon.await_status(queued=0, in_flight=0, sync=None, admission="open")
    wait_for(lambda: not any(engine.state["generations"] for engine in mischief.engines), "idle engines")
    print(dict(clients.endings), dict(mischief.done))
    assert sum(clients.endings.values()) == REQUESTS and clients.endings["served"] > 0.95 * REQUESTS
    assert set(clients.endings) <= {"served", "left", "weights_lost", "engine_failed"}
    ended = sum(
        float(count)
        for count in re.findall(r"^tailgate_requests_total\S* (\S+)", daemon.get("/metrics").body.decode(), re.M)
    )
    assert REQUESTS - clients.endings["left"] <= ended <= REQUESTS
    assert mischief.done["committed"] and mischief.done["load_engine"]
    check_tokens(lab, clients.answers)

    quarter = len(mischief.gauges) // 4
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (mischief.gauges[quarter : 2 * quarter], mischief.gauges[-quarter:])
    )
    print(f"MiB and descriptors: {early} in the second quarter, {late} in the last")
    wait_for(lambda: mischief.gauge() or mischief.gauges[-1][1] < 40, "descriptors to be given back")
    if REQUESTS >= 100_000 and "sanitized" not in str(BUILD):  # a short run is still warming up
        assert late[0] < early[0] * 1.1 + 2
