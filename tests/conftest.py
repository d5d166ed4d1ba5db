import functools
import itertools
import lzma
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import settings

from skelbbc.motion import MotionDomain, Skeleton

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("SKELBBC_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    """No test depends on which ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """Finds a file of real data or golden outputs, which the repository does not hold."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs {name} in ../shared, or in $SKELBBC_SHARED")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    """The folder that one of the compressed samples unpacks to."""

    @functools.cache
    def unpack(name):
        path, folder = shared(f"data/{name}"), tmp_path_factory.mktemp("samples")
        if name.endswith(".tar.xz"):
            with tarfile.open(path) as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / member.name).write_bytes(archive.extractfile(member).read())
        else:
            (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
        return folder

    return unpack


@pytest.fixture
def own_home(tmp_path_factory, monkeypatch):
    """An empty data folder."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SKELBBC_DATA", str(home))
    return home


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """Keeps the tests out of the user's own data folder and cache."""
    home = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKELBBC_DATA", str(home))
        patch.setenv("SKELBBC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield home


@pytest.fixture
def domain():
    """A five-joint body whose unit is 1, with a child listed before its parent."""
    skeleton = Skeleton("five", ("a", "b", "c", "d", "e"), (1, -1, 1, 2, 1), center=1, trunk=(1, 2))
    return MotionDomain(skeleton, body_height=6.0)


@pytest.fixture
def clips():
    """The second person is absent from some clips, and leaves midway in the others."""
    torch.manual_seed(0)
    clips = torch.randn(24, 2, 6, 5, 3)
    clips[:12, 1] = 0
    clips[12:, 1, 4:] = 0
    return clips


@pytest.fixture(scope="session")
def write_mat():
    """Writes a synthetic clip in UTD-MHAD's layout, whose action decides which joint swings."""

    def write(folder, action=1, subject=1, trial=1, frames=12, edit=lambda joints: joints):
        random = np.random.default_rng([action, subject, trial])
        joints = np.zeros((20, 3, frames)) + np.array([-0.3, 0, 3])[:, None] + random.normal(0, 0.01, (20, 3, frames))
        joints[:, 1] += np.linspace(0.7, -0.9, 20)[:, None]
        joints[4 * action % 20, 0] += 0.4 * np.sin(np.linspace(0, 6, frames))
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"a{action}_s{subject}_t{trial}_skeleton.mat"
        scipy.io.savemat(path, {"d_skel": edit(joints)}, do_compression=True)
        return path

    return write


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory, write_mat):
    """Three actions by three subjects, two of them training subjects, four times each."""
    folder = tmp_path_factory.mktemp("clips")
    for key in itertools.product((1, 2, 3), (1, 2, 3), (1, 2, 3, 4)):
        write_mat(folder, *key)
    return folder
