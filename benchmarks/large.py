"""``n_centers`` against ``Nystroem``, and Dask, on synthetic data of 18 features."""

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.backends import DaskBackend

from .data import make_synthetic_data
from .measure import (
    get_peak_memory_gb,
    print_results,
    run_benchmarks,
    run_in_subprocess,
    time_call,
)

N_FEATURES, N_CENTERS = 18, 5000
ALPHA = 0.01
GAUSSIAN = {"kernel": "rbf", "gamma": 0.05, "fit_intercept": False, "random_state": 0}


def compute_test_mse(model):
    X, y = make_synthetic_data(10_000, N_FEATURES, seed=1)
    return f"{np.mean((model.predict(X) - y) ** 2):.5f}"


def _fit_on_centers(use_eigenpro):
    X, y = make_synthetic_data(200_000, N_FEATURES)
    centers = X[:N_CENTERS]
    if use_eigenpro:
        model = EigenProRegressor(**GAUSSIAN, alpha=ALPHA, n_centers=centers)
        seconds = time_call(model.fit, X, y)[0]
    else:
        nystroem = Nystroem(gamma=GAUSSIAN["gamma"], n_components=N_CENTERS)
        ridge = Ridge(ALPHA, fit_intercept=False, copy_X=False)
        # In float32 its normal equations are singular, so it gets float64.
        X, centers = X.astype(float), centers.astype(float)
        seconds = time_call(lambda: ridge.fit(nystroem.fit(centers).transform(X), y))[0]
        model = make_pipeline(nystroem, ridge)
    return {
        "fit_s": seconds,
        "peak_GB": get_peak_memory_gb(),
        "test_mse": compute_test_mse(model),
    }


def compare_with_nystroem(_data_directory):
    print_results(model="n_centers", **run_in_subprocess(_fit_on_centers, True))
    print_results(
        model="Nystroem with Ridge", **run_in_subprocess(_fit_on_centers, False)
    )


def time_dask(_data_directory):
    from distributed import Client, LocalCluster

    X, y = make_synthetic_data(100_000, N_FEATURES)
    local_model = EigenProRegressor(alpha=ALPHA, tol=1e-2, random_state=0)
    local_model.fit(X[:9000], y[:9000])
    print_results(
        workers=0, fit_s=time_call(local_model.fit, X, y)[0], epochs=local_model.n_iter_
    )
    for worker_count in (1, 2):
        loopback = {"host": "127.0.0.1", "dashboard_address": None}
        with (
            LocalCluster(
                n_workers=worker_count, threads_per_worker=1, **loopback
            ) as cluster,
            Client(cluster) as client,
        ):
            model = EigenProRegressor(
                alpha=ALPHA, tol=1e-2, random_state=0, backend=DaskBackend(client)
            )
            model.fit(X[:9000], y[:9000])  # the workers import the package
            seconds = time_call(model.fit, X, y)[0]
            address = next(iter(client.nthreads()))
            round_trip_times = [
                time_call(lambda a=address: client.run(int, workers=[a]))[0]
                for _ in range(50)
            ]
        difference = model.predict(X[:5000]) - local_model.predict(X[:5000])
        print_results(
            workers=worker_count,
            fit_s=seconds,
            epochs=model.n_iter_,
            epoch_s=float(np.diff(model.history_["time"]).mean()),
            batch_size=model.batch_size_,
            round_trip_ms=1000 * float(np.median(round_trip_times)),
            difference_from_local=float(
                np.linalg.norm(difference) / np.linalg.norm(y[:5000])
            ),
        )


PARTS = {
    "dask": time_dask,
    "centers": compare_with_nystroem,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
