"""The router for verl with the real daemon, and stand-ins for Ray and verl. tests/verl has the real ones."""

import asyncio
import functools
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
from harness import PATIENCE, ROOT, clean_environment
from verl_stand_in import CONTEXT, END, Actor, Server, TokenOutput, generate, next_token

from tailgate import Client, TailgateError
from tailgate.verl import Router

ENDLESS = 9999  # A prompt that begins with this never draws the end token.


class Rig:
    def __init__(self, folder):
        self.folder, self.routers = folder, []

    def router(self, *servers, **settings):
        own = {"listen": 0, "token": "secret", "state_dir": self.folder / "own", "poll_interval": "20ms"}
        config = {"router_class": "tailgate.verl.Router"} | ({} if "url" in settings else own) | settings
        self.routers.append(Router({f"server{i}": Actor(server) for i, server in enumerate(servers)}, config))
        return self.routers[-1]

    async def daemon(self):
        async def url():
            return (await self.routers[-1].get_status())["tailgate_url"]

        return Client(await until(url), "secret")

    async def status(self):
        return await asyncio.to_thread((await self.daemon()).status)

    async def await_status(self, **expected):
        async def is_so():
            return expected.items() <= (await self.status()).items()

        await until(is_so)

    async def records(self, count):
        async def enough():
            found = await asyncio.to_thread((await self.daemon()).traces)
            return len(found) >= count and [found]

        return (await until(enough))[0]


async def until(condition):
    async def poll():
        while not (result := await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.01)
        return result

    return await asyncio.wait_for(poll(), PATIENCE)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "verl.workers.rollout.replica", SimpleNamespace(TokenOutput=TokenOutput))
    monkeypatch.delenv("TAILGATE_URL", raising=False)
    return Rig(tmp_path)


def on_a_loop(test):
    async def run(rig, **fixtures):
        try:
            await test(rig, **fixtures)
        finally:
            for router in rig.routers:
                await router.close()

    return functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))


def start(router, count, **sampling):
    return [asyncio.create_task(generate(router, [ENDLESS, i], f"c{i}", **sampling)) for i in range(count)]


def tokens_of(global_steps, prompt, count):
    tokens = []
    for _ in range(count):
        tokens.append(next_token(global_steps, prompt + tokens))
    return tokens


def assert_same(ours, theirs):
    numpy.testing.assert_array_equal(ours.routed_experts, theirs.routed_experts, strict=True)
    assert vars(ours) | {"routed_experts": None} == vars(theirs) | {"routed_experts": None}


def test_the_router_can_be_imported_with_the_standard_library_alone():
    environment = clean_environment() | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, "-S", "-c", "from tailgate.verl import Router"], env=environment, check=True)


@pytest.mark.parametrize("cutting", [{"cut": False}, {"cut_every": 4}, {"cut_after": "5ms"}], ids=str)
@pytest.mark.parametrize("global_steps", [None, 0, 7])
@on_a_loop
async def test_outputs_equal_the_servers_own(rig, cutting, global_steps):
    servers = [Server(global_steps, enable_rollout_routing_replay=True) for _ in range(3)]
    router, own = rig.router(*servers[:2], **cutting), servers[2]
    requests = [([length, 5], {}) for length in range(9, 13)]  # One of these ends just where a piece does.
    requests += [([ENDLESS] * length, {}) for length in (2, 30, 70)]
    requests += [([ENDLESS] * (CONTEXT - 3), {"max_tokens": 9}), ([ENDLESS], {"max_new_tokens": 6, "logprobs": False})]
    outputs = await asyncio.gather(*(generate(router, prompt, **sampling) for prompt, sampling in requests))
    for (prompt, sampling), output in zip(requests, outputs, strict=True):
        assert_same(output, await own.generate(prompt, {"logprobs": True} | sampling, "id"))
    assert [len(output.token_ids) for output in outputs] == [7, 8, 9, 10, 40, 26, 1, 3, 6]
    assert [output.token_ids[-1] for output in outputs[:4]] == [END] * 4
    records = await rig.records(len(requests))
    assert (records.placements.map(len).max() > 1) == ("cut" not in cutting)
    assert await router.get_total_inflight() == 0


@on_a_loop
async def test_media_and_what_json_would_change_go_to_verls_server_unchanged(rig):
    router = rig.router(server := Server())
    await generate(router, [9], more={"image_data": ["picture"]})
    await generate(router, [9], logit_bias={5: 1.0})
    await generate(router, [9], prompt_logprobs=0)
    assert server.calls[0].media == {"image_data": ["picture"]} and server.calls[1].params["logit_bias"] == {5: 1.0}
    assert not any("max_tokens" in call.params for call in server.calls)


@on_a_loop
async def test_a_bad_request_raises_verls_own_error(rig):
    router = rig.router(Server())
    for prompt, sampling in [([9], {"top_p": 7}), ([9] * CONTEXT, {})]:
        with pytest.raises(ValueError, match="verl refuses this"):
            await generate(router, prompt, **sampling)


@pytest.mark.parametrize(("policy", "expected"), [("fcfs", 0), ("priority", 5)])
@on_a_loop
async def test_a_priority_counts_only_if_vllm_would_heed_it(rig, policy, expected):
    router = rig.router(server := Server(scheduling_policy=policy))
    await generate(router, [9], more={"priority": 5})
    assert server.calls[0].priority == expected


@on_a_loop
async def test_turns_are_named_by_their_conversation_whatever_its_text(rig):
    router = rig.router(Server(multi_turn=SimpleNamespace(enable=True)))
    for prompt, conversation in [([9], "abc-1"), ([8], "a\r\nb: é"), ([7], "a\r\nb: é")]:
        await generate(router, prompt, conversation)
    first, second, third = (await rig.records(3)).session
    assert first == "abc-1" and second == third != first


@on_a_loop
async def test_each_wave_has_the_step_that_its_servers_have_by_then(rig):
    router = rig.router(*(servers := [Server(), Server()]), cut_every=4, poll_interval="1h")
    for step in range(3):
        for server in servers:
            server.global_steps = step
        for i, output in enumerate(await asyncio.gather(*start(router, 6, max_tokens=10))):
            assert (output.token_ids, output.stop_reason) == (tokens_of(step, [ENDLESS, i], 10), "completed")
            assert output.extra_fields["global_steps"] == step


@on_a_loop
async def test_an_abort_ends_what_waits_and_later_requests_wait_for_the_new_weights(rig):
    router = rig.router(server := Server(enable_rollout_routing_replay=True), cut_every=4)
    server.budget = 11
    earlier = start(router, 8)
    await until(lambda: server.budget == 0)
    await rig.await_status(queued=6, in_flight=2)
    server.abort_all_requests()
    outputs = await asyncio.gather(*earlier)
    for i, output in enumerate(outputs):
        assert (output.stop_reason, output.extra_fields["global_steps"]) == ("aborted", 1)
        assert output.token_ids == tokens_of(1, [ENDLESS, i], len(output.token_ids))
        assert not output.token_ids or len(output.routed_experts) - 1 == len(output.log_probs) == len(output.token_ids)
    assert sum(len(output.token_ids) for output in outputs) >= 8 and await router.get_total_inflight() == 0

    (later,) = start(router, 1)
    await until(router.get_total_inflight)
    assert (await rig.status())["queued"] == 0 and not later.done()
    server.global_steps, server.budget = 2, None
    server.resume_generation()
    assert ((await later).token_ids, (await later).extra_fields["global_steps"]) == (tokens_of(2, [ENDLESS, 0], 40), 2)


@on_a_loop
async def test_a_sample_that_outlasts_an_update_ends_with_the_tokens_of_the_old_weights(rig):
    class UpdatedBetweenCalls(Server):
        async def generate(self, *arguments, **options):
            output = await super().generate(*arguments, **options)
            self.global_steps = 1 + len(self.calls) // 2
            return output

    router = rig.router(UpdatedBetweenCalls(enable_rollout_routing_replay=True), cut_every=4)
    output = await generate(router, [ENDLESS], max_tokens=20)
    expected = await Server(enable_rollout_routing_replay=True).generate(
        [ENDLESS], {"max_tokens": 8, "logprobs": 1}, ""
    )
    expected.stop_reason = "aborted"
    assert_same(output, expected)


@on_a_loop
async def test_a_sample_that_is_aborted_with_all_its_tokens_is_complete(rig):
    router = rig.router(server := Server())
    server.budget = 5
    (task,) = start(router, 1, max_tokens=5)
    await until(lambda: server.budget == 0)
    await server.abort(list(server.running))
    assert (len((await task).token_ids), (await task).stop_reason) == (5, "completed")


@on_a_loop
async def test_servers_come_and_go_under_a_wave(rig):
    router, lent = rig.router(own := Server(), cut_every=8), Server()
    own.budget = lent.budget = 0
    lent.abort_all_requests(reject_request=True)
    wave = start(router, 6)
    await rig.await_status(queued=4)
    for _ in range(2):
        await router.add_servers({"lent": Actor(lent)})
        assert await router.get_all_servers() == ["server0", "lent"]
        lent.resume_generation()
        await until(lambda: len(lent.running) == 2)
        await router.remove_servers(["lent"])
        await until(lambda: not lent.running)
        lent.abort_all_requests(reject_request=True)
    own.budget = None
    assert [output.token_ids for output in await asyncio.gather(*wave)] == [
        tokens_of(1, [ENDLESS, i], 40) for i in range(6)
    ]
    assert len((await rig.status())["replicas"]) == 1


@on_a_loop
async def test_when_the_last_server_leaves_the_queue_is_aborted_and_verl_is_told_to_retry(rig):
    router = rig.router(server := Server())
    server.budget = 0
    wave = start(router, 4)
    await rig.await_status(queued=2)
    await router.remove_servers(["server0"])
    assert {output.stop_reason for output in await asyncio.gather(*wave)} == {"aborted"}
    with pytest.raises(RuntimeError, match="No available servers in load balancer"):
        await generate(router, [9])
    server.abort_all_requests(reject_request=True)
    await router.add_servers({"back": Actor(server)})
    assert await generate(router, [9]) == TokenOutput([], stop_reason="aborted", extra_fields={"global_steps": 1})


@on_a_loop
async def test_a_caller_that_is_cancelled_stops_its_generation(rig):
    router = rig.router(server := Server(), cut=False)
    server.budget, server.engine.abort = 0, lambda ids: asyncio.sleep(0)
    (task,) = start(router, 1)
    await until(lambda: server.running)
    task.cancel()
    await until(lambda: not server.running)
    assert await router.get_total_inflight() == 0


@on_a_loop
async def test_a_running_daemon_is_found_and_its_death_does_not_end_the_run(rig, lab, caplog):
    daemon = lab.daemon(["http://127.0.0.1:1"], detect=False, token="secret")  # An earlier run has left that engine.
    router = rig.router(Server(), url=daemon.url, token="secret")
    through = await generate(router, [9])
    assert len(await rig.records(1)) == 1 and daemon.states == ["ready"]
    daemon.process.kill()
    await router.add_servers({"new": Actor(Server())})
    assert await generate(router, [9]) == through and "not through tailgate" in caplog.text


@on_a_loop
async def test_a_router_that_is_never_used_starts_nothing(rig):
    router = rig.router(server := Server())
    await router.add_servers({"other": Actor(Server())})
    assert await router.clear_sticky_cache() == {"cleared_entries": 0, "server_loads": {"server0": 0, "other": 0}}
    assert (await router.get_status())["tailgate_url"] is None and not hasattr(server, "tailgate_bridge")


@on_a_loop
async def test_what_cannot_work_is_refused_with_its_cause(rig, lab):
    busy = lab.daemon([lab.engine()])
    for server, settings, cause in [
        (Server(name="sglang"), {}, "needs rollout.name=vllm, and this is sglang"),
        (Server(full_determinism=True), {}, "full_determinism"),
        (Server(disaggregation=SimpleNamespace(enabled=True)), {}, "disaggregation"),
        (Server(), {"polcy": "auto"}, "polcy"),
        (Server(), {"url": busy.url}, "needs a daemon of its own"),
        (Server(), {"url": busy.url, "cut": False}, "cannot be given cut"),
    ]:
        router = rig.router(server, **settings)
        with pytest.raises(TailgateError, match=cause):
            await generate(router, [9])
        await router.close()
