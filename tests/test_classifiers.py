import json
import runpy

import numpy as np
import pytest
import torch

from skelbbc import classifiers
from skelbbc.core.errors import DataError
from skelbbc.core.models import freeze
from skelbbc.core.weights import write_weights
from skelbbc.motion import NTU, UTD_MHAD


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.float64, 1e-5)])
def test_stgcn_matches_the_official_model(shared, tmp_path, dtype, tolerance):
    golden = np.load(shared("golden/stgcn.npz"))
    weights = runpy.run_path(shared("golden/weights.py"))["make_weights"]("stgcn")
    torch.save(
        {"state_dict": {f"module.{key}": torch.tensor(value) for key, value in weights.items()}}, tmp_path / "w.pt"
    )
    model, size = classifiers.load(tmp_path / "w.pt", "stgcn", NTU, 60)
    clips = torch.tensor(golden["x"], dtype=dtype, requires_grad=True)

    logits = freeze(model.to(dtype))(clips)
    (gradient,) = torch.autograd.grad(logits, clips, torch.tensor(golden["cotangent"], dtype=dtype))

    assert size == "full"
    np.testing.assert_allclose(logits.detach(), golden["logits"], atol=1e-4, rtol=0)
    present = golden["x"].any((2, 3, 4))
    assert np.linalg.norm((gradient.numpy() - golden["grad"])[present]) < tolerance * np.linalg.norm(
        golden["grad"][present]
    )


def test_stgcn_has_the_official_graph_and_keys(shared):
    model = classifiers.STGCN(NTU, 60)
    layout = json.loads(shared("golden/stgcn.json").read_text())
    np.testing.assert_allclose(model.A, np.load(shared("golden/stgcn.npz"))["graph.A"], atol=1e-6)
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == {
        k: v["shape"] for k, v in layout.items()
    }


def test_full_size_has_the_published_number_of_parameters():
    assert sum(weight.numel() for weight in classifiers.STGCN(NTU, 60).parameters()) == 3_098_832


@pytest.mark.parametrize("size", classifiers.SIZES)
@pytest.mark.parametrize(("persons", "frames", "axes"), [(1, 1, 3), (2, 7, 2)])
def test_any_tree_and_shape_works_and_batch_mates_do_not_matter(domain, size, persons, frames, axes):
    torch.manual_seed(0)
    model = classifiers.create("stgcn", domain.skeleton, 2, axes=axes, size=size).eval()
    clips = torch.randn(3, persons, frames, 5, axes, requires_grad=True)

    logits = model(clips)

    assert logits.shape == (3, 2)
    torch.testing.assert_close(model(clips[1:2]), logits[1:2])
    assert torch.autograd.grad(logits.sum(), clips)[0].all()


def test_weights_that_do_not_fit_are_explained(tmp_path):
    path = tmp_path / "weights"
    write_weights(path, classifiers.STGCN(UTD_MHAD, 27, size="tiny").state_dict())

    assert classifiers.load(path, "stgcn", UTD_MHAD, 27)[1] == "tiny"
    with pytest.raises(DataError, match=r"tiny stgcn.*'fcn.weight' is \(27, .*should be \(13, "):
        classifiers.load(path, "stgcn", UTD_MHAD, 13)
    with pytest.raises(DataError, match="do not fit the small stgcn"):
        classifiers.load(path, "stgcn", UTD_MHAD, 27, size="small")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match="cannot read weights"):
        classifiers.load(path, "stgcn", UTD_MHAD, 27)


def test_loading_weights_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"A": Trap()}, tmp_path / "weights.pt")
    with pytest.raises(DataError, match="holds more than tensors"):
        classifiers.load(tmp_path / "weights.pt", "stgcn", NTU, 60)
    assert not (tmp_path / "sprung").exists()
