"""The router under verl's real loader, clients and servers. What comes back is compared with verl's own router's."""

import harness
import numpy
import pytest
import ray
import torch
from harness import BUILD, wait_for
from local_ray import start_ray
from named_weights import LORA_RANK, NamedWeights, model_of
from tiny_checkpoint import EOS, write_tokenizer
from transformers import MixtralConfig, MixtralForCausalLM
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient
from verl_fleet import CONTEXT, PROMPT_LENGTH, RESPONSE_LENGTH, AgentWorker, Fleet, load_router

import tailgate

TOKEN, ROUNDING = "secret", 2e-3
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}


@pytest.fixture(scope="module")
def worker():
    assert BUILD.resolve() == tailgate._native._PACKAGE.parents[1] / "build", "Ray's actors look only in build/"
    harness.PATIENCE = 300
    with start_ray():
        yield AgentWorker.remote()
        ray.shutdown()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return NamedWeights(tmp_path_factory.mktemp("weights")).folder


@pytest.fixture(scope="module")
def started_fleet(worker, weights):
    fleet = Fleet(weights / "old", 2, disable_log_stats=False)
    yield fleet
    fleet.close()


@pytest.fixture
def fleet(started_fleet, weights):
    started_fleet.update(weights / "old", 1)
    started_fleet.call("resume_generation")
    return started_fleet


@pytest.fixture
def routed(tmp_path):
    """Gives tailgate's router for some servers."""
    routers = []

    def load(servers, **settings):
        settings = {"token": TOKEN, "state_dir": str(tmp_path / "state"), "probe_timeout": "60s"} | settings
        routers.append(load_router(servers, tmp_path / "router.yaml", **settings))
        return routers[-1]

    yield load
    ray.get([router.close.remote() for router in routers])


def daemon_of(router):
    return tailgate.Client(wait_for(lambda: ray.get(router.get_status.remote())["tailgate_url"]), TOKEN)


def records_of(router, count):
    daemon = daemon_of(router)
    wait_for(lambda: len(daemon.traces()) >= count, "the traces")
    return daemon.traces()


def ask(first, length=8, **sampling):
    prompt = [(first + 7 * i) % 256 for i in range(length)]
    return {"prompt_ids": prompt, "sampling_params": SAMPLING | sampling}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    inexact = {"log_probs", "routed_experts"}
    assert ours.model_dump(exclude=inexact) == theirs.model_dump(exclude=inexact)
    assert ours.log_probs == (theirs.log_probs and pytest.approx(theirs.log_probs, abs=ROUNDING))
    numpy.testing.assert_array_equal(ours.routed_experts, theirs.routed_experts, strict=True)


def compare(worker, fleet, router, requests, same_cache=True):
    """Each router begins with empty caches, since the count of cached tokens is compared too."""
    outputs = []
    for each in (router, fleet.own_router):
        fleet.call("clear_kv_cache")
        outputs.append(ray.get(worker.generate.remote(each, requests)))
    for ours, theirs in zip(*outputs, strict=True):
        if not same_cache:
            ours.extra_fields["num_cached_tokens"] = theirs.extra_fields["num_cached_tokens"]
        assert_same(ours, theirs)
    return outputs[0]


def made_by(checkpoint, request, output):
    """For each token, whether its logprob is the one that torch's own model gives it under those weights."""
    prompt, tokens = request["prompt_ids"], output.token_ids
    logits = model_of(checkpoint)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    return ((expected - torch.tensor(output.log_probs)).abs() < ROUNDING).tolist()


def long_wave(count):
    return [ask(first, max_tokens=200, ignore_eos=True) for first in range(count)]


def await_wave_under_way(router):
    daemon = daemon_of(router)

    def has_made_tokens():
        status = daemon.status()
        return status["queued"] and max((r["estimated_tokens"] or 0 for r in status["oldest_running"]), default=0) >= 16

    wait_for(has_made_tokens)
    return daemon


@pytest.mark.parametrize("cutting", [{"cut": False}, {"cut_every": 5}, {"cut_after": "30ms"}], ids=str)
def test_outputs_equal_those_of_verls_own_router(worker, fleet, routed, cutting):
    greedy = {"temperature": 0, "ignore_eos": True}
    whole = ray.get(worker.generate.remote(fleet.own_router, [ask(9, **greedy)]))[0].token_ids
    stop_at = next(index for index in range(4, len(whole), 5) if whole[index] not in whole[:index])
    requests = [
        ask(1, **greedy),
        ask(2, PROMPT_LENGTH + 20, **greedy),
        ask(3, PROMPT_LENGTH + RESPONSE_LENGTH + 1, **greedy),
        ask(4, CONTEXT - 3, max_tokens=100, **greedy),
        ask(5, max_new_tokens=7, **greedy),
        ask(6, logprobs=False, **greedy),
        ask(7, top_k=1, ignore_eos=True),  # On a CPU, vLLM's seeds do not hold in a mixed batch.
        ask(8, temperature=0, repetition_penalty=1.3, ignore_eos=True) | {"priority": 5},
        ask(9, stop_token_ids=[whole[stop_at]], **greedy),  # It ends just where a piece of five tokens does.
    ]
    router = routed(fleet.servers, **cutting)
    # An abort that comes before the first token can leave the prompt in the cache.
    outputs = compare(worker, fleet, router, requests, same_cache="cut_after" not in cutting)
    assert [len(output.token_ids) for output in outputs] == [48, 28, 1, 3, 7, 48, 48, 48, stop_at + 1]
    assert {output.extra_fields["global_steps"] for output in outputs} == {1}
    records = records_of(router, len(requests))
    assert (records.placements.map(len).max() > 1) == ("cut" not in cutting)


def test_what_tailgate_does_not_take_is_answered_by_verl(worker, fleet, routed):
    router = routed(fleet.servers)
    scored = ask(1, temperature=0, max_tokens=1, prompt_logprobs=0)
    with_options_for_media = ask(2, temperature=0, max_tokens=4) | {"mm_processor_kwargs": {"fps": 1}}
    for request in (scored, with_options_for_media):
        compare(worker, fleet, router, [request])
    assert daemon_of(router).traces().empty
    for request, error in [(ask(1, CONTEXT), "leaves no room"), (ask(1, top_p=7), "top_p must be in")]:
        with pytest.raises(ValueError, match=error):
            ray.get(worker.generate.remote(router, [request]))


def test_in_sync_mode_each_wave_has_the_weights_that_it_names(worker, fleet, weights, routed):
    router, requests = routed(fleet.servers, cut_every=16), [ask(first // 4) for first in range(16)]
    for step, name in enumerate(["new", "old", "ending"], start=2):
        fleet.update(weights / name, step)
        for request, output in zip(requests, ray.get(worker.generate.remote(router, requests)), strict=True):
            assert (output.stop_reason, output.extra_fields["global_steps"]) == ("completed", step)
            assert all(made_by(weights / name, request, output))
            assert output.token_ids[-1] == EOS or len(output.token_ids) == RESPONSE_LENGTH
    records = records_of(router, 48)
    assert records.groupby("version").size().to_dict() == {"2": 16, "3": 16, "4": 16}


def test_an_abort_ends_what_waits_in_the_queue_too(worker, fleet, weights, routed):
    router, requests = routed(fleet.servers, cut_every=16), long_wave(30)
    pending = worker.generate.remote(router, requests)
    daemon = await_wave_under_way(router)
    fleet.call("abort_all_requests")
    outputs = ray.get(pending)
    aborted = [(r, o) for r, o in zip(requests, outputs, strict=True) if o.stop_reason == "aborted"]
    assert {bool(output.token_ids) for _, output in aborted} == {True, False}
    assert all(all(made_by(weights / "old", r, o)) for r, o in aborted if o.token_ids)
    assert {output.extra_fields["global_steps"] for output in outputs} == {1}
    wait_for(lambda: ray.get(router.get_total_inflight.remote()) == 0)
    assert daemon.status()["queued"] == 0


def test_partial_rollouts_go_on_under_the_new_weights_and_say_so(worker, fleet, weights, routed):
    router, requests = routed(fleet.servers, cut_every=16), long_wave(12)
    pending = worker.generate.remote(router, requests, FullyAsyncLLMServerClient)
    await_wave_under_way(router)
    fleet.call("abort_all_requests")
    fleet.update(weights / "new", 2)
    fleet.call("resume_generation")
    crossed = 0
    for request, output in zip(requests, ray.get(pending), strict=True):
        old, new = (made_by(weights / name, request, output) for name in ("old", "new"))
        change = [*old, False].index(False)
        assert len(old) == request["sampling_params"]["max_tokens"] and all(new[change:])
        assert output.extra_fields["min_global_steps"] == 1
        assert output.extra_fields["max_global_steps"] == (1 if all(old) else 2)
        crossed += 0 < change < len(old)
    assert crossed


def test_a_replica_is_lent_and_taken_back_as_separate_async_does(worker, fleet, weights, routed):
    (own, own_server), (lent, lent_server) = fleet.servers.items()
    router, requests = routed({own: own_server}, cut_every=16), long_wave(16)
    pending = worker.generate.remote(router, requests, FullyAsyncLLMServerClient)
    daemon = daemon_of(router)
    for _ in range(2):
        fleet.call("abort_all_requests", reject_request=True, on=[lent_server])
        ray.get(router.add_servers.remote({lent: lent_server}))
        fleet.call("resume_generation", on=[lent_server])
        wait_for(lambda: [bool(replica["in_flight"]) for replica in daemon.status()["replicas"]] == [True, True])
        ray.get(router.remove_servers.remote([lent]))
        fleet.call("abort_all_requests", reject_request=True, on=[lent_server])
        wait_for(lambda: len(daemon.status()["replicas"]) == 1)
    for request, output in zip(requests, ray.get(pending), strict=True):
        assert len(output.token_ids) == 200 and all(made_by(weights / "old", request, output))


def test_the_adapter_is_used_once_verl_has_loaded_it(worker, weights, routed):
    fleet = Fleet(weights / "old", 1, model={"lora_rank": LORA_RANK})
    try:
        router, request = routed(fleet.servers, cut_every=5), ask(1, temperature=0, ignore_eos=True, max_tokens=16)
        (base,) = compare(worker, fleet, router, [request])
        fleet.load_adapter(weights / "adapter")
        (tuned,) = compare(worker, fleet, router, [request])
        assert all(made_by(weights / "old", request, base)) and all(made_by(weights / "merged", request, tuned))
        assert base.extra_fields["global_steps"] is None and len(records_of(router, 2)) == 2
    finally:
        fleet.close()


def test_routed_experts_are_joined_into_verls_own_array(worker, routed, tmp_path):
    """On a CPU, vLLM reports every expert as 0. The default tests check the order of the rows."""
    torch.manual_seed(1)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": CONTEXT}
    config = MixtralConfig(vocab_size=EOS + 1, eos_token_id=EOS, initializer_range=0.2, **sizes, **heads)
    MixtralForCausalLM(config).save_pretrained(tmp_path / "experts")
    write_tokenizer(tmp_path / "experts")
    fleet = Fleet(tmp_path / "experts", 1, enable_rollout_routing_replay=True)
    try:
        router = routed(fleet.servers, cut_every=5)
        (output,) = compare(worker, fleet, router, [ask(1, temperature=0, ignore_eos=True, max_tokens=18)])
        assert output.routed_experts.shape == (8 + 18 - 1, 2, 2)
        assert len(records_of(router, 1).placements[0]) == 4
    finally:
        fleet.close()
