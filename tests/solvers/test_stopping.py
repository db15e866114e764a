"""By default, the solver's error is small relative to the generalization error."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize
from sklearn.base import clone

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator

from ..reference import (
    assert_close,
    compute_predictions,
    compute_residual,
    evaluate_wave,
    make_regression_data,
)
from ..resources import SmallLimitsBackend


def compute_rms_solver_error(X, y, X_new, weights=None, **parameters):
    model = EigenProRegressor(**parameters, backend=SmallLimitsBackend()).fit(
        X, y, weights
    )
    assert model.converged_
    kernel = (model.kernel, model.bandwidth_, model.alpha_)
    exact = compute_predictions(X, y, X_new, *kernel, weights)
    return np.sqrt(np.mean((model.predict(X_new) - exact) ** 2))


@pytest.mark.parametrize("tol", ["auto", 1e-3])
@pytest.mark.parametrize("case", ["spread", "mostly noise", "a few heavy", "outputs"])
def test_low_weight_samples_do_not_loosen_tolerance(rng, case, tol):
    X, y = make_regression_data(
        rng, 1000, 5, outputs=3 if case == "outputs" else 1, noise=0
    )
    noise = {
        "mostly noise": np.where(rng.random(1000) < 0.8, 1e4, 0.1),
        "a few heavy": np.where(
            np.arange(1000) < 3, 1e-4, 10 ** rng.uniform(-1, 3, 1000)
        ),
    }.get(case, 10 ** rng.uniform(-1, 3, 1000))
    y += noise[:, None] * rng.standard_normal(y.shape)
    assert (
        compute_rms_solver_error(X, y, X + 0.1, noise**-2, solver="block", tol=tol)
        < 3e-3
    )


@pytest.mark.parametrize(
    ("count", "size", "parameters"),
    [
        (1, 1e6, {}),
        (1, -1e8, {"kernel": "matern32", "tol": 1e-3}),
        (40, 1e5, {"kernel": "gaussian"}),
        (3, 1e6, {"solver": "eigenpro", "alpha": 1, "max_iter": 300}),
    ],
)
def test_huge_targets_do_not_loosen_tolerance(rng, count, size, parameters):
    X, y = make_regression_data(rng, 1000, 5)
    y[:count] = size
    assert compute_rms_solver_error(X, y, X[count:], **parameters) < 3e-3


@pytest.mark.parametrize(
    ("kernel", "features", "bandwidth", "alpha"),
    [
        ("gaussian", 2, 0.29, 1e-8),
        ("matern52", 2, 1.0, 1e-10),
        ("cauchy", 3, 1.0, 1e-9),
        ("laplace", 1, 1.0, 1e-6),
    ],
)
def test_solver_error_is_below_generalization_error(
    rng, kernel, features, bandwidth, alpha
):
    X, X_new = rng.random((2, 1000, features))
    y, truth = (evaluate_wave(rows[:, [0, -1]]) for rows in (X, X_new))
    exact = compute_predictions(X, y, X_new, kernel, bandwidth, alpha)
    parameters = {"kernel": kernel, "bandwidth": bandwidth, "alpha": alpha}
    generalization_error = np.sqrt(np.mean((exact - truth) ** 2))
    assert (
        compute_rms_solver_error(X, y, X_new, **parameters) < generalization_error / 3
    )
    assert (
        compute_rms_solver_error(X, y, X_new, **parameters, solver="block")
        < generalization_error / 3
    )


def test_explicit_tol_is_not_tightened_for_smooth_targets(rng):
    X = rng.random((1500, 2))
    model = EigenProRegressor("matern32", alpha=1e-7, solver="block")
    assert model.fit(X, evaluate_wave(X)).tol_ < 1e-4
    assert compute_residual(model, evaluate_wave(X)) <= model.tol_
    assert model.set_params(tol=1e-2).fit(X, evaluate_wave(X)).tol_ == 1e-2
    assert 1e-5 < compute_residual(model, evaluate_wave(X)) <= 1e-2


def test_nystrom_default_tol_matches_tight_tol(rng):
    X = rng.random((6000, 2))
    model = EigenProRegressor("gaussian", alpha=1e-8, n_centers=100, random_state=0)
    default_error = np.std(model.fit(X, evaluate_wave(X)).predict(X) - evaluate_wave(X))
    assert default_error < 1.1 * np.std(
        model.set_params(tol=1e-9).fit(X, evaluate_wave(X)).predict(X)
        - evaluate_wave(X)
    )


@pytest.mark.parametrize(
    ("kernel", "alpha", "features"),
    [
        ("gaussian", 1e-8, 8),
        ("gaussian", 1e-7, 6),
        ("cauchy", 1e-9, 5),
        ("gaussian", 0, 9),
    ],
)
def test_tiny_alpha_converges_without_fallback(rng, kernel, alpha, features):
    X, y = make_regression_data(rng, 1800, features)
    model = EigenProRegressor(kernel, alpha=alpha, backend=SmallLimitsBackend()).fit(
        X, y
    )
    assert (model.alpha_, model.converged_) == (alpha, True)
    assert compute_residual(model, y) <= 1e-3


def test_auto_expands_default_budget_for_direct_solve(rng):
    X, y = make_regression_data(rng, 1800, 8)
    model = EigenProRegressor(
        "gaussian", alpha=1e-8, backend=SmallLimitsBackend(memory=10**7)
    )
    assert model.fit(X, y).solver_ == "direct"
    assert model.set_params(alpha=1).fit(X, y).solver_ == "block"


@pytest.mark.parametrize(
    ("kernel", "alpha", "features"),
    [
        ("gaussian", 1e-6, 8),
        ("gaussian", 1e-5, 7),
        ("cauchy", 1e-9, 3),
        ("gaussian", 0, 8),
    ],
)
def test_blocks_grow_when_progress_is_slow(rng, kernel, alpha, features):
    X, y = make_regression_data(rng, 2000, features)
    model = EigenProRegressor(kernel, alpha=alpha, solver="block", random_state=0)
    initial_rank = clone(model).set_params(tol=0, max_iter=1).fit(X, y).n_components_
    assert model.fit(X, y).n_components_ > 3 * initial_rank
    assert (model.alpha_, model.converged_) == (alpha, True)
    assert compute_residual(model, y) <= 1e-3


def test_smooth_targets_are_interpolated_on_a_singular_matrix(rng):
    X = rng.random((1500, 2))
    model = KernelInterpolator("gaussian", backend=SmallLimitsBackend()).fit(
        X, evaluate_wave(X)
    )
    assert (model.alpha_, model.converged_) == (0, True)
    assert compute_residual(model, evaluate_wave(X)) <= 1e-6


@pytest.mark.parametrize(
    ("kernel", "features"),
    [("laplace", 3), ("matern52", 2), ("gaussian", 4), ("cauchy", 5)],
)
def test_float32_model_supports_finite_differences_and_optimizers(
    rng, kernel, features
):
    X = rng.uniform(-1, 1, (1200, features))
    y = ((X[:, :2] - 0.3) ** 2).sum(axis=1) + 0.03 * rng.standard_normal(1200)
    model = EigenProRegressor(kernel, alpha=1, backend=SmallLimitsBackend()).fit(X, y)
    assert model.dtype_ == np.float32

    def predict_point(x):
        return model.predict(x[None])[0]

    start = np.full(features, -0.4)
    assert_close(*(approx_fprime(start, predict_point, h) for h in (1e-8, 1e-5)), 1e-3)
    assert abs(minimize(predict_point, start).x[:2] - 0.3).max() < 0.25
