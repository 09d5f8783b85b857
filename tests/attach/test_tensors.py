import math

import numpy as np
import pytest
import torch

from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock


def norms(values, exact):
    return tensors.norms(values, Clock(values[0]), exact=exact)().tolist()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [100, 8000, 20_000, 1_000_003])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1e20, torch.float32), (1e-25, torch.float32), (6e4, torch.float16), (0.0, torch.float32)],
)
def test_a_norm_neither_overflows_nor_underflows(value, dtype, size, exact):
    tensor = torch.full((size,), value, dtype=dtype)
    [norm] = norms([tensor], exact=exact)
    assert norm == pytest.approx(tensor[0].item() * math.sqrt(size), rel=1e-5, abs=0)


def test_a_long_norm_does_not_drift():
    tensor = torch.randn(20_000_000, generator=torch.Generator().manual_seed(0))
    expected = np.linalg.norm(tensor.numpy().astype(np.float64))
    assert norms([tensor], exact=False) == [pytest.approx(expected, rel=1e-5)]


def test_repeated_rows_of_a_sparse_gradient_add_up_first():
    embedding = torch.nn.Embedding(5, 3, sparse=True)
    embedding(torch.tensor([1, 1, 2])).sum().backward()
    assert norms([embedding.weight.grad], exact=False) == [pytest.approx(math.sqrt(15))]


def test_nan_and_infinity_are_kept_apart():
    broken = [torch.tensor([1.0, math.nan]), torch.tensor([1.0, -math.inf])]
    nan, infinite = norms(broken, exact=False)
    assert math.isnan(nan)
    assert infinite == math.inf
