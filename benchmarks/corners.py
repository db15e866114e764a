"""Fit and prediction times for many outputs, fingerprints, text and warm starts."""

import copy
import pickle

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from sklearn_eigenpro import EigenProRegressor

from . import data
from .measure import (
    measure_matmul_time,
    measure_min_time,
    prefault_memory,
    print_results,
    run_benchmarks,
    time_call,
)

ALPHA = 0.01


def _time_fit(X, y, **parameters):
    prefault_memory(3)
    model = EigenProRegressor(**parameters, alpha=ALPHA, random_state=0)
    return time_call(model.fit, X, y)


def _load_compiled_code(X, y, **parameters):
    EigenProRegressor(**parameters, alpha=ALPHA, solver="block").fit(X[:6000], y[:6000])


def compare_solver_choice(_data_directory):
    for n_samples, n_features, n_outputs in (
        (5000, 20, 10),
        (5000, 384, 100),
        (10_000, 20, 30),
        (10_000, 384, 100),
        (10_000, 64, 1000),
        (20_000, 384, 1),
        (20_000, 384, 100),
    ):
        X, y = data.make_synthetic_data(n_samples, n_features, n_outputs)
        _load_compiled_code(X, y)
        solvers = ("auto", "block", "direct")[: 2 + (n_samples <= 10_000)]
        fits = {solver: _time_fit(X, y, solver=solver) for solver in solvers}
        seconds = {f"{solver}_s": fit[0] for solver, fit in fits.items()}
        print_results(
            shape=(n_samples, n_features, n_outputs),
            selected=fits["auto"][1].solver_,
            **seconds,
        )


def compare_output_counts(_data_directory):
    X, y = data.make_synthetic_data(20_000, 392, 100)
    _load_compiled_code(X, y)
    one_time, many_time = (_time_fit(X, each)[0] for each in (y[:, 0], y))
    print_results(
        one_output_s=one_time, hundred_outputs_s=many_time, ratio=many_time / one_time
    )


def time_many_outputs(_data_directory):
    n_samples, n_features, n_outputs = 30_000, 64, 300
    X, y = data.make_synthetic_data(n_samples, n_features, n_outputs)
    _load_compiled_code(X, y)
    seconds, model = _time_fit(X, y)
    # An epoch multiplies half the kernel by the features, and all of it by the steps.
    flops = model.n_iter_ * n_samples**2 * (n_features + 2 * n_outputs)
    rate = 2 * n_samples**2 * n_outputs / measure_matmul_time(n_samples, n_outputs)
    print_results(
        fit_s=seconds,
        epochs=model.n_iter_,
        fraction_of_matmul_rate=flops / rate / seconds,
    )


def time_fingerprints(_data_directory):
    X, y = data.make_synthetic_data(30_000, 512)
    X_binary = (X > 0.85).astype(np.uint8)
    for kernel, X_input in (
        *((name, X_binary) for name in ("laplace", "laplacian", "tanimoto")),
        ("laplacian", X),
    ):
        _load_compiled_code(X_input, y, kernel=kernel)
        seconds, model = _time_fit(X_input, y, kernel=kernel)
        results = {"epochs": model.n_iter_, "model_MB": len(pickle.dumps(model)) / 1e6}
        print_results(kernel=kernel, input=X_input.dtype, fit_s=seconds, **results)


def _compare_prediction_times(X, y, queries, **parameters):
    models = [
        estimator_class(**parameters, alpha=ALPHA).fit(X, y)
        for estimator_class in (KernelRidge, EigenProRegressor)
    ]
    for X_test in queries:
        reference_time, eigenpro_time = (
            measure_min_time(model.predict, X_test, min_duration=0.3)
            for model in models
        )
        print_results(
            train_shape=X.shape,
            n_queries=X_test.shape[0],
            predict_s=eigenpro_time,
            speedup=reference_time / eigenpro_time,
        )


def time_text_predictions(data_directory):
    X, y, X_test, _ = data.load_preprocessed("newsgroups20", data_directory)
    _compare_prediction_times(
        X, np.eye(20)[y], (X_test, X_test[:1]), kernel="rbf", gamma=1
    )


def time_small_predictions(_data_directory):
    for n_features in (2, 8, 100, 3000):
        X, y = data.make_synthetic_data(2000, n_features, dtype=float)
        parameters = {"kernel": "rbf", "gamma": 2 / n_features}
        _compare_prediction_times(X[:1000], y[:1000], [X[1000:]], **parameters)


def time_warm_start(_data_directory):
    for n_samples, n_features in ((40_000, 8), (20_000, 384), (200_000, 2)):
        X, y = data.make_synthetic_data(n_samples, n_features)
        initial = slice(n_samples * 100 // 101)
        model = _time_fit(X[initial], y[initial], warm_start=True)[1]
        cold_time = _time_fit(X, y)[0]
        warm_time, warm_model = time_call(copy.copy(model).fit, X, y)
        print_results(
            shape=X.shape,
            cold_s=cold_time,
            warm_over_cold=warm_time / cold_time,
            epochs=warm_model.n_iter_,
        )


PARTS = {
    "output_counts": compare_output_counts,
    "solver_choice": compare_solver_choice,
    "many_outputs": time_many_outputs,
    "fingerprints": time_fingerprints,
    "text": time_text_predictions,
    "small_predictions": time_small_predictions,
    "warm_start": time_warm_start,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
