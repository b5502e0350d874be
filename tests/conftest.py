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
        if hasattr(item, "callspec") and item.callspec.params.get("_hardware") == "simulated":
            cases[item.function].append(item)
    for each in cases.values():
        for item in each[1:-1]:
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
