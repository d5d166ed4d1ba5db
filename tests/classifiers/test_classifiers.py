import argparse
import json
import runpy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from skelbbc import classifiers
from skelbbc.classifiers.folded import fourier
from skelbbc.classifiers.folded.compiling import compiled
from skelbbc.classifiers.folded.mixing import Mixing
from skelbbc.classifiers.stgcn import GraphConvolution
from skelbbc.classifiers.views import fixed_views, random_view
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.models import fast_path, freeze
from skelbbc.core.weights import write_weights
from skelbbc.motion import NTU, UTD_MHAD

every_folded = pytest.mark.parametrize("name", [name for name in classifiers.CLASSIFIERS if name != "sttformer"])
FIRST_FOUR = "stgcn", "ctrgcn", "sgn", "msg3d"  # test_pyskl.py compares the others with their programs


def outputs(model, clips, cotangent=None):
    logits = model(clips := clips.clone().requires_grad_())
    cotangent = torch.linspace(-1, 2, logits.numel()).view_as(logits) if cotangent is None else cotangent
    return logits.detach(), torch.autograd.grad(logits, clips, cotangent.to(logits))[0]


def scrambled(model):
    """In eval mode, with no weight or statistic left at a value that would hide a wrong fold."""
    torch.manual_seed(0)
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            value += 0.3 * torch.rand_like(value) if "running_var" in key else 0.1 * torch.randn_like(value)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_FOUR)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_plain_and_folded_forms_match_the_official_model(shared, tmp_path, monkeypatch, name, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    golden = np.load(shared(f"golden/{name}.npz"))
    weights = runpy.run_path(shared("golden/weights.py"))["make_weights"](name)
    state = {f"module.{key}": torch.tensor(value) for key, value in weights.items()}
    torch.save({"state_dict": state, "best": np.float64(0.9), "args": argparse.Namespace(a=1)}, tmp_path / "w.pt")
    model, size = classifiers.load(tmp_path / "w.pt", name, NTU, 60)
    cases = [
        [torch.tensor(golden[f"{prefix}{key}"]) for key in ("x", "cotangent", "logits", "grad")]
        for prefix in ("", "clip_")[: 1 + (name == "sgn")]
    ]
    if name == "sgn":  # four sequences of 20 poses
        cases[0] = [values.flatten(0, 1)[:, None] if values.ndim == 5 else values.flatten(0, 1) for values in cases[0]]

    assert size == "full"
    for dtype, tolerance in ((torch.float32, 1e-2), (torch.float64, 1e-5)):
        for fold in (False, True):
            frozen = freeze(model.to(device, dtype), fold=fold)
            assert (type(frozen) is not type(model)) == fold
            for clips, cotangent, logits, gradient in cases:
                found, present = outputs(frozen, clips.to(device, dtype), cotangent), clips.any((2, 3, 4))
                assert (found[0].cpu() - logits).abs().max() < 1e-4
                assert (found[1].cpu() - gradient)[present].norm() < tolerance * gradient[present].norm()


@pytest.mark.parametrize("name", FIRST_FOUR)
def test_the_keys_and_graphs_are_the_official_ones(shared, name):
    model, golden = classifiers.create(name, NTU, 60), np.load(shared(f"golden/{name}.npz"))
    layout = json.loads(shared(f"golden/{name}.json").read_text())
    graphs = {
        "stgcn": {"A": "A"},
        "ctrgcn": {"A": "l3.gcn1.PA"},
        "sgn": {},
        "msg3d": {"spatial": "sgcn1.0.graph"} | {f"window{w}": f"gcn3d2.gcn3d.{w // 5}.gcn3d.1.graph" for w in (3, 5)},
    }
    tensors = dict([*model.named_buffers(), *model.named_parameters()])

    assert {k: list(value.shape) for k, value in model.state_dict().items()} == {
        k: v["shape"] for k, v in layout.items()
    }
    for key, ours in graphs[name].items():
        np.testing.assert_allclose(tensors[ours].detach(), golden[f"graph.{key}"], atol=1e-6)


def test_full_sizes_have_the_published_numbers_of_parameters():
    counts = [sum(w.numel() for w in classifiers.create(name, NTU, 120).parameters()) for name in FIRST_FOUR]
    assert counts == [3_114_252, 1_462_092, 721_828, 3_217_695]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [(n, size) for n in classifiers.CLASSIFIERS for size in classifiers.SIZES if n in FIRST_FOUR or size != "full"],
)
@pytest.mark.parametrize(("persons", "frames", "axes"), [(1, 1, 3), (2, 23, 2)])
def test_any_tree_and_shape_works_folded_too_and_batch_mates_do_not_matter(domain, name, size, persons, frames, axes):
    model = scrambled(classifiers.create(name, domain.skeleton, 2, axes=axes, size=size, persons=persons)).double()
    clips = torch.randn(4, persons, frames, 5, axes, dtype=torch.float64)
    clips[1, 1:] = clips[2, :-1] = clips[3, 1:, :9] = 0
    present = clips.any((3, 4))

    (logits, gradient), (fast_logits, fast_gradient) = outputs(model, clips), outputs(freeze(model), clips)

    assert logits.shape == (4, 2)
    assert_close(model(clips[1:2]), logits[1:2])
    assert gradient[present].any((1, 2)).all()
    assert_close(fast_logits, logits)
    assert_close(fast_gradient[present], gradient[present])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("channels", [3, 40])
def test_stgcns_graph_convolution_is_the_papers_formula_in_both_modes(training, channels):
    layer = GraphConvolution(channels, 4).double().train(training)
    hidden, graph = (torch.randn(shape).double().requires_grad_() for shape in ((2, channels, 5, 7), (3, 7, 7)))
    found = layer(hidden, graph)
    expected = torch.einsum("nkctv,kvw->nctw", layer.conv(hidden).unflatten(1, (3, 4)), graph)
    upstream, leaves = torch.randn_like(expected), (hidden, graph, *layer.parameters())
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in (found, expected)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("share", "channels"), [(0.04, 16), (0.04, 3), (1, 16)])
def test_mixing_is_a_product_with_the_graph_for_any_number_of_poses(share, channels, device):
    graph = (torch.randn(75, 25) * (torch.rand(75, 25) < share)).double().to(device)
    mixing = Mixing(graph)
    assert mixing.sparse == (share < 1)
    for poses in (3, 7, 2):
        nodes = torch.randn(poses, 25, channels, dtype=torch.float64, device=device, requires_grad=True)
        found, expected = mixing(nodes), torch.einsum("wv,nvc->nwc", graph, nodes)
        upstream = torch.randn_like(found)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(each, nodes, upstream) for each in (found, expected)))


@given(frames=st.integers(1, 40), stride=st.integers(1, 3), reach=st.integers(1, 4))
def test_the_fourier_factors_are_a_convolution(frames, stride, reach):
    weight, signal = torch.randn(3, 2, 2 * reach + 1).double(), torch.randn(2, frames).double()
    forth, maps, back = fourier.factors(weight, frames, stride)
    found = back @ torch.einsum("ri,rio->ro", forth @ signal.T, maps)
    assert_close(found.T, torch.conv1d(signal, weight, stride=stride, padding=reach))


@every_folded
def test_bfloat16_keeps_the_gradients_direction_and_no_fast_keeps_the_model(name):
    model, clips = scrambled(classifiers.create(name, NTU, 9, size="tiny")), torch.randn(2, 2, 20, 25, 3)
    with fast_path(bfloat16=True):
        rough, exact = outputs(freeze(model), clips)[1], outputs(freeze(model, fold=False), clips)[1]
    with fast_path(enabled=False):
        assert type(freeze(model)) is type(model)
    assert 0.9 < torch.cosine_similarity(rough.flatten(), exact.flatten(), 0) < 1 - 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_FOUR)
def test_the_folded_layers_compile_to_one_graph_for_any_batch(domain, name, caplog):
    """What runs on a GPU, but for the compiler's last stage."""
    body, graphs = freeze(scrambled(classifiers.create(name, domain.skeleton, 2, size="tiny"))).body, []
    sequences = torch.randn(7, 20, 5, 6 if name == "sgn" else 3)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    function = compiled(body, sequences, backend)

    assert function is not body, caplog.text
    for count in (7, 2, 1):
        assert_close(outputs(function, sequences[:count]), outputs(body, sequences[:count]), atol=1e-4, rtol=1e-3)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", [lambda graph, _: 1 / 0, lambda graph, _: lambda *x: [2 * graph(*x)[0]]])
def test_a_compiler_that_fails_or_errs_is_not_used(backend, caplog):
    torch.compiler.reset()
    body = torch.nn.Flatten()
    assert compiled(body, torch.randn(3, 2, 2), backend) is body
    assert "runs uncompiled" in caplog.text


def test_sgns_views_take_only_poses_that_are_there():
    clips = torch.arange(1.0, 601).view(1, 2, 300, 1, 1).repeat(1, 1, 1, 2, 3)
    clips[:, 0, 50:] = clips[:, 1, :30] = clips[:, 1, 70:] = 0
    present = set(clips.unique().tolist()) - {0}
    assert set(fixed_views(clips, 2).unique().tolist()) <= present
    assert set(random_view(clips.expand(300, -1, -1, -1, -1)).unique().tolist()) == present


def test_streams_are_computed_inside_and_fused_with_ctrgcns_weights(domain, tmp_path):
    streams, clips = ("joint", "bone", "joint-motion", "bone-motion"), torch.randn(2, 2, 6, 5, 3)
    networks = [classifiers.create("ctrgcn", domain.skeleton, 3, size="tiny").eval() for _ in streams]
    for stream, network in zip(streams, networks, strict=True):
        torch.save(network.state_dict(), tmp_path / stream)
    bones = clips - clips[:, :, :, [1, 1, 1, 2, 1]]
    inputs = clips, bones, *(x.diff(dim=2, append=x[:, :, -1:]) for x in (clips, bones))
    expected = sum(w * network(x) for w, network, x in zip((0.6, 0.6, 0.4, 0.4), networks, inputs, strict=True))

    fused, _ = classifiers.load([tmp_path / s for s in streams], "ctrgcn", domain.skeleton, 3, streams=["all"])

    assert_close(fused(clips), expected)
    assert_close(freeze(fused)(clips), expected)
    with pytest.raises(UsageError, match="once for each stream"):
        classifiers.load(tmp_path / "joint", "ctrgcn", domain.skeleton, 3, streams=["joint,bone"])


def test_official_inputs():
    clips = torch.zeros(2, 2, 7, 1, 3)
    clips[:, 0, :3], clips[1, 1, :2] = torch.randn(3, 1, 3), torch.randn(2, 1, 3)

    def given_to(name, classes):
        return classifiers.with_official_inputs(torch.nn.Identity(), name, classes)(clips)

    looped = torch.stack([clips[:, 0, [0, 1, 2, 0, 1, 2, 0]], clips[:, 1, [0, 1, 0, 1, 0, 1, 0]]], 1)
    assert_close(given_to("msg3d", 60), looped[..., [0, 2, 1]] * torch.tensor([1, -1, 1]))
    assert_close(given_to("ctrgcn", 120), torch.stack([clips[0, [0, 0]], clips[1]]))
    assert_close(given_to("ctrgcn", 60), clips)


def test_stgcn_with_one_graph_part_and_no_edge_importance_loads(tmp_path):
    model, clips = classifiers.STGCN(NTU, 4, size="tiny").eval(), torch.randn(1, 1, 9, 25, 3)
    state = {k: v[: len(v) // 3] if k == "A" or ".gcn." in k else v for k, v in model.state_dict().items()}
    torch.save({key: value for key, value in state.items() if "importance" not in key}, tmp_path / "w")
    model.A[1:] = 0
    assert_close(classifiers.load(tmp_path / "w", "stgcn", NTU, 4)[0](clips), model(clips))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"backbone.0.gcn1.mask": torch.ones(1)}, "first release of ST-GCN"),
        ({"epoch": 3, "optimizer_states": {}}, "optimiser's state"),
        ({"l1.gcn1.PA": torch.ones(1)}, "Try --classifier ctrgcn"),
    ],
)
def test_other_checkpoints_are_named(tmp_path, content, message):
    torch.save(content, tmp_path / "w")
    with pytest.raises(DataError, match=message):
        classifiers.load(tmp_path / "w", "stgcn", NTU, 60)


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
