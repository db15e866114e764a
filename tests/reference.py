"""Naive float64 reference implementations that share no code with the package."""

import numpy as np
from scipy.spatial.distance import cdist

PROFILES = {
    "laplace": lambda r: np.exp(-r),
    "gaussian": lambda r: np.exp(-(r**2) / 2),
    "cauchy": lambda r: 1 / (1 + r**2),
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "inverse_multiquadric": lambda r: (1 + r**2) ** -0.5,
    "laplacian": lambda r: np.exp(-r),
}
ITERATIVE = ["block", "eigenpro", "sgd", "nesterov", "richardson", "chebyshev"]
SOLVERS = ["direct", *ITERATIVE]


def compute_kernel_matrix(X, Z, kernel="laplace", bandwidth=1.0):
    metric = "cityblock" if kernel == "laplacian" else "euclidean"
    X, Z = np.asarray(X, float), np.asarray(Z, float)
    return PROFILES[kernel](
        cdist((X - Z[0]) / bandwidth, (Z - Z[0]) / bandwidth, metric)
    )


def compute_predictions(
    X, y, X_new, kernel, bandwidth, alpha, weights=None, intercept=True
):
    weights = np.ones(len(X)) if weights is None else weights
    mean = np.average(y, axis=0, weights=weights) if intercept else 0
    matrix = compute_kernel_matrix(X, X, kernel, bandwidth) + np.diag(alpha / weights)
    coef = np.linalg.solve(matrix, y - mean)
    return compute_kernel_matrix(X_new, X, kernel, bandwidth) @ coef + mean


def compute_residual(model, y, weights=None):
    """Return the largest relative residual over outputs, assuming no duplicates."""
    y = (np.asarray(y, float)[model.support_] - model.intercept_).reshape(
        len(model.X_fit_), -1
    )
    coef = model.dual_coef_.reshape(y.shape)
    regularizer = model.alpha_ / (
        np.ones(len(y)) if weights is None else weights[model.support_]
    )
    matrix = compute_kernel_matrix(
        model.X_fit_, model.X_fit_, model.kernel, model.bandwidth_
    )
    residual = y - matrix @ coef - regularizer[:, None] * coef
    return (np.linalg.norm(residual, axis=0) / np.linalg.norm(y, axis=0)).max()


def make_regression_data(rng, rows=200, features=4, outputs=None, noise=0.1):
    X = rng.standard_normal((rows, features))
    projection = rng.standard_normal((features, outputs or 1)) / features**0.5
    y = np.sin(2 * X @ projection) + noise * rng.standard_normal((rows, outputs or 1))
    return X, y if outputs else y[:, 0]


def evaluate_wave(X):
    return np.sin(5 * X[:, 0]) * np.cos(3 * X[:, 1])


def assert_close(actual, expected, tolerance=None):
    """Assert ``max|actual - expected| <= tolerance * max|expected|``.

    The default ``tolerance`` is 2e-5 for float32 and 1e-10 otherwise.
    """
    if tolerance is None:
        tolerance = 2e-5 if np.asarray(actual).dtype == np.float32 else 1e-10
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def compute_coverage(model, X, y, coverage=0.9):
    """Return whether each target lies within its prediction interval."""
    lower, upper = model.predict_interval(X, coverage)
    return (lower <= y) & (y <= upper)
