"""Interpolation in two and three dimensions. Needs ferreus_rbf, from PyPI."""

from functools import partial

import numpy as np
from scipy.interpolate import RBFInterpolator
from sklearn.base import clone

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator

from . import data
from .measure import (
    get_peak_memory_gb,
    measure_min_time,
    print_results,
    run_benchmarks,
    run_in_subprocess,
    time_call,
)


class FerreusInterpolator:
    """ferreus_rbf to 1e-6. Its "Linear" kernel is the closest to the Laplace."""

    def __init__(self, kernel):
        self.kernel = kernel

    def fit(self, X, y):
        import ferreus_rbf
        from ferreus_rbf import interpolant_config as config

        accuracy = config.FittingAccuracy(1e-6, config.FittingAccuracyType.Relative)
        settings = config.InterpolantSettings(
            getattr(config.RBFKernelType, self.kernel), fitting_accuracy=accuracy
        )
        self.predict = ferreus_rbf.RBFInterpolator(X, y[:, None], settings).evaluate


class LocalRBFInterpolator:
    def fit(self, X, y):
        self.predict = RBFInterpolator(X, y, neighbors=30, kernel="linear")


def compute_waves(X):
    """Return a sum of sine waves of several wavelengths."""
    wavelengths = np.geomspace(0.01, 0.3, 8)
    directions = (
        np.random.default_rng(0).standard_normal((X.shape[1], len(wavelengths)))
        / wavelengths
    )
    return np.sin(X @ directions) @ wavelengths


def make_scattered_data(n_samples, n_features, seed=0):
    X = np.random.default_rng(seed).random((n_samples, n_features))
    return X, compute_waves(X)


def make_clustered_points(rng, count):
    """Return points in 30 towns of different sizes, on a sparse background."""
    towns = np.random.default_rng(0).random((30, 3))[rng.integers(30, size=count)]
    X = towns[:, :2] + 0.03 * towns[:, 2:] * rng.standard_normal((count, 2))
    X[::10] = rng.random(X[::10].shape)
    return X


def make_borehole_points(rng, count):
    """Return points along 500 slanted boreholes, and a third on the surface."""
    holes = np.random.default_rng(0).random((500, 4))[rng.integers(500, size=count)]
    depths = rng.random((count, 1)) * 0.4
    X = np.hstack([holes[:, :2] + depths * (holes[:, 2:] - 0.5), -depths])
    X[::3, :2] = surface = rng.random(X[::3, :2].shape)
    X[::3, 2] = 0.03 * np.sin(7 * surface).sum(axis=1)
    return X


# name: (the number of points, a function that draws them)
LAYOUTS = {
    "clusters": (300_000, make_clustered_points),
    "square": (10**6, lambda rng, count: rng.random((count, 2))),
    "cube": (200_000, lambda rng, count: rng.random((count, 3))),
    "boreholes": (150_000, make_borehole_points),
}


def load_points(name, data_directory):
    """Return the training points and values, and the test points and values."""
    if name not in LAYOUTS:
        return [each.astype(float) for each in data.load_original(name, data_directory)]
    count, draw_points = LAYOUTS[name]
    X, X_test = (
        draw_points(np.random.default_rng(0), count),
        draw_points(np.random.default_rng(1), 20_000),
    )
    return X, compute_waves(X), X_test, compute_waves(X_test)


def _measure_interpolator(model, data_directory, name):
    X, y, X_test, y_test = load_points(name, data_directory)
    if isinstance(model, KernelInterpolator):  # loads compiled code
        clone(model).set_params(solver="tree").fit(
            X[:: len(X) // 5000], y[:: len(X) // 5000]
        )
    results = {"fit_s": time_call(model.fit, X, y)[0], "peak_GB": get_peak_memory_gb()}
    results["rmse"] = float(
        np.mean((model.predict(X_test).ravel() - y_test) ** 2) ** 0.5
    )
    if X.shape[1] == 2:
        grid_axes = np.linspace(X.min(axis=0), X.max(axis=0), 1000).T
        grid = np.stack(np.meshgrid(*grid_axes), axis=-1).reshape(-1, 2)
        results["grid_s"] = time_call(model.predict, grid)[0]
    if isinstance(model, KernelInterpolator):
        results["one_sample_ms"] = 1000 * measure_min_time(
            model.predict, X_test[:1], min_duration=0.1
        )
        rows = np.random.default_rng(0).integers(len(X), size=256)  # summed directly
        results["residual"] = float(np.std(model.predict(X[rows]) - y[rows]) / y.std())
    return results


def compare_interpolators(kernel, peer_kernel, names, data_directory):
    for name in names:
        baselines = [FerreusInterpolator(peer_kernel)] + [LocalRBFInterpolator()] * (
            name == "jacksboro_dem" and kernel == "laplace"
        )
        for model in (KernelInterpolator(kernel, random_state=0), *baselines):
            results = run_in_subprocess(
                _measure_interpolator, model, data_directory, name
            )
            print_results(data=name, model=type(model).__name__, **results)


def compare_with_block_solver(_data_directory):
    """Print the time ratio of "auto" to "block" near the tree solver's thresholds."""
    models = {
        "interpolator": KernelInterpolator(),
        **{
            kernel: EigenProRegressor(kernel, alpha=0.01)
            for kernel in ("laplace", "matern32", "gaussian")
        },
    }
    for n_samples, n_features in (
        (10_000, 1),
        (20_000, 1),
        (6000, 2),
        (12_000, 2),
        (25_000, 2),
        (25_000, 3),
    ):
        X, y = make_scattered_data(n_samples, n_features)
        ratios = {}
        for name, model in models.items():
            auto_time, block_time = (
                measure_min_time(
                    model.set_params(solver=solver, random_state=0).fit,
                    X,
                    y,
                    min_duration=0.2,
                )
                for solver in ("auto", "block")
            )
            ratios[name] = auto_time / block_time
        print_results(n_samples=n_samples, n_features=n_features, **ratios)


PARTS = {
    "peers": partial(
        compare_interpolators, "laplace", "Linear", ["jacksboro_dem", *LAYOUTS]
    ),
    "splines": partial(
        compare_interpolators,
        "thin_plate_spline",
        "ThinPlateSpline",
        ["jacksboro_dem", "square", "cube"],
    ),
    "against_blocks": compare_with_block_solver,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
