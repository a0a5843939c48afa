"""Points the Python package at the build under test, and holds the fixtures that every tier shares."""

import signal

import pytest
from collective import Fabric
from harness import BUILD, Lab

from tailgate import _native

_native.folders[:] = [BUILD]

# A shell starts a background job with SIGINT ignored, which the programs that the tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def fabric(lab):
    return Fabric(lab)
