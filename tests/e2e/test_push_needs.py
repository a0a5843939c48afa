"""The sender meets what the engines need of it, or says so before any of them pauses."""

import subprocess

import pytest
from collective import Fabric
from harness import PATIENCE, TAILGATE
from pushing import SENDER_TOOLS, Receiver, environment, fill, hashes, model, save
from scripted import EagerSglang
from test_push_nccl import push

pytestmark = pytest.mark.threads

PINNED = {"enable_deterministic_inference": True, "enable_symm_mem": True}
MATCHING = {"NCCL_CUMEM_ENABLE": "1", "NCCL_MIN_NCHANNELS": "8", "NCCL_MAX_NCHANNELS": "8"}


def test_an_sglang_that_answers_before_it_has_the_bytes_is_not_committed(lab):
    engine = EagerSglang(lab, Fabric(lab))
    daemon = lab.daemon([engine])
    result = push(daemon, save(lab.folder / "a", model()), push_timeout="1s")
    assert result.outcome == "failed_needs_restart" and daemon.status["version"] == "0"
    assert "/update_weights_from_distributed" in engine.calls and "/end_weight_update" not in engine.calls


@pytest.mark.parametrize(
    ("inside_a_trainer", "variables", "missing"),
    [
        (False, {}, None),
        (False, {"NCCL_CUMEM_ENABLE": "0"}, "NCCL_CUMEM_ENABLE=1"),
        (False, {"NCCL_MAX_NCHANNELS": "4"}, "NCCL_MAX_NCHANNELS=8"),
        (False, {"NCCL_MAX_NCHANNELS": "4", "SGLANG_DETERMINISTIC_NCCL_NCHANNELS": "4"}, None),
        (True, {"NCCL_CUMEM_ENABLE": "1"}, "NCCL_MIN_NCHANNELS=8"),
        (True, MATCHING, None),
    ],
)
def test_nccl_is_set_as_sglangs_flags_set_it_or_the_push_is_refused(lab, inside_a_trainer, variables, missing):
    engine = EagerSglang(lab, Fabric(lab), 2, info=PINNED)
    engine.refusals["/init_weights_update_group"] = 403
    daemon, path = lab.daemon([engine]), save(lab.folder / "a", model())
    command = [TAILGATE, "push", path, "--version", "1"]
    if inside_a_trainer:
        command = [SENDER_TOOLS / "push_tensors", path, "1", "host"]
    result = subprocess.run(
        command, env=environment(daemon) | variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert ("/init_weights_update_group" in engine.calls) == (not missing)
    assert not missing or missing in result.stderr


def test_a_dtype_that_vllm_takes_only_packed_is_packed_even_among_scalars(lab):
    engine = Receiver(lab, "vllm")
    daemon = lab.daemon([engine])
    tensors = fill({f"l.{n}.scale": ("F32", []) for n in range(8)} | {"mask": ("BOOL", [3]), "w": ("F8_E5M2", [32])})
    path = save(lab.folder / "a", tensors)
    refused = push(daemon, path, bucket_packing="off")
    assert refused.outcome == "aborted" and "TAILGATE_BUCKET_PACKING=on" in refused.stderr and "pause" not in engine.log
    assert push(daemon, path).returncode == 0 and engine.holds(hashes(tensors))
    assert all(bucket["packed"] for bucket in engine.received["buckets"])
