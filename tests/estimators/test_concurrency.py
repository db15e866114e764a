"""Thread safety, forks, interrupts and reproducibility of multithreaded fits."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro._solvers import block

from ..reference import assert_close, compute_residual, make_regression_data
from ..resources import get_blas_thread_counts

pytestmark = pytest.mark.usefixtures("two_blas_threads")


def test_same_random_state_gives_bitwise_identical_coefficients(threaded, rng):
    X, y = make_regression_data(rng, 900)
    coef, same_seed_coef, other_seed_coef = (
        EigenProRegressor(solver="block", random_state=seed).fit(X, y).dual_coef_
        for seed in (0, 0, 1)
    )
    assert (coef == same_seed_coef).all()
    assert (coef != other_seed_coef).any()


def get_thread_state():
    return {
        thread for thread in threading.enumerate() if "eigenpro" in thread.name
    }, get_blas_thread_counts()


def test_predict_during_refit_uses_previous_model(rng):
    X, y = make_regression_data(rng, 100)
    model, predictions = EigenProRegressor().fit(X, y), []
    expected = model.predict(X)

    def predict_and_compute_kernel(A, B):
        with ThreadPoolExecutor(1) as executor:
            predictions.append(executor.submit(model.predict, X).result())
        return A @ B.T

    model.set_params(kernel=predict_and_compute_kernel).fit(X[:, :2], -y)
    assert_close(np.array(predictions), np.tile(expected, (len(predictions), 1)))


def test_keyboard_interrupt_restores_threads_and_allows_warm_start(
    threaded, rng, monkeypatch
):
    X, y = make_regression_data(rng, 1500)
    model = EigenProRegressor(solver="block", batch_size=60, random_state=0)
    uninterrupted_residuals = model.fit(X, y).history_["residual"]
    initial_thread_state, calls, step = (
        get_thread_state(),
        [],
        block._FactoredBatch.compute_step,
    )
    steps_per_epoch = 1500 // 35

    def step_or_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 3 * steps_per_epoch:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(block._FactoredBatch, "compute_step", step_or_interrupt)
    model = EigenProRegressor(**model.get_params())
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert get_thread_state() == initial_thread_state
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.set_params(warm_start=True).fit(X, y)
    assert model.history_["residual"][0] < uninterrupted_residuals[1]
    assert compute_residual(model, y) <= 1e-3


def fit_dual_coef(seed):
    X, y = make_regression_data(np.random.default_rng(seed), 500)
    return EigenProRegressor(solver="block", random_state=0).fit(X, y).dual_coef_


def test_concurrent_fits_match_serial_fits(threaded):
    initial_thread_state = get_thread_state()
    with ThreadPoolExecutor(2) as pool:
        concurrent_coefs = list(pool.map(fit_dual_coef, range(4)))
    assert get_thread_state() == initial_thread_state
    assert_close(
        np.array(concurrent_coefs), np.array(list(map(fit_dual_coef, range(4)))), 1e-4
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_in_forked_process_matches_parent(threaded):
    expected = fit_dual_coef(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(
            pool.apply_async(fit_dual_coef, [0]).get(60), expected
        )
