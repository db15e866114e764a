"""A kernel that cannot represent a constant gets a joint intercept, as in Ridge."""

from itertools import product

import numpy as np
import pytest
from scipy import sparse
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier
from sklearn.preprocessing import normalize

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

from ..reference import assert_close, make_regression_data


def test_linear_kernel_fits_line_far_from_origin():
    X = np.linspace(10, 20, 100)[:, None]
    y = 3 * X[:, 0]
    model, ridge = (
        EigenProRegressor("linear", alpha=0.01).fit(X, y),
        Ridge(0.01).fit(X, y),
    )
    assert_close(model.predict(X), ridge.predict(X), 1e-9)
    assert_close(X @ (X.T @ model.dual_coef_) + model.intercept_, y, 1e-4)
    assert_close(
        EigenProClassifier("linear", alpha=0.01).fit(X, y > 45).decision_function(X),
        RidgeClassifier(0.01).fit(X, y > 45).decision_function(X),
        1e-9,
    )
    assert_close(KernelInterpolator("linear").fit(X, y).predict(X + 9), y + 27, 1e-9)


@pytest.mark.parametrize(
    ("form", "solver"),
    [
        *product(
            ["dense", "sparse", "precomputed", "callable", "poly"], ["direct", "block"]
        ),
        ("dense", "eigenpro"),
        ("callable", "chebyshev"),
    ],
)
def test_linear_kernel_matches_ridge_for_any_input_format(backend, rng, form, solver):
    X, y = make_regression_data(rng, 150, outputs=2)
    X, weights = X + np.arange(4), rng.uniform(0.5, 2, 150)
    kernel, inputs = {
        "dense": ({"kernel": "linear"}, X),
        "sparse": ({"kernel": "linear"}, sparse.csr_array(X)),
        "precomputed": ({"kernel": "precomputed"}, X @ X.T),
        "callable": ({"kernel": lambda A, B: A @ B.T}, X),
        "poly": ({"kernel": "poly", "degree": 1, "gamma": 1, "coef0": 0}, X),
    }[form]
    model = EigenProRegressor(
        **kernel, alpha=20, solver=solver, tol=1e-7, batch_size=40, backend=backend
    ).fit(inputs, y, weights, X_val=inputs, y_val=y)
    ridge = Ridge(20).fit(X, y, weights)
    assert_close(model.predict(inputs), ridge.predict(X), 1e-5)
    assert_close(model.intercept_, ridge.intercept_, 1e-4)
    assert model.rkhs_norm_ == pytest.approx(np.linalg.norm(ridge.coef_), rel=1e-4)
    mse = np.mean((ridge.predict(X) - y) ** 2)
    assert model.history_["val_mse"][-1] == pytest.approx(mse, rel=1e-5)


@pytest.mark.parametrize("shape", [(4000, 5), (60, 200)])
def test_linear_kernel_matches_ridge_with_large_feature_offset(rng, shape):
    X, y = make_regression_data(rng, *shape)
    shifted = X + 1e9
    expected = Ridge(0.01).fit(shifted - 1e9, y).predict(shifted - 1e9)
    model = EigenProRegressor("linear", alpha=0.01).fit(shifted, y)
    assert_close(model.predict(shifted), expected, 1e-3)


def test_linear_interpolator_has_minimum_norm(rng):
    X, y = make_regression_data(rng, 30, 80)
    expected = LinearRegression().fit(X + 2, y).predict(X[::-1] * 2)
    assert_close(
        KernelInterpolator("linear").fit(X + 2, y).predict(X[::-1] * 2), expected, 1e-8
    )


def test_cosine_kernel_matches_ridge_on_normalized_samples(rng):
    X, y = make_regression_data(rng)
    expected = Ridge(0.01).fit(normalize(X + 3), y).predict(normalize(X + 3))
    assert_close(
        EigenProRegressor("cosine").fit(X + 3, y).predict(X + 3), expected, 1e-8
    )


def test_linear_nystrom_model_matches_ridge_on_nystroem_features(backend, rng):
    X, y = make_regression_data(rng, 500, 12)
    X += 5
    model = EigenProRegressor(
        "linear", alpha=0.01, n_centers=7, tol=1e-8, backend=backend
    ).fit(X, y)
    features = Nystroem("linear", n_components=7).fit(model.X_fit_).transform(X)
    assert_close(model.predict(X), Ridge(0.01).fit(features, y).predict(features), 1e-6)


@pytest.mark.parametrize("form", ["dense", "sparse", "precomputed"])
@pytest.mark.parametrize(("scale", "alpha"), [(1e5, 0.01), (1, 1e-8), (1, 1e-12)])
def test_ill_conditioned_linear_kernel_matches_ridge(backend, rng, form, scale, alpha):
    X, y = make_regression_data(rng, 300, 5, noise=1)
    X *= scale
    inputs = {"dense": X, "sparse": sparse.csr_array(X), "precomputed": X @ X.T}[form]
    kernel = "precomputed" if form == "precomputed" else "linear"
    model = EigenProRegressor(kernel, alpha=alpha, backend=backend).fit(inputs, y)
    ridge = Ridge(alpha).fit(X, y)
    assert_close(model.predict(inputs), ridge.predict(X), 1e-8)
    assert model.rkhs_norm_ == pytest.approx(np.linalg.norm(ridge.coef_))


def test_linear_kernel_resolves_features_of_any_scale(rng):
    X, y = make_regression_data(rng, 300, 3)
    X *= [1e9, 1, 1e-2]
    expected = Ridge(0.01, solver="svd").fit(X, y).predict(X)
    assert_close(
        EigenProRegressor("linear", alpha=0.01).fit(X, y).predict(X), expected, 1e-6
    )
