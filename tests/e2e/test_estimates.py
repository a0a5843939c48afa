"""The fleet that `tailgate sim` takes from a trace, and the lower bounds that a trace records. Time is simulated."""

import json
import random

import pytest
from harness import run

MISMATCH = "does not reproduce the trace"


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def simulate(path, *flags):
    done = run("sim", path, "--orders", 1, "--table", "jsonl", *flags)
    assert done.returncode == 0, done.stderr
    return done


def trace_of(folder, fleet, policy="least_in_flight", groups=16, median=2000, prompt=200):
    """The records of four waves of eight samples a group."""
    rng = random.Random(1)
    rows = [
        f"{wave},{group},{prompt},{1 + int(median * rng.lognormvariate(0, 0.4))}"
        for wave in range(4)
        for group in range(groups)
        for _ in range(8)
    ]
    (lengths := folder / "lengths.csv").write_text("\n".join(["wave,group,prompt_tokens,output_tokens", *rows]))
    assert not simulate(lengths, "--fleet", fleet, "--policies", policy, "--report", folder / "run.jsonl").stderr
    records = map(json.loads, (folder / "run.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] != "step"]


def waves_of(records):
    return [record for record in records if record["kind"] == "wave"]


def log_of(folder, records, *flags):
    return simulate(write(folder / "edited.jsonl", records), "--policies", "fcfs", *flags).stderr


def test_a_fleet_that_misses_the_recorded_waves_is_warned_of(tmp_path):
    records = trace_of(tmp_path, "2xqwen3-8b")
    assert "reproduces 4 of the trace's 4 waves" in log_of(tmp_path, records)
    assert MISMATCH in log_of(tmp_path, records, "--fleet", "8xqwen2.5-1.5b")
    waves_of(records)[0]["wall_seconds"] *= 6
    assert "reproduces 3 of the trace's 4 waves" in log_of(tmp_path, records)
    for replica in waves_of(records)[-1]["fleet"]:
        replica["step_ns"] *= 30
    assert MISMATCH in log_of(tmp_path, records)


def test_waves_of_a_few_milliseconds_are_not_compared(tmp_path):
    records = trace_of(tmp_path, "2xqwen3-8b")
    for wave in waves_of(records)[:2]:
        wave["wall_seconds"] = 0.002
    assert "reproduces 2 of the trace's 2 waves" in log_of(tmp_path, records)


def test_waves_are_compared_under_the_policy_that_they_had(tmp_path):
    fleet = "qwen3-8b,qwen3-8b:slowdown=4"
    records = trace_of(tmp_path, fleet, "auto")
    assert MISMATCH not in log_of(tmp_path, records, "--fleet", fleet)
    for wave in waves_of(records):
        wave["policy"] = "one of a later release"
    assert MISMATCH in log_of(tmp_path, records, "--fleet", fleet)


@pytest.mark.parametrize(
    "slowdown",
    [
        lambda number: 6 if number < 300 else 1,
        lambda number: 0.5 if number < 700 else 1,
        lambda number: 2 if 300 < number < 600 else 1,
        lambda number: 40 if number % 8 == 0 else 1,
    ],
    ids=["warm-up", "slower-since", "a-slow-spell", "stalls"],
)
def test_exact_steps_give_the_speed_that_the_replica_ended_with(tmp_path, slowdown):
    rng = random.Random(0)
    records = [{"kind": "request", "serial": i, "prompt_tokens": 900, "output_tokens": 40 * i} for i in range(1, 65)]
    for number in range(1000):
        batch, prefill = 250 - number % 250, rng.choice([0] * 9 + [rng.randint(100, 8000)])
        context = batch * (200 + 5 * (number % 250))
        seconds = (6.7e-3 + 9e-6 * batch + 50.6e-9 * context + 21.7e-6 * prefill) * rng.gauss(1, 0.03)
        step = {"kind": "step", "exact": True, "replica": "r", "seconds": seconds * slowdown(number), "slots": 256}
        records.append(step | {"decode_requests": batch, "decode_context": context, "prefill_tokens": prefill})
    path = write(tmp_path / "run.jsonl", records)
    fitted, true = (
        json.loads(simulate(path, "--policies", "fcfs", *flags).stdout) for flags in ([], ["--fleet", "qwen3-8b"])
    )
    assert fitted["seconds"] == pytest.approx(true["seconds"], rel=0.05)


@pytest.mark.parametrize(
    ("fleet", "lengths", "last_basis"),
    [
        ("2xqwen3-8b", {"groups": 2, "median": 30}, "pace"),
        ("2xqwen3-8b", {"groups": 8, "prompt": 8000, "median": 300}, "pace"),
        ("2xqwen3-8b:kv_tokens=60000", {"groups": 4, "prompt": 16000}, "costs"),
        ("qwen3-8b,qwen3-8b:slowdown=2", {}, "costs"),
    ],
    ids=["short", "long-prompts", "shared-prompts", "uneven"],
)
def test_no_policy_beats_the_bound_that_another_recorded(tmp_path, fleet, lengths, last_basis):
    runs = [waves_of(trace_of(tmp_path, fleet, policy, **lengths)) for policy in ("fcfs", "pinned_groups", "auto")]
    for same_wave in zip(*runs, strict=True):
        fastest = min(wave["wall_seconds"] for wave in same_wave)
        # A call's pace includes its round trip, which is 1% of the shortest waves here.
        assert all(fastest / 10 < wave["lower_bound_seconds"] < 1.01 * fastest for wave in same_wave)
    assert runs[0][-1]["lower_bound_basis"] == last_basis
