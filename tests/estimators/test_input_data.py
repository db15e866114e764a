"""Predictions are invariant to the container, dtype, offset and scale of the data."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sklearn_eigenpro import (
    EigenProRegressor,
    KernelInterpolator,
)

from ..reference import (
    assert_close,
    compute_residual,
    evaluate_wave,
    make_regression_data,
)
from ..resources import without_numba


def test_block_solver_supports_more_outputs_than_samples(backend, rng):
    X, y = make_regression_data(rng, 20, outputs=50)
    expected = EigenProRegressor().fit(X, y).predict(X)
    model = EigenProRegressor(solver="block", tol=1e-8, backend=backend)
    assert_close(model.fit(X, y).predict(X), expected, 1e-6)


@pytest.fixture(params=["direct", "block"])
def model(request, backend):
    return EigenProRegressor(
        solver=request.param, tol=1e-9, backend=backend, random_state=0
    )


@pytest.mark.parametrize("n_features", [3, 60])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e9)])
def test_predictions_are_invariant_to_feature_offset(
    model, rng, n_features, dtype, offset
):
    X, y = make_regression_data(rng, 150, n_features)
    X_shifted = (X + offset).astype(dtype)
    X = X_shifted - dtype(offset)
    expected = model.fit(X[:100], y[:100]).predict(X)
    assert_close(model.fit(X_shifted[:100], y[:100]).predict(X_shifted), expected, 1e-6)


def test_predictions_are_equivariant_to_target_offset_and_scale(model, rng):
    X, y = make_regression_data(rng, outputs=4)
    expected = model.fit(X, y).predict(X)
    scale, offset = np.array([1, 1e-20, 1e20, 1e3]), np.array([1e6, 0, 0, 0])
    model.fit(X, y * scale + offset)
    assert compute_residual(model, y * scale + offset) <= 1e-9
    assert_close((model.predict(X) - offset) / scale, expected, 1e-7)


def create_read_only_memmap(X, directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r")


CONTAINERS = {
    "uint8": lambda X, _: X.astype(np.uint8),
    "float16": lambda X, _: X.astype(np.float16),
    "big-endian": lambda X, _: X.astype(">f8"),
    "list": lambda X, _: X.tolist(),
    "fortran": lambda X, _: np.asfortranarray(X),
    "strided": lambda X, _: np.repeat(X, 2, axis=1)[:, ::2],
    "memory map": create_read_only_memmap,
    "pandas": lambda X, _: pd.DataFrame(X).astype({0: "Int64", 1: "uint8"}),
    "polars": lambda X, _: pytest.importorskip("polars").DataFrame(X),
    **{
        container.__name__: lambda X, _, container=container: container(
            X.astype(np.uint8)
        )
        for container in (
            sparse.csr_matrix,
            sparse.csc_array,
            sparse.coo_array,
            sparse.lil_array,
        )
    },
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kernel", ["laplace", "linear"])
@without_numba
def test_containers_match_float64_array_and_are_not_modified(
    model, rng, tmp_path, container, kernel
):
    X = rng.integers(0, 256, (40, 60)) * rng.integers(0, 2, (40, 60)).astype(float)
    y, X_converted = rng.random(40), CONTAINERS[container](X, tmp_path)
    expected = model.set_params(kernel=kernel).fit(X, y).predict(X)
    assert_close(model.fit(X_converted, y).predict(X_converted), expected, 1e-7)
    values = (
        X_converted.toarray()
        if sparse.issparse(X_converted)
        else np.asarray(X_converted, dtype=float)
    )
    np.testing.assert_array_equal(values, X)


def test_boolean_features_match_float_features(model, rng):
    X, y = rng.random((80, 9)) > 0.5, rng.random(80)
    expected = model.fit(X.astype(float), y).predict(X.astype(float))
    assert_close(model.fit(X, y).predict(X), expected, 1e-7)


def test_sparse_and_dense_inputs_are_interchangeable(model, rng):
    X, y = make_regression_data(rng)
    inputs = (X, sparse.csr_array(X))
    predictions = [
        model.fit(X_train, y).predict(X_test) for X_train in inputs for X_test in inputs
    ]
    for actual in predictions[1:]:
        assert_close(actual, predictions[0], 1e-7)


def test_duplicate_sparse_entries_are_summed(rng):
    X, y = make_regression_data(rng, 30)
    X_canonical = sparse.csr_array(X)
    csr_components = (
        X_canonical.data.repeat(2) / 2,
        X_canonical.indices.repeat(2),
        2 * X_canonical.indptr,
    )
    X_duplicated = sparse.csr_array(csr_components)
    assert_close(
        EigenProRegressor().fit(X_duplicated, y).predict(X),
        EigenProRegressor().fit(X, y).predict(X),
    )
    assert X_duplicated.nnz == 2 * X_canonical.nnz


def test_modifying_X_after_fit_does_not_change_predictions(model, rng):
    X, y = make_regression_data(rng)
    X_original = X.copy()
    expected = model.fit(X, y).predict(X_original)
    model.fit(X, y)
    X[:] = 0
    assert_close(model.predict(X_original), expected)


def test_copy_X_false_keeps_duplicate_and_zero_weight_samples(model, rng):
    X, y = make_regression_data(rng)
    X[1], weights = X[0], np.arange(200) % 7
    expected = model.fit(X, y, weights).predict(X)
    assert model.set_params(copy_X=False).fit(X, y, weights).X_fit_ is X
    assert_close(model.predict(X), expected, 1e-7)


def test_integer_weights_are_equivalent_to_repeated_samples(model, rng):
    X, y = make_regression_data(rng, 80)
    weights = rng.integers(0, 4, 80)
    expected = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).predict(X)
    assert_close(model.fit(X, y, weights).predict(X), expected, 1e-7)
    np.testing.assert_array_equal(model.support_, np.flatnonzero(weights))


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        ([[1.0, 2.0]], [3.0], 3.0),
        ([[1.0, 2.0]] * 4, [1.0, 2.0, 3.0, 6.0], 3.0),
        ([[0.0, 7.0], [1.0, 7.0], [5.0, 7.0]], [0.1] * 3, 0.1),
    ],
    ids=["one sample", "identical samples", "constant target and column"],
)
def test_degenerate_data_predicts_target_mean(model, X, y, expected):
    model.fit(X, y)
    assert 0 < model.bandwidth_ < np.inf
    assert model.predict([[1.0, 2.0], [9.0, 9.0]]) == pytest.approx([expected] * 2)


def test_single_sample_predictions_match_batch_predictions(model, rng):
    X, y = make_regression_data(rng, 150, 50)
    expected = model.fit(X, y).predict(X[:20])
    assert_close(
        np.concatenate([model.predict(sample[None]) for sample in X[:20]]), expected
    )


def test_sparse_input_with_mixed_column_densities_matches_dense(rng, monkeypatch):
    monkeypatch.setattr("sklearn_eigenpro._operator.inverted_index._CHUNK_SIZE", 90)
    X = rng.random((300, 200)) * (rng.random((300, 200)) < np.geomspace(1e-3, 1, 200))
    sparse_model, dense_model = (
        EigenProRegressor().fit(container(X[:250]), X[:250].sum(axis=1))
        for container in (sparse.csr_array, np.asarray)
    )
    for X_test in (X, X[-1:], 0 * X[:1]):
        actual = sparse_model.predict(sparse.csr_array(X_test))
        assert_close(actual, dense_model.predict(X_test), 1e-9)


@pytest.mark.parametrize(
    ("kernel", "offset"),
    [("laplace", 273.15), ("matern52", -1e6), ("cauchy", 101325), ("laplacian", 40)],
)
def test_interpolator_is_equivariant_to_target_offset(rng, kernel, offset):
    X, X_new = rng.random((2, 50, 2))
    model = KernelInterpolator(kernel, bandwidth=0.3)
    expected = model.fit(X, evaluate_wave(X)).predict(X_new)
    assert_close(
        model.fit(X, evaluate_wave(X) + offset).predict(X_new) - offset, expected, 1e-7
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("solver", ["direct", "block"])
@pytest.mark.parametrize("scale", [1e-170, 1e200])
def test_predictions_are_invariant_to_extreme_feature_scale(
    rng, container, solver, scale
):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(solver=solver, tol=1e-7)
    expected = model.fit(X, y).predict(X + 0.1)
    model.fit(container(scale * X), y)
    assert_close(model.predict(container(scale * (X + 0.1))), expected, 1e-5)


@pytest.mark.parametrize("n_features", [3, 70])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distant_sample_is_predicted_as_intercept(backend, rng, dtype, n_features):
    X, y = make_regression_data(rng, 100, n_features)
    model = EigenProRegressor(dtype=dtype, backend=backend).fit(X, y)
    X[:2, 1] = 1e39, -1e308
    assert model.predict(X[:2]) == pytest.approx([model.intercept_] * 2)


@pytest.mark.parametrize("copy_X", [True, False])
@pytest.mark.parametrize("kernel", ["laplace", "linear", "poly"])
def test_zero_weight_outliers_do_not_change_predictions(kernel, copy_X):
    X, y = np.r_[0:4, [1e20] * 6][:, None], np.arange(10) % 2
    model = EigenProRegressor(kernel, copy_X=copy_X).fit(X, y, np.arange(10) < 4)
    assert_close(
        model.predict(X[:4]), EigenProRegressor(kernel).fit(X[:4], y[:4]).predict(X[:4])
    )
