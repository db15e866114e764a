"""The Nyström least-squares solver, which n_centers selects."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro._solvers import normal_equations

from ..reference import assert_close, compute_kernel_matrix, make_regression_data


def solve_normal_equations(X, y, weights, centers, kernel, bandwidth, alpha):
    cross_kernel = compute_kernel_matrix(X, centers, kernel, bandwidth)
    center_kernel = compute_kernel_matrix(centers, centers, kernel, bandwidth)
    mean = np.average(y, axis=0, weights=weights)
    normal = cross_kernel.T @ (weights[:, None] * cross_kernel) + alpha * center_kernel
    coef = np.linalg.solve(normal, cross_kernel.T @ (weights[:, None] * (y - mean)))
    return cross_kernel @ coef + mean, np.trace(coef.T @ center_kernel @ coef) ** 0.5


@pytest.mark.parametrize(
    ("kernel", "alpha", "is_explicit"),
    [
        ("laplace", 0, True),
        ("laplace", 0.5, False),
        ("gaussian", 0, False),
        ("gaussian", 0.5, True),
    ],
)
def test_solution_matches_dense_solve(backend, rng, kernel, alpha, is_explicit):
    X, y = make_regression_data(rng, 800, outputs=2)
    weights = rng.uniform(0.2, 3, 800)
    model = EigenProRegressor(
        kernel,
        bandwidth=1.0,
        alpha=alpha,
        tol=1e-9,
        n_centers=rng.standard_normal((150, 4)) if is_explicit else 150,
        backend=backend,
        random_state=0,
    ).fit(X, y, weights)
    expected, norm = solve_normal_equations(
        X, y, weights, model.X_fit_, kernel, 1.0, alpha
    )
    assert model.converged_
    assert model.X_fit_.shape == (150, 4)
    assert_close(model.predict(X), expected, 1e-5)
    assert model.rkhs_norm_ == pytest.approx(norm, rel=1e-4)
    mse = np.average(((expected - y) ** 2).mean(axis=1), weights=weights)
    assert model.history_["train_mse"][-1] == pytest.approx(mse)


def test_tol_bounds_the_error_of_the_fitted_values(rng):
    X, y = make_regression_data(rng, 10_000, outputs=1)
    model = EigenProRegressor(n_centers=400, tol=1e-2, random_state=0).fit(X, y)
    exact, _ = solve_normal_equations(
        X, y, np.ones(10_000), model.X_fit_, "laplace", model.bandwidth_, 1e-2
    )
    error = np.linalg.norm(model.predict(X) - exact) / np.linalg.norm(exact - y.mean())
    assert model.n_iter_ > 1
    assert error < 2e-2


def test_all_samples_as_centers_match_exact_model(rng):
    X, y = make_regression_data(rng)
    nystrom_model = EigenProRegressor(n_centers=10**6, tol=1e-8).fit(X, y)
    assert_close(
        nystrom_model.predict(X), EigenProRegressor().fit(X, y).predict(X), 1e-6
    )


@pytest.mark.parametrize("form", ["sparse", "precomputed"])
def test_sparse_and_precomputed_inputs_match_dense(rng, form):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(bandwidth=1.0, n_centers=30, random_state=0)
    dense_model = clone(model)
    if form == "sparse":
        inputs = sparse.csr_array(X)
    else:
        inputs = compute_kernel_matrix(X, X)
        model.set_params(kernel="precomputed", bandwidth="scale")
    dense_model.set_params(n_centers=X[model.fit(inputs, y).support_], tol=1e-7)
    assert_close(model.predict(inputs), dense_model.fit(X, y).predict(X), 1e-6)


def test_early_stopping_restores_best_epoch_and_warm_start_keeps_centers(backend, rng):
    X, y = make_regression_data(rng, 1500)
    model = EigenProClassifier(
        n_centers=150, early_stopping=True, backend=backend, random_state=0
    )
    model.fit(X[:1200], y[:1200] > 0, X_val=X[1200:], y_val=y[1200:] > 0)
    error = 1 - model.score(X[1200:], y[1200:] > 0)
    assert model.history_["val_error"][model.best_epoch_ - 1] == pytest.approx(error)

    model.set_params(early_stopping=False, warm_start=True, tol=1e-6).fit(X, y > 0)
    centers = model.support_
    assert model.fit(X, y > 0).n_iter_ == 1
    np.testing.assert_array_equal(model.support_, centers)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_centers": 0}, "n_centers"),
        ({"n_centers": 0.5}, "n_centers"),
        ({"n_centers": np.ones((3, 9))}, "9 features"),
        ({"n_centers": 5, "solver": "sgd"}, "solver of its own"),
        ({"n_centers": 200, "max_memory": "1MB"}, "n_centers=200 requires max_memory"),
        ({"n_centers": 5, "learning_rate": 1}, "solver of its own"),
        ({"n_centers": 5, "dtype": "float32"}, "requires float64"),
    ],
)
def test_invalid_parameters_raise_value_error(rng, parameters, message):
    with pytest.raises(ValueError, match=message):
        EigenProRegressor(**parameters).fit(*make_regression_data(rng))


@pytest.mark.parametrize("kernel", ["laplace", "gaussian"])
def test_many_centers_give_the_same_model_and_calibrated_intervals(
    rng, monkeypatch, kernel
):
    X = rng.standard_normal((5000, 5))
    y = np.sin(2 * X[:, 0]) + 0.3 * rng.standard_normal(5000)
    model = EigenProRegressor(kernel, alpha=0.01, n_centers=300, random_state=0)
    expected = model.fit(X[:3000], y[:3000]).predict(X[3000:])
    monkeypatch.setattr(normal_equations, "_MANY_CENTERS", 0)
    monkeypatch.setattr(normal_equations, "_MAX_SAMPLE_COST_IN_EPOCHS", 0)
    assert model.fit(X[:3000], y[:3000]).n_iter_ > 3
    assert np.std(model.predict(X[3000:]) - expected) < 0.01
    lower, upper = model.predict_interval(X[3000:])
    assert np.mean((lower < y[3000:]) & (y[3000:] < upper)) == pytest.approx(
        0.9, abs=0.05
    )
