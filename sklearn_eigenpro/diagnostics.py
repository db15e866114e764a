"""What a kernel's spectrum says about gradient descent on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from sklearn.utils import check_array, check_random_state, check_scalar

from ._arrays import HostArray
from .kernels import Kernel

__all__ = ["Spectrum", "kernel_spectrum"]


@dataclass(frozen=True)
class Spectrum:
    """The eigenvalues of K / n, estimated from a subsample.

    Attributes
    ----------
    eigenvalues : ndarray of shape (subsample_size,)
        λ₁, λ₂, ... in decreasing order. Only about the first tenth estimate the full
        matrix's well; later ones come out too large.
    """

    eigenvalues: HostArray

    def flattened(self, n_components: int) -> HostArray:
        """Return the EigenPro kernel's eigenvalues: the top q equal λ_{q+1}."""
        check_scalar(
            n_components,
            "n_components",
            (int, np.integer),
            min_val=0,
            max_val=len(self.eigenvalues) - 1,
        )
        return np.minimum(self.eigenvalues, self.eigenvalues[n_components])

    def critical_batch_size(self, n_components: int = 0) -> float:
        """Return trace / λ₁ of the kernel, flattened if ``n_components`` is positive.

        Up to this size, a batch of m samples does about as much as m single steps.
        Beyond it, more samples add little.
        """
        eigenvalues = self.flattened(n_components)
        return float(eigenvalues.sum() / eigenvalues[0])

    def acceleration(self, n_components: int) -> float:
        """Return λ₁ / λ_{q+1}, the gain that flattening gives full gradient descent."""
        return float(self.eigenvalues[0] / self.flattened(n_components)[0])


def kernel_spectrum(
    X: ArrayLike,
    kernel: Kernel,
    *,
    subsample_size: int = 2000,
    random_state: Any = None,
) -> Spectrum:
    """Estimate a kernel's spectrum on some data.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The samples.
    kernel : callable
        An object from :mod:`sklearn_eigenpro.kernels`, or any ``k(X, Z)``.
    subsample_size : int, default=2000
        The maximum number of samples. The time grows with its cube.
    random_state : int or RandomState, default=None
        Seeds the subsample.

    Returns
    -------
    spectrum : Spectrum
        The eigenvalues, and the metrics that follow from them.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_eigenpro.kernels import Laplace
    >>> spectrum = kernel_spectrum(load_digits().data[:500], Laplace(bandwidth=50))
    >>> round(spectrum.critical_batch_size())
    3
    >>> spectrum.acceleration(50) > 100
    True
    """
    if not callable(kernel):
        raise TypeError(
            f"kernel must be callable, such as kernels.Laplace(10.0). Got {kernel!r}."
        )
    check_scalar(subsample_size, "subsample_size", (int, np.integer), min_val=1)
    rows = check_array(X, accept_sparse="csr")
    chosen = check_random_state(random_state).permutation(rows.shape[0])
    sample = rows[chosen[:subsample_size]]
    values = linalg.eigvalsh(kernel(sample, sample))[::-1] / sample.shape[0]
    # Rounding leaves the smallest of a smooth kernel's eigenvalues on either side of 0.
    return Spectrum(np.maximum(values, np.finfo(float).eps * values[0]))
