"""Shared helpers: command line, timing, reference times and residual checks."""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import is_classifier
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from threadpoolctl import threadpool_info, threadpool_limits

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor

from . import data

_MAX_SAMPLES_FOR_FULL_RESIDUAL = 40_000


def parse_arguments(description, parts):
    """Parse the command line. With no parts named, all of them run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument(
        "--data", help="a directory of NAME.npz files to use instead of downloading"
    )
    parsed = parser.parse_args()
    if unknown := set(parsed.parts) - set(parts):
        parser.error(f"unknown part: {', '.join(unknown)}")
    blas = next(
        library for library in threadpool_info() if library["user_api"] == "blas"
    )
    print_results(
        **{
            key: blas.get(key)
            for key in ("internal_api", "architecture", "num_threads")
        }
    )
    return parsed.parts or list(parts), parsed.data


def run_benchmarks(description, parts):
    """Run the selected parts. Each takes the data directory."""
    selected_parts, data_directory = parse_arguments(description, parts)
    for name in selected_parts:
        print(f"\n## {name}", flush=True)
        parts[name](data_directory)


def print_results(**results):
    fields = (
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in results.items()
    )
    print("  ".join(fields), flush=True)


def run_in_subprocess(function, *arguments):
    """Call ``function`` in a new process, and return its dict of results."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            return {"failed": "the process crashed"}


def prefault_memory(gigabytes):
    """Have another process touch memory, just before a fit that needs that much.

    A virtual machine returns idle pages to its host, and the first access to one
    then costs several times an ordinary page fault.
    """
    script = f"import numpy; numpy.ones({int(gigabytes * 1e9) // 8})"
    subprocess.run([sys.executable, "-c", script], check=True)


def get_peak_memory_gb():
    """Return the peak resident set size of this process."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure_min_time(function, *arguments, min_duration=1.0):
    """Return the minimum time of 2 to 100 calls, repeated for ``min_duration`` s."""
    time.sleep(0.2)  # an earlier call's BLAS threads may still be spinning
    times = [time_call(function, *arguments)[0] for _ in range(2)]
    while sum(times) < min_duration and len(times) < 100:
        times.append(time_call(function, *arguments)[0])
    return min(times)


def measure_matmul_time(n_samples, n_features):
    """Estimate the time of ``X @ X.T`` in float32, which is 2n²d flops."""
    X, Z = np.random.default_rng(0).random((2, 4000, n_features), np.float32)
    out = np.empty((4000, 4000), np.float32)
    return measure_min_time(np.matmul, X, Z.T, out) * (n_samples / 4000) ** 2


def measure_rbf_matvec_time(X):
    """Estimate the time of ``rbf_kernel(X) @ y`` in float64, in chunks of 500 rows."""
    X, y = X.astype(float), np.ones(len(X))
    chunk_times = [
        time_call(lambda i=i: rbf_kernel(X[i : i + 500], X) @ y)[0]
        for i in range(0, 5000, 500)
    ]
    return float(np.median(chunk_times)) * len(X) / 500


def make_estimator(name, **parameters):
    estimator_class = (
        EigenProClassifier if data.is_classification(name) else EigenProRegressor
    )
    return estimator_class(**{"random_state": 0} | parameters)


def compute_loss(name, predictions, y):
    """Return the error rate in percent, or the mean squared error."""
    if data.is_classification(name):
        return float(100 * np.mean(predictions != y))
    return float(np.mean((predictions - y) ** 2))


def compute_true_residual(model, X, y, subsample_size=10_000):
    """Recompute the worst output's relative residual in float64, without the package.

    Above 40,000 samples it is estimated from ``subsample_size`` of them.
    """
    targets = y.reshape(len(y), -1).astype(float)
    if is_classifier(model):
        targets = np.where(y[:, None] == model.classes_, 1.0, -1.0)
        targets = targets[:, 1:] if len(model.classes_) == 2 else targets
    targets, weights = _merge_duplicates(X, targets, model.support_)
    targets -= model.intercept_
    Z, coef = model.X_fit_.astype(float), model.dual_coef_.reshape(targets.shape)
    indices = np.arange(len(coef))
    if len(indices) > _MAX_SAMPLES_FOR_FULL_RESIDUAL:
        indices = np.random.default_rng(0).choice(
            indices, subsample_size, replace=False
        )
    squared_norms = None if sparse.issparse(Z) else (Z * Z).sum(axis=1)

    def compute_chunk_residual(chunk):
        if Z.shape[1] <= 20:
            squared_distances = cdist(Z[chunk], Z, "sqeuclidean")
        else:
            squared_distances = euclidean_distances(
                Z[chunk], Z, Y_norm_squared=squared_norms, squared=True
            )
            squared_distances[np.arange(len(chunk)), chunk] = 0
        squared_distances /= model.bandwidth_**2
        exponent = {"laplace": np.sqrt, "gaussian": lambda t: t / 2}[model.kernel](
            squared_distances
        )
        ridge = model.alpha_ / weights[chunk, None]
        return targets[chunk] - np.exp(-exponent) @ coef - ridge * coef[chunk]

    chunks = np.array_split(
        indices, len(indices) // (10 if Z.shape[1] <= 20 else 300) + 1
    )
    thread_count = max(library["num_threads"] for library in threadpool_info())
    with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
        residual = np.concatenate(list(pool.map(compute_chunk_residual, chunks)))
    return float(
        (
            np.linalg.norm(residual, axis=0) / np.linalg.norm(targets[indices], axis=0)
        ).max()
    )


def _merge_duplicates(X, targets, support):
    """Return the mean target and the number of duplicates of each sample in support."""
    if len(support) == len(targets):
        return targets, np.ones(len(targets))
    keys = [
        (sample.indices.tobytes(), sample.data.tobytes())
        if sparse.issparse(X)
        else sample.tobytes()
        for sample in X
    ]
    support_index = {keys[sample_index]: i for i, sample_index in enumerate(support)}
    groups = np.array([support_index[key] for key in keys])
    counts = np.bincount(groups)
    sums = np.stack([np.bincount(groups, column) for column in targets.T], axis=1)
    return sums / counts[:, None], counts
