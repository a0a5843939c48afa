"""Points the Python package at the build under test."""

from harness import BUILD

from tailgate import _native

_native.folders[:] = [BUILD]
