import os
from collections import defaultdict

import pytest
from hypothesis import settings

from tests import ranks
from tests.device import library

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps seeds and ranks in environment variables."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run every test's ranks on the simulated device")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_simulated"):
        metafunc.parametrize("_hardware", ["host", "simulated"], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that the host runs too, the first and last case stand for all on the simulated device."""
    cases = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("exhaustive"):
            cases[item.function, item.callspec.params.get("_hardware")].append(item)
    for (_, hardware), each in cases.items():
        is_abridged = each[0].get_closest_marker("abridged")
        if hardware == "simulated":
            left = each[:-1] if is_abridged else each[1:-1]
        else:
            # Every second case would be all of one parameter's value.
            left = [item for at, item in enumerate(reversed(each)) if is_abridged and at.bit_count() % 2]
        for item in left:
            item.add_marker("exhaustive")


@pytest.fixture(autouse=True)
def _hardware(request):
    is_marked = request.node.get_closest_marker("simulated") or getattr(request, "param", None) == "simulated"
    if not is_marked and not request.config.getoption("--simulated"):
        yield
        return
    if ranks.DEVICE_TYPE != "cpu":
        pytest.skip("torch takes one kind of accelerator at a time, and this host has a real one.")
    if library.COMPILER is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The simulated device needs a C++ compiler.")
    with ranks.simulated():
        yield


def pytest_sessionfinish():
    ranks.stop_all()
