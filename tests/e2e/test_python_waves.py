"""The Python package: waves, for `for` and `async for`."""

import asyncio
import threading

import numpy
import pytest
from harness import VLLM_GENERATE, body_for, wait_for
from http_stub import SAMPLE
from scripted import ScriptedEngine

import tailgate

pytestmark = pytest.mark.threads


def requests(count, samples=1):
    return [{"body": body_for(VLLM_GENERATE, [index + 5] * 3), "samples": samples} for index in range(count)]


def take_sync(client, wave, on_result):
    for result in client.wave(VLLM_GENERATE, wave):
        if on_result(result):
            break


def take_async(client, wave, on_result):
    async def take():
        async for result in await client.wave_async(VLLM_GENERATE, wave):
            if on_result(result):
                break
        await asyncio.to_thread(wait_for, lambda: client.status()["in_flight"] == 0)  # with the loop still running

    asyncio.run(take())


both_ways = pytest.mark.parametrize("take", [take_sync, take_async])


def with_one_answer(lab):
    """A daemon whose engine answers the first request, and no other."""
    engine = ScriptedEngine(lab)
    daemon = lab.daemon([engine], policy="fcfs", max_inflight=2)
    threading.Thread(target=lambda: engine.next_call().reply(SAMPLE)).start()
    return daemon, tailgate.Client(daemon.url)


@both_ways
def test_every_sample_comes_once(lab, take):
    engines, results = lab.engines(2), []
    client, wave = tailgate.Client(lab.daemon(engines).url), requests(40, samples=8)
    wave[0]["body"]["token_ids"] = numpy.array([1, 2, 3])
    take(client, iter(wave), results.append)
    assert sorted((r.index, r.sample) for r in results) == [(i, s) for i in range(40) for s in range(8)]
    assert {(r.replica, r.version, r.error) for r in results} == {(engine.url, "0", None) for engine in engines}
    assert all(result.body["choices"][0]["token_ids"] for result in results)


@both_ways
def test_a_failed_sample_is_a_result_and_a_bad_wave_is_an_error(lab, take):
    client, results = tailgate.Client(lab.daemon([lab.engine(faults="error:1")]).url), []
    take(client, requests(3), results.append)
    assert sorted((result.status, bool(result.error)) for result in results) == [(200, False)] * 2 + [(500, True)]
    with pytest.raises(tailgate.TailgateError, match=r"requests\[1\].*samples"):
        take(client, requests(1) + requests(1, samples=0), results.append)


def test_a_wave_that_is_too_large_says_so(lab):
    client = tailgate.Client(lab.daemon([lab.engine()], max_body="1KiB").url)
    with pytest.raises(tailgate.TailgateError, match="TAILGATE_MAX_BODY"):
        client.wave(VLLM_GENERATE, [{"body": {"token_ids": [1], "padding": "x" * 30_000_000}}])


@both_ways
def test_leaving_early_cancels_the_rest(lab, take):
    daemon, client = with_one_answer(lab)
    take(client, requests(6), lambda result: True)
    daemon.await_status(queued=0, in_flight=0)
    assert [record["finish_reason"] for record in daemon.traces(kind="request")].count("cancelled") == 5


@both_ways
def test_part_of_a_wave_never_passes_for_all_of_it(lab, take):
    daemon, client = with_one_answer(lab)
    with pytest.raises(tailgate.TailgateError, match="lost the daemon"):
        take(client, requests(6), lambda result: daemon.process.kill())


def test_a_wave_waits_longer_than_the_clients_timeout_and_another_thread_can_cancel_it(lab):
    daemon = lab.daemon([lab.engine(faults="stall")])
    wave = tailgate.Client(daemon.url, timeout=1).wave(VLLM_GENERATE, requests(3))
    threading.Timer(1.5, wave.cancel).start()
    assert list(wave) == []
    daemon.await_status(queued=0, in_flight=0)
    with pytest.raises(tailgate.TailgateError, match="only once"):
        list(wave)


def test_a_wave_that_is_never_read_is_cancelled_too(lab):
    daemon = lab.daemon([lab.engine(faults="stall")])
    client = tailgate.Client(daemon.url)
    with client.wave(VLLM_GENERATE, requests(3)):
        daemon.await_status(in_flight=3)
    daemon.await_status(queued=0, in_flight=0)

    async def abandon():
        wave = await client.wave_async(VLLM_GENERATE, requests(2))
        reading = asyncio.ensure_future(anext(aiter(wave)))
        await asyncio.to_thread(daemon.await_status, in_flight=2)
        reading.cancel()
        await asyncio.to_thread(daemon.await_status, queued=0, in_flight=0)

    asyncio.run(abandon())
