"""The solver, dtype and solver settings that ``fit`` selects."""

import numpy as np
import pytest

from sklearn_eigenpro import (
    EigenProClassifier,
    EigenProRegressor,
)

from ..reference import assert_close, compute_residual, make_regression_data
from ..resources import SmallLimitsBackend


@pytest.mark.parametrize(
    ("parameters", "expected_solver"),
    [
        ({}, "direct"),
        ({"tol": 0, "max_iter": 2}, "block"),
        ({"early_stopping": True}, "block"),
        ({"batch_size": 50}, "block"),
        ({"max_memory": "300kB"}, "block"),
        ({"learning_rate": 0.1}, "eigenpro"),
        ({"condition_number": 30}, "chebyshev"),
    ],
)
def test_auto_selects_solver_that_uses_given_parameters(
    rng, parameters, expected_solver
):
    model = EigenProRegressor(alpha=1, **parameters).fit(*make_regression_data(rng))
    assert model.solver_ == expected_solver


def test_auto_selects_block_solver_and_float32_for_large_data(rng):
    X, y = make_regression_data(rng, 4100, 30)
    model = EigenProRegressor(random_state=0).fit(X, y)
    assert (model.solver_, model.dtype_) == ("block", np.float32)
    assert compute_residual(model, y) <= 1e-3
    assert_close(model.predict(X), y - 1e-2 * model.dual_coef_, 3e-3)
    assert model.set_params(tol=1e-7).fit(X, y).dtype_ == np.float64


def test_auto_selects_direct_solver_for_indefinite_kernel(rng):
    X, y = make_regression_data(rng, 400)
    model = EigenProRegressor(alpha=0, backend=SmallLimitsBackend())
    assert model.fit(X, y).solver_ == "block"
    assert (
        model.set_params(kernel="sigmoid", gamma=1, alpha=0.01).fit(X, y).solver_
        == "direct"
    )


def test_fitted_attributes_match_explicit_solver_settings(rng):
    X, y = make_regression_data(rng)
    settings = {"batch_size": 33, "n_components": 7, "learning_rate": 0.01}
    model = EigenProRegressor(**settings, tol=0, max_iter=1, random_state=0).fit(X, y)
    assert {name: getattr(model, f"{name}_") for name in settings} == settings
    assert model.set_params(subsample_size=5).fit(X, y).n_components_ == 4


def test_conflicting_solver_parameters_raise_value_error(rng):
    X, y = make_regression_data(rng)
    with pytest.raises(ValueError, match=r"condition_number.*batch_size"):
        EigenProClassifier(batch_size=32, condition_number=50).fit(X, y > 0)
