"""The resolution matrix and the mode under the adaptive priors."""

import numpy as np
import pytest
import varinv


def test_the_resolution_of_unordered_columns_is_that_of_ridge_regression():
    generator = np.random.default_rng(1)
    matrix = generator.standard_normal((60, 40))
    data = matrix @ generator.standard_normal(40) + 3 * generator.standard_normal(60)
    result, expected = (varinv.solve(matrix, data, prior=prior) for prior in ("adaptive", "identity"))
    np.testing.assert_allclose(result.resolution(), expected.resolution(), atol=0.05)


@pytest.mark.parametrize("prior", ["adaptive", "log-smooth"])
def test_the_resolution_has_the_trace_dof_and_preserves_the_mode(prior):
    grid = np.linspace(0, 1, 50)
    matrix = 1e3 * np.exp(-(((grid[:, None] - grid) / 0.04) ** 2))
    truth = np.exp(-(((grid - 0.4) / 0.1) ** 2))
    data = matrix @ truth + 10 * np.random.default_rng(1).standard_normal(50)
    result = varinv.solve(matrix, data, prior=prior, noise="gaussian")
    resolution = result.resolution()
    assert np.trace(resolution) == pytest.approx(result.dof)
    np.testing.assert_allclose(result.map_estimate, truth, atol=0.02)
    np.testing.assert_allclose(resolution @ result.map_estimate, result.map_estimate, atol=0.01)
