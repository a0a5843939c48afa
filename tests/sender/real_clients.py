"""Runs torch's, vLLM's and SGLang's own code against what the sender offers. Reads JSON, and prints JSON.

The engines' packages are installed without their dependencies. So only the modules under test are loaded, and their
imports from the rest of the engine are answered by mocks.
"""

import importlib
import json
import os
import sys
import threading
import types
from datetime import timedelta
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

MOCKED = """vllm.envs vllm.logger vllm.platforms vllm.utils.nccl vllm.utils.network_utils vllm.utils.system_utils
    sglang.srt.utils.common sglang.srt.utils.device""".split()  # noqa: SIM905


def load(name):
    parts = name.split(".")
    for package in [parts[:length] for length in range(1, len(parts))]:
        bare = sys.modules.setdefault(".".join(package), types.ModuleType(".".join(package)))
        bare.__path__ = [str(Path(os.environ["ENGINE_SOURCES"], *package))]
    return importlib.import_module(name)


def id_by_vllm(init):
    wrapper = load("vllm.distributed.device_communicators.pynccl_wrapper")
    group = load("vllm.distributed.utils").StatelessProcessGroup.create(
        init["master_address"], init["master_port"], init["rank_offset"], init["world_size"]
    )
    unique_id = group.broadcast_obj(wrapper.ncclUniqueId(), src=0)
    assert type(unique_id) is wrapper.ncclUniqueId
    return bytes(unique_id).hex()


def id_by_sglang(init):
    """torch makes no NCCL backend without a GPU. This one takes its place, and asks its store as that one does."""
    fetched = []

    def backend(store, *_):
        fetched.append(store.get("0"))
        return dist.ProcessGroupGloo(dist.HashStore(), 0, 1)

    dist.Backend.register_backend("for_cuda", backend, devices=["cuda"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    load("sglang.srt.utils.process_group").init_custom_process_group(
        backend="for_cuda",
        init_method=f"tcp://{init['master_address']}:{init['master_port']}",
        world_size=init["world_size"],
        rank=init["rank_offset"],
        group_name=init["group_name"],
    )
    return fetched[0].hex()


def exercise(address, port):
    """What each kind of request gives."""
    one, other = (dist.TCPStore(address, port, timeout=timedelta(seconds=20)) for _ in range(2))
    before = one.num_keys()
    one.set("a", "1"), one.append("a", "2"), one.multi_set(["b", "c"], ["", "x" * 5000])
    seen = [one.get("a"), one.add("a", -20), one.add("n", 5), one.multi_get(["a", "b", "c"]), one.num_keys() - before]
    seen += [one.compare_set(*case) for case in [("p", "", "1"), ("p", "1", "2"), ("p", "1", "3"), ("q", "1", "2")]]
    seen += [one.check(["a", "b"]), one.check(["a", "q"]), one.delete_key("b"), one.delete_key("b")]
    try:
        one.wait(["late"], timedelta(milliseconds=20))
    except dist.DistStoreError:
        seen.append("timed out")
    setter = threading.Timer(0.02, lambda: (other.set("late", "now"), other.barrier("gate", 2)))
    setter.start()
    seen += [one.get("late"), one.barrier("gate", 2), {"a", "late"} <= set(one.list_keys())]
    setter.join()
    return repr(seen)


def broadcast_sizes(bucket):
    """What each engine's own layout expects for a packed bucket: the broadcasts, and where each tensor begins."""
    names, dtypes, shapes = zip(*bucket, strict=True)
    specs = [(shape, getattr(torch, dtype)) for dtype, shape in zip(dtypes, shapes, strict=True)]
    chunks = list(load("vllm.distributed.weight_transfer.packed_tensor").chunks(specs, 2**40))
    flat = load("sglang.srt.weight_sync.tensor_bucket").FlattenedTensorBucket.empty(names, dtypes, shapes, "cpu")
    return {
        "vllm": [[chunk.nbytes for chunk in chunks], [piece.offset for chunk in chunks for piece in chunk.pieces]],
        "sglang": [[flat.get_flattened_tensor().numel()], [entry.start_idx for entry in flat.get_metadata()]],
    }


def answer(question):
    if "buckets" in question:
        return [broadcast_sizes(bucket) for bucket in question["buckets"]]
    vllm, sglang = question["vllm"], question["sglang"]
    reference = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return {
        "vllm": id_by_vllm(vllm),
        "sglang": id_by_sglang(sglang),
        "ours": exercise(vllm["master_address"], vllm["master_port"]),
        "torch's": exercise("127.0.0.1", reference.port),
    }


if __name__ == "__main__":
    sys.modules |= {name: MagicMock(torch_release=tuple(map(int, torch.__version__.split(".")[:2]))) for name in MOCKED}
    sys.modules.setdefault("vllm", types.ModuleType("vllm")).envs = sys.modules["vllm.envs"]
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)
