"""Peak memory of ``fit`` and ``predict``, and the ``max_memory`` parameter."""

import copy
import gc
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro._operator import (
    Budget,
    DiagonalRegularizer,
    Workload,
    build_operator,
    choose_implementation,
)
from sklearn_eigenpro._operator.rows import StreamedRows
from sklearn_eigenpro.backends import NumpyBackend
from sklearn_eigenpro.kernels import Laplace

from ..reference import assert_close, make_regression_data
from ..resources import assert_peak_below

pytestmark = pytest.mark.usefixtures("two_blas_threads")


@pytest.mark.parametrize(
    ("solver", "batch_size", "n_features"),
    [
        ("block", "auto", 3),
        ("block", "auto", 70),
        ("eigenpro", "auto", 70),
        ("sgd", 2000, 70),
        ("eigenpro", 2000, 3),
        ("nesterov", "auto", 3),
    ],
)
def test_iterative_fit_stays_within_max_memory(rng, n_features, solver, batch_size):
    X, y = make_regression_data(rng, 2000, n_features)  # the kernel matrix is 32 MB
    model = EigenProRegressor(
        solver=solver, batch_size=batch_size, tol=0, max_iter=2, max_memory="8MB"
    )
    assert_peak_below(8e6 + 2 * X.nbytes + 40 * y.nbytes, lambda: model.fit(X, y))


@pytest.mark.parametrize(
    "parameters",
    [
        {"solver": "direct"},
        {"solver": "block"},
        {"n_centers": 640},
        {"bandwidth": "learn", "alpha": "cv"},
    ],
)
@pytest.mark.usefixtures("few_learning_steps")
def test_fit_with_dense_factorizations_stays_within_max_memory(rng, parameters):
    X, y = make_regression_data(
        rng,
        1000 if parameters.get("solver") == "direct" else 2000,
        8 if "bandwidth" in parameters else 120,
    )
    model = EigenProRegressor(**parameters, max_memory="20MB")
    assert_peak_below(20e6 + 2 * X.nbytes, lambda: model.fit(X, y))


@pytest.mark.parametrize("parameters", [{}, {"n_centers": 100}])
def test_memmap_is_streamed_without_full_copy(rng, tmp_path, parameters):
    X, y = make_regression_data(rng, 1210, 2000)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    X_memmap = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = EigenProRegressor(
        **parameters, max_memory="8MB", copy_X=False, tol=0, max_iter=1, random_state=0
    )
    assert X_memmap.nbytes > 9.6e6
    assert_peak_below(9.6e6, lambda: model.fit(X_memmap, y).predict(X_memmap[:50]))
    streamed_predictions = model.predict(X_memmap[:50])
    in_memory_predictions = model.set_params(max_memory="1GB").predict(X_memmap)
    assert_close(streamed_predictions, in_memory_predictions[:50], 1e-4)
    assert model.history_["train_mse"][-1] == pytest.approx(
        np.mean((in_memory_predictions - y) ** 2), rel=1e-3
    )


def test_predict_reads_streamed_training_data_once(rng, tmp_path, monkeypatch):
    X, y = make_regression_data(rng, 600, 300)
    np.save(tmp_path / "X.npy", X)
    model = EigenProRegressor(copy_X=False, max_memory="2MB", tol=0, max_iter=1)
    model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    loaded_row_counts, load = [], StreamedRows.load
    monkeypatch.setattr(
        StreamedRows,
        "load",
        lambda rows: loaded_row_counts.append(len(rows)) or load(rows),
    )
    model.predict(X[:90])
    assert sum(loaded_row_counts) == 600 + 90


@pytest.mark.parametrize(
    ("n_samples", "n_classes", "max_memory"),
    [(430_000, 10**5, "auto"), (10_000, 500, "100MB")],
)
def test_too_many_classes_raise_value_error_before_allocation(
    rng, n_samples, n_classes, max_memory
):
    X, y = rng.random((n_samples, 1)), np.arange(n_samples) % n_classes
    model = EigenProClassifier(max_memory=max_memory)

    def assert_fit_raises():
        with pytest.raises(ValueError, match=rf"{n_classes:,} classes.*a regressor"):
            model.fit(X, y)

    assert_peak_below(1e6 + 10 * X.nbytes, assert_fit_raises)


@pytest.mark.parametrize("solver", ["auto", "block", "eigenpro", "direct"])
def test_fit_with_many_classes_stays_within_max_memory(rng, solver):
    X, y = rng.random((1000, 3)), np.arange(1000) % 120
    model = EigenProClassifier(solver=solver, tol=0, max_iter=4, max_memory="36MB")
    assert_peak_below(36e6, lambda: model.fit(X, y))


def test_predict_with_many_classes_stays_within_max_memory(rng):
    X, y = rng.random((1000, 3)), np.arange(1000) % 120
    model = EigenProClassifier(max_memory="36MB").fit(X, y)
    X_test = rng.random((40_000, 3))  # the decision values are 38 MB
    assert_peak_below(36e6, lambda: model.predict(X_test))


def test_sparse_input_is_not_densified(rng):
    columns = rng.integers(0, 1000, 6000) * 100  # a dense X would be 240 MB
    X = sparse.csr_array(
        (rng.random(6000), (np.arange(6000) // 20, columns)), (300, 10**5)
    )
    model = EigenProRegressor(solver="block")
    assert_peak_below(20e6, lambda: model.fit(X, rng.random(300)).predict(X))


def test_predict_beyond_int32_kernel_entries_stays_within_max_memory(rng):
    X, y = make_regression_data(rng, 2200, 2)
    model = EigenProRegressor(dtype="float32", tol=1e-2, max_memory="120MB").fit(X, y)
    X_test, last_predictions = rng.standard_normal((10**6, 2)), {}
    assert len(X_test) * len(X) > 2**31
    assert_peak_below(
        120e6, lambda: last_predictions.update(values=model.predict(X_test)[-99:])
    )
    assert_close(last_predictions["values"], model.predict(X_test[-99:]), 1e-3)


@pytest.mark.parametrize("max_memory", ["auto", "1000TB"])
def test_direct_solve_exceeding_memory_raises_value_error(rng, max_memory):
    X, y = make_regression_data(rng, 10**6, 1)
    with pytest.raises(
        ValueError, match=r'requires max_memory="8800GB.*solver="block"'
    ):
        EigenProRegressor(alpha=1, solver="direct", max_memory=max_memory).fit(X, y)


@pytest.mark.parametrize(
    "parameters", [{}, {"batch_size": 150}, {"solver": "eigenpro", "n_components": 30}]
)
def test_insufficient_max_memory_error_reports_exact_minimum(backend, rng, parameters):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(**parameters, alpha=1, max_memory=1000, backend=backend)
    with pytest.raises(ValueError, match="One batch of solver") as error_info:
        model.fit(X, y)
    minimum_memory = str(error_info.value).split('"')[1]
    assert model.set_params(max_memory=minimum_memory).fit(X, y).converged_
    with pytest.raises(ValueError, match="One batch of solver"):
        model.set_params(
            max_memory=1000 * (int(minimum_memory.removesuffix("kB")) - 1)
        ).fit(X, y)


def test_repeated_fits_do_not_leak_memory(threaded, rng):
    X, y = make_regression_data(rng, 800)
    model, allocated_bytes = EigenProRegressor(solver="block"), []
    gc.disable()  # memory held by reference cycles counts as a leak
    tracemalloc.start()
    try:
        for _ in range(10):
            model.fit(X, y).predict(X)
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert allocated_bytes[-1] - allocated_bytes[1] < 2e5


@pytest.mark.parametrize(
    ("total", "is_automatic", "has_many_epochs", "expected"),
    [
        (10**8, False, False, "CachedKernelOperator"),
        (10**6, True, True, "TriangularCacheOperator"),
        (10**6, True, False, "MatrixFreeOperator"),
        (10**6, False, True, "MatrixFreeOperator"),
    ],
)
def test_expensive_kernel_is_cached_as_far_as_the_budget_allows(
    rng, total, is_automatic, has_many_epochs, expected
):
    X, ridge = rng.standard_normal((800, 400)), DiagonalRegularizer(1.0, np.ones(800))
    with NumpyBackend().session(2**40, 400) as backend:
        operator = build_operator(
            Laplace(30),
            X,
            np.arange(800),
            ridge,
            Budget(backend, total, is_automatic=is_automatic),
        )
        assert (
            type(choose_implementation(operator, Workload(0, has_many_epochs))).__name__
            == expected
        )


def test_automatic_budget_takes_at_most_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "free_memory", lambda _: 10**9)
    budget = Budget.from_input(np.zeros((10**4, 1)), NumpyBackend(), None)
    assert budget.can_allocate(49 * 10**7)
    assert not budget.can_allocate(51 * 10**7)


def test_compact_features_stay_within_max_memory_after_predict(rng):
    X = rng.integers(0, 2, (1200, 1000), np.uint8)  # 9.6 MB in float64
    model = EigenProRegressor("tanimoto", alpha=1, tol=0.1, max_memory="6MB").fit(
        X, rng.random(1200)
    )
    assert_peak_below(6e6, lambda: copy.copy(model).predict(X[:100]))
