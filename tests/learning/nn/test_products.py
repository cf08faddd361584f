import pytest
import torch
from torch.nn import functional

from dask_strata.learning.nn import products
from dask_strata.learning.nn.products import linear, product

# Rows, inputs and outputs, below and above the size at which oneDNN takes over.
SIZES = [(0, 3, 2), (5, 3, 2), (700, 129, 67), (67, 129, 700), (3, 2000, 900), (5000, 1, 900)]


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(products, "_ON_AMD", True)


def matrix(rows, columns, transposed=False):
    generator = torch.Generator().manual_seed(1000 * rows + columns)
    values = torch.randn(rows, columns, generator=generator)
    return values.T.contiguous().T if transposed else values


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize(("rows", "inner", "columns"), SIZES)
def test_a_product_in_any_layout_equals_the_one_in_double_precision(rows, inner, columns):
    bias = matrix(1, 2 * columns)[0, ::2]
    for left in matrix(rows, inner), matrix(rows, inner, True), matrix(rows, 2 * inner)[:, ::2]:
        for right in (
            matrix(inner, columns),
            matrix(inner, columns, True),
            matrix(inner, columns + 3)[:, 3:],
        ):
            expected = left.double() @ right.double()
            assert_close(product(left, right), expected)
            assert_close(product(left, right, bias), expected + bias)


@pytest.mark.parametrize(("rows", "inner", "columns"), SIZES)
def test_a_layer_and_its_gradients_equal_plain_pytorch(rows, inner, columns):
    given = [matrix(rows, inner), matrix(columns, inner), matrix(1, columns)[0]]
    results = []
    for layer, dtype in (linear, torch.float32), (functional.linear, torch.float64):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in given]
        outputs = layer(*leaves)
        pull = matrix(rows, columns).to(dtype)
        results.append([outputs, *torch.autograd.grad(outputs, leaves, pull)])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)
