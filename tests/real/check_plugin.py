"""The plugin inside real vLLM."""

import json
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from dumps import page_data
from harness import CHAT, COMPLETIONS, VLLM_GENERATE, Lab, body_for, free_port, receive, run, wait_for
from replies import outcome
from servers import RealEngine, environment_of
from tiny_checkpoint import EOS, VOCABULARY, greedy_run

PROFILE = "/tailgate/v1/profile"

pytestmark = [pytest.mark.thorough, pytest.mark.releases("vllm-0.32.0", "vllm-0.35.0")]


@dataclass
class Fleet:
    """`roomy` has memory for all its slots. `tight` has two ranks, which prefill in chunks and soon preempt."""

    release: str
    folder: Path
    port: int  # where the plugins look for the daemon
    roomy: RealEngine
    tight: RealEngine

    @property
    def engines(self):
        return [self.roomy, self.tight]

    def daemon(self, lab, engines=None, **settings):
        defaults = {"listen": self.port, "poll_interval": "300ms", "probe_timeout": "30s", "token": "secret"}
        return lab.daemon(engines or self.engines, **defaults | settings)


@pytest.fixture(scope="module")
def fleet(release, tmp_path_factory, checkpoints):
    lab, port = Lab(tmp_path_factory.mktemp("engines")), free_port()
    plugin = {"TAILGATE_PLUGIN": "all", "TAILGATE_URL": f"127.0.0.1:{port}", "TAILGATE_TOKEN": "secret"}
    tight = ["--data-parallel-size", 2, "--num-gpu-blocks-override", 10]
    tight += ["--max-model-len", 256, "--max-num-batched-tokens", 48]
    try:
        # A forked engine core inherits the plugin, and a spawned one loads it, so there is one engine of each way.
        engines = [RealEngine(lab, release, checkpoints[0], flags, plugin, fork=bool(flags)) for flags in ([], tight)]
        yield Fleet(release, lab.folder, port, *(engine.await_start() for engine in engines))
    finally:
        lab.close()


def total(records, field):
    return sum(record[field] for record in records)


def introduce(daemon):
    """Until every plugin reports to this daemon, and has nothing left from an earlier test."""
    for replica in daemon.status["replicas"]:
        while True:
            daemon.post_all(COMPLETIONS, [body_for(COMPLETIONS, max_tokens=8, ignore_eos=True)] * 3)
            if any(step.get("exact") and step["waves"] for step in daemon.traces(kind="step", replica=replica["name"])):
                break


def exact_steps(daemon, wave, finished):
    def find():
        steps = [step for step in daemon.traces(kind="step", wave=wave) if step.get("exact")]
        return total(steps, "finished") >= finished and steps

    return wait_for(find, "the last step")


def send_wave(daemon, wave, bodies, route=COMPLETIONS):
    connections = [daemon.send("POST", route, body, {"X-Tailgate-Wave": wave}) for body in bodies]
    return [receive(connection) for connection in connections]


def random_ids(rng, count):
    return [rng.randrange(VOCABULARY) for _ in range(count)]


def test_steps_add_up_to_the_work_that_was_done(lab, fleet):
    daemon, rng = fleet.daemon(lab, [fleet.roomy], policy="least_in_flight"), random.Random()
    introduce(daemon)
    work = [(rng.randint(2, 60), length) for length in (1, 3, 8, 8, 15, 20, 30, 40, 50, 110)]
    send_wave(daemon, "w", [body_for(COMPLETIONS, random_ids(rng, p), n, ignore_eos=True) for p, n in work])
    steps = exact_steps(daemon, "w", len(work))
    assert [step["step"] - steps[0]["step"] for step in steps] == list(range(len(steps)))
    assert total(steps, "prefill_requests") == total(steps, "finished") == len(work)
    assert total(steps, "prefill_tokens") == total(steps, "prefill_context") == sum(p for p, _ in work)
    assert total(steps, "decode_requests") == total(steps, "decode_tokens") == sum(n - 1 for _, n in work)
    assert total(steps, "decode_context") == sum(p + i for p, n in work for i in range(1, n))
    assert max(step["running"] for step in steps) <= 8 and steps[-1]["kv_usage"] == 0 < steps[-2]["kv_usage"]
    [wave] = wait_for(lambda: daemon.traces(kind="wave", wave="w"))
    assert wave["wall_seconds"] / 2 < total(steps, "seconds") < wave["wall_seconds"]

    lanes = page_data(daemon.get("/tailgate/v1/traces?format=html&wave=w").body)["waves"][0]["lanes"]
    assert [sum(point[7] for point in lane["points"]) for lane in lanes if lane.get("exact")] == [len(steps)]
    (lab.folder / "run.msgpack").write_bytes(daemon.get("/tailgate/v1/traces?format=msgpack").body)
    said = run("sim", lab.folder / "run.msgpack").stderr
    assert "1 of the dump's 1 replicas are fitted" in said or (fleet.release == "vllm-0.35.0" and "too slow" in said)


def test_forced_tokens_and_counts_hold_under_preemption_on_each_rank(lab, fleet):
    engine, rng = fleet.tight, random.Random()
    daemon = fleet.daemon(lab, [engine], policy="least_in_flight")
    introduce(daemon)
    before, wanted = engine.metric("num_preemptions_total"), [random_ids(rng, 50) for _ in range(8)]
    extras = [{"return_token_ids": True, "vllm_xargs": {"tailgate_tokens": tokens}} for tokens in wanted]
    bodies = [body_for(COMPLETIONS, random_ids(rng, 60), 50, ignore_eos=True, **extra) for extra in extras]
    assert [reply.json["choices"][0]["token_ids"] for reply in send_wave(daemon, "w", bodies)] == wanted
    steps = exact_steps(daemon, "w", len(bodies))
    assert total(steps, "preempted") == engine.metric("num_preemptions_total") - before > 0
    assert total(steps, "prefill_tokens") > 8 * 60 and total(steps, "prefill_requests") >= 16
    assert max(step["prefill_tokens"] + step["decode_tokens"] for step in steps) == 48
    assert max(step["waiting"] for step in steps) > 0
    for name in (f"{engine.url}#0", f"{engine.url}#1"):
        sent = [record for record in daemon.traces(kind="request", wave="w") if record["replica"] == name]
        assert total([step for step in steps if step["replica"] == name], "finished") == len(sent) > 0


@pytest.mark.parametrize("route", [VLLM_GENERATE, COMPLETIONS, CHAT])
def test_forcing_touches_only_its_own_request_and_positions(lab, fleet, checkpoints, route):
    daemon, prompt = fleet.daemon(lab, [fleet.roomy]), [40, 41, 42]
    key, ids = ("extra_args", {}) if route == VLLM_GENERATE else ("vllm_xargs", {"return_token_ids": True})

    def body(tokens, **sampling):
        return body_for(route, prompt, 8, top=dict(ids), **sampling, **{key: {"tailgate_tokens": tokens}})

    free = body_for(route, prompt, 8, top=dict(ids), temperature=0, ignore_eos=True)
    bodies = [body([5, 6, EOS, 7], temperature=2), body([9] * 8, repetition_penalty=2), free]
    bodies.append(body([5, 6], temperature=0, ignore_eos=True))
    stopped, repeated, untouched, begun = (r.json["choices"][0]["token_ids"] for r in daemon.post_all(route, bodies))
    assert (stopped, repeated, begun[:2]) == ([5, 6, EOS], [9] * 8, [5, 6])
    if route != CHAT:
        assert greedy_run(checkpoints[0], prompt, untouched) == 8
        assert greedy_run(checkpoints[0], [*prompt, 5, 6], begun[2:]) == 6
    for bad in ([], [-1], [2**40], ["a"], 5):
        reply = daemon.post(route, body(bad))
        assert reply.status == 400 and "tailgate_tokens must be" in reply.error
    assert outcome(daemon.post(route, body([VOCABULARY + 1000])))


def test_a_recorded_run_is_replayed_token_for_token_through_cuts(lab, fleet):
    daemon, rng = fleet.daemon(lab, cut_every=5), random.Random(1)
    bodies = [body_for(VLLM_GENERATE, random_ids(rng, 12), length) for length in (1, 7, 12, 18, 18, 25)]
    replies = send_wave(daemon, "w", bodies, VLLM_GENERATE)
    lines = [
        {"id": reply.headers["X-Tailgate-Request"], "prompt_token_ids": body["token_ids"]} | reply.json["choices"][0]
        for body, reply in zip(bodies, replies, strict=True)
    ]
    trace, tokens = lab.folder / "run.msgpack", lab.folder / "tokens.jsonl"
    trace.write_bytes(daemon.get("/tailgate/v1/traces?format=msgpack").body)
    tokens.write_text("\n".join(map(json.dumps, lines)))
    for flags in ([], ["--tokens", tokens]):
        done = run("replay", trace, "--table", "jsonl", *flags, url=daemon.url, token="secret")
        assert done.returncode == 0, done.stderr
        records = daemon.traces(kind="request", wave=json.loads(done.stdout)["wave"])
        assert sorted(r["output_tokens"] for r in records) == sorted(len(line["token_ids"]) for line in lines)
        assert total(records, "cuts") > 0


def profile_under_load(daemon, **fields):
    armed = daemon.process.log.count("is armed")
    waiting = daemon.send("POST", PROFILE, fields)
    wait_for(lambda: daemon.process.log.count("is armed") > armed, "the request to be taken")
    assert daemon.post(COMPLETIONS, body_for(COMPLETIONS, max_tokens=40, ignore_eos=True)).status == 200
    return receive(waiting)


def test_a_profile_brackets_its_steps_in_the_worker(lab, fleet):
    daemon, calls = fleet.daemon(lab, [fleet.roomy]), fleet.folder / "cuda.log"
    introduce(daemon)
    reply = profile_under_load(daemon, start=1, stop=3)
    assert reply.status == 502 and "worker 0: a profile needs a CUDA device, and this one is cpu" in reply.error

    calls.write_text("")
    try:
        reply = profile_under_load(daemon, start=2, stop=5)
        [replica] = reply.json["replicas"]
        assert (reply.status, replica["steps"], replica["workers"]) == (200, 3, 1)
        ranges = [call for i in range(3) for call in (f"tailgate step {replica['first_step'] + i}", "end")]
        assert calls.read_text().splitlines() == ["synchronize", "start", *ranges, "synchronize", "stop"]

        reply = profile_under_load(daemon, stop=1000, timeout="8s")
        assert reply.status == 502 and "the time ran out" in reply.error
        wait_for(lambda: calls.read_text().count("stop") == 2, "the idle worker to stop by itself")
    finally:
        calls.unlink()


OFFLINE = """
import sys, vllm
vllm.__version__ = sys.argv[2]
llm = vllm.LLM(sys.argv[1], enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=2**22)
params = vllm.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, extra_args={"tailgate_tokens": [1, 2, 3, 4]})
print("made", llm.generate({"prompt_token_ids": [40, 41]}, params)[0].outputs[0].token_ids)
"""

RAY = """
import os
from vllm.plugins import load_general_plugins
from vllm.ray.ray_env import get_env_vars_to_copy
load_general_plugins()
print("copied", sorted(n for n in get_env_vars_to_copy() if n in os.environ and n.startswith(("TAILGATE", "OWN"))))
"""


def run_python(environment, *arguments):
    done = subprocess.run([sys.executable, "-c", *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_an_unsupported_release_says_so_and_still_generates(tmp_path, checkpoints, release):
    environment = environment_of(release, tmp_path, plugin="all") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    said = run_python(environment, OFFLINE, checkpoints[0], "0.99.0")
    assert "The tailgate plugin is off, and the engine runs without it: it supports vLLM 0.32" in said
    made = json.loads(re.search(r"^made (.*)", said, re.MULTILINE)[1])
    assert "this is vLLM 0.99.0" in said and greedy_run(checkpoints[0], [40, 41], made) == 4


def test_the_settings_are_on_the_list_that_ray_actors_get(tmp_path, release):
    environment = environment_of(release, tmp_path, plugin="steps", url="127.0.0.1:1", redis_url="redis://secret")
    said = run_python(environment | {"OWN": "1", "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": "OWN"}, RAY)
    assert "copied ['OWN', 'TAILGATE_PLUGIN', 'TAILGATE_URL']" in said
