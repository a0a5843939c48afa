"""Real engines that take weights over the stand-in NCCL.

It is a pytest plugin, so that several files share one pair. They import it before pytest does: PYTEST_DONT_REWRITE.
"""

import itertools
import json

import pytest
import torch
from harness import Lab
from pushing import STAND_INS, require
from releases import kind_of
from safetensors.torch import save_file
from servers import ADMIN_KEY, RealEngine
from tiny_checkpoint import weights, write_checkpoint

NCCL = str(STAND_INS["nccl_library"])
NCCL_ON_THE_CPU = {"VLLM_NCCL_SO_PATH": NCCL, "STAND_IN_NCCL": NCCL, "STAND_IN_HOST_IS_GPU": "1"}
# Left to themselves, engines compute in 16 bits, which moves this model's logprobs by 0.3 and more.
FLOAT32 = ["--dtype", "float32"]
VLLM_FLAGS = ["--weight-transfer-config", json.dumps({"backend": "nccl"})]
VLLM_FLAGS += ["--worker-extension-cls", "vllm_without_cuda.Worker"]
VLLM_FLAGS += ["--logprobs-mode", "processed_logprobs", "--max-logprobs", -1]  # TRL asks for these two.

unused_seeds = itertools.count(100)


def declare_torch_backend(folder):
    """With `folder` on its path, a process gets the stand-in backend as it imports torch."""
    (info := folder / "nccl_stand_in-0.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nccl_stand_in\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nnccl_stand_in = torch_nccl_stand_in:register\n")


def start_receiver(lab, release, model):
    require(STAND_INS["nccl_library"].exists(), "the stand-in NCCL, which needs the CUDA and NCCL headers to build,")
    if kind_of(release) == "vllm":
        return RealEngine(lab, release, model, FLOAT32 + VLLM_FLAGS, NCCL_ON_THE_CPU)
    declare_torch_backend(lab.folder)
    return RealEngine(lab, release, model, FLOAT32, NCCL_ON_THE_CPU)


def daemon_for(lab, engines, **settings):
    return lab.daemon(engines, engine_token=ADMIN_KEY, poll_interval="300ms", probe_timeout="60s", **settings)


def new_checkpoint(parent, dtype=torch.float32):
    """A folder, named by its seed, in which every tensor differs from all that an engine has held, the norms too."""
    seed = next(unused_seeds)
    folder, tensors = write_checkpoint(parent / str(seed), seed), weights(seed)
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5, generator=generator)
    save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def receivers(release, checkpoints, tmp_path_factory):
    """Two engines, which hold whatever weights and label the last test left."""
    lab = Lab(tmp_path_factory.mktemp("receivers"))
    try:
        engines = [start_receiver(lab, release, checkpoints[0]) for _ in range(2)]
        yield [engine.await_start() for engine in engines]
    finally:
        lab.close()
