"""The sender against the real torch, safetensors, NCCL and CUDA runtime, and against the engines' own source."""

import ctypes
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, ROOT, TAILGATE, free_port, run, wait_for
from pushing import STAND_INS, Receiver, environment, hashes, model, require, save

from tailgate import push

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2""".split()  # noqa: SIM905


def test_the_engines_own_code_fetches_the_id_and_expects_our_buckets(lab):
    require(os.environ.get("ENGINE_SOURCES"), "ENGINE_SOURCES, a folder with vLLM's and SGLang's packages,")
    clients = lab.spawn([sys.executable, ROOT / "tests/sender/real_clients.py"], stdin=subprocess.PIPE)
    lab.cleanups.append(clients.popen.stdin.close)

    def ask(question):
        clients.popen.stdin.write(json.dumps(question).encode() + b"\n")
        clients.popen.stdin.flush()
        return json.loads(clients.first_line())

    waiting = {"fault": "wait", "fault_at": "join"}
    engines = {"vllm": Receiver(lab, "vllm", release="0.29.0", **waiting)}
    engines["sglang"] = Receiver(lab, "sglang", eager=True, **waiting)
    daemon = lab.daemon(engines.values())
    command = [TAILGATE, "push", save(lab.folder / "a", model()), "--version", 1]
    pusher = lab.spawn(command, environment(daemon, bucket_packing="on"))
    wait_for(lambda: all("wait" in engine.log for engine in engines.values()))
    seen = ask({kind: engine.get("/init").json for kind, engine in engines.items()})
    assert seen["ours"] == seen["torch's"] and "timed out" in seen["ours"]
    for kind, engine in engines.items():
        assert seen[kind] == engine.get("/id").json, "it is the id with which the group then forms"
        engine.get("/go")
    assert pusher.wait() == 0 and all(engine.holds(hashes(model())) for engine in engines.values())

    buckets = [bucket["tensors"] for bucket in engines["vllm"].received["buckets"]]
    for bucket, expected in zip(buckets, ask({"buckets": buckets}), strict=True):
        sizes = [len(model()[name][2]) for name, _, _ in bucket]
        concatenation = [[sum(sizes)], [sum(sizes[:index]) for index in range(len(sizes))]]
        assert expected == {"vllm": concatenation, "sglang": concatenation}


def raw(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else b""


def test_every_dtype_passes_between_the_safetensors_package_and_us(lab):
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {}
    for name in DTYPES:
        dtype = getattr(torch, name)
        for shape in [3, 5], [0, 2], [] if name != "float4_e2m1fn_x2" else [1]:
            data = torch.randint(
                2 if name == "bool" else 256, [torch.Size(shape).numel() * dtype.itemsize], dtype=torch.uint8
            )
            tensors[f'{name} "é\n{shape}'] = (
                data.view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)
            )
    save_file(tensors, lab.folder / "theirs.safetensors", metadata={"format": "pt"})
    described = {
        name: [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)] for name, tensor in tensors.items()
    }
    engine = Receiver(lab, "vllm")
    daemon = lab.daemon([engine])
    environment(daemon)

    for version, weights in enumerate([lab.folder / "theirs.safetensors", tensors], 1):
        push(weights, f"nccl-{version}", url=daemon.url, update_transport="broadcast", **STAND_INS)
        assert engine.holds({name: hashlib.sha256(raw(tensor)).hexdigest() for name, tensor in tensors.items()})
        assert {name: rest for bucket in engine.received["buckets"] for name, *rest in bucket["tensors"]} == described

        push(weights, version, url=daemon.url, spool_dir=lab.folder / "spool", shared_paths="none")
        ours = Path(engine.log[-1].removeprefix("reload "))
        places = json.loads((ours / "model.safetensors.index.json").read_text())["weight_map"]
        shards = {file: load_file(ours / file) for file in set(places.values())}
        assert places.keys() == tensors.keys()
        for name, tensor in tensors.items():
            read = shards[places[name]][name]
            assert (read.dtype, read.shape, raw(read)) == (tensor.dtype, tensor.shape, raw(tensor))


class Report(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in ("nccl", "runtime", "driver", "gpus")),
        ("problem", ctypes.c_char * 1024),
    )


@pytest.mark.parametrize("whose", ["the system's", "torch's"])
def test_the_real_libraries_load_with_every_symbol(tmp_path, whose):
    require(STAND_INS["nccl_library"].exists(), "a build with the CUDA and NCCL headers")
    paths = {"nccl_library": None, "cuda_library": None}
    if whose == "torch's":
        wheels = Path(
            next(iter(require(importlib.util.find_spec("nvidia"), "torch's NCCL").submodule_search_locations))
        )
        paths = {
            "nccl_library": next(wheels.rglob("libnccl.so.*")),
            "cuda_library": next(wheels.rglob("libcudart.so.*")),
        }
    report = Report(ctypes.sizeof(Report))
    probe = ctypes.CDLL(BUILD / "libtailgate_sender.so").tailgate_gpu_probe
    status = probe(*(path and bytes(path) for path in paths.values()), ctypes.byref(report))
    assert report.nccl >= 21800 and report.runtime >= 12000 and status == (report.gpus == 0), report.problem
    if not report.gpus:
        settings = {name: path for name, path in paths.items() if path} | {"url": f"127.0.0.1:{free_port()}"}
        result = run("push", save(tmp_path / "a", model()), "--version", 1, update_transport="broadcast", **settings)
        assert result.returncode == 1 and f"cannot broadcast: {report.problem.decode()}" in result.stderr
        assert "GPU" in report.problem.decode()
