"""oneDNN's products are torch's, to rounding. They are switched on here on any processor."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import ray_ddp
from ray_ddp.utils import onednn
from tests import runs
from tests.engine.plain import Plain

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the left operands that oneDNN gets."""
    made, real = [], onednn._linear
    monkeypatch.setattr(
        onednn, "_linear", lambda *given: made.append(given[0].shape) or real(*given)
    )
    monkeypatch.setattr(onednn, "_enabled", False)
    onednn.set_enabled(True)
    torch.manual_seed(0)
    return made


def assert_rounds(found, right):
    assert (found - right).abs().max() <= 1e-5 * right.abs().max()


def derivatives(product, operands):
    operands = [each.detach().requires_grad_() for each in operands]
    result = product(*operands)
    first = torch.autograd.grad(result.square().sum(), operands, create_graph=True)
    return result, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), operands)


PRODUCTS = {
    "linear": (linear, [(3, 67, 160), (200, 160), (200,)]),
    "addmm": (torch.addmm, [(200,), (201, 160), (160, 200)]),
    "matmul": (torch.matmul, [(3, 67, 160), (160, 200)]),
    "bmm": (torch.matmul, [(2, 256, 64), (2, 64, 256)]),
    "einsum": (lambda a, b: torch.einsum("ki,jk->ij", a, b), [(128, 256), (192, 128)]),
    "transposed": (lambda a, b: a.T @ b.T, [(201, 160), (200, 201)]),
    "with gaps": (lambda a, b: a[::2, 1:] @ b[:, ::2], [(402, 161), (160, 400)]),
    "expanded": (lambda a, b: a.expand(201, -1) @ b.expand(-1, 200), [(1, 160), (160, 1)]),
    "scaled": (lambda *x: torch.addmm(*x, beta=0.5, alpha=2), [(200,), (201, 160), (160, 200)]),
    "a matrix added": (torch.addmm, [(201, 200), (201, 160), (160, 200)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_derivatives_of_two_orders_are_those_in_float64(calls, name):
    product, shapes = PRODUCTS[name]
    operands = [torch.randn(shape) for shape in shapes]
    right = derivatives(product, [each.double() for each in operands])
    assert not calls
    for pair in zip(derivatives(product, operands), right, strict=True):
        assert_rounds(*pair)
    assert calls


def test_a_given_output_is_filled_also_if_it_is_transposed_or_empty(calls):
    left, right = torch.randn(201, 160), torch.randn(160, 200)
    for out in torch.empty(200, 201).T, torch.empty(0):
        assert torch.mm(left, right, out=out) is out
        assert_rounds(out, left.double() @ right.double())


def test_a_nan_stays_in_its_row(calls):
    left = torch.randn(201, 160)
    left[7, 3] = torch.nan
    assert (left @ torch.randn(160, 200)).isnan().any(1).nonzero().tolist() == [[7]] and calls


def test_small_products_wrong_ones_and_those_of_a_user_who_opts_out_stay_with_torch(calls):
    torch.randn(16, 784) @ torch.randn(784, 128)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.randn(256, 256) @ torch.randn(255, 256)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.randn(256, 256) @ torch.randn(256, 256)
    assert not calls


def test_batches_of_any_size_make_few_shapes(calls):
    weight = torch.randn(128, 128)
    for rows in range(256, 512):
        assert linear(torch.ones(rows, 128), weight).shape == (rows, 128)
    assert len(calls) == 256 and len(set(calls)) <= onednn.SIZES_AN_OCTAVE + 1


@pytest.mark.parametrize("is_faster", [False, True])
def test_a_run_goes_by_the_processor_and_leaves_torch_as_it_was(calls, monkeypatch, is_faster):
    onednn.set_enabled(False)
    monkeypatch.setattr(onednn, "outruns_mkl", lambda: is_faster)
    samples = torch.utils.data.TensorDataset(torch.randn(128, 300), torch.randint(9, (128,)))
    recipe = ray_ddp.Recipe(
        data=lambda path: (samples, None),
        model=lambda info: nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 9)),
        batch_size=64,
        epochs=2,
    )
    weights = runs.weights(ray_ddp.fit(recipe, launcher="inline").path)
    assert bool(calls) == is_faster and not onednn.is_enabled()
    torch.testing.assert_close(weights, Plain(recipe).fit().model.state_dict())
