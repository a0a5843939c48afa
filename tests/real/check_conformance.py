"""The conformance suite, on each real release. Its tests are in tests/e2e/conformance."""

import contextlib
import os
from pathlib import Path

import pytest
from agent_clients import *  # noqa: F403
from conformance import *  # noqa: F403
from conformance.fleet import Fleet
from conformance.gaps import OLD_SGLANG, gap
from conformance.shapes import *  # noqa: F403
from harness import Lab
from named_weights import LORA_MODULES, LORA_RANK, NamedWeights
from releases import kind_of
from servers import RealEngine, environment_of
from tiny_checkpoint import CONTEXT, EOS

KV_TOKENS = {"vllm": 4096, "sglang": 8192}
TIGHT_KV_TOKENS, TIGHT_CONTEXT = 320, 256
LORA = ["--enable-lora", "--max-lora-rank", LORA_RANK]

# SGLang's context is longer than its KV pool, so that the pool is what caps a sequence.
PAIR_FLAGS = {
    "vllm": LORA,
    "sglang": [
        *(*LORA, "--lora-backend", "torch_native", "--lora-target-modules", *LORA_MODULES),
        *("--context-length", 2 * KV_TOKENS["sglang"]),
    ],
}
RANKED_FLAGS = {
    "vllm": [
        *("--data-parallel-size", 2, "--num-gpu-blocks-override", 10),
        *("--max-model-len", TIGHT_CONTEXT, "--max-num-batched-tokens", 48),
    ],
    "sglang": ["--dp-size", 2, "--max-total-tokens", TIGHT_KV_TOKENS, "--context-length", TIGHT_CONTEXT],
}


class RealFleet(Fleet):
    end_token, endless = EOS, 2000
    poll_interval = "1s"  # A poll costs a real engine as much as several steps.

    def __init__(self, release, engines, weights):
        super().__init__(release, engines)
        self.weights = weights

    def path_of(self, weights):
        return self.weights.folder / weights

    def greedy_run(self, weights, prompt, tokens):
        return self.weights.greedy_run(weights, prompt, tokens)


def variables_of(release, flags, folder):
    if kind_of(release) == "vllm":
        return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    paths = [environment_of(release, folder)["PYTHONPATH"], str(Path(__file__).with_name("unpinned"))]
    variables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1", "PYTHONPATH": os.pathsep.join(paths)}
    # Unless it is told which core each rank has, SGLang 1.0 wants a NUMA node for each.
    if "--dp-size" in flags and release not in OLD_SGLANG:
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "{0}|{0}".format(min(os.sched_getaffinity(0)))
    return variables


@contextlib.contextmanager
def started(release, count, flags, weights, folder):
    flags = ["--dtype", "float32", *flags[kind_of(release)]]
    if kind_of(release) == "sglang" and release not in OLD_SGLANG:
        flags.append("--enable-response-store")
    with contextlib.closing(Lab(folder)) as lab:
        model, variables = weights.folder / "old", variables_of(release, flags, folder)
        engines = [RealEngine(lab, release, model, flags, variables) for _ in range(count)]
        yield RealFleet(release, [engine.await_start() for engine in engines], weights)


@pytest.fixture(scope="session")
def named_weights(tmp_path_factory):
    return NamedWeights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def pair(release, named_weights, tmp_path_factory):
    flags = {kind_of(release): []} if gap(release, "adapters") else PAIR_FLAGS
    with started(release, 2, flags, named_weights, tmp_path_factory.mktemp("pair")) as fleet:
        fleet.kv_tokens = KV_TOKENS[fleet.kind]
        fleet.longest = CONTEXT if fleet.kind == "vllm" else fleet.kv_tokens
        yield fleet


@pytest.fixture(scope="module", params=[pytest.param("ranked", marks=pytest.mark.thorough)])
def ranked(release, named_weights, tmp_path_factory):
    with started(release, 1, RANKED_FLAGS, named_weights, tmp_path_factory.mktemp("ranked")) as fleet:
        fleet.kv_tokens, fleet.longest = TIGHT_KV_TOKENS, TIGHT_CONTEXT
        yield fleet
