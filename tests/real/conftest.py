"""The default tests collect nothing here, since no file is named test_*. tests/real/run names them."""

import harness
import pytest
from releases import install
from tiny_checkpoint import write_checkpoint


@pytest.fixture(scope="session")
def release(request):
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        install(request.param)
    return request.param


@pytest.fixture(scope="session", autouse=True)
def patience():
    """A real engine on a busy CPU can take minutes over what the simulated one does at once."""
    harness.PATIENCE = 300


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("checkpoint"), seed) for seed in (1, 2)]
