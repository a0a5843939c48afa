"""Weights reach real engines by broadcast: from `tailgate push`, and from a trainer's own rank 0."""

import subprocess
import sys

import harness
import pytest
import torch
from harness import ROOT, TAILGATE
from logprob_gaps import CLEARLY_APART, TOLERANCE, draw, gap
from pushing import environment
from receivers import NCCL_ON_THE_CPU, daemon_for, declare_torch_backend, new_checkpoint
from servers import environment_of

pytest_plugins = ["receivers"]

PROMPT = list(range(30, 70))  # It is longer than a block, so that a stale prefix cache would show.


def assert_serves(daemon, engines, checkpoint, earlier):
    assert daemon.status["version"] == checkpoint.name and set(daemon.states) == {"ready"}
    for server, kind in [(engine, engine.kind) for engine in engines] + [(daemon, engines[0].kind)]:
        sample = draw(server, kind, PROMPT, 12)
        right, stale = gap(checkpoint, sample), gap(earlier, sample)
        print(f"version {checkpoint.name} at {server.url}: gap {right:.5f}, and {stale:.2f} to the earlier weights")
        assert len(sample.tokens) == 12 and right < TOLERANCE and stale > CLEARLY_APART


def assert_two_versions_arrive(lab, daemon, engines, earlier, send):
    """The second is in bfloat16, so that a tensor's count of elements and its count of bytes relate in two ways."""
    for dtype in (torch.float32, torch.bfloat16):
        send(checkpoint := new_checkpoint(lab.folder, dtype))
        assert_serves(daemon, engines, checkpoint, earlier)
        earlier = checkpoint


def assert_pushes_arrive(lab, engines, earlier, **settings):
    """Buckets are of 64 KiB, which is less than a layer and less than the embedding."""
    daemon = daemon_for(lab, engines)

    def push(checkpoint):
        command, variables = (
            [TAILGATE, "push", checkpoint, "--version", checkpoint.name],
            environment(daemon, **settings),
        )
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=harness.PATIENCE)
        assert result.returncode == 0, result.stdout + result.stderr

    assert_two_versions_arrive(lab, daemon, engines, earlier, push)
    assert [sync["method"] for sync in daemon.traces(kind="sync")] == ["nccl", "nccl"]


@pytest.mark.parametrize("packing", ["on", "off"])
def test_two_pushes_in_a_row_reach_both_engines(lab, receivers, checkpoints, packing):
    assert_pushes_arrive(lab, receivers, checkpoints[0], bucket_packing=packing)


@pytest.mark.releases("sglang")
@pytest.mark.parametrize("way", ["routes_and_gloo", "package_and_nccl"])
def test_a_trainers_own_broadcast_reaches_both_engines(lab, release, receivers, checkpoints, way):
    daemon = daemon_for(lab, receivers)
    declare_torch_backend(lab.folder)
    command = [sys.executable, ROOT / "tests/sender/own_broadcast.py", way, daemon.url, len(receivers)]
    trainer = lab.spawn(command, environment_of(release, lab.folder) | NCCL_ON_THE_CPU, stdin=subprocess.PIPE)

    def broadcast(checkpoint):
        trainer.popen.stdin.write(bytes(checkpoint) + b"\n")
        trainer.popen.stdin.flush()
        assert trainer.first_line() == "sent"

    with trainer.popen.stdin:
        assert_two_versions_arrive(lab, daemon, receivers, checkpoints[0], broadcast)
    assert trainer.wait() == 0, trainer.log
