"""The vLLM plugin in a worker that vLLM's own executor starts as a Ray actor."""

import json
import re
import subprocess
import sys

from local_ray import ray_environment
from releases import BASE
from tiny_checkpoint import write_checkpoint

SETTINGS = {"TAILGATE_PLUGIN": "replay", "TAILGATE_URL": "127.0.0.1:1", "TAILGATE_TOKEN": "secret"}

# Ray starts before the variables are set, so its workers cannot have inherited them.
ENGINE = """
import json, os, sys
import ray
from local_ray import start_ray

def look(worker=None):
    settings = {name: value for name, value in os.environ.items() if name.startswith("TAILGATE_")}
    arguments = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    installed = hasattr(getattr(arguments, "create_engine_config", None), "adds_forced_tokens")
    return {"settings": settings, "installed": installed, "in_actor": bool(ray.get_runtime_context().get_actor_id())}

with start_ray(num_gpus=1):
    os.environ.update(json.loads(sys.argv[2]))
    from vllm import LLM

    small = {"enforce_eager": True, "max_num_seqs": 2, "block_size": 32, "kv_cache_memory_bytes": 4 << 20}
    llm = LLM(sys.argv[1], distributed_executor_backend="ray", **small)
    print("seen", json.dumps([*llm.collective_rpc(look), ray.get(ray.remote(look).remote())]), flush=True)
    ray.shutdown()
"""


def test_the_settings_reach_vllms_ray_worker_and_no_other(tmp_path):
    environment = ray_environment(BASE, tmp_path) | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
        "VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0",  # The newer executor copies every variable, and needs no list.
    }
    del environment["VLLM_TARGET_DEVICE"]  # With it, vLLM looks for no platform plugin.
    with (tmp_path / "tailgate-0.dist-info" / "entry_points.txt").open("a") as entry_points:
        entry_points.write("\n[vllm.platform_plugins]\ncpu_under_ray = local_ray:platform_for_vllm\n")
    command = [sys.executable, "-c", ENGINE, write_checkpoint(tmp_path / "model", 1), json.dumps(SETTINGS)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    seen = re.search(r"^seen (.*)", done.stdout, re.MULTILINE)
    assert seen, done.stdout[-4000:] + done.stderr[-8000:]
    worker, other = json.loads(seen[1])
    assert worker == {"settings": SETTINGS, "installed": True, "in_actor": True}
    assert other["settings"] == {}
