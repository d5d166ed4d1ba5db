"""Adversarial examples are written by hand, against a model whose boundary is known."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.motion_files import ID, actor, keypoints, ntu_name, opened, recorded, wide_table, write, write_ntu
from numpy.testing import assert_allclose, assert_array_equal

from skelbbc import runs
from skelbbc.attacks import AttackResult, ResultFolder
from skelbbc.datasets import DataOptions, prepare
from skelbbc.datasets.exporters.clip_folder import ClipFolder
from skelbbc.datasets.exporters.source_recordings import Restorer
from skelbbc.datasets.inference import Preparation, preparation_of
from skelbbc.motion import NTU

HEAD, CENTRE = 3, 20
MODEL = """
import torch

class Lean(torch.nn.Module):
    def forward(self, clips):
        lean = clips[:, 0, -1, 3, 2] + clips[:, 0, 0, 20, 2]
        return torch.stack([0 * lean + 0.1, lean, -lean], 1)
"""
# The label, the target, and how far the head moves at the end and the centre at the start. The boundary is at 0.1.
CASES = {
    "safe": ("=still", -1, 0.3, 0),
    "shifted": ("=still", -1, 0.3, 0.3),  # centring cancels the head's move
    "lost": ("=still", 1, 0, 0.3),  # centring turns it into a lean backwards, which is not the target
    "vanishes": ("=still", -1, 0.05, 0.1),
    "failed": ("=still", -1, 0.01, 0),
    "wrong": ("back", -1, 0, 0),
}
CODE = "--allow-code"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store_attack(run, name, ids, adversarial, **columns):
    folder = ResultFolder(run.model("victim").attacks_folder / f"{name}-0")
    for rows in np.array_split(np.arange(len(ids)), 2):
        fields = dict.fromkeys(AttackResult.tensor_fields(), torch.zeros(len(ids))) | columns
        fields = {key: values[rows] for key, values in (fields | {"adversarial": adversarial}).items()}
        folder.add(AttackResult(ids=ids[rows], sizes={"mean": torch.zeros(len(rows))}, **fields))
    folder.finish({"attack": {"name": name}})


@pytest.fixture(scope="module")
def attacked(tmp_path_factory):
    """The run, and each case's clean and adversarial clip. Its files are in centimetres, and its clips so short that
    at their frame rate 12 frames would be cut into windows."""
    folder, rows = tmp_path_factory.mktemp("attacked"), ["file,label,split"]
    training = [(f"train{n}", label, "train") for n, label in enumerate(["=still", "ahead", "back"] * 2)]
    for seed, (name, label, split) in enumerate(training + [(name, c[0], "test") for name, c in CASES.items()]):
        write(folder / f"raw/{name}.csv", wide_table(100 * actor(6, seed), NTU.joints))
        rows.append(f"{name}.csv,{label},{split}")
    write(folder / "raw/manifest.csv", "\n".join(rows))
    code = f"{write(folder / 'lean.py', MODEL)}:Lean"
    options = DataOptions(units="cm", fps=25, frames=12)
    runs.train(
        folder / "raw", classifier=code, pretrained=True, defense="none", run=folder / "run", data_options=options
    )
    run = runs.Run(folder / "run", allow_code=True)
    store, ids = run.data(), np.array(list(CASES))
    assert store.description.classes == ["=still", "ahead", "back"]
    batch = store.batch([store.ids.tolist().index(name) for name in ids])
    _, targets, head, centre = zip(*CASES.values(), strict=True)
    adversarial = batch.inputs.clone()
    adversarial[:, 0, -1, HEAD, 2] += torch.tensor(head)
    adversarial[:, 0, 0, CENTRE, 2] += torch.tensor(centre)
    known = {"labels": batch.labels, "targets": torch.tensor(targets), "clean_prediction": torch.zeros(6).long()}
    store_attack(
        run, "idle", ids, batch.inputs, success=torch.zeros(6).bool(), prediction=torch.zeros(6).long(), **known
    )
    prediction = torch.tensor([1, 1, 1, 1, 0, 0])
    store_attack(run, "lean", ids, adversarial, success=prediction != batch.labels, prediction=prediction, **known)
    return run.path, dict(zip(CASES, zip(batch.inputs, adversarial, strict=True), strict=True))


@pytest.mark.parametrize("format", ["bvh", "skeleton", "csv"])
def test_the_export_counts_what_predict_finds(attacked, format):
    run = "--run", attacked[0], CODE
    done = document("export", "--format", format, "--out", "out", *run)
    found = document("predict", *sorted(Path("out").glob(f"[!m]*.{format}")), *run)["predictions"]

    expected = {"lost": "back", "safe": "ahead", "shifted": "ahead", "vanishes": "=still"}
    assert {Path(one["file"]).stem: one["label"] for one in found} == expected
    assert not any(one["timeline"] for one in found)
    assert {clip["id"]: clip["read_back"] for clip in done["adversaries"]} == expected
    assert (done["still_fool"], done["no_longer_fool"], done["no_longer_fool_ids"]) == (2, 2, ["lost", "vanishes"])
    assert [clip["id"] for clip in done["adversaries"] if clip["anchored"]] == ["shifted"]


def test_files_hold_the_examples_in_the_recordings_own_space(attacked):
    text = call("export", "--format", "csv", "--out", "out", "--as-stored", "--run", attacked[0], CODE).stdout

    assert "1 of 4 adversarial examples still fool victim, and 3 no longer do" in text
    assert "shifted" in text
    table = np.loadtxt("out/shifted.csv", delimiter=",", skiprows=1)[:, 3:].reshape(12, 25, 3)
    expected = 100 * actor(6, seed=7)[[0, -1]]
    expected[0, CENTRE, 2] += 30
    expected[1, HEAD, 2] += 30
    assert_allclose(table[[0, -1]], expected, atol=1e-4)
    manifest = list(csv.DictReader(Path("out/manifest.csv").read_text().splitlines()))
    assert {row["label"] for row in manifest} == {"'=still"}
    assert [row["id"] for row in manifest if row["fools"] == "True"] == ["safe"]


def test_npz_is_lossless_and_never_overwritten(attacked):
    run, clips = ("--run", attacked[0], CODE), attacked[1]
    done, arrays = document("export", "--out", "a.npz", "--all", *run), np.load("a.npz")

    assert (done["clips"], done["fooled"], done["still_fool"]) == (6, 5, 5)
    assert_array_equal(arrays["clean"], np.stack([clips[name][0] for name in arrays["ids"]]))
    assert_array_equal(arrays["adversarial"], np.stack([clips[name][1] for name in arrays["ids"]]))
    assert set(arrays["ids"][arrays["classes"][arrays["predictions"]] == "=still"]) == {"failed", "wrong"}
    assert tuple(arrays["joints"]) == NTU.joints
    assert "exists already" in call("export", "--out", "a.npz", *run, status=1).stderr
    first, second = (document("export", "--format", "npz", "--limit", 3, *run)["out"] for _ in range(2))
    assert first != second
    assert attacked[0] in Path(first).parents
    assert len(np.load(first)["adversarial"]) == 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--format", "bvh", "--attack", "idle", CODE), 1, "fooled no clip"),
        (("--format", "bvh", "--attack", "leen", CODE), 2, "Did you mean 'lean'"),
        (("--format", "bvh", "--out", "one.bvh", CODE), 2, "must be a folder"),
        (("--format", "bvh", "--out", "out"), 2, CODE),
        (("--format", "bhv"), 2, "Did you mean 'bvh'"),
        (("--limit", 2), 2, "--limit is for adversarial examples"),
    ],
)
def test_a_bad_request_writes_nothing(attacked, arguments, status, message):
    assert message in call("export", "--run", attacked[0], *arguments, status=status).stderr
    assert not list(Path().iterdir())


def ntu_store(**options):
    """The second clip has a partner who comes late and leaves early."""
    write_ntu(Path("raw"), (ID, 0, actor(20)))
    write_ntu(Path("raw"), (ID, 0, actor(24)), (ID + 1, 4, actor(15, 1, 0.1, (-1, -1, 3))), subject=3, action=55)
    return prepare("ntu60", Path("raw"), DataOptions(**options))


def assert_reads_back(store, row, format):
    """A perturbed clip, once anchored, is prepared to itself."""
    preparation = Preparation(preparation_of(store), store.domain, list(store.shape), DataOptions())
    restore, folder = Restorer(store, preparation, format), ClipFolder(store, Path(format), format, holds=False)
    clean, scores, height = store[row][0], store.scores(np.array([row])), store.domain.body_height
    noisy = store.domain.constrain((clean + height / 200 * torch.randn_like(clean))[None], clean[None])[0].numpy()
    adversarial = restore.anchored(row, noisy, clean.numpy())
    folder.write(row, *restore(row, adversarial, None if scores is None else scores[0].numpy()))

    assert (adversarial != noisy).sum() < 0.05 * np.count_nonzero(noisy)
    for name in folder.files[row]:
        (window,) = preparation.windows(folder.path / name)[1]
        batch = preparation.batch([window.clip])
        assert_allclose(batch.inputs[0], adversarial, atol=1e-5 * height)
    return batch


@pytest.mark.parametrize(
    ("pipeline", "format"),
    [
        *itertools.product(["default"], ["skeleton", "bvh", "csv"]),
        *itertools.product(["stgcn", "sgn", "ctrgcn", "msg3d", "pyskl"], ["skeleton"]),
    ],
)
def test_two_persons_read_back_under_each_pipeline(own_home, pipeline, format):
    assert_reads_back(ntu_store(pipeline=pipeline), 1, format)


@pytest.mark.parametrize("format", ["bvh", "csv"])
def test_someone_who_lies_is_not_stood_up(own_home, format):
    write_ntu(Path("raw"), (ID, 0, actor(20)[..., [0, 2, 1]]))

    assert_reads_back(prepare("ntu60", Path("raw"), DataOptions(align=False)), 0, format)


def test_normalised_keypoints_read_back_with_their_scores():
    scores = np.linspace(0.2, 1, 17)
    write(Path("mine/a/b.npy"), np.dstack([keypoints() / [640, 480], np.tile(scores, (20, 1))]))
    store = opened(Path("mine"), skeleton="coco-17", image_size="640x480")

    assert_allclose(assert_reads_back(store, 0, "csv").extras["scores"][0, 0, -1], scores, atol=1e-6)
    assert_reads_back(store, 0, "bvh")
    refused = call("data", "export", store.path, "--format", "skeleton", "--out", "out", status=2)
    assert "holds NTU's 25 joints" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize("split", ["actor", "published"])
def test_hdm05_reads_back_from_bvh(own_home, unpacked, split):
    cuts = unpacked("hdm05/cuts_amc.tar.xz")
    for path in [*cuts.rglob("*.asf"), *sorted(cuts.rglob("*.amc"))[:4]]:
        write(Path("raw", path.name), path.read_bytes())

    assert_reads_back(prepare("hdm05", Path("raw"), DataOptions(split=split), workers=1), 0, "bvh")


def test_a_store_exports_to_skeleton_files_that_keep_their_names_and_places(own_home):
    store = ntu_store()
    call("data", "export", "ntu60", "--format", "skeleton", "--out", "out")

    lines = [line.split() for line in Path(f"out/{ntu_name()}.skeleton").read_text().splitlines()]
    assert [len(line) for line in lines] == [1, *[1, 10, 1, *[12] * 25] * 60]
    assert_allclose(np.array(lines[4:29], dtype=float)[:, :3], actor(20)[0], atol=1e-6)
    again = prepare("ntu60", Path("out"), store_as="again")
    assert_allclose(recorded(again, 1), recorded(store, 1), atol=1e-5)
