import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("SKELBBC_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def shared():
    """Finds a file of real data or golden outputs, which the repository does not hold."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs {name} in ../shared, or in $SKELBBC_SHARED")
        return SHARED / name

    return find


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """Keeps the tests out of the user's own data folder."""
    home = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKELBBC_DATA", str(home))
        yield home
