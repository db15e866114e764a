"""The monomials of a polynomial trend."""

from math import comb
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._arrays import FLOAT64, HostArray, Index, InputMatrix

TREND_DEGREES = {"constant": 0, "linear": 1, "quadratic": 2}
_MIN_SINGULAR_VALUE = 1e-10  # relative to the largest


class PolynomialBasis(NamedTuple):
    """Products of two entries of [1, (x - center) / scale], in order of degree."""

    factors: Index
    """The two entries of each term, of shape (2, n_terms)."""
    center: HostArray
    scale: HostArray

    @classmethod
    def from_samples(
        cls, X: HostArray, degree: int, is_spherical: bool = False
    ) -> PolynomialBasis:
        """Return the basis, or raise if the samples do not determine its coefficients.

        On the unit sphere the last square depends on the other terms, so it is omitted.
        """
        sample_count, feature_count = X.shape
        name = f'trend="{list(TREND_DEGREES)[degree]}"'
        term_count = comb(feature_count + degree, degree) - (
            is_spherical and degree == 2
        )
        if sample_count < term_count:
            raise ValueError(
                f"Too few samples: {name} of {feature_count} features has {term_count} "
                f"terms, but n_samples={sample_count}. Add samples, or use a lower "
                "trend "
                'and a kernel that allows it, such as "laplace".'
            )
        factors = (
            np.array(np.triu_indices(1 + feature_count))
            if degree == 2
            else np.outer([0, 1], np.arange(term_count))
        )
        if not degree:
            return cls(factors, np.zeros(0), np.zeros(0))
        low, high = X.min(axis=0).astype(FLOAT64), X.max(axis=0).astype(FLOAT64)
        basis = cls(
            factors[:, :term_count],
            low / 2 + high / 2,
            np.where(high > low, high / 2 - low / 2, 1),
        )
        values = np.linalg.svd(basis(X), compute_uv=False)
        rounding = (
            np.finfo(X.dtype).eps if X.dtype.kind == "f" and X.itemsize > 2 else 0
        )
        if (
            rank := np.sum(values > max(_MIN_SINGULAR_VALUE, 3 * rounding) * values[0])
        ) < term_count:
            raise ValueError(
                f"The samples determine only {rank} of the {term_count} terms of "
                f"{name}: "
                f"they are collinear, coplanar{' or on one conic' * (degree == 2)}, or "
                "there are too few distinct ones, in X or in a fold of its groups. "
                "Remove constant and redundant features, "
                'or use a lower trend and a kernel that allows it, such as "laplace".'
            )
        return basis

    @property
    def term_count(self) -> int:
        return int(self.factors.shape[1])

    def __call__(self, X: HostArray) -> HostArray:
        """Return the terms at each sample, of shape (n_samples, n_terms)."""
        entries = self._standardize(X)
        return np.asarray(entries[:, self.factors[0]] * entries[:, self.factors[1]])

    def pull_back(self, X: HostArray, gradient: HostArray) -> HostArray:
        """Convert gradients in the terms to gradients in the features."""
        if self.term_count == 1:
            return np.zeros(X.shape)
        entries = self._standardize(X)
        out = np.zeros(entries.shape)
        for own, other in (self.factors, self.factors[::-1]):
            np.add.at(out.T, own, (gradient * entries[:, other]).T)
        return np.asarray(out[:, 1:] / self.scale)

    def _standardize(self, X: InputMatrix) -> HostArray:
        entries = np.ones((X.shape[0], 1 + len(self.center)))
        if len(self.center):
            entries[:, 1:] = (
                (X.toarray() if sparse.issparse(X) else X) - self.center
            ) / self.scale
        return entries
