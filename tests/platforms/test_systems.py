"""Other systems, versions of Python and libraries. Their differences are imitated, so that these tests run anywhere."""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers.motion_files import ID, actor, write, write_ntu
from PIL import ImageFont

from skelbbc.core.errors import DataError
from skelbbc.core.settings import values_of
from skelbbc.datasets import DataOptions, prepare
from skelbbc.datasets.catalog import ntu
from skelbbc.datasets.files import scan
from skelbbc.datasets.store import builder, reader, workers
from skelbbc.runs.attack_spec import build_attack
from skelbbc.viz.drawing import text

ATTACK = """
from typing import TYPE_CHECKING
from skelbbc.attacks import PGD

if TYPE_CHECKING:
    from elsewhere import Rate, Schedule

class Mine(PGD):
    schedule: Schedule | None = None
    rate: Rate = 0.5
    rounds: int = 2
"""


def test_an_attack_whose_annotations_do_not_resolve_keeps_its_settings(tmp_path, domain):
    future = "from __future__ import annotations" * (sys.version_info < (3, 14))  # from then on it is not needed
    file = write(tmp_path / "mine.py", future + ATTACK)

    values = values_of(build_attack(f"{file}:Mine", domain, "default", {"rate": "0.25", "rounds": "3"}))

    assert (values["rate"], values["rounds"], "schedule" in values) == (0.25, 3, False)


def test_only_one_module_reads_signatures_as_python_3_14_would_raise_elsewhere():
    root = Path(__file__).resolve().parents[2]
    files = [file for top in ("skelbbc", "attacks", "classifiers") for file in (root / top).rglob("*.py")]
    calls = "inspect.signature(", "get_annotations(", "get_type_hints("
    assert [file.name for file in files if any(map(file.read_text("utf-8").count, calls))] == ["annotations.py"]


def test_the_font_is_named_by_text_as_pillow_10_1_needs(monkeypatch):
    monkeypatch.setattr(ImageFont, "truetype", lambda file, size: file)
    assert isinstance(text.font.__wrapped__(12, False), str)


@pytest.mark.slow
def test_workers_prepare_ntu_where_processes_cannot_fork(tmp_path, monkeypatch):
    for subject in range(1, 9):
        write_ntu(tmp_path / "raw", (ID, 0, actor(12, subject)), subject=subject)
    plan = replace(ntu.plan("ntu60", tmp_path, scan([tmp_path / "raw"], tmp_path / "no"), DataOptions()), per_shard=1)
    expected = builder.build(plan, tmp_path / "alone.h5", "key", workers=1)
    monkeypatch.setattr(workers, "CAN_FORK", False)
    monkeypatch.setattr(builder, "cores", lambda: 2)

    def read(job):
        (tmp_path / f"{os.getpid()}.process").touch()
        return plan.read(job)

    found = builder.build(replace(plan, read=read), tmp_path / "together.h5", "key")

    assert (found.fingerprint, len(found)) == (expected.fingerprint, 8)
    assert os.getpid() not in (readers := [int(file.stem) for file in tmp_path.glob("*.process")])
    assert readers


def test_a_store_in_use_can_be_prepared_anew_where_open_files_are_locked(clip_folder, own_home, monkeypatch):
    def as_on_windows(source, target):
        columns = h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_DATASET)
        opened = {Path(os.fsdecode(h5py.h5f.get_name(column))) for column in columns}
        if opened & {Path(source), Path(target)}:
            raise PermissionError(13, "Access is denied")
        return move(source, target)

    move, rows = Path.replace, np.arange(2)
    monkeypatch.setattr(Path, "replace", as_on_windows)
    held = prepare("held", clip_folder, DataOptions(frames=4))
    held.read(rows)
    with pytest.raises(PermissionError):
        prepare("held", clip_folder, DataOptions(frames=6))

    monkeypatch.setattr(reader, "OPEN_FILES_ARE_LOCKED", True)
    assert held.read(rows).shape[2] == 4
    assert prepare("held", clip_folder, DataOptions(frames=6)).shape[1] == 6
    with pytest.raises(DataError, match="prepared anew while it was in use"):
        held.read(rows)


def test_bootstrap_says_that_an_intel_mac_has_no_torch(monkeypatch):
    main = runpy.run_path(Path(__file__).resolve().parents[2] / "bootstrap.py")["main"]
    monkeypatch.setitem(main.__globals__, "install", lambda *_: pytest.fail("it went on to install"))
    monkeypatch.setattr(sys, "argv", ["bootstrap.py", "install"])
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match="Intel Macs"):
        main()
