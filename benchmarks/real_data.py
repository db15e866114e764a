"""Full-size fits on real data, timed relative to reference operations."""

import warnings

from . import data
from .measure import (
    compute_loss,
    compute_true_residual,
    get_peak_memory_gb,
    make_estimator,
    measure_matmul_time,
    measure_rbf_matvec_time,
    prefault_memory,
    print_results,
    run_benchmarks,
    run_in_subprocess,
    time_call,
)

MNIST_LAPLACE = {"bandwidth": 10, "alpha": 0}
FIXED_SETTINGS = [
    ("mnist", MNIST_LAPLACE | {"tol": 1e-2}),
    ("mnist", MNIST_LAPLACE),
    ("mnist", MNIST_LAPLACE | {"max_memory": "18GB"}),
    ("mnist", {"kernel": "gaussian", "bandwidth": 5, "alpha": 0, "tol": 1e-2}),
    ("kin40k", {"kernel": "gaussian", "bandwidth": 1.7, "alpha": 0.01}),
    ("protein", {"kernel": "gaussian", "bandwidth": 1, "alpha": 1e-3}),
]


def measure_fit(name, data_directory, model):
    """Time one fit, including loading Numba's cache. Warnings are raised as errors."""
    X, y, X_test, y_test = data.load_preprocessed(name, data_directory)
    prefault_memory(17 if model.max_memory == "18GB" else 2.5)
    with warnings.catch_warnings(action="error"):
        seconds = time_call(model.set_params(backend="numpy").fit, X, y)[0]
    peak_memory = get_peak_memory_gb()
    predict_seconds, predictions = time_call(model.predict, X_test)
    if name == "mnist":
        reference_times = {"matmul": measure_matmul_time(*X.shape)}
    else:
        reference_times = (
            {} if name == "newsgroups20" else {"rbf_matvec": measure_rbf_matvec_time(X)}
        )
    return {
        "fit_s": seconds,
        **{f"{label}_s": value for label, value in reference_times.items()},
        **{f"fit/{label}": seconds / value for label, value in reference_times.items()},
        "epochs": model.n_iter_,
        "residual": compute_true_residual(model, X, y),
        "test_loss": f"{compute_loss(name, predictions, y_test):.4g}",
        "predict_s": predict_seconds,
        "peak_GB": peak_memory,
    }


def time_fixed_settings(data_directory):
    for name, parameters in FIXED_SETTINGS:
        print(name, parameters)
        print_results(
            **run_in_subprocess(
                measure_fit, name, data_directory, make_estimator(name, **parameters)
            )
        )


def time_default_settings(data_directory):
    for name in (*data.DENSE, "newsgroups20"):
        print_results(
            data=name,
            **run_in_subprocess(
                measure_fit, name, data_directory, make_estimator(name)
            ),
        )


PARTS = {"headlines": time_fixed_settings, "defaults": time_default_settings}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
