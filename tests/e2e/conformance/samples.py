"""Reads a sample out of any engine's reply, compares replies, and checks which weights a sample is said to have."""

import json
import re
from dataclasses import dataclass
from itertools import filterfalse

import pytest
from replies import outcome

# These depend on the engine that answered, on its cache or on the time, so only their presence is compared.
CIRCUMSTANTIAL = {"system_fingerprint", "cached_tokens", "cached_tokens_details", "dp_rank", "e2e_latency"}

# SGLang with --enable-metrics gives timings of these names, and leaves out whichever it has not measured.
TIMING = re.compile(r"(?!e2e_).*_(latency|time|ts|throughput|wait|queue|prefill)")


@dataclass
class Sample:
    tokens: list
    logprobs: list
    finish: str
    spans: list | None  # These are the engine's own spans of versions, if it gives any.


def choices_of(reply):
    whole = outcome(reply)
    if isinstance(whole, list):
        return whole
    if "meta_info" in whole:
        return [whole]
    return whole.get("choices") or [whole[key] for key in sorted(whole) if key.isdigit() or key.startswith("choice ")]


def read_choice(choice):
    if meta := choice.get("meta_info"):
        logprobs = [entry[0] for entry in meta.get("output_token_logprobs", [])]
        return Sample(choice["output_ids"], logprobs, meta["finish_reason"]["type"], meta.get("weight_versions"))
    given = choice["logprobs"] or {}
    logprobs = given.get("token_logprobs") or [entry["logprob"] for entry in given.get("content", [])]
    return Sample(choice["token_ids"], logprobs, choice["finish_reason"], choice.get("weight_versions"))


def sample_of(reply):
    [choice] = choices_of(reply)
    return read_choice(outcome(reply).get("metadata", {}) | choice)


def leaves(value, path=""):
    """Yields the path and value of everything in a reply that holds nothing else."""
    if not value or not isinstance(value, dict | list):
        yield path, json.dumps(value) if isinstance(value, dict | list) else value
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from leaves(member, f"{path}[{index}]")
    else:
        for key in filterfalse(TIMING.fullmatch, value):
            yield from leaves(None if key in CIRCUMSTANTIAL else value[key], f"{path}.{key}")


def assert_same(reply, expected, unsteady=None):
    """Another batch rounds differently, so logprobs need only be close. A stream's list `unsteady` is left out."""
    found, wanted = dict(leaves(outcome(reply))), dict(leaves(outcome(expected)))
    close = {path: pytest.approx(leaf, abs=1e-3) if isinstance(leaf, float) else leaf for path, leaf in wanted.items()}
    pairs = {path: (found.get(path, "absent"), close.get(path, "absent")) for path in found | wanted}
    if reply.frames and unsteady:
        pairs = {path: pair for path, pair in pairs.items() if f".{unsteady}[" not in path}
    differences = {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}
    assert not differences, "\n".join(f"{path}: {one!r} for {other!r}" for path, (one, other) in differences.items())


def assert_made_by(fleet, weights, prompt, tokens):
    assert tokens and fleet.greedy_run(weights, prompt, tokens) == len(tokens)


def assert_versions(fleet, prompt, reply, record, weights_of, stale_cache=False):
    """Checks the reply's headers, its body and its trace record against the weights that did make each token.

    `weights_of` gives the weights of each version that the sample must have, in order. With `stale_cache`, the context
    was not computed again, so nothing can say what the later weights should have made.
    """
    sample, versions = sample_of(reply), list(weights_of)
    spans = record["version_spans"] or [{"version": record["version"], "tokens": record["output_tokens"]}]
    counts = [span["tokens"] for span in spans]
    assert [span["version"] for span in spans] == versions and record["version"] == versions[-1]
    assert sum(counts) == record["output_tokens"] == len(sample.tokens) == len(sample.logprobs)
    assert record["redraws"] == 0
    if not reply.frames:
        assert reply.headers["X-Tailgate-Version"] == versions[-1]
        assert json.loads(reply.headers.get("X-Tailgate-Version-Spans", "null")) == record["version_spans"]
    if sample.spans:
        told = [("0" if s["version"] == "default" else s["version"], s["end"] - s["start"]) for s in sample.spans]
        assert told == list(zip(versions, counts, strict=True))
        assert not any(span.get("estimated") for span in spans)

    start = 0
    for index, span in enumerate(spans[:1] if stale_cache else spans):
        end = len(sample.tokens) - len(spans[index + 1 :])  # Two sets of weights can agree on a token by chance.
        run = fleet.greedy_run(weights_of[span["version"]], prompt + sample.tokens[:start], sample.tokens[start:end])
        count = run if span.get("estimated") else span["tokens"]
        assert 0 < count <= run, span
        start += count
    assert start < len(sample.tokens) if stale_cache else start == len(sample.tokens)
