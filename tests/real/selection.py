"""A pytest plugin that chooses the releases and the tests. Loaded with -p, it has its options before any is read."""

import pytest
from releases import QUICK_RELEASES, RELEASES, kind_of


def pytest_addoption(parser):
    parser.addoption("--releases", help=f"some of {','.join(RELEASES)} (default: all)")
    parser.addoption("--quick", action="store_true", help="the part that CI runs: two releases, and no thorough test")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: --quick leaves the test out")
    config.addinivalue_line("markers", "releases(*names): the test is only for these releases, or kinds of engine")


def selected_releases(config):
    if not (names := config.getoption("releases")):
        return QUICK_RELEASES if config.getoption("quick") else RELEASES
    if unknown := set(names.split(",")) - set(RELEASES):
        raise pytest.UsageError(f"--releases takes some of {','.join(RELEASES)}, and not {','.join(sorted(unknown))}")
    return names.split(",")


def pytest_generate_tests(metafunc):
    if "release" in metafunc.fixturenames:
        metafunc.parametrize("release", selected_releases(metafunc.config), indirect=True, scope="session")


def release_of(item):
    return item.callspec.params.get("release") if hasattr(item, "callspec") else None


def is_wanted(item):
    release, only = release_of(item), item.get_closest_marker("releases")
    if release and only and not {release, kind_of(release)} & set(only.args):
        return False
    return not (item.get_closest_marker("thorough") and item.config.getoption("quick"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
