"""A trainer's rank 0, which broadcasts to SGLang through torch.distributed and keeps its group between versions.

Usage: own_broadcast.py routes_and_gloo|package_and_nccl URL RANKS

Each line of input is a checkpoint's folder, whose name is the version. It prints "sent" once that has been synced.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import requests
import torch.distributed as dist
from harness import free_port
from ranks import sglang_style_group
from safetensors.torch import load_file

import tailgate


def checkpoints():
    for line in sys.stdin:
        folder = Path(line.strip())
        yield folder.name, load_file(folder / "model.safetensors")
        print("sent", file=answers, flush=True)


def broadcast(tensors, group):
    for tensor in tensors.values():
        dist.broadcast(tensor, src=0, group=group)


def routes_and_gloo(url, ranks):
    """This trainer takes the daemon for one large engine, and makes SGLang's own calls."""

    def post(route, may_lack=False, **body):
        reply = requests.post(url + route, json=body)
        if not (reply.ok or (may_lack and reply.status_code == 404)):
            print(route, reply.status_code, reply.text, file=sys.stderr, flush=True)
            os._exit(1)  # An exception would not end a collective in which the main thread waits.

    port, name = free_port(), "trainer"
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": ranks + 1}
    with ThreadPoolExecutor(1) as pool:
        engines = pool.submit(post, "/init_weights_update_group", **place, group_name=name, backend="gloo")
        group = sglang_style_group("gloo", "127.0.0.1", port, 0, ranks + 1, name)
        engines.result()
        for version, tensors in checkpoints():
            manifest = {
                "names": list(tensors),
                "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
                "shapes": [tensor.shape for tensor in tensors.values()],
            }
            post("/pause_generation")
            post("/begin_weight_update", may_lack=True)
            route = "/update_weights_from_distributed"
            engines = pool.submit(post, route, **manifest, group_name=name, weight_version=version)
            broadcast(tensors, group)
            engines.result()
            post("/end_weight_update", may_lack=True)
            post("/continue_generation")
    post("/destroy_weights_update_group", group_name=name)
    dist.destroy_process_group(group)


def package_and_nccl(url, ranks):
    """This trainer lets the daemon make the engines' calls."""
    client = tailgate.Client(url)
    for version, tensors in checkpoints():
        with client.broadcast(version, tensors, keep_groups=True) as sync:
            for group in sync.new_groups:
                joined = sglang_style_group("nccl", group.master_address, group.master_port, 0, ranks + 1, group.name)
                group.attach(joined, abort=partial(os._exit, 1), close=partial(dist.destroy_process_group, joined))
            for bucket in sync:
                for group in sync.groups:
                    broadcast(bucket, group.communicator)
    client.leave_groups()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # gloo reports its connections on standard output.
    way, url, ranks = sys.argv[1:]
    {"routes_and_gloo": routes_and_gloo, "package_and_nccl": package_and_nccl}[way](url, int(ranks))
