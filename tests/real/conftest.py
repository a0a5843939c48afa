"""The default tests collect nothing here, since no file is named test_*. tests/real/run names them."""

from dataclasses import dataclass
from pathlib import Path

import harness
import pytest
from harness import Lab, free_port
from servers import RELEASES, Vllm
from tiny_checkpoint import write_checkpoint


@dataclass
class Fleet:
    """`roomy` has memory for all its slots. `tight` has two ranks, which prefill in chunks and soon preempt."""

    release: str
    folder: Path
    port: int  # where the plugins look for the daemon
    roomy: Vllm
    tight: Vllm

    @property
    def engines(self):
        return [self.roomy, self.tight]

    def daemon(self, lab, engines=None, **settings):
        defaults = {"listen": self.port, "poll_interval": "300ms", "probe_timeout": "30s", "token": "secret"}
        return lab.daemon(engines or self.engines, **defaults | settings)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("checkpoint"), seed) for seed in (1, 2)]


@pytest.fixture(scope="session", params=RELEASES)
def fleet(request, tmp_path_factory, checkpoints):
    harness.PATIENCE = 300
    lab, port = Lab(tmp_path_factory.mktemp("engines")), free_port()
    plugin = {"plugin": "all", "url": f"127.0.0.1:{port}", "token": "secret"}
    tight = ["--data-parallel-size", 2, "--num-gpu-blocks-override", 10]
    tight += ["--max-model-len", 256, "--max-num-batched-tokens", 48]
    try:
        engines = [Vllm(lab, request.param, checkpoints[0], flags, **plugin) for flags in ([], tight)]
        for engine in engines:
            engine.await_start()
        yield Fleet(request.param, lab.folder, port, *engines)
    finally:
        lab.close()


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()
