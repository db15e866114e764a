"""Estimates of the kernel spectrum."""

import numpy as np
import pytest

from sklearn_eigenpro import kernels
from sklearn_eigenpro.diagnostics import kernel_spectrum

from .reference import compute_kernel_matrix, make_regression_data


def test_subsampled_spectrum_approximates_exact_eigenvalues(rng):
    X, _ = make_regression_data(rng, 1500)
    eigenvalues = (
        np.linalg.eigvalsh(compute_kernel_matrix(X, X, "gaussian", 2.0))[::-1] / 1500
    )
    spectrum = kernel_spectrum(
        X, kernels.Gaussian(2.0), subsample_size=600, random_state=0
    )
    assert len(spectrum.eigenvalues) == 600
    assert spectrum.eigenvalues[:15] == pytest.approx(eigenvalues[:15], rel=0.25)
    assert spectrum.critical_batch_size() == pytest.approx(1 / eigenvalues[0], rel=0.05)
    assert spectrum.acceleration(10) == pytest.approx(
        eigenvalues[0] / eigenvalues[10], rel=0.25
    )
    deflated_trace = 10 * eigenvalues[10] + eigenvalues[10:].sum()
    assert spectrum.critical_batch_size(10) == pytest.approx(
        deflated_trace / eigenvalues[10], rel=0.25
    )
