"""Reduced precision is used only where its errors are negligible."""

import numpy as np
import pytest

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro._operator import QUANTIZED_16, MatrixFreeOperator, factory
from sklearn_eigenpro.backends.cpu import backend as cpu
from sklearn_eigenpro.backends.cpu import processor, quantized

from ..reference import (
    assert_close,
    compute_kernel_matrix,
    compute_residual,
    make_regression_data,
)
from ..resources import SmallLimitsBackend


@pytest.fixture
def quantized_epochs(monkeypatch, threaded):
    """Enable quantization on any processor, and record which epochs use it."""
    monkeypatch.setattr(cpu, "_MIN_COMPILED_ENTRIES", 0)
    monkeypatch.setattr(processor, "has_avx512_vnni", lambda: True)
    monkeypatch.setattr(factory, "LOOKUP_FLOPS", 10**9)
    is_quantized, original = [], MatrixFreeOperator.start_sweep

    def record_sweep(operator, *arguments):
        is_quantized.append(operator.precision == QUANTIZED_16)
        return original(operator, *arguments)

    monkeypatch.setattr(MatrixFreeOperator, "start_sweep", record_sweep)
    return is_quantized


def fit_regressor(X, y, **parameters):
    settings = {"batch_size": 100, "random_state": 0} | parameters
    return EigenProRegressor(**settings).fit(X, y)


@pytest.mark.parametrize("shape", [(1, 1, 1), (6, 64, 8), (67, 130, 101)])
def test_quantized_tile_matches_dequantized_points(rng, shape):
    height, width, features = shape
    X, Z = (rng.standard_normal((n, features), np.float32) for n in (height, width))
    X[0] = Z[0] = 1e3  # the largest product that two samples can have
    X[-1, 1:] = 0
    left, right = (
        quantized.QuantizedPoints.from_samples(X),
        quantized.QuantizedPoints.from_samples(Z),
    )
    dequantized = [
        p.units[:, None] * p.coordinates[:, :features] for p in (left, right)
    ]
    assert_close(dequantized[0], X, 1e-3)
    out = np.empty((height, width), np.float32)
    quantized.compile_quantized_tile("t")(*left.operands, *right.operands, out)
    differences = dequantized[0][:, None] - dequantized[1]
    np.testing.assert_allclose(out, (differences**2).sum(axis=2), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("max_memory", ["auto", "2100kB"])
@pytest.mark.parametrize("tol", [1e-3, 1e-5])
def test_late_epochs_use_quantized_points(rng, quantized_epochs, tol, max_memory):
    X, y = make_regression_data(rng, 900, features=101, outputs=3)
    X[0], X[1] = 0, 50 * X[1]
    model = fit_regressor(X, y, tol=tol, max_memory=max_memory)
    assert not quantized_epochs[0]
    assert quantized_epochs[-1]
    assert model.converged_
    assert compute_residual(model, y) <= tol
    assert abs(model.history_["residual"][-1] - compute_residual(model, y)) < tol / 6


def test_tighter_tol_delays_quantization(rng, quantized_epochs):
    X, y = make_regression_data(rng, 1200, features=101)
    first_quantized_epochs = []
    for tol in (1e-2, 1e-5):
        quantized_epochs.clear()
        fit_regressor(X, y, tol=tol)
        first_quantized_epochs.append(quantized_epochs.index(True))
    assert first_quantized_epochs[0] + 2 < first_quantized_epochs[1]


@pytest.mark.parametrize(
    "parameters",
    [{"tol": 0, "max_iter": 12}, {"dtype": "float64"}, {"kernel": "laplacian"}],
    ids=str,
)
def test_unsupported_settings_disable_quantization(rng, quantized_epochs, parameters):
    fit_regressor(*make_regression_data(rng, 600, features=101), **parameters)
    assert len(quantized_epochs) > 2
    assert not any(quantized_epochs)


@pytest.mark.parametrize("is_error_estimated", [True, False])
def test_distant_clusters_meet_tol_despite_quantization_error(
    rng, quantized_epochs, monkeypatch, is_error_estimated
):
    X, y = make_regression_data(rng, 1000, features=101)
    X[1::4, 5] += 1e4
    X[3::4, 5] -= 1e4
    if not is_error_estimated:
        zero_error = property(lambda _: 0.0, lambda *_: None)
        monkeypatch.setattr(MatrixFreeOperator, "entry_error", zero_error)
    model = fit_regressor(X, y, bandwidth=14, dtype="float32")
    assert quantized_epochs[1] != is_error_estimated
    assert compute_residual(model, y) <= 1e-3


@pytest.fixture
def small_backend():
    return SmallLimitsBackend()


@pytest.mark.parametrize("tol", [10, 1e-3, 1e-11])
def test_many_outputs_use_one_float32_factorization(rng, small_backend, tol):
    X, y = make_regression_data(rng, 300, outputs=5)
    weights = rng.uniform(0.5, 2, 300)
    model = EigenProRegressor(alpha=0.01, tol=tol, backend=small_backend).fit(
        X, y, weights
    )
    assert (
        model.solver_,
        model.converged_,
        small_backend.get_factored_dtypes(300),
    ) == (
        "direct",
        True,
        ["float32"],
    )
    assert compute_residual(model, y, weights) <= min(tol, 1e-3)
    K = compute_kernel_matrix(X, X, bandwidth=model.bandwidth_)
    norm = np.trace(model.dual_coef_.T @ K @ model.dual_coef_) ** 0.5
    assert model.rkhs_norm_ == pytest.approx(norm, rel=1e-9)


@pytest.mark.parametrize("alpha", [1e-5, 1e-8])
def test_inaccurate_float32_factorization_falls_back_to_float64(
    rng, small_backend, alpha
):
    X, y = make_regression_data(rng, 300, features=2, outputs=5)
    model = EigenProRegressor("gaussian", alpha=alpha, backend=small_backend).fit(X, y)
    assert small_backend.get_factored_dtypes(300) == ["float32", "float64"]
    assert compute_residual(model, y) <= 1e-3


def test_large_memory_map_is_not_loaded_for_factorization(rng, small_backend, tmp_path):
    X, y = make_regression_data(rng, 1000, features=4000, outputs=4)
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = EigenProRegressor(max_memory="17MB", copy_X=False, backend=small_backend)
    assert model.fit(mapped, y).converged_
    assert not small_backend.get_factored_dtypes(1000)
