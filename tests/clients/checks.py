"""The trainers' own clients, unmodified, through generation and weight updates. tests/clients/run runs these."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from collective import Fabric, Rank0
from harness import wait_for
from stand_ins import MODEL, Engine, Nccl, install_vllm, save_tokenizer

PROMPTS = [[10 + row, 20, 30] for row in range(4)]
UPDATE_INFO = {"names": ["w"], "dtype_names": ["float32"], "shapes": [[2]]}


@pytest.fixture(scope="session", autouse=True)
def vllm(tmp_path_factory):
    install_vllm(tmp_path_factory.mktemp("vllm"))


class Fleet:
    """Three engines with seven GPUs, behind a daemon that cuts what it can."""

    def __init__(self, lab, prime=False, **settings):
        self.fabric = Nccl.fabric = Fabric(lab)
        self.engines = [Engine(lab, self.fabric, prime, tp=tp) for tp in (1, 2, 4)]
        self.daemon = lab.daemon(self.engines, **{"cut_every": 16, "policy": "fcfs"} | settings)
        self.url = self.daemon.url

    def expect(self, version, weights):
        """Since the last time, several engines have generated, and only with these weights."""
        used = [engine.generated for engine in self.engines if engine.generated]
        assert len(used) > 1 and {word for words in used for word in words} == {weights}
        assert self.daemon.status["version"] == version and self.daemon.states == ["ready"] * 3
        for words in used:
            words.clear()

    async def await_held(self, count):
        await asyncio.to_thread(self.daemon.await_status, admission="closed", queued=count)


def skyrl_client(fleet):
    from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient

    return RemoteInferenceClient(proxy_url=fleet.url, server_urls=[fleet.url], data_parallel_size=1, model_name=MODEL)


async def skyrl_generate(client):
    rows = [(row, repetition) for row in range(len(PROMPTS)) for repetition in range(3)]
    batch = {
        "prompt_token_ids": [PROMPTS[row] for row, _ in rows],
        "session_ids": [f"{row}_{repetition}" for row, repetition in rows],
        "sampling_params": {"max_tokens": 64, "logprobs": 0},
        "cache_salt": str(client.weight_version),
    }
    return await client.generate(batch)


def test_skyrl(lab, caplog):
    from skyrl.backends.skyrl_train.weight_sync.control_plane import SkyrlWeightSyncClient, nccl_init_payloads

    fleet = Fleet(lab)
    control = SkyrlWeightSyncClient([fleet.url], init_payload_fn=nccl_init_payloads)
    rank0 = Rank0(fleet.fabric, 8)

    def together(call, step, word=None):
        with ThreadPoolExecutor(1) as pool:
            meeting = pool.submit(fleet.fabric.meet, rank0.key, step, [0], rank0.world_size, word)
            call()
            meeting.result()

    def send(step):
        control.reset_prefix_cache()
        control.start_weight_update()
        together(lambda: control.update_weights(UPDATE_INFO), step, f"w{step}")
        control.finish_weight_update()

    async def train():
        async with skyrl_client(fleet) as client:
            assert await client.get_world_size() == (7, 7) and await client.tokenize(["ab"]) == [[97, 98]]
            info = {"master_address": "trainer", "master_port": 29500, "rank_offset": 1, "world_size": 8}
            together(lambda: control.init_weight_transfer_engine(info), "init")
            output = await skyrl_generate(client)
            assert [len(ids) for ids in output["response_ids"]] == [len(row) for row in output["response_logprobs"]]
            assert all(output["responses"]) and set(output["stop_reasons"]) <= {"stop", "length"}
            await client.finish_session("0_0")
            fleet.expect("0", "initial")

            await client.pause_generation()
            pending = asyncio.create_task(skyrl_generate(client))
            await fleet.await_held(12)
            send(1)
            await client.resume_generation()
            await pending
            fleet.expect("1", "w1")

            await client.sleep()
            assert await client.is_sleeping()
            await client.wake_up(tags=["weights"])
            send(2)
            await client.wake_up(tags=["kv_cache"])
            await skyrl_generate(client)
            fleet.expect("2", "w2")

            await client.load_lora_adapter("lora", "/adapter")
            assert [engine.adapters for engine in fleet.engines] == [{"lora": "/adapter"}] * 3

    asyncio.run(train())
    assert "finish_session" not in caplog.text
    assert {record["group"] for record in fleet.daemon.traces(kind="request")} == set("0123")


def test_skyrl_reads_our_aborts_and_retries_after_our_bound_on_queueing(lab):
    fleet = Fleet(lab, queue_timeout="200ms")

    async def train():
        async with skyrl_client(fleet) as client:
            await client.pause_generation()
            pending = asyncio.create_task(skyrl_generate(client))
            await asyncio.to_thread(wait_for, lambda: fleet.daemon.metric("tailgate_queue_timeouts_total") >= 12)
            await client.resume_generation()
            assert all((await pending)["response_ids"])

    async def abort():
        async with skyrl_client(patient) as client:
            await client.pause_generation()
            pending = asyncio.create_task(skyrl_generate(client))
            await patient.await_held(12)
            await client.pause("abort")
            output = await pending
            assert output["stop_reasons"] == ["abort"] * 12 and output["response_ids"] == [[]] * 12

    asyncio.run(train())
    patient = Fleet(lab, state_dir=lab.folder / "second")
    asyncio.run(abort())


def test_trl_server_mode(lab):
    import torch
    from trl.generation.vllm_client import VLLMClient

    fleet = Fleet(lab)
    client = VLLMClient(base_url=fleet.url)
    client.init_communicator("cuda")
    for step in range(1, 3):
        with client.weight_update():
            client.update_named_param("a", torch.full([2], float(step)))
            client.update_named_param("b", torch.full([2], 10.0))
        client.reset_prefix_cache()
        output = client.generate(PROMPTS, n=4, max_tokens=64)
        assert output["prompt_ids"] == PROMPTS and len(output["completion_ids"]) == 16
        assert [[ids[0] for ids in row] for row in output["logprob_token_ids"]] == output["completion_ids"]
        fleet.expect(str(step), f"{2 * step} 20")
    client.close_communicator()
    assert "did not flush" not in fleet.daemon.process.log


def trl_rollout_loop(fleet, folder, version):
    from datasets import Dataset
    from trl.trainer.async_grpo_config import AsyncGRPOConfig
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    config = AsyncGRPOConfig(
        str(folder), vllm_server_base_url=fleet.url, max_completion_length=64, bf16=False, report_to="none"
    )
    config.max_concurrent_rollouts = 16
    dataset, tokenizer = Dataset.from_dict({"prompt": ["a"]}), save_tokenizer(folder)
    return AsyncRolloutLoop(config, MODEL, dataset, [len], tokenizer, [256], None, version, *[None] * 5)


def test_trl_async(lab):
    import aiohttp
    import torch
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.weight_transfer import WeightTransferClient

    PartialState(cpu=True)
    fleet, version = Fleet(lab), multiprocessing.Value("i", 0)
    admin = AsyncVLLMClient(fleet.url)
    transfer, loop = WeightTransferClient(admin, UPDATE_INFO), trl_rollout_loop(fleet, lab.folder, version)
    transfer.init_weight_transfer()
    assert admin.get_max_model_len() > 64

    async def train():
        async with aiohttp.ClientSession() as loop.session:
            for step in range(1, 4):
                transfer.pause()
                version.value = step
                pending = asyncio.gather(*(loop.generate_one_turn(prompt) for prompt in PROMPTS * 3))
                await fleet.await_held(12)
                transfer.send_weights(iter([("w", torch.full([2], float(step)))]))
                transfer.resume()
                assert all(len(turn.output_ids) == len(turn.output_log_probs) > 0 for turn in await pending)
                fleet.expect(str(step), str(2 * step))

    asyncio.run(train())
    assert "did not flush" not in fleet.daemon.process.log

    fleet.engines[1].faults["/update_weights"] = "fail"
    transfer.pause()
    with pytest.raises(RuntimeError, match=fleet.url):
        transfer.send_weights(iter([("w", torch.zeros(2))]))
    with pytest.raises(Exception, match="half-loaded"):
        transfer.resume()
    assert fleet.daemon.states == ["fenced"] * 3


def test_verifiers_with_prime_rls_updates(lab, monkeypatch):
    """prime-rl's admin client is not on PyPI, so those calls are written out as they are in its source."""
    from verifiers.v1.clients.train import TrainClient
    from verifiers.v1.configs.client import TrainClientConfig
    from verifiers.v1.dialects import ChatDialect
    from verifiers.v1.types import SamplingConfig

    fleet = Fleet(lab, prime=True, token="secret")
    monkeypatch.setenv("TAILGATE_KEY", "secret")
    save_tokenizer(lab.folder / "tokenizer")
    config = TrainClientConfig(
        base_url=f"{fleet.url}/v1", api_key_var="TAILGATE_KEY", renderer_model_name=str(lab.folder / "tokenizer")
    )
    rank0, post = Rank0(fleet.fabric, 8), fleet.daemon.post
    init = {"host": "trainer", "port": 29500, "rank_offset": 0, "inference_world_size": 7, "timeout": 30}
    assert rank0.join(lambda: post("/init_broadcaster", init)).status == 200

    async def rollouts(client, step):
        sampling = SamplingConfig(max_tokens=64, cache_salt=str(step))
        bodies = [{"model": MODEL, "messages": [{"role": "user", "content": f"task {i // 3}"}]} for i in range(12)]
        asked = (client.get_response(ChatDialect(), body, sampling, f"{step}{i:x}") for i, body in enumerate(bodies))
        for response in await asyncio.gather(*asked):
            assert len(response.tokens.completion_ids) == len(response.tokens.completion_logprobs) > 0

    async def train():
        client = TrainClient(config)
        for step in (1, 2):
            assert post("/pause?mode=keep&clear_cache=false", None).status == 200
            pending = asyncio.create_task(rollouts(client, step))
            await asyncio.wait([pending, asyncio.create_task(fleet.await_held(12))], return_when="FIRST_COMPLETED")
            update = {"weight_dir": f"/broadcasts/step_{step}"}
            assert rank0.broadcast(f"w{step}", lambda update=update: post("/update_weights", update)).status == 200
            assert post("/resume", None).status == 200
            await pending
            fleet.expect(str(step), f"w{step}")
        await client.close()

    asyncio.run(train())
    assert len({record["group"] for record in fleet.daemon.traces(kind="request")}) == 4
    assert fleet.daemon.metric("tailgate_cuts_total") > 0
