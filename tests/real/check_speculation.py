"""Cuts, version spans and the ends of samples on a real vLLM that speculates, and what tailgate reads of that."""

import contextlib
import json

import pytest
from conformance.cuts import (  # noqa: F401
    test_a_limit_moves_a_stream_off_a_drained_engine_with_all_its_tokens,
    test_an_abort_moves_a_sample_off_a_drained_engine_with_all_its_tokens,
    test_cuts_by_abort_change_nothing,
)
from conformance.dialects import NATIVE
from conformance.fleet import PROMPT, STREAMED_OR_NOT, TOKEN_ROUTES, Fleet, route  # noqa: F401
from conformance.samples import assert_made_by, assert_same, sample_of
from conformance.syncs import test_a_sample_that_crosses_two_syncs_has_each_tokens_version  # noqa: F401
from harness import Lab, run
from named_weights import NamedWeights, write_weights
from servers import RealEngine
from tiny_checkpoint import EOS, weights

pytestmark = [pytest.mark.thorough, pytest.mark.releases("vllm-0.32.0", "vllm-0.35.0")]

DEPTH = 3
METHODS = {
    "vllm-0.32.0": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4},
    "vllm-0.35.0": {"method": "suffix", "suffix_decoding_corpus_tokens": 0},
}
ACCEPTED = "spec_decode_num_accepted_tokens_total"


def repeating_weights(seed):
    """The last token mostly decides the next, so that some drafts are right and some wrong. No sample ends."""
    tensors = {name: tensor * (0.15 if "o_proj" in name else 1) for name, tensor in weights(seed).items()}
    tensors["lm_head.weight"][EOS] = 0
    return tensors


class SpeculatingFleet(Fleet):
    end_token, endless, poll_interval = EOS, 2000, "1s"

    def __init__(self, release, engines, named):
        super().__init__(release, engines)
        self.weights = named

    def path_of(self, name):
        return self.weights.folder / name

    def greedy_run(self, name, prompt, tokens):
        return self.weights.greedy_run(name, prompt, tokens)

    def endless_request(self, path=NATIVE, prompt=PROMPT, stream=False):
        """Older releases refuse `logit_bias` while they speculate, and these weights need none."""
        return self.greedy(path, prompt, self.endless, stream)

    def total(self, metric):
        return sum(engine.metric(metric) for engine in self.engines)


@pytest.fixture(scope="module")
def speculating(release, tmp_path_factory):
    named = NamedWeights(tmp_path_factory.mktemp("weights"))
    for seed, name in enumerate(["old", "new"], 1):
        write_weights(named.folder / name, repeating_weights(seed))
    config = json.dumps(METHODS[release] | {"num_speculative_tokens": DEPTH})
    flags = ["--dtype", "float32", "--speculative-config", config]
    with contextlib.closing(Lab(tmp_path_factory.mktemp("speculating"))) as lab:
        engines = [RealEngine(lab, release, named.folder / "old", flags) for _ in range(2)]
        yield SpeculatingFleet(release, [engine.await_start() for engine in engines], named)


@pytest.fixture
def fleet(speculating, lab):
    yield from speculating.lend(lab)


@pytest.fixture(scope="module")
def looping(speculating):
    """A prompt that ends with what the model makes of it, so that drafts are accepted from the first step on."""
    return PROMPT + sample_of(speculating.engines[0].post(*speculating.greedy(NATIVE, PROMPT, 60))).tokens


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_a_limit_inside_a_step_changes_nothing(fleet, looping, route, stream):  # noqa: F811
    request = fleet.greedy(route, looping, 21, stream)
    uncut, accepted = fleet.engines[0].post(*request), fleet.total(ACCEPTED)
    daemon = fleet.daemon(cut_every=7)
    assert_same(daemon.post(*request), uncut, fleet.unsteady_field)
    assert_made_by(fleet, "old", looping, sample_of(uncut).tokens)
    assert daemon.traces(kind="request")[0]["cuts"] >= 2 and fleet.total(ACCEPTED) > accepted


@pytest.mark.parametrize("lands", [-1, 0, 1], ids=["before", "on", "after"])
def test_no_sample_goes_past_a_stop_token_inside_a_step(fleet, looping, lands):
    tokens = sample_of(fleet.engines[0].post(*fleet.greedy(NATIVE, looping, 8))).tokens
    lengths = [length for length in range(3, 8) if tokens[length - 1] not in tokens[: length - 1]][:3]
    accepted = fleet.total(ACCEPTED)
    for length in lengths:
        request = fleet.greedy(NATIVE, looping, 50, stop_token_ids=[tokens[length - 1]])
        cut = fleet.daemon(cut_every=length + lands).post(*request)
        assert_same(cut, fleet.engines[0].post(*request))
        assert (sample_of(cut).tokens, sample_of(cut).finish) == (tokens[:length], "stop")
    assert len(lengths) > 1 and fleet.total(ACCEPTED) > accepted


def test_the_counters_and_the_replay_give_the_engines_own_tokens_a_step(fleet):
    engine, tokens = fleet.engines[0], 200
    daemon, before = fleet.daemon([engine], poll_interval="100ms", wave_gap="2s"), engine.metric(ACCEPTED)
    assert daemon.post(*fleet.greedy(NATIVE, PROMPT, tokens)).status == 200
    [wave] = daemon.await_waves(1)
    measured = tokens / (tokens - (engine.metric(ACCEPTED) - before))
    replayed = wave["speculation"]["tokens_per_step"][DEPTH - 1]
    print(f"tokens a step: {measured:.3f} in the engine, {wave['tokens_per_step']:.3f} read, {replayed:.3f} replayed")
    assert 1.2 < measured < DEPTH + 1
    assert wave["tokens_per_step"] == pytest.approx(measured, rel=0.05)
    assert replayed == pytest.approx(measured, rel=0.03 if METHODS[fleet.release]["method"] == "suffix" else 0.2)


def test_doctor_sees_that_it_speculates(fleet, lab):
    text = run("doctor", engines=fleet.engines[0].url, state_dir=lab.folder / "doctor", probe_timeout="20s").stdout
    assert "a seed" in text and "does not speculate" not in text and "changes the distribution" not in text
