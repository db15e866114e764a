"""CPU features select the loop, but do not change the result."""

import pytest

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.backends.cpu import backend as cpu
from sklearn_eigenpro.backends.cpu import distance_loops, processor

from ..reference import compute_residual, make_regression_data


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.usefixtures("threaded")
def test_thirty_features_are_fused_only_with_avx512(rng, monkeypatch, has_avx512):
    monkeypatch.setattr(cpu, "_MIN_COMPILED_ENTRIES", 0)
    monkeypatch.setattr(processor, "_has_cpu_feature", lambda feature: has_avx512)
    calls, original = [], distance_loops.compile_fused_product
    monkeypatch.setattr(
        distance_loops,
        "compile_fused_product",
        lambda *key: calls.append(key) or original(*key),
    )
    X, y = make_regression_data(rng, 600, 30)
    model = EigenProRegressor(solver="block", dtype="float32").fit(X, y)
    assert compute_residual(model, y) <= 1e-3
    model.predict(X)
    assert bool(calls) == has_avx512
