"""Runs the sender over real NCCL, checks every receiver's bytes, and prints its bandwidth beside torch's own broadcast.

It needs a build, a GPU and a Python with torch. It downloads nothing. With several GPUs, the sender has the first and a
receiver each of the others. With one, the ranks pose as separate hosts and talk over TCP, so the figures mean little.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build")).resolve()
sys.path.insert(0, str(ROOT / "python"))

from tailgate import Sender, _native, push  # noqa: E402

_native.folders[:] = [BUILD]

MIB, LAYERS, BUCKETS, PATIENCE = 1 << 20, 32, 8, 600
ON_ONE_GPU = {"NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}


def check(condition, what):
    print(f"{'ok    ' if condition else 'FAILED'} {what}", flush=True)
    if not condition:
        sys.exit(1)


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE) as reply:
        return json.load(reply)


def loaded(library):
    """The copy that torch uses, since all ranks need one release."""
    found = re.search(rf"/.*/{library}[^/\n]*\.so.*", Path("/proc/self/maps").read_text())
    return found[0] if found else sys.exit(f"this torch has no {library} of its own")


class Machine:
    def __init__(self, options):
        self.options, self.gpus = options, 0 if options.stand_ins else torch.cuda.device_count()
        if not self.gpus and not options.stand_ins:
            sys.exit("gpu-check: torch sees no GPU. --stand-ins tries this script without one.")
        self.receivers = range(1, self.gpus if self.gpus > 1 else 3)
        self.bucket_bytes = options.mebibytes * MIB // BUCKETS
        for name in [name for name in os.environ if name.startswith("TAILGATE_")]:
            del os.environ[name]
        for name, library in ("NCCL", "libnccl"), ("CUDA", "libcudart"):
            stand_in = BUILD / f"tests/sender/libstand_in_{name.lower()}.so"
            os.environ[f"TAILGATE_{name}_LIBRARY"] = loaded(library) if self.gpus else str(stand_in)
        os.environ.update(TAILGATE_UPDATE_TRANSPORT="broadcast", TAILGATE_BUCKET_SIZE=str(self.bucket_bytes))
        os.environ.update(NCCL_CUMEM_ENABLE="0", TORCH_DIST_USE_NCCL2="0")  # as SGLang sets them
        os.environ.update(self.environment(0))

    def environment(self, rank):
        return os.environ | (ON_ONE_GPU | {"NCCL_HOSTID": f"rank-{rank}"} if self.gpus == 1 else {})

    def device(self, rank):
        return rank if self.gpus > 1 else 0

    def start(self, stack, command, rank=0):
        process = subprocess.Popen(
            list(map(str, command)), env=self.environment(rank), stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process.stdout.readline().split()[-1]

    @contextlib.contextmanager
    def fleet(self, kind, **fault):
        """Gives the receivers' URLs, and points TAILGATE_URL at their daemon. The last receiver has the fault."""
        with contextlib.ExitStack() as stack:
            tailgate, urls = [BUILD / "tailgate"], []
            quiet = ["--listen", 0, "--log-level", "error"]
            for rank in self.receivers:
                behind = self.start(stack, [*tailgate, "engine", "--dialect", kind, *quiet]).removeprefix("http://")
                fields = {"kind": kind, "behind": behind, "device": self.device(rank)}
                fields |= {"with_torch": kind == "sglang" and self.gpus > 0} | (
                    fault if rank == self.receivers[-1] else {}
                )
                urls.append(
                    self.start(stack, [sys.executable, ROOT / "tests/sender/receiver.py", json.dumps(fields)], rank)
                )
            state = stack.enter_context(tempfile.TemporaryDirectory())
            command = [*tailgate, "serve", "--engines", ",".join(urls), "--state-dir", state, *quiet]
            os.environ["TAILGATE_URL"] = self.start(stack, command)
            deadline = time.monotonic() + PATIENCE
            while "detecting" in states() and time.monotonic() < deadline:
                time.sleep(0.05)
            yield urls

    def weights(self):
        shape = [self.options.mebibytes * MIB // LAYERS // 2]
        device = "cuda" if self.gpus else "cpu"
        return {f"layers.{n}.weight": torch.randn(shape, dtype=torch.bfloat16, device=device) for n in range(LAYERS)}


def states():
    return [replica["state"] for replica in get(os.environ["TAILGATE_URL"] + "/tailgate/v1/status")["replicas"]]


def verify(urls, weights, what):
    """Returns the slowest receiver's GB/s, from the end of its first bucket, in which a group may form."""
    expected = {
        name: hashlib.sha256(data.cpu().view(torch.uint8).numpy()).hexdigest() for name, data in weights.items()
    }
    received = [get(f"{url}/received") for url in urls]
    check(all(one["ranks"] == [expected] for one in received), what)
    timed = [one["times"] for one in received if one["times"]]
    return min((sum(size for *_, size in times[1:]) / (times[-1][1] - times[0][1]) / 1e9 for times in timed), default=0)


def check_kind(machine, kind, spool):
    speeds = {}
    with machine.fleet(kind) as urls:
        with Sender() as sender:
            sender.push(iter((weights := machine.weights()).items()), 1)
            verify(urls, weights, f"{kind}: an iterator of tensors")
            sender.push(weights := machine.weights(), 2)
            speeds[f"tailgate to {kind}, from tensors"] = verify(
                urls, weights, f"{kind}: a state dict, on the kept group"
            )
        push(weights := machine.weights(), 3, bucket_packing="off")
        verify(urls, weights, f"{kind}: one broadcast for each tensor")
        push(weights := machine.weights(), 4, update_transport="cpu_serialize", spool_dir=spool)
        verify(urls, weights, f"{kind}: as files")
        checkpoint = get(f"{urls[0]}/log")[-1].removeprefix("reload ")
        command = [BUILD / "tailgate", "push", checkpoint, "--log-level", "error", "--version"]
        subprocess.run([*command, "5"], stdout=subprocess.DEVNULL, timeout=PATIENCE, check=True)
        speeds[f"tailgate to {kind}, from a file"] = verify(urls, weights, f"{kind}: tailgate push")
    for fault in "die", "hang":
        with machine.fleet(kind, fault=fault, fault_at="bucket 2") as urls:
            timeout = f"--push-timeout={machine.options.timeout}"
            result = subprocess.run([*command, "1", timeout], capture_output=True, timeout=PATIENCE, check=False)
            fenced = result.returncode == 1 and b"at bucket 2" in result.stderr and "ready" not in states()
            check(fenced, f"{kind}: a receiver that is made to {fault} is fenced: {result.stderr.decode().strip()}")
    return speeds


def plain_rank(rank, environments, devices, size, meeting, speeds):
    """The same buckets, from the GPU's memory, with nothing in between."""
    os.environ.update(environments[rank])
    bucket = torch.empty(size, dtype=torch.uint8, device=devices[rank])
    if bucket.is_cuda:
        torch.cuda.set_device(bucket.device)
    dist.init_process_group("nccl" if bucket.is_cuda else "gloo", meeting, rank=rank, world_size=len(devices))
    ends = []
    for _ in range(BUCKETS):
        dist.broadcast(bucket, src=0)
        bucket[-1].item()
        ends.append(time.monotonic())
    speeds[rank] = size * (BUCKETS - 1) / (ends[-1] - ends[0]) / 1e9
    dist.destroy_process_group()


def plain_speed(machine, folder):
    ranks = [0, *machine.receivers]
    devices = [f"cuda:{machine.device(rank)}" if machine.gpus else "cpu" for rank in ranks]
    speeds = torch.zeros(len(ranks)).share_memory_()
    arguments = (
        [dict(machine.environment(rank)) for rank in ranks],
        devices,
        machine.bucket_bytes,
        f"file://{folder}/meet",
    )
    torch.multiprocessing.spawn(plain_rank, (*arguments, speeds), len(ranks))
    return speeds[1:].min().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=2048, help="the size of the weights")
    parser.add_argument("--timeout", default="30s", help="TAILGATE_PUSH_TIMEOUT, where a receiver is made to fail")
    parser.add_argument("--stand-ins", action="store_true", help="try this script with no GPU, after ./dev test")
    machine = Machine(parser.parse_args())
    where = f"{machine.gpus} x {torch.cuda.get_device_name()}" if machine.gpus else "NO GPU: stand-ins, and gloo"
    print(f"{where}; {len(machine.receivers)} receivers; {os.environ['TAILGATE_NCCL_LIBRARY']}")
    with tempfile.TemporaryDirectory() as folder:
        speeds = check_kind(machine, "vllm", folder) | check_kind(machine, "sglang", folder)
        speeds["torch.distributed.broadcast"] = plain = plain_speed(machine, folder)
    for name, speed in speeds.items():
        print(f"{name:<36}{speed:8.2f} GB/s {speed / plain:6.0%}")


if __name__ == "__main__":
    main()
