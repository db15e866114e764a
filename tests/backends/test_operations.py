"""Every backend computes the same kernel tiles, products and factorizations."""

import numpy as np
import pytest
import scipy.linalg
from sklearn.metrics import pairwise

from sklearn_eigenpro import kernels
from sklearn_eigenpro._estimators.kernel_choice import DISTANCE_KERNELS

from ..reference import PROFILES, assert_close, compute_kernel_matrix

DTYPES = [np.dtype(np.float32), np.dtype(np.float64)]


def embed_points(kernel, X, dtype, backend):
    origin = backend.xp.zeros(X.shape[1])
    return kernel.embed(backend.to_device(X), origin, dtype, backend.xp)


def compute_tile(kernel, X, Z, dtype, backend):
    with backend.session(1, 1) as session:
        out = session.xp.empty((len(X), len(Z)), dtype)
        points = (embed_points(kernel, samples, dtype, session) for samples in (X, Z))
        session.evaluate(kernel.formula, *points, out)
        return session.to_host(out)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "features"),
    [
        *((each, 70) for each in PROFILES),
        ("laplace", 3),
        ("gaussian", 3),
        ("laplacian", 3),
    ],
)
def test_distance_tiles_match_reference(backend, rng, name, features, dtype):
    X, Z = rng.standard_normal((67, features)), rng.standard_normal((1100, features))
    Z[:20], Z[-20:] = X[:20], X[:20] + 1e-4  # pairs with cancellation
    bandwidth = features**0.5
    actual = compute_tile(DISTANCE_KERNELS[name](bandwidth), X, Z, dtype, backend)
    assert_close(actual, compute_kernel_matrix(X, Z, name, bandwidth))
    assert (actual[:20, :20].diagonal() == 1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kernel", "metric", "parameters"),
    [
        (kernels.Linear(), "linear", {}),
        (kernels.Cosine(), "cosine", {}),
        (kernels.Polynomial(0.2, 3, -1), "poly", {"gamma": 0.2, "coef0": -1}),
        (
            kernels.Polynomial(0.01, 2.5, 2),
            "poly",
            {"gamma": 0.01, "degree": 2.5, "coef0": 2},
        ),
        (kernels.Sigmoid(0.2, 1), "sigmoid", {"gamma": 0.2}),
    ],
)
def test_inner_product_tiles_match_sklearn(
    backend, rng, kernel, metric, parameters, dtype
):
    X, Z = rng.standard_normal((30, 5)), rng.standard_normal((300, 5))
    X[0] = 0
    expected = pairwise.pairwise_kernels(X, Z, metric, **parameters)
    assert_close(compute_tile(kernel, X, Z, dtype, backend), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["laplace", "laplacian"])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (700, 900, 5, 3), (257, 130, 18, 16)])
def test_fused_product_matches_dense_product(backend, rng, name, shape, dtype):
    height, width, features, outputs = shape
    X, Z = rng.random((height, features)), rng.random((width, features))
    coef, kernel = rng.random((width, outputs)), DISTANCE_KERNELS[name](2.0)
    with backend.session(1, 1) as session:
        points = (embed_points(kernel, samples, dtype, session) for samples in (X, Z))
        on_device = session.to_device(coef.astype(dtype))
        actual = session.to_host(
            session.fused_product(kernel.formula, *points, on_device)
        )
    assert_close(actual.astype(dtype), compute_kernel_matrix(X, Z, name, 2.0) @ coef)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_distant_samples_produce_no_subnormals(backend, dtype):
    X = np.geomspace(1, 1e6, 300)[:, None]
    for kernel_type in (kernels.Laplace, kernels.Gaussian, kernels.Matern52):
        values = compute_tile(kernel_type(1.0), X, np.zeros((1, 1)), dtype, backend)
        assert (values**2 >= np.finfo(dtype).tiny).all()
        assert values[-1] < 1e-14


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "rank"), [(1, 0), (1, 3), (5, 1), (600, 40)])
@pytest.mark.parametrize(("outputs", "layout"), [(1, "C"), (150, "C"), (150, "F")])
def test_cholesky_and_triangular_solves_match_scipy(
    backend, rng, size, rank, outputs, layout, dtype
):
    root, downdate = (
        rng.standard_normal((size, size)),
        rng.standard_normal((size, rank)),
    )
    difference = root @ root.T + size * np.eye(size)
    lower_triangle = np.tril(difference + downdate @ downdate.T)
    rhs, expected = rng.standard_normal((size, outputs)), np.linalg.cholesky(difference)
    rhs = rhs.copy(layout)
    with backend.session(1, 1) as session:
        to_device = session.to_device
        factor = session.cholesky(
            to_device(lower_triangle.astype(dtype)), to_device(downdate.astype(dtype))
        )
        assert_close(np.tril(session.to_host(factor)), expected)
        for transpose in (False, True):
            actual = session.solve_triangular(factor, to_device(rhs), transpose)
            assert_close(
                session.to_host(actual),
                scipy.linalg.solve_triangular(
                    expected, rhs, int(transpose), lower=True
                ),
            )


@pytest.mark.parametrize("height", [1, 100, 200, 333])
def test_thin_product_matches_matmul(backend, rng, height):
    matrix, coef = rng.random((height, 1000)), rng.random((1000, 10))
    with backend.session(1, 1) as session:
        actual = session.thin_product(
            session.to_device(matrix), session.to_device(coef)
        )
        assert_close(session.to_host(actual), matrix @ coef)


def test_cholesky_of_indefinite_matrix_raises_linalg_error(backend):
    matrix = np.eye(300)
    matrix[280, 280] = -1
    with backend.session(1, 1) as session, pytest.raises(np.linalg.LinAlgError):
        session.cholesky(session.to_device(matrix))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_profile_with_all_supported_ufuncs_matches_numpy(backend, dtype):
    class MixtureKernel(kernels.DistanceKernel):
        def profile(self, t):
            return np.exp(-t) + (1 - np.tanh(np.sqrt(t))) / (
                1 + np.minimum(t, 2) ** 1.5
            )

    X = np.geomspace(0.01, 1e4, 300)[:, None]
    actual = compute_tile(MixtureKernel(), X, np.zeros((1, 1)), dtype, backend)
    assert_close(actual, MixtureKernel().profile(X**2))
