import os

import pytest
from hypothesis import settings

from tests import ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps seeds and ranks in environment variables."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def pytest_sessionfinish():
    ranks.stop_all()
