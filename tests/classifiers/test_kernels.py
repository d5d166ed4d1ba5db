"""The CPU kernels against torch in float64, and the folded backbones by each routine against the plain ones."""

import ctypes
import itertools
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from skelbbc import classifiers
from skelbbc.classifiers.folded import kernels, network, routines
from skelbbc.classifiers.folded.kernels import Window
from skelbbc.core.models import fast_path, freeze
from skelbbc.motion import NTU

CLOSE = {"atol": 1e-4, "rtol": 1e-4, "check_dtype": False}


@pytest.fixture
def compiled():
    if kernels.library() is None:
        pytest.skip("needs a C++ compiler with OpenMP")


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def products_are_right(rounded=False):
    shapes = itertools.product((1, 7, 25, 203), (1, 5, 13, 70), (1, 3, 6, 12, 25, 47, 100, 530))
    for number, (rows, depth, columns) in enumerate([*shapes, (13, 2100, 70)]):
        a, b, plus = torch.randn(2, rows, depth), torch.randn(2, depth, columns), torch.randn(2, rows, columns)
        a, b = a.mT.contiguous().mT if number % 2 else a, b.mT.contiguous().mT if number % 3 else b
        table = torch.randn(1 + number % 7, 1 if number % 5 == 0 else columns)
        repeated = table[torch.arange(2 * rows) % len(table)].view(2, rows, -1)
        exact = a.bfloat16().double() @ b.bfloat16().double() if rounded and depth >= 12 else a.double() @ b.double()
        assert_close(kernels.product(a, b, table, plus, relu=True), (exact + repeated + plus).relu(), **CLOSE)
        assert_close(kernels.product(a[1], b[1]), exact[1], **CLOSE)


def test_products_of_any_shape_and_layout(compiled, threads):
    products_are_right()


def rounded_products_are_right():
    with kernels.rounding(True):
        products_are_right(rounded=True)
    for name in "stgcn", "ctrgcn", "sgn", "msg3d":
        model, clips = scrambled(name, NTU, "small"), torch.randn(1, 2, 12, 25, 3)
        folded, (logits, gradient) = freeze(model), derivatives(model, clips)
        folded.routine, folded.switch.on = "kernels", True
        found = derivatives(folded, clips)
        assert 1e-5 < (found[0] - logits).norm() / logits.norm() < 0.03, name
        assert torch.cosine_similarity(found[1].flatten(), gradient.flatten(), 0) > 0.9, name


def test_products_in_bfloat16(compiled, monkeypatch):
    if not kernels.can_round():
        pytest.skip("needs a processor with AVX-512 bfloat16")
    monkeypatch.setattr(network, "kernels_round_fastest", bool)
    rounded_products_are_right()


EMULATED_BFLOAT16 = """
constexpr bool ROUNDS = true;
INLINE Words upper(V value) { return ((Words)value + 0x7fff + ((Words)value >> 16 & 1)) & ~0xffff; }
INLINE V across(V first, V second) { return (V)(upper(first) >> 16 & 0xffff | upper(second)); }
INLINE V along(V first, V second) {
    const Words even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return across(__builtin_shuffle(first, second, even), __builtin_shuffle(first, second, even + 1));
}
INLINE V add_pairs(V sum, V a, V b) {
    return sum + (V)((Words)a << 16) * (V)((Words)b << 16) + (V)((Words)a & ~0xffff) * (V)((Words)b & ~0xffff);
}
"""


@pytest.mark.slow
def test_the_tiles_of_avx512_and_of_its_bfloat16_are_right_too(compiled, tmp_path, monkeypatch):
    """GCC builds the wide registers from this processor's, so this needs no AVX-512."""
    if not shutil.which("g++") or sys.platform != "linux":
        pytest.skip("needs GCC")
    source = kernels.SOURCE.read_text().replace("#if defined(__AVX512F__)", "#if 1", 1)
    source = re.sub("#ifdef __AVX512BF16__.*?#endif", EMULATED_BFLOAT16, source, count=1, flags=re.DOTALL)
    (tmp_path / "wide.cpp").write_text(source)
    subprocess.run(
        ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "wide.cpp", "-o", "wide.so"], cwd=tmp_path, check=True
    )
    wide = ctypes.CDLL(str(tmp_path / "wide.so"))
    monkeypatch.setattr(kernels, "library", lambda: wide)
    monkeypatch.setattr(network, "kernels_round_fastest", bool)
    products_are_right()
    rounded_products_are_right()


@pytest.mark.parametrize(("frames", "taps", "stride", "gap"), [(9, 5, 1, 2), (10, 9, 2, 1), (8, 1, 3, 1), (1, 3, 4, 4)])
def test_a_convolution_and_its_gradient_stay_within_their_columns(compiled, frames, taps, stride, gap):
    poses, weight = torch.randn(2 * frames, 7, 12)[..., 3:9].requires_grad_(), torch.randn(5, 6, taps, 1)
    image, window = poses.view(2, frames, 7, 6).permute(0, 3, 1, 2), Window(frames, taps, stride, gap)
    expected = torch.conv2d(image.double(), weight.double(), None, (stride, 1), (gap * (taps // 2), 0), (gap, 1))
    expected, wider = expected.permute(0, 2, 3, 1).flatten(0, 1), torch.zeros(2 * window.kept, 7, 9)

    kernels.product(poses, weight.permute(2, 1, 0, 3).reshape(-1, 5), out=wider[..., 2:7], window=window)
    back = kernels.product(wider[..., 2:7], weight.permute(2, 0, 1, 3).reshape(-1, 6), window=window, transposed=True)

    assert_close(wider, torch.nn.functional.pad(expected, (2, 2)), **CLOSE)
    assert_close(back, torch.autograd.grad(expected, poses, expected)[0], atol=1e-3, rtol=1e-4)


def test_the_kernels_refuse_what_they_would_misread(compiled):
    a = torch.ones(4, 4)
    for wrong in ({"b": a[:3]}, {"b": a, "plus": a[:3]}, {"b": a, "table": a[0, :3]}, {"b": a, "out": a.clone()[:2]}):
        with pytest.raises(RuntimeError, match="do not fit"):
            kernels.product(a, **wrong)
    with pytest.raises(TypeError, match="float32"):
        kernels.product(a, a.double())


def scrambled(name, skeleton, size):
    model = classifiers.create(name, skeleton, 4, size=size)
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            value += 0.3 * torch.rand_like(value) if "running_var" in key else 0.1 * torch.randn_like(value)
    return freeze(model, fold=False)


def derivatives(model, clips, order=1):
    logits = model(points := clips.clone().requires_grad_())
    found = [logits, *torch.autograd.grad(logits.logsumexp(1).sum(), points, create_graph=order > 1)]
    return [*found, *torch.autograd.grad(found[1].square().sum(), points)] if order > 1 else found


@pytest.mark.parametrize("name", ["stgcn", "ctrgcn", "sgn", "msg3d", "stgcnpp", "aagcn"])
@pytest.mark.parametrize(("size", "frames"), [("small", 60), ("tiny", 7), ("tiny", 1)])
def test_every_routine_gives_the_plain_models_logits_and_gradient(domain, name, size, frames):
    skeleton = NTU if size == "small" else domain.skeleton
    model, clips = scrambled(name, skeleton, size), torch.randn(2, 2, frames, len(skeleton.joints), 3)
    folded, expected = freeze(model), derivatives(freeze(model, fold=False).double(), clips.double())
    for folded.routine in routines.available(compile=True):
        for found, exact, tolerance in zip(derivatives(folded, clips), expected, (1e-4, 0.02), strict=True):
            assert (found - exact).norm() < tolerance * exact.norm(), folded.routine
        assert folded(clips * torch.nan).isnan().all()


def test_second_derivatives_and_transforms_go_around_the_kernels(compiled, domain):
    model, clips = scrambled("ctrgcn", domain.skeleton, "tiny"), torch.randn(2, 2, 8, 5, 3)
    folded, expected = freeze(model), derivatives(model, clips, order=2)
    folded.routine = "kernels"

    assert_close(derivatives(folded, clips, order=2), expected, **CLOSE)
    assert_close(torch.func.grad(lambda points: folded(points).logsumexp(1).sum())(clips), expected[1], **CLOSE)


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("SKELBBC_CACHE", str(tmp_path))
    for module, name in (kernels, "library"), (routines, "_kernels_work"), (routines, "_fastest_routine"):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_the_other_routines_serve(new_machine, monkeypatch, domain, compiler):
    monkeypatch.setenv("CXX", compiler)
    model, clips = scrambled("stgcn", domain.skeleton, "tiny"), torch.randn(2, 2, 8, 5, 3)

    assert "kernels" not in routines.available(compile=True)
    assert_close(freeze(model)(clips), model(clips), **CLOSE)


def test_no_compile_starts_no_compiler(new_machine, monkeypatch, domain):
    monkeypatch.setattr(kernels, "library", lambda: pytest.fail("it asked for the kernels"))
    model, clips = scrambled("stgcn", domain.skeleton, "tiny"), torch.randn(2, 2, 8, 5, 3)
    with fast_path(compile=False):
        assert_close(freeze(model)(clips), model(clips), **CLOSE)


def test_kernels_that_give_wrong_results_are_not_used(compiled, monkeypatch, caplog):
    right = kernels.product
    monkeypatch.setattr(kernels, "product", lambda *given: 1.1 * right(*given))
    monkeypatch.setattr(routines, "_kernels_work", routines._kernels_work.__wrapped__)

    assert "kernels" not in routines.available(compile=True)
    assert "wrong results" in caplog.text
