"""TRL's whole trainers, through the daemon, on two real vLLM engines."""

import contextlib
import itertools
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from logprob_gaps import CLEARLY_APART, TOLERANCE, Sample, gap, gap_across
from receivers import NCCL_ON_THE_CPU, daemon_for, new_checkpoint
from releases import BASE
from servers import environment_of

pytest_plugins = ["receivers"]
pytestmark = pytest.mark.releases(BASE)

STEPS = 4
SPANS = "X-Tailgate-Version-Spans"


@dataclass
class Run:
    folder: Path
    weights: dict[str, Path]  # The trainer's checkpoint behind each of the daemon's versions, oldest first.
    stale: dict[str, Path]  # For each version, older weights: those of the one before, or the engines' first.
    records: dict[tuple[str, int], dict]  # The daemon's record of each request and choice.

    def lines(self, file):
        """The async trainer's child may have been stopped within a line."""
        return [json.loads(line) for line in (self.folder / file).read_text().split("\n")[:-1]]

    def own_gaps(self):
        """For each step, the largest gap that the trainer itself saw between its logprobs and the engines'."""
        history = json.loads((self.folder / "trainer_state.json").read_text())["log_history"]
        return [step["sampling/sampling_logp_difference/max"] for step in history if "loss" in step]


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.popen.pid, signal.SIGKILL)


def train(lab, engines, checkpoints, trainer, **settings):
    daemon, start, folder = daemon_for(lab, engines, **settings), new_checkpoint(lab.folder), lab.folder / "run"
    (lab.folder / "simulated").symlink_to(start)  # The async trainer asks the engines for a model named as its path.
    command = [sys.executable, "-m", "trl_run", trainer, daemon.url, "simulated", STEPS, folder]
    environment = environment_of(BASE, lab.folder) | NCCL_ON_THE_CPU
    process = lab.spawn(command, environment, cwd=lab.folder, start_new_session=True)
    lab.cleanups.append(lambda: kill_group(process))
    assert process.popen.wait() == 0, process.log[-8000:]

    syncs = daemon.traces(kind="sync")
    assert {(sync["method"], sync["outcome"]) for sync in syncs} == {("trainer", "committed")}
    assert daemon.states == ["ready", "ready"]
    versions = [sync["version"] for sync in syncs]
    weights = [start] + [folder / f"checkpoint-{step}" for step in range(1, len(versions))]
    records = {(record["id"], record["choice"]): record for record in daemon.traces(kind="request")}
    stale = [checkpoints[0], *weights[:-1]]
    return Run(folder, *(dict(zip(versions, column, strict=True)) for column in (weights, stale)), records)


def assert_of_version(run, version, samples):
    right, stale = (max(gap(weights[version], sample) for sample in samples) for weights in (run.weights, run.stale))
    print(f"version {version}: {len(samples)} samples, gap {right:.5f}, and {stale:.2f} to older weights")
    assert right < TOLERANCE and stale > CLEARLY_APART


def test_the_grpo_trainer_and_both_engines_agree_at_every_version(lab, receivers, checkpoints):
    """A step's one request is split into twice the samples that an engine has slots for, and the samples are cut."""
    run = train(lab, receivers, checkpoints, "grpo", cut_every=10)
    assert len(run.weights) == STEPS and any(record["cuts"] for record in run.records.values())
    for version, reply in zip(run.weights, run.lines("replies.jsonl"), strict=True):
        assert reply["headers"]["X-Tailgate-Version"] == version and SPANS not in reply["headers"]
        by_engine = {engine.url: [] for engine in receivers}
        for choice in reply["body"]["choices"]:
            record = run.records[reply["headers"]["X-Tailgate-Request"], choice["index"]]
            assert (record["version"], record["output_tokens"]) == (version, len(choice["token_ids"]))
            for url in {placement["replica"] for placement in record["placements"] if placement["output_tokens"]}:
                by_engine[url].append(Sample.of_choice(choice))
        assert all(by_engine.values()), "each engine made tokens"
        for samples in by_engine.values():
            assert_of_version(run, version, samples)

    assert len(run.own_gaps()) == STEPS and max(run.own_gaps()) < TOLERANCE


def has_an_older_sibling(run, record):
    """Whether a sample of the same prompt began on older weights."""
    siblings = [other for other in run.records.values() if other["group"] == record["group"] and other["placements"]]
    return min(int(other["placements"][0]["version"]) for other in siblings) < int(record["placements"][0]["version"])


def calls_on_one_cache(run, record, sample):
    """Returns the span and the sample of the first calls, for as long as they can have read KV of only one version.

    TRL never flushes the prefix cache, and a request keeps the `cache_salt` that it was sent with. A resumed call may
    therefore find a block that older weights wrote: its own, or that of a sibling that began with the same tokens.
    """
    version = record["placements"][0]["version"]
    placements = record["placements"][: 1 if has_an_older_sibling(run, record) else None]
    calls = itertools.takewhile(lambda p: p["version"] == version and p["outcome"] != "frozen", placements)
    count = sum(call["output_tokens"] for call in calls)
    span = {"version": version, "tokens": count, "estimated": False}
    return [span], Sample(sample.prompt, sample.tokens[:count], sample.logprobs[:count])


def assert_labels_fit(run, headers, sample):
    """TRL freezes requests inside the engines, so the daemon knows their versions and estimates where they change."""
    record, spans = run.records[headers["X-Tailgate-Request"], 0], json.loads(headers.get(SPANS, "null"))
    assert (record["version"], record["version_spans"]) == (headers["X-Tailgate-Version"], spans)
    spans = spans or [{"version": record["version"], "tokens": record["output_tokens"], "estimated": False}]
    assert spans[-1]["version"] == record["version"] and sum(span["tokens"] for span in spans) == len(sample.tokens)
    if record["cuts"] and (len(spans) > 1 or has_an_older_sibling(run, record)):
        spans, sample = calls_on_one_cache(run, record, sample)
    if not sample.tokens:
        return
    found, counts = gap_across([run.weights[span["version"]] for span in spans], sample)
    assert found < TOLERANCE, (spans, counts)
    assert all(span["estimated"] or span["tokens"] == count for span, count in zip(spans, counts, strict=True))


@pytest.mark.thorough
@pytest.mark.releases(BASE, "vllm-0.35.0")
def test_every_token_of_the_async_trainer_has_the_version_that_made_it(lab, release, receivers, checkpoints):
    """Each of its requests has a seed, so they are cut only where the engine draws by position."""
    run = train(lab, receivers, checkpoints, "async", cut_every=10)
    assert {record["whole_because"] is None for record in run.records.values()} == {release != BASE}
    assert any(record["cuts"] for record in run.records.values()) == (release != BASE)
    versions = list(run.weights)
    probes = {(versions[probe["step"]], probe["engine"]): probe["body"] for probe in run.lines("probes.jsonl")}
    assert len(versions) == STEPS + 1
    for version, engine in itertools.product(versions, receivers):
        assert_of_version(run, version, [Sample.of_choice(probes[version, engine.url]["choices"][0])])

    replies = run.lines("replies.jsonl")
    for reply in replies:
        assert_labels_fit(run, reply["headers"], Sample.of_choice(reply["body"]["choices"][0]))
    print(f"{sum(SPANS in reply['headers'] for reply in replies)} of {len(replies)} samples crossed an update")
    assert {reply["headers"]["X-Tailgate-Replica"] for reply in replies} == {engine.url for engine in receivers}
    assert run.own_gaps()[0] < TOLERANCE, "only the first step is sure to train on samples of the trainer's own weights"
