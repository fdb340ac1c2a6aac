"""The ridge solver, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from pipeline.model.ridge import one_hot, ridge_with_bias


@pytest.mark.parametrize("rows", [6, 40], ids=["wide", "tall"])
@pytest.mark.parametrize("sparse", [False, True])
def test_weight_and_bias_equal_scikit_learns(rows, sparse):
    inputs = 1 + torch.randn(rows, 12, generator=torch.Generator().manual_seed(0))
    outputs = one_hot(torch.arange(rows) % 4, classes=5)
    weight, bias = ridge_with_bias(inputs, outputs if sparse else outputs.to_dense(), 0.7)
    expected = Ridge(0.7).fit(inputs.numpy(), outputs.to_dense().numpy())
    np.testing.assert_allclose(weight, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(bias, expected.intercept_, atol=1e-5)
