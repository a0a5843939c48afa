"""verl's own vLLM servers as Ray actors, and the calls that its trainers make to them."""

import asyncio

import ray
from omegaconf import OmegaConf
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.router import get_router_handle
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.lora.request import LoRARequest

PROMPT_LENGTH, RESPONSE_LENGTH, CONTEXT = 32, 48, 2048
CLIENT_CONFIG = OmegaConf.create({"actor_rollout_ref": {"rollout": {"name": "vllm"}}})


class Fleet:
    """The servers begin to start at once. verl's replicas would place them by GPU, so they are made here."""

    def __init__(self, checkpoint, count, model=None, **rollout):
        config = RolloutConfig(
            name="vllm",
            tensor_model_parallel_size=1,
            dtype="float32",
            load_format="auto",
            enforce_eager=True,
            enable_sleep_mode=False,
            prompt_length=PROMPT_LENGTH,
            response_length=RESPONSE_LENGTH,
            max_model_len=CONTEXT,
            max_num_seqs=4,
            max_num_batched_tokens=CONTEXT,
            logprobs_mode="raw_logprobs",
            engine_kwargs={"vllm": {"block_size": 32, "kv_cache_memory_bytes": 4 << 20}},
            **rollout,
        )
        model = HFModelConfig(path=str(checkpoint), override_config={"attn_implementation": "eager"}, **model or {})
        actor = ray.remote(vLLMHttpServer).options(num_cpus=0)
        self.actors = [actor.remote(config, model, RolloutMode.HYBRID, [], rank, 0, 1, 1, "") for rank in range(count)]
        self.call("launch_server")
        self.servers = {
            f"{host}:{port}": actor
            for (host, port), actor in zip(self.call("get_server_address"), self.actors, strict=True)
        }
        self.own_router = get_router_handle(self.servers)

    def call(self, method, *arguments, on=None, **options):
        return ray.get([getattr(actor, method).remote(*arguments, **options) for actor in on or self.actors])

    def update(self, checkpoint, global_steps, on=None):
        """In the order of verl's own update. The weights come from disk, where verl would send them by CUDA IPC."""
        self.call("sleep", on=on)
        self.call("wake_up", tags=["weights"], on=on)
        self.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(checkpoint)}, on=on)
        self.call("clear_kv_cache", on=on)
        self.call("set_global_steps", global_steps, on=on)
        self.call("wake_up", tags=["kv_cache"], on=on)

    def load_adapter(self, folder):
        """Under verl's name and number, which vLLM's own HTTP routes do not know."""
        adapter = LoRARequest(VLLM_LORA_NAME, VLLM_LORA_INT_ID, str(folder))

        def load(server):
            return asyncio.run_coroutine_threadsafe(server.engine.add_lora(adapter), server._server_task.get_loop())

        ray.get([actor.__ray_call__.remote(lambda server: load(server).result()) for actor in self.actors])

    def close(self):
        ray.get([actor.__ray_call__.remote(lambda server: server.engine.shutdown()) for actor in self.actors])
        for actor in self.actors:
            ray.kill(actor)


@ray.remote(num_cpus=0)
class AgentWorker:
    """verl's clients live in actors like this one, so a handle has to survive the way there."""

    async def generate(self, router, requests, client_class=LLMServerClient):
        client = client_class(CLIENT_CONFIG, router)
        calls = (client.generate(f"sample-{index}", **request) for index, request in enumerate(requests))
        return await asyncio.gather(*calls)


def load_router(servers, path, **settings):
    """Has verl load tailgate's router from a file."""
    OmegaConf.save({"router_class": "tailgate.verl.Router", **settings}, path)
    return get_router_handle(servers, router_config_path=str(path))
