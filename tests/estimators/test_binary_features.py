"""Binary features, such as molecular fingerprints, and small integer dtypes."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro.backends import Formula
from sklearn_eigenpro.kernels import Tanimoto

from ..reference import assert_close, compute_kernel_matrix


@pytest.fixture
def binary_data(rng):
    X = (rng.random((300, 70)) < np.linspace(0.01, 0.4, 70)).astype(np.uint8)
    X[0] = 0
    return X, X @ rng.standard_normal(70)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, lambda X: X > 0])
@pytest.mark.parametrize("solver", ["direct", "block"])
def test_tanimoto_kernel_matches_jaccard_similarity(
    backend, binary_data, container, solver
):
    X, y = binary_data
    K = 1 - cdist(X > 0, X > 0, "jaccard")
    expected = KernelRidge(0.01, kernel="precomputed").fit(K, y).predict(K)
    model = EigenProRegressor("tanimoto", solver=solver, tol=1e-7, backend=backend)
    model.set_params(fit_intercept=False, batch_size=80).fit(container(X), y)
    assert_close(model.predict(container(X)).astype(float), expected, 1e-5)


def test_tanimoto_kernel_on_counts_matches_formula(rng):
    x, z = rng.integers(5, size=(2, 1, 9))
    assert_close(Tanimoto()(x, z), x @ z.T / (x @ x.T + z @ z.T - x @ z.T))


def test_tanimoto_classifier_predicts_probabilities_but_not_gradients(binary_data):
    X, y = binary_data
    model = EigenProClassifier("tanimoto", alpha="cv").fit(X[:250], y[:250] > y.mean())
    assert (
        np.mean((model.predict_proba(X[250:])[:, 1] > 0.5) == (y[250:] > y.mean()))
        > 0.7
    )
    with pytest.raises(ValueError, match="does not support"):
        model.predict_gradient(X)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("bandwidth", [9.0, np.r_[np.inf, np.linspace(5, 20, 69)]])
def test_laplacian_kernel_on_binary_features_matches_reference(
    backend, binary_data, container, bandwidth
):
    X, y = binary_data
    model = EigenProRegressor("laplacian", bandwidth=bandwidth, backend=backend)
    model.fit(container(X), y, X_val=container(X / 2), y_val=y)
    for X_test in (X, X / 2):
        K = compute_kernel_matrix(X_test, X[model.support_], "laplacian", bandwidth)
        expected = K @ model.dual_coef_ + model.intercept_
        assert_close(model.predict(container(X_test)).astype(float), expected, 1e-4)
    assert model.history_["val_mse"][-1] == pytest.approx(np.mean((expected - y) ** 2))
    assert_close(
        model.fit(container(X), y).predict(container(X)) + 0.01 * model.dual_coef_,
        y,
        1e-4,
    )


def test_laplacian_kernel_on_binary_features_uses_squared_euclidean_distances(
    binary_data, monkeypatch
):
    pairings, evaluate = set(), Formula.evaluate

    def record_pairing(formula, *arguments):
        pairings.add(formula.pairing)
        evaluate(formula, *arguments)

    monkeypatch.setattr(Formula, "evaluate", record_pairing)
    EigenProRegressor("laplacian").fit(*binary_data).predict(binary_data[0])
    assert pairings == {"sqeuclidean"}


@pytest.mark.parametrize("kernel", ["laplace", "linear", "cosine", "chi2", "poly"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16])
def test_small_integer_dtypes_are_preserved_and_match_float64(
    binary_data, kernel, dtype
):
    X, y = binary_data
    X = (X * 200).astype(dtype)
    model = pickle.loads(pickle.dumps(EigenProRegressor(kernel).fit(X, y)))
    assert model.X_fit_.dtype == dtype
    float64_model = EigenProRegressor(kernel).fit(X.astype(float), y)
    assert_close(
        *(
            np.array(estimator.predict(X[:9], return_std=True))
            for estimator in (model, float64_model)
        )
    )
