"""The conformance suite: what tailgate needs of an engine, and what a client then gets through tailgate.

The same tests run against simulated engines, from tests/e2e/test_conformance.py, and against each real release, from
tests/real/check_conformance.py. Each of those files imports everything here, and supplies two fixtures that give a
`Fleet`: `pair`, with two engines, and `ranked`, with one engine that has two data-parallel ranks and little memory.
"""

# ruff: noqa: E402, F403, I001
import pkgutil

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)))

from .routes import *
from .agents import *
from .cuts import *
from .resumptions import *
from .splits import *
from .aborts import *
from .pauses import *
from .sleep import *
from .adapters import *
from .syncs import *
from .ranks import *
from .fleet import fleet as fleet, route as route
