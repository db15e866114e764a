"""Speed across sizes, kernels, solvers and inputs, on synthetic data."""

import subprocess
import sys
import tempfile
import tracemalloc
from os import environ

import numpy as np
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

from .data import make_synthetic_data
from .measure import (
    compute_true_residual,
    measure_min_time,
    prefault_memory,
    print_results,
    run_benchmarks,
    run_in_subprocess,
    time_call,
)

ALPHA = 0.01


def _time_both_estimators(X, y, X_test, **parameters):
    """Time EigenProRegressor, after a warm-up fit, and KernelRidge on one problem."""
    parameters = {"kernel": "rbf", "gamma": 2 / X.shape[1], "alpha": ALPHA} | parameters
    model = EigenProRegressor(**parameters, fit_intercept=False, random_state=0)
    reference = KernelRidge(**parameters)
    first_fit_time = time_call(model.fit, X, y)[0]
    fit_time = measure_min_time(model.fit, X, y, min_duration=0.3)
    is_slow = X.shape[0] >= 5000
    prefault_memory(24 * X.shape[0] ** 2 / 1e9)
    reference_fit_time = (
        time_call(reference.fit, X, y)[0]
        if is_slow
        else measure_min_time(reference.fit, X, y, min_duration=0.3)
    )
    results = {
        "first_s": first_fit_time,
        "fit_s": fit_time,
        "KernelRidge_s": reference_fit_time,
        "fit_speedup": reference_fit_time / fit_time,
    }
    for label, X_query in (
        ("predict_speedup", X_test),
        ("one_sample_speedup", X_test[:1]),
    ):
        times = [
            measure_min_time(estimator.predict, X_query, min_duration=0.05)
            for estimator in (reference, model)
        ]
        results[label] = times[0] / times[1]
    difference = model.predict(X_test[:500]) - (
        expected := reference.predict(X_test[:500])
    )
    return results | {
        "relative_difference": float(
            np.linalg.norm(difference) / np.linalg.norm(expected)
        )
    }


def _time_problem_size(n_samples, n_features, n_outputs=1):
    X, y = make_synthetic_data(n_samples, n_features, n_outputs, float)
    return _time_both_estimators(
        X,
        y,
        make_synthetic_data(min(n_samples, 10_000), n_features, 1, float, seed=1)[0],
    )


def compare_with_kernel_ridge(_data_directory):
    for n_samples in (100, 1000, 3000, 10_000):
        for n_features in (8, 784):
            print_results(
                n_samples=n_samples,
                n_features=n_features,
                **run_in_subprocess(_time_problem_size, n_samples, n_features),
            )


def compare_default_fit(_data_directory):
    """Time a fit that selects alpha, over one ``KernelRidge`` fit."""
    for n_samples in (10, 30, 100, 300, 1000, 3000, 5000):
        X, y = make_synthetic_data(n_samples, 8, dtype=float)
        ours, theirs = (
            measure_min_time(model.fit, X, y)
            for model in (EigenProRegressor(), KernelRidge(0.01, kernel="rbf"))
        )
        print_results(n_samples=n_samples, fit_s=ours, over_kernel_ridge=ours / theirs)


def compare_with_large_kernel_ridge(_data_directory):
    for n_features in (8, 784):
        print_results(
            n_samples=20_000,
            n_features=n_features,
            **run_in_subprocess(_time_problem_size, 20_000, n_features),
        )


def compare_many_outputs(_data_directory):
    for n_outputs in (30, 1000):
        print_results(
            n_samples=10_000,
            n_features=100,
            n_outputs=n_outputs,
            **run_in_subprocess(_time_problem_size, 10_000, 100, n_outputs),
        )


def compare_input_types(_data_directory):
    X, y = make_synthetic_data(6000, 100, 1, float)
    for kernel in ("rbf", "laplacian", "linear", "poly", "cosine"):
        print_results(
            kernel=kernel, **_time_both_estimators(X, y, X[:2000] + 0.1, kernel=kernel)
        )
    X_sparse = sparse.csr_matrix(X * (abs(X) > 0.9))
    print_results(
        kernel="rbf, sparse", **_time_both_estimators(X_sparse, y, X_sparse[:2000])
    )
    K = rbf_kernel(X, gamma=0.02)
    print_results(
        kernel="precomputed",
        **_time_both_estimators(K, y, K[:2000], kernel="precomputed"),
    )
    X_float32 = X.astype(np.float32)
    print_results(
        kernel="rbf, float32",
        **_time_both_estimators(
            X_float32, y.astype(np.float32), X_float32[:2000] + 0.1
        ),
    )


def compare_solvers(_data_directory):
    X, y = make_synthetic_data(10_000, 20)
    for kernel in ("laplace", "cauchy", "matern32", "matern52", "inverse_multiquadric"):
        model = EigenProRegressor(kernel, alpha=ALPHA, random_state=0)
        print_results(
            kernel=kernel, fit_s=measure_min_time(model.fit, X, y), epochs=model.n_iter_
        )
    for model in (EigenProClassifier(alpha=ALPHA), KernelInterpolator()):
        seconds = measure_min_time(model.fit, X, y > 0)
        print_results(
            estimator=type(model).__name__, fit_s=seconds, epochs=model.n_iter_
        )
    for solver in (
        "direct",
        "block",
        "eigenpro",
        "sgd",
        "nesterov",
        "richardson",
        "chebyshev",
    ):
        model = EigenProRegressor(
            alpha=ALPHA, solver=solver, tol=0, max_iter=10, random_state=0
        )
        seconds = time_call(model.fit, X, y)[0]
        print_results(
            solver=solver,
            ten_epochs_s=seconds,
            residual=compute_true_residual(model, X, y),
        )


def _time_epoch(n_samples, n_features):
    X, y = make_synthetic_data(n_samples, n_features)
    model = EigenProRegressor(alpha=ALPHA, tol=0, max_iter=2, random_state=0)
    tracemalloc.start()
    seconds = float(np.diff(model.fit(X, y).history_["time"])[0])
    peak_memory = tracemalloc.get_traced_memory()[1] / 1e9
    return {
        "epoch_s": seconds,
        "ns_per_n²": 1e9 * seconds / n_samples**2,
        "peak_GB": peak_memory,
    }


def measure_scaling(_data_directory):
    for n_features in (8, 64):
        for n_samples in (20_000, 60_000, 200_000):
            print_results(
                n_samples=n_samples,
                n_features=n_features,
                **run_in_subprocess(_time_epoch, n_samples, n_features),
            )


def measure_parallel_speedup(_data_directory):
    for n_samples, n_features in ((40_000, 8), (25_000, 300)):
        X, y = make_synthetic_data(n_samples, n_features)
        model, seconds = EigenProRegressor(alpha=ALPHA, tol=1e-2, random_state=0), []
        model.fit(X[:9000], y[:9000])
        for thread_count in (1, 2):
            with threadpool_limits(thread_count):
                seconds.append(time_call(model.fit, X, y)[0])
        print_results(
            n_samples=n_samples,
            n_features=n_features,
            one_thread_s=seconds[0],
            two_thread_speedup=seconds[0] / seconds[1],
        )
    X, y = make_synthetic_data(20_000, 8)
    for n_jobs in (1, 2):
        search = GridSearchCV(
            EigenProRegressor(alpha=ALPHA), {"bandwidth": [1, 2, 4, 8]}, n_jobs=n_jobs
        )
        print_results(n_jobs=n_jobs, search_s=time_call(search.fit, X, y)[0])


_STARTUP_SCRIPT = """
import time, numpy, sklearn.kernel_ridge
start = time.perf_counter()
import sklearn_eigenpro
print(f"import_s={time.perf_counter() - start:.3f}", end="  ")
X, times = numpy.random.default_rng(0).random((8000, 8)), []
for _ in range(2):
    start = time.perf_counter()
    sklearn_eigenpro.EigenProRegressor(alpha=0.01, random_state=0).fit(X, X[:, 0])
    times.append(time.perf_counter() - start)
print(f"numba_overhead_s={times[0] - times[1]:.2f}")
"""


def time_startup(_data_directory):
    with tempfile.TemporaryDirectory() as cache_directory:
        for label in ("first process", "later process"):
            print(label, end=":  ", flush=True)
            command = [sys.executable, "-c", _STARTUP_SCRIPT]
            subprocess.run(
                command, env=environ | {"NUMBA_CACHE_DIR": cache_directory}, check=True
            )


PARTS = {
    "default_fit": compare_default_fit,
    "kernel_ridge": compare_with_kernel_ridge,
    "kernel_ridge_large": compare_with_large_kernel_ridge,
    "many_outputs": compare_many_outputs,
    "inputs": compare_input_types,
    "solvers": compare_solvers,
    "scaling": measure_scaling,
    "threads": measure_parallel_speedup,
    "start_up": time_startup,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
