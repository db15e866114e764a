"""Systems that are singular, badly scaled, or too ill-conditioned for float32."""

import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator
from sklearn_eigenpro._solvers import policy

from ..reference import (
    assert_close,
    compute_kernel_matrix,
    compute_residual,
    make_regression_data,
)

DIRECT_AND_BLOCK = pytest.mark.parametrize("solver", ["direct", "block"])


def make_singular_problem(name, rng):
    X, y = make_regression_data(rng, 500, 2)
    if name == "near-duplicates":
        X[250:] = X[:250] + 1e-7
        y[250:] = y[:250] + 0.1 * rng.standard_normal(250)
        return X, y, {"kernel": "matern52", "bandwidth": 0.3}
    if name == "wide gaussian":
        return X, y, {"kernel": "gaussian", "bandwidth": 100}
    if name == "smooth gaussian":
        return X, y, {"kernel": "gaussian", "bandwidth": 0.7}
    return X, y + X[:, 0], {"kernel": "linear"}


@DIRECT_AND_BLOCK
@pytest.mark.parametrize(
    "name", ["near-duplicates", "wide gaussian", "smooth gaussian", "linear"]
)
def test_singular_system_warns_and_gives_usable_model(backend, rng, solver, name):
    X, y, kernel = make_singular_problem(name, rng)
    model = KernelInterpolator(**kernel, solver=solver, backend=backend, random_state=0)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    assert model.alpha_ > 0 or not model.converged_
    assert model.alpha_ < 1e-3
    assert np.mean((model.predict(X) - y) ** 2) < 0.9 * np.mean(y**2)
    assert model.n_iter_ < model.max_iter


@DIRECT_AND_BLOCK
def test_laplace_kernel_interpolates_near_duplicates(backend, rng, solver):
    X, y, _ = make_singular_problem("near-duplicates", rng)
    model = KernelInterpolator(solver=solver, backend=backend, random_state=0).fit(X, y)
    assert compute_residual(model, y) <= 1e-6


@pytest.mark.parametrize("solver", ["direct", "block", "eigenpro", "sgd"])
def test_identity_kernel_converges_in_few_epochs(backend, rng, solver):
    X, y = make_regression_data(rng, 500)
    model = EigenProRegressor(
        "gaussian", bandwidth=1e-3, solver=solver, backend=backend
    )
    assert model.fit(X, y).n_iter_ <= (1 if solver in ("direct", "block") else 12)
    assert compute_residual(model, y) <= 1e-3


@pytest.mark.parametrize("solver", ["block", "eigenpro"])
def test_converges_with_heavy_tails_outliers_and_tight_cluster(backend, rng, solver):
    X = rng.standard_t(1.5, (450, 3))
    X[:5] *= 1e6
    X[5:60] = 40 + 1e-2 * rng.standard_normal((55, 3))
    y = np.sin(X[:, 0]) + 0.1 * rng.standard_normal(450)
    model = EigenProRegressor(
        bandwidth=2.0,
        alpha=0.3,
        solver=solver,
        subsample_size=30,
        max_iter=1000,
        backend=backend,
        random_state=0,
    )
    assert compute_residual(model.fit(X, y), y) <= 1e-3


@pytest.mark.parametrize("solver", ["block", "eigenpro", "sgd"])
def test_iterates_are_invariant_to_kernel_scale(rng, solver):
    X, y = make_regression_data(rng)

    def fit_scaled_kernel(scale):
        return EigenProRegressor(
            lambda A, B: scale * compute_kernel_matrix(A, B),
            alpha=scale,
            solver=solver,
            random_state=0,
        ).fit(X, y)

    unscaled, scaled = fit_scaled_kernel(1.0), fit_scaled_kernel(2.0**20)
    assert scaled.n_iter_ == unscaled.n_iter_
    assert_close(scaled.predict(X), unscaled.predict(X), 1e-5)


@pytest.mark.parametrize("solver", ["block", "eigenpro", "sgd", "chebyshev"])
def test_tiny_weights_do_not_slow_convergence(rng, solver):
    X, y = make_regression_data(rng, 400)
    weights = np.where(np.arange(400) < 10, 1e-4, 1)
    model = EigenProRegressor(alpha=1.0, solver=solver, max_iter=300, random_state=0)
    assert model.fit(X, y, weights).n_iter_ <= 1.2 * model.fit(X, y).n_iter_ + 3


@pytest.mark.parametrize(
    ("kernel", "tol"), [("laplace", 1e-3), ("gaussian", 1e-6), ("laplace", 1e-9)]
)
def test_float32_input_meets_tol_in_float64(backend, rng, kernel, tol):
    X, y = make_regression_data(rng, 800, 6, noise=0.5)
    X[400:] = X[:400] + 1e-3 * rng.standard_normal((400, 6))
    model = EigenProRegressor(
        kernel,
        alpha=1e-4,
        solver="block",
        max_iter=200,
        tol=tol,
        backend=backend,
        random_state=0,
    ).fit(X.astype(np.float32), y)
    assert model.converged_
    assert compute_residual(model, y) <= tol


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_unreachable_tol_stalls_early_with_warning(rng, dtype):
    X, y = make_regression_data(rng, 500)
    model = EigenProRegressor(solver="block", tol=1e-20, dtype=dtype, max_iter=500)
    with pytest.warns(ConvergenceWarning, match="stalled at a relative residual"):
        model.fit(X, y)
    assert not model.converged_
    assert model.n_iter_ < 100
    assert compute_residual(model, y) < 1e-11


def test_indefinite_kernel_is_solved_directly_and_rejected_by_iterative_solvers(
    backend, rng
):
    X, y = make_regression_data(rng, 300)
    parameters = {"kernel": "sigmoid", "gamma": 1.0, "alpha": 0.1}
    with warnings.catch_warnings(action="ignore"):
        expected = KernelRidge(**parameters).fit(X, y).predict(X)
    model = EigenProRegressor(**parameters, fit_intercept=False, backend=backend)
    assert_close(model.fit(X, y).predict(X), expected, 1e-7)
    for solver in ("block", "eigenpro", "sgd"):
        with pytest.raises(ValueError, match="not positive definite"):
            model.set_params(solver=solver).fit(X, y)


@pytest.mark.parametrize("solver", ["direct", "block"])
def test_kernel_that_overflows_float32_is_solved(backend, rng, solver):
    X, y = make_regression_data(rng, 100, 150)
    model = EigenProRegressor(
        "linear", alpha=0.01, solver=solver, backend=backend, tol=1e-6
    )
    assert_close(model.fit(1e25 * X, y).predict(1e25 * X), y, 1e-4)


def test_kernel_that_overflows_float64_raises_value_error(rng):
    X, y = make_regression_data(rng)
    with pytest.raises(ValueError, match="Scale the features"):
        EigenProRegressor("poly", degree=40).fit(1e10 * X, y)


@pytest.mark.parametrize(
    ("alpha", "stopping_parameters"),
    [
        (1e-12, {"early_stopping": True}),
        (0, {"tol": 0, "max_iter": 8}),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_numerical_breakdown_records_no_empty_epoch(
    backend, rng, monkeypatch, alpha, stopping_parameters
):
    breakdowns, original = [], policy._diagnose_failure

    def record_breakdown(config, history, constraints):
        breakdowns.append(history[-1].has_numerical_breakdown)
        return original(config, history, constraints)

    monkeypatch.setattr(policy, "_diagnose_failure", record_breakdown)
    X, y = make_regression_data(rng, 900, 2)
    model = EigenProRegressor(
        "gaussian", alpha=alpha, **stopping_parameters, backend=backend, random_state=1
    )
    # The median, since so small a ridge extrapolates wildly to a few held-out samples.
    assert np.median(abs(model.fit(X, y).predict(X) - y)) < y.std() / 2
    assert any(breakdowns)
    assert (model.history_["residual"] != 1).all()


@pytest.mark.parametrize("solver", ["direct", "block", "eigenpro", "chebyshev"])
@pytest.mark.parametrize("decay", [10, 0.5])
def test_converges_with_exponentially_decaying_weights(rng, solver, decay):
    X, y = make_regression_data(rng, 400)
    weights = np.exp(-np.arange(400) / decay)
    model = EigenProRegressor(
        alpha=0.01, solver=solver, max_iter=300, random_state=0
    ).fit(X, y, weights)
    assert compute_residual(model, y, weights) <= 1e-3


@pytest.fixture
def ill_conditioned_data(rng):
    """A nonsingular system on which the block solver's residual starts far above 1."""
    X = rng.standard_normal((3300, 8))
    return X, np.sin(2 * X.sum(axis=1))


def test_auto_falls_back_to_direct_when_block_solver_is_slow(ill_conditioned_data):
    model = EigenProRegressor("gaussian", alpha=1e-5, random_state=0)
    assert model.fit(*ill_conditioned_data).solver_ == "direct"
    assert compute_residual(model, ill_conditioned_data[1]) < 1e-6


def test_high_initial_residual_does_not_increase_alpha(ill_conditioned_data):
    model = EigenProRegressor(
        "gaussian", alpha=1e-5, solver="block", tol=0.1, random_state=0
    ).fit(*(each[:2000] for each in ill_conditioned_data))
    assert model.history_["residual"][:3].min() > 3
    assert (model.alpha_, model.converged_) == (1e-5, True)


def test_handled_overflow_emits_no_warning_from_threads(rng, threaded):
    X, y = make_regression_data(rng, 700, 40)
    model = EigenProRegressor("poly", solver="block", tol=0.1, random_state=0)
    assert model.fit(1e7 * X, y).converged_
