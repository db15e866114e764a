"""Gradient descent and its accelerations, on a matrix whose spectrum is known."""

import numpy as np
import pytest
from scipy.linalg import hadamard
from scipy.special import eval_chebyt, eval_chebyu
from sklearn.exceptions import ConvergenceWarning

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator

from ..reference import assert_close, compute_residual, make_regression_data

MOMENTUM_SOLVERS = ["nesterov", "richardson", "chebyshev"]
EIGENVALUES = np.geomspace(1, 1e-4, 32)


def measure_error_factors(solver, epochs, kappa):
    """Return the fraction of the error left along each eigenvector, with η = 1."""
    # Hadamard eigenvectors give a constant diagonal, so scaling changes nothing.
    vectors = hadamard(32) / 32**0.5
    K, y = vectors * EIGENVALUES @ vectors.T, vectors.sum(axis=1)
    model = KernelInterpolator(
        "precomputed",
        fit_intercept=False,
        solver=solver,
        n_components=0,
        batch_size=32,
        learning_rate=K[0, 0],
        condition_number=kappa,
        tol=0,
        max_iter=epochs,
        dtype="float64",
    ).fit(K, y)
    return vectors.T @ (y - K @ model.dual_coef_)


def evaluate_error_polynomial(solver, k, kappa):
    """Return the closed form of the error factors, in x = 1 - ηλ."""
    x, rho = 1 - EIGENVALUES, 1 - 1 / kappa
    if solver == "sgd":
        return x**k
    if solver == "chebyshev":
        return eval_chebyt(k, x / rho) / eval_chebyt(k, 1 / rho)
    # p⁺ = b p - c p⁻ with p₀ = 1 and p₁ = x, solved by second-kind polynomials.
    if solver == "richardson":
        omega = 2 / (1 + (1 - rho**2) ** 0.5)
        b, c = omega * x, omega - 1
    else:
        theta = (1 - kappa**-0.5) / (1 + kappa**-0.5)
        b, c = (1 + theta) * x, theta * x + 1e-300
    t = b / (2 * c**0.5)
    return c ** ((k - 1) / 2) * x * eval_chebyu(k - 1, t) - c ** (k / 2) * eval_chebyu(
        k - 2, t
    )


@pytest.mark.parametrize("solver", ["sgd", *MOMENTUM_SOLVERS])
@pytest.mark.parametrize("epochs", [2, 3, 25])
def test_error_matches_closed_form_polynomial(solver, epochs):
    assert_close(
        measure_error_factors(solver, epochs, 400),
        evaluate_error_polynomial(solver, epochs, 400),
        1e-8,
    )


def test_solvers_rank_as_predicted_on_small_eigenvalues():
    order = ["chebyshev", "richardson", "nesterov", "sgd"]
    is_small = EIGENVALUES < 1 / 100
    factors = np.array(
        [measure_error_factors(solver, 20, 100)[is_small] for solver in order]
    )
    assert (np.diff(factors, axis=0) > 0).all()


@pytest.mark.parametrize("solver", MOMENTUM_SOLVERS)
@pytest.mark.parametrize("kappa", [1, 3, 3000])
@pytest.mark.parametrize("rank", [0, 10])
def test_converges_with_wrong_condition_number(rng, solver, kappa, rank):
    X, y = make_regression_data(rng, 80)
    model = EigenProRegressor(
        alpha=0.5,
        solver=solver,
        condition_number=kappa,
        n_components=rank,
        max_iter=3000,
        random_state=0,
    ).fit(X, y)
    assert model.n_components_ == rank
    assert compute_residual(model, y) <= 1e-3


@pytest.mark.parametrize("solver", ["sgd", "eigenpro", *MOMENTUM_SOLVERS])
def test_excessive_learning_rate_is_reduced_without_divergence(backend, rng, solver):
    X, y = make_regression_data(rng, 150)
    model = EigenProRegressor(
        alpha=1.0,
        solver=solver,
        learning_rate=50,
        max_iter=400,
        condition_number=30,
        backend=backend,
        random_state=0,
    ).fit(X, y)
    assert model.learning_rate_ < 50
    assert model.history_["residual"].max() < 3
    assert compute_residual(model, y) <= 1e-3


def test_preconditioner_reduces_epoch_count(rng):
    X, y = make_regression_data(rng, 600)
    model = EigenProRegressor(
        alpha=0.1, max_iter=5000, batch_size=200, tol=1e-2, random_state=0
    )
    epoch_count = model.set_params(solver="eigenpro").fit(X, y).n_iter_
    with pytest.warns(ConvergenceWarning):
        model.set_params(solver="sgd", max_iter=10 * epoch_count).fit(X, y)
    assert model.n_iter_ == 10 * epoch_count
