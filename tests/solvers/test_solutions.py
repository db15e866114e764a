"""Every solver, on every backend, matches a dense float64 solve."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from sklearn_eigenpro import EigenProRegressor

from ..reference import (
    ITERATIVE,
    PROFILES,
    SOLVERS,
    assert_close,
    compute_kernel_matrix,
    compute_predictions,
    compute_residual,
    make_regression_data,
)
from ..resources import without_numba


def assert_matches_dense_solve(backend, rng, solver, kernel):
    X, y = make_regression_data(rng, 120, outputs=2)
    weights, X_new = rng.uniform(0.5, 2, 120), rng.standard_normal((9, 4))
    model = EigenProRegressor(
        kernel,
        bandwidth=0.7,
        alpha=1.0,
        solver=solver,
        tol=1e-7,
        max_iter=300,
        batch_size=41,
        subsample_size=30,
        condition_number=10,
        backend=backend,
        random_state=0,
    ).fit(X, y, weights)
    assert model.converged_
    assert compute_residual(model, y, weights) <= 1e-7
    expected = compute_predictions(X, y, X_new, kernel, 0.7, 1.0, weights)
    assert_close(model.predict(X_new), expected, 1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_solver_matches_dense_solve(backend, rng, solver):
    assert_matches_dense_solve(backend, rng, solver, "laplace")


@without_numba
@pytest.mark.parametrize("solver", ["direct", "block"])
@pytest.mark.parametrize("kernel", PROFILES)
def test_each_kernel_matches_dense_solve(backend, rng, solver, kernel):
    assert_matches_dense_solve(backend, rng, solver, kernel)


@given(
    sample_count=st.integers(2, 150),
    feature_count=st.sampled_from([1, 2, 7, 50, 70]),
    output_count=st.sampled_from([1, 3, 20]),
    batch_size=st.integers(7, 60),
    subsample_size=st.integers(1, 30),
    solver=st.sampled_from(["direct", "block", "eigenpro"]),
    kernel=st.sampled_from(["laplace", "gaussian"]),
    input_type=st.sampled_from([np.float32, np.float64]),
    dtype=st.sampled_from(["auto", "float32", "float64"]),
    is_weighted=st.booleans(),
    max_memory=st.sampled_from(["2MB", "auto"]),
)
def test_solution_matches_dense_solve_for_any_shape(
    backend,
    sample_count,
    feature_count,
    output_count,
    batch_size,
    subsample_size,
    solver,
    kernel,
    input_type,
    dtype,
    is_weighted,
    max_memory,
):
    rng = np.random.default_rng(sample_count)
    X, y = make_regression_data(rng, sample_count, feature_count, output_count)
    X, weights = (
        X.astype(input_type),
        rng.uniform(0.1, 3, sample_count) if is_weighted else None,
    )
    model = EigenProRegressor(
        kernel,
        alpha=1.0,
        solver=solver,
        tol=1e-4,
        max_iter=500,
        batch_size=batch_size,
        subsample_size=subsample_size,
        dtype=dtype,
        max_memory=max_memory,
        backend=backend,
        random_state=0,
    ).fit(X, y, weights)
    assert compute_residual(model, y, weights) <= 1e-4
    actual = model.predict(X)
    assert actual.dtype == input_type
    assert_close(
        actual,
        compute_predictions(X, y, X, kernel, model.bandwidth_, 1.0, weights),
        3e-3,
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_history_and_norm_match_recomputed_values(backend, rng, solver):
    X, y = make_regression_data(rng, 150, outputs=2)
    X_val, y_val = make_regression_data(rng, 30, outputs=2)
    y, weights = y * [1, 50] + 3, rng.uniform(0.5, 2, 150)

    def fit_regressor(epochs):
        return EigenProRegressor(
            solver=solver,
            tol=0,
            max_iter=epochs,
            batch_size=32,
            condition_number=50,
            dtype="float64",
            backend=backend,
            random_state=0,
        ).fit(X, y, weights, X_val=X_val, y_val=y_val)

    history = fit_regressor(3).history_
    assert list(history["epoch"]) == ([1] if solver == "direct" else [1, 2, 3])
    assert (np.diff(history["time"]) > 0).all()
    for row, epoch in enumerate(history["epoch"]):
        model = fit_regressor(epoch)
        coef, K = (
            model.dual_coef_,
            compute_kernel_matrix(X, X, bandwidth=model.bandwidth_),
        )
        errors = ((K @ coef + model.intercept_ - y) ** 2).mean(axis=1)
        recomputed = {
            "residual": compute_residual(model, y, weights),
            "rkhs_norm": np.trace(coef.T @ K @ coef) ** 0.5,
            "train_mse": np.average(errors, weights=weights),
            "val_mse": ((model.predict(X_val) - y_val) ** 2).mean(),
        }
        assert {name: history[name][row] for name in recomputed} == pytest.approx(
            recomputed, rel=1e-7, abs=1e-11
        )
        assert model.rkhs_norm_ == pytest.approx(recomputed["rkhs_norm"])


@pytest.mark.parametrize("solver", ["direct", "block", "eigenpro"])
@pytest.mark.parametrize("input_format", ["sparse", "precomputed", "callable"])
def test_host_evaluated_kernels_match_dense_solve(backend, rng, solver, input_format):
    X, y = make_regression_data(rng, 150)
    X[abs(X) < 0.5] = 0
    X[:, 0] += np.arange(150) / 100
    kernel, inputs = {
        "sparse": ({"bandwidth": 1.0}, sparse.csr_array(X)),
        "precomputed": ({"kernel": "precomputed"}, compute_kernel_matrix(X, X)),
        "callable": ({"kernel": compute_kernel_matrix}, X),
    }[input_format]
    model = EigenProRegressor(
        **kernel, alpha=0.5, solver=solver, tol=1e-6, batch_size=40, backend=backend
    ).fit(inputs, y)
    assert_close(
        model.predict(inputs), compute_predictions(X, y, X, "laplace", 1.0, 0.5), 1e-4
    )


@pytest.mark.parametrize("solver", ITERATIVE)
def test_backends_produce_identical_iterates(cupy_backend, rng, solver):
    X, y = make_regression_data(rng, 300)
    model = EigenProRegressor(
        solver=solver,
        tol=0,
        max_iter=2,
        batch_size=50,
        subsample_size=40,
        dtype="float64",
        random_state=0,
    )
    on_cpu = model.set_params(backend="numpy").fit(X, y).dual_coef_
    assert_close(
        model.set_params(backend=cupy_backend).fit(X, y).dual_coef_, on_cpu, 1e-6
    )
