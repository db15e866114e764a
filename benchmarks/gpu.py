"""Tests the CuPy backend on this machine's GPU, and times it, within 8 minutes.

Each part runs in a subprocess, so a failure or a timeout does not affect the others.
It needs no download and no Dask.
"""

import argparse
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import numpy as np

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro._operator import FAST_FLOAT32, PRECISION_LEVELS, SINGLE
from sklearn_eigenpro._solvers import driver
from sklearn_eigenpro.backends import CupyBackend, NumpyBackend

from . import data
from .gpu_peers import (
    BASELINES,
    TOL,
    compute_true_residual,
    solve_gpytorch_cg,
    solve_plain_eigenpro,
)
from .measure import print_results

PHASES = {
    "checking inputs": "_estimators.base.KernelModel._read_request",
    "hyperparameters": "_estimators.fit_setup.resolve_hyperparameters",
    "duplicates": "_problems.problem.find_first_occurrences",
    "embedding": "_operator.matrix_free.MatrixFreeOperator.to_memory",
    "reduced precision": "_solvers.block.BlockSolver._choose_fastest_operator",
    "choosing the subsample": "_solvers.block.factor_pivoted_cholesky",
    "features": "_solvers.preconditioner.Preconditioner.__init__",
    "partitions": "_solvers.block.partition_by_random_projection",
    "factoring blocks": "_solvers.block.BlockSolver._factor_batches",
    "block steps": "_solvers.block._FactoredBatch.compute_step",
    "panels": "_operator.left_looking.LeftLookingSweep.multiply_panel",
    "panels, transposed": "_operator.left_looking.LeftLookingSweep.record_step",
    "fused products": "_operator.right_looking.RightLookingSweep._propagate_step",
    "float64 checks": "_solvers.refinement.ResidualTracker.estimate_error",
    "copying the model": "_estimators.fitting._FitRun.build_result",
}
_REAL_DATASETS = {"mnist": {}, "kin40k": {"kernel": "gaussian", "bandwidth": 1.7}}


class GpuBenchmark:
    """The benchmark's parts. A dry run uses the CPU and at most 3,000 samples."""

    def __init__(self, data_directory, is_dry_run):
        self.data_directory, self.is_dry_run = data_directory, is_dry_run
        self.backend = NumpyBackend() if is_dry_run else CupyBackend()

    def run_tests(self):
        import pytest

        ignore_option = "--ignore=tests/backends/test_dask.py"
        sys.exit(pytest.main(["-m", "gpu", "-q", "--tb=short", ignore_option, "tests"]))

    def profile_fits(self):
        if not self.is_dry_run:
            xp = self.backend.xp
            properties = xp.cuda.runtime.getDeviceProperties(xp.cuda.Device().id)
            print_results(device=properties["name"].decode(), cupy=xp.__version__)
        for name, X, y, parameters in self._iter_cases():
            model = self._time_fit(name, X, y, parameters)
            print_results(first_predict_s=self._time_call(model.predict, X[:10_000])[0])
            with self._install_phase_timers() as totals:
                total_time = self._time_call(model.fit, X, y)[0]
            for phase, seconds in [
                *totals.items(),
                ("rest", total_time - totals.total()),
            ]:
                print(f"    {phase:24}{seconds:7.3f} s", flush=True)

    def compare_settings(self):
        build_constraints = driver._build_constraints
        for name, X, y, parameters in self._iter_cases():
            for batch_size in (512, 1024, 2048, 4096):
                sized_parameters = parameters | {"batch_size": batch_size}
                self._time_fit(
                    f"{name}, blocks of {batch_size}", X, y, sized_parameters
                )
            for min_precision in (FAST_FLOAT32, SINGLE):

                def restrict_precision(*arguments, min_precision=min_precision):
                    levels = [
                        level for level in PRECISION_LEVELS if level >= min_precision
                    ]
                    return build_constraints(*arguments)._replace(precisions=levels)

                with mock.patch.object(
                    driver, "_build_constraints", restrict_precision
                ):
                    self._time_fit(
                        f"{name}, {min_precision.bits} bits or more", X, y, parameters
                    )
            unbatched_hardware = replace(self.backend.hardware, stacked_blocks=1)
            with mock.patch.object(self.backend, "hardware", unbatched_hardware):
                self._time_fit(f"{name}, unbatched factorization", X, y, parameters)

    def time_million_samples(self, n_features):
        X, y = self._make_synthetic_data(10**6, n_features)
        self._make_model({}).fit(X[:20_000], y[:20_000])
        self._time_fit(f"{len(X):,} x {n_features}", X, y, {}, repeat_count=1)

    def compare_with_baseline(self, solve):
        if solve is solve_gpytorch_cg and not find_spec("gpytorch"):
            print_results(gpytorch="not installed")
            return
        warm_up = (
            partial(solve, timeout=0.5) if solve is solve_plain_eigenpro else solve
        )
        for name, X, y, parameters in self._iter_cases():
            model = self._time_fit(name, X, y, parameters)
            kernel, X_scaled = model.kernel, self._scale_by_bandwidth(model, X)
            self.backend.release()
            warm_up(self.backend, kernel, X_scaled[:1000], y[:1000], model.alpha)
            problem = (kernel, X_scaled, y, model.alpha)
            seconds, coef = self._time_call(solve, self.backend, *problem)
            residual = compute_true_residual(
                self.backend.xp, *problem[:3], coef, model.alpha
            )
            print_results(baseline=solve.__name__, fit_s=seconds, residual=residual)

    def _iter_cases(self):
        """Yield the real datasets if given, or synthetic ones of the same sizes."""
        if not self.data_directory:
            yield "784 features", *self._make_synthetic_data(60_000, 784, 10), {}
            yield "8 features", *self._make_synthetic_data(36_000, 8), {}
            return
        for name, parameters in _REAL_DATASETS.items():
            X, y, *_ = data.load_preprocessed(
                name, self.data_directory, self._limit_sample_count(60_000)
            )
            yield name, X, np.eye(10)[y] if name == "mnist" else y[:, None], parameters

    def _make_synthetic_data(self, n_samples, n_features, n_outputs=1):
        X, y = data.make_synthetic_data(
            self._limit_sample_count(n_samples), n_features, n_outputs
        )
        return X, y.reshape(len(X), -1)

    def _limit_sample_count(self, n_samples):
        return min(n_samples, 1200) if self.is_dry_run else n_samples

    def _make_model(self, parameters):
        fixed_parameters = {
            "alpha": 0.01,
            "solver": "block",
            "fit_intercept": False,
            "random_state": 0,
        }
        return EigenProRegressor(
            **parameters, **fixed_parameters, tol=TOL, backend=self.backend
        )

    def _time_fit(self, label, X, y, parameters, repeat_count=3):
        model = self._make_model(parameters)
        times = [self._time_call(model.fit, X, y)[0] for _ in range(repeat_count)]
        problem = (model.kernel, self._scale_by_bandwidth(model, X), y)
        coef = np.zeros(y.shape)
        coef[model.support_] = model.dual_coef_
        print_results(
            case=label,
            fit_s=min(times),
            first_s=times[0],
            epochs=model.n_iter_,
            residual=compute_true_residual(
                self.backend.xp, *problem, coef, model.alpha
            ),
        )
        return model

    def _scale_by_bandwidth(self, model, X):
        return ((X - X[0]) / model.bandwidth_).astype(np.float32, copy=False)

    def _time_call(self, function, *arguments, **keywords):
        synchronize = (
            (lambda: None)
            if self.is_dry_run
            else self.backend.xp.cuda.Device().synchronize
        )
        synchronize()
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        synchronize()
        return time.perf_counter() - start, result

    @contextmanager
    def _install_phase_timers(self):
        """Time each phase. Synchronization makes the whole fit slightly slower."""
        totals = Counter()

        def wrap_with_timer(phase, function):
            def wrapper(*arguments, **keywords):
                seconds, result = self._time_call(function, *arguments, **keywords)
                totals[phase] += seconds
                return result

            return wrapper

        with ExitStack() as stack:
            for phase, name in PHASES.items():
                path = f"sklearn_eigenpro.{name}"
                stack.enter_context(
                    mock.patch(path, wrap_with_timer(phase, resolve_name(path)))
                )
            yield totals


# name: (function, timeout in seconds). The timeouts sum to under 8 minutes.
PARTS = {
    "fits": (GpuBenchmark.profile_fits, 45),
    "tests": (GpuBenchmark.run_tests, 110),
    "sweeps": (GpuBenchmark.compare_settings, 50),
    "million_18": (partial(GpuBenchmark.time_million_samples, n_features=18), 40),
    **{
        name: (partial(GpuBenchmark.compare_with_baseline, solve=solve), 35)
        for name, solve in BASELINES.items()
    },
    "million_784": (partial(GpuBenchmark.time_million_samples, n_features=784), 120),
}


def run_part(name, arguments, write_output):
    """Run a part in a subprocess, forward its output, and kill it at its timeout."""
    command = [sys.executable, "-um", "benchmarks.gpu", "--only", name, *arguments]
    start, timeout = time.perf_counter(), PARTS[name][1]
    write_output(f"\n## {name}\n")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        (timer := threading.Timer(timeout, process.kill)).start()
        for line in process.stdout:
            write_output(line)
        timer.cancel()
    outcome = "FAILED" if process.returncode else "done"
    write_output(f"{outcome} after {time.perf_counter() - start:.0f} s of {timeout}\n")
    return not process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a directory with mnist.npz and kin40k.npz")
    parser.add_argument("--report", type=Path, default="gpu_report.txt")
    parser.add_argument("--only", choices=PARTS, help="run one part, with no timeout")
    parser.add_argument(
        "--rehearse", action="store_true", help="small dry run on the CPU"
    )
    options = parser.parse_args()
    if options.only:
        PARTS[options.only][0](GpuBenchmark(options.data, options.rehearse))
        return
    with options.report.open("w") as file:

        def write_output(text):
            for stream in (sys.stdout, file):
                print(text, end="", file=stream, flush=True)

        passed = [run_part(name, sys.argv[1:], write_output) for name in PARTS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
