"""Fit time versus test loss, for other solvers with the same kernel.

Needs himalaya. For scikit-learn-extra, set EXTRA_PYTHON to the interpreter of an
environment with scikit-learn-extra==0.3.0, numpy<2, scipy<1.12 and scikit-learn<1.4.
It draws time_against_error.png in the current directory.
"""

import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR

from . import data
from .measure import (
    compute_loss,
    get_peak_memory_gb,
    make_estimator,
    prefault_memory,
    print_results,
    run_benchmarks,
    run_in_subprocess,
    time_call,
)

BENCHMARK_DIRECTORY = Path(__file__).parent
PACKAGE_NAME = "sklearn_eigenpro"
SVR_SETTINGS = ((1, 0.1), (3, 0.05), (10, 0.1), (10, 0.05))  # C and epsilon
EXTRA_SETTINGS = ("batch_size", "n_components", "subsample_size", "n_epoch")


def fit_and_score(name, data_directory, n_samples, model):
    X, y, X_test, y_test = data.load_preprocessed(name, data_directory, n_samples)
    prefault_memory(3)
    fit_seconds = time_call(model.fit, X, y)[0]
    predict_seconds, predictions = time_call(model.predict, X_test)
    return {
        "fit_s": fit_seconds,
        "predict_s": predict_seconds,
        "loss": compute_loss(name, predictions, y_test),
        "peak_GB": get_peak_memory_gb(),
    }


def run_extra_eigenpro(name, data_directory, parameters):
    X, y, X_test, y_test = data.load_preprocessed(name, data_directory)
    is_classification = name in data.CLASSIFICATION
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_path, output_path = (
            Path(temporary_directory, "problem.npz"),
            Path(temporary_directory, "answer.npy"),
        )
        np.savez(
            input_path,
            X=X,
            y=np.eye(y.max() + 1)[y] if is_classification else y,
            X_test=X_test,
        )
        command = [
            os.environ["EXTRA_PYTHON"],
            BENCHMARK_DIRECTORY / "extra_eigenpro.py",
        ]
        seconds = subprocess.check_output(
            [*command, input_path, json.dumps(parameters), output_path]
        )
        scores = np.load(output_path)
    predictions = scores.argmax(axis=1) if is_classification else scores.ravel()
    return {"fit_s": float(seconds), "loss": compute_loss(name, predictions, y_test)}


def run_solvers(
    name,
    data_directory,
    bandwidth,
    alpha,
    tols,
    svms,
    nystroem_settings,
    extra_settings,
):
    """Return each solver's (time, loss) under each setting, for a Gaussian kernel."""
    gamma = 1 / (2 * bandwidth**2)
    ridge_class = RidgeClassifier if name in data.CLASSIFICATION else Ridge
    make_eigenpro = partial(
        make_estimator, name, kernel="rbf", gamma=gamma, alpha=alpha
    )
    entries = [(PACKAGE_NAME, f"tol={tol}", make_eigenpro(tol=tol)) for tol in tols]
    for svm in svms:
        entries.append((type(svm).__name__, repr(svm), svm))
        svm.set_params(gamma=gamma, cache_size=8000)
    for n_components, nystroem_alpha in nystroem_settings:
        nystroem = Nystroem(gamma=gamma, n_components=n_components, random_state=0)
        model = make_pipeline(nystroem, ridge_class(nystroem_alpha))
        entries.append(
            ("Nystroem with Ridge", f"{n_components} centers, {nystroem_alpha}", model)
        )
    runs = {}

    def record_run(solver, setting, results):
        print_results(data=name, solver=solver, setting=setting, **results)
        if "failed" not in results:
            runs.setdefault(solver, []).append((results["fit_s"], results["loss"]))

    for solver, setting, model in entries:
        record_run(
            solver,
            setting,
            run_in_subprocess(fit_and_score, name, data_directory, None, model),
        )
    for values in extra_settings if "EXTRA_PYTHON" in os.environ else ():
        parameters = dict(zip(EXTRA_SETTINGS, values, strict=True), gamma=gamma)
        record_run(
            "scikit-learn-extra",
            values,
            run_extra_eigenpro(name, data_directory, parameters),
        )
    return runs


def compare_time_and_loss(data_directory):
    kin40k_runs = run_solvers(
        "kin40k",
        data_directory,
        bandwidth=1.7,
        alpha=1e-2,
        tols=(0.3, 0.15, 0.1, 3e-2, 1e-2, 1e-3),
        svms=[SVR(C=C, epsilon=epsilon, tol=0.03) for C, epsilon in SVR_SETTINGS],
        nystroem_settings=[(2000, 1e-2), (5000, 1e-2), (5000, 1e-3)],
        extra_settings=[
            (500, 160, 2000, 4),
            (1000, 400, 4000, 1),
            (1000, 400, 4000, 4),
            (2000, 800, 4000, 4),
            (2000, 800, 4000, 12),
        ],
    )
    mnist_runs = run_solvers(
        "mnist",
        data_directory,
        bandwidth=5,
        alpha=0,
        tols=(0.5, 0.15, 0.05),
        svms=[SVC(C=2, tol=0.1), SVC(C=10, tol=0.1)],
        nystroem_settings=[(2000, 1e-2), (5000, 1e-2)],
        extra_settings=[
            (500, 160, 2000, 1),
            (1000, 400, 4000, 1),
            (1000, 400, 4000, 3),
        ],
    )
    plot_results(
        {
            ("kin40k, 36,000 samples", "Test MSE"): kin40k_runs,
            ("MNIST, 60,000 samples", "Test error (%)"): mnist_runs,
        }
    )


def compute_pareto_front(points):
    """Return the runs whose loss is lower than that of every faster run."""
    pareto_front = []
    for seconds, error in sorted(points):
        if not pareto_front or error < pareto_front[-1][1]:
            pareto_front.append((seconds, error))
    return pareto_front


def plot_results(results):
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for ax, ((title, loss_label), runs) in zip(axes, results.items(), strict=True):
        for solver, points in runs.items():
            ax.plot(
                *zip(*compute_pareto_front(points), strict=True),
                "o-",
                label=solver,
                lw=3 if solver == PACKAGE_NAME else 1.5,
            )
        ax.set(
            title=f"{title}, Gaussian kernel",
            xlabel="Time to fit (s)",
            ylabel=loss_label,
            xscale="log",
        )
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter("")
        ax.set_ylim(bottom=0)
        ax.legend(loc="lower left", ncols=2, fontsize="small", frameon=False)
    figure.savefig("time_against_error.png", dpi=110)


def compare_exact_solvers(data_directory):
    from himalaya.kernel_ridge import KernelRidge as Himalaya

    gamma = 1 / (2 * 1.7**2)
    common_parameters = {"kernel": "rbf", "alpha": 1e-2}
    models = {"KernelRidge, float32": KernelRidge(**common_parameters, gamma=gamma)}
    for tol in (3e-2, 1e-2, 1e-3):
        models[f"{PACKAGE_NAME}, tol={tol}"] = make_estimator(
            "kin40k", **common_parameters, gamma=gamma, fit_intercept=False, tol=tol
        )
    for tol in (1e-1, 1e-2, 1e-3):
        models[f"himalaya, tol={tol}"] = Himalaya(
            **common_parameters,
            kernel_params={"gamma": gamma},
            solver="conjugate_gradient",
            solver_params={"max_iter": 1000, "tol": tol},
        )
    for solver, model in models.items():
        results = run_in_subprocess(
            fit_and_score, "kin40k", data_directory, 15_000, model
        )
        print_results(solver=solver, **results)


def compare_on_text(data_directory):
    for model in (make_estimator("newsgroups20"), SVC(cache_size=2000)):
        results = run_in_subprocess(
            fit_and_score, "newsgroups20", data_directory, None, model
        )
        print_results(solver=type(model).__name__, **results)


PARTS = {
    "races": compare_time_and_loss,
    "exact_solvers": compare_exact_solvers,
    "text": compare_on_text,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
