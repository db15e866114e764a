"""Cross-validated ridge regression on fixed features, for several sets of responses."""

import numpy as np

from .._arrays import HostArray, Index
from .._preprocessing import assign_folds
from .residuals import compute_design_effect

_PENALTIES = 10.0 ** np.arange(3, -3.1, -0.5)
_FOLD_COUNT, _FEW_UNITS = 10, 250


class FoldedRidge:
    """Decomposes each fold's Gram matrix once. Samples of one unit share a fold."""

    def __init__(self, features: HostArray, units: Index) -> None:
        self.features, self._units = features, units
        folds, gram = assign_folds(units, _FOLD_COUNT), features.T @ features
        self._penalties = _PENALTIES * (gram.trace() / len(features) + 1e-300) * 10
        self._masks = [folds == fold for fold in np.unique(folds)]
        self._full_decomposition = np.linalg.eigh(gram)
        self._fold_decompositions = [
            np.linalg.eigh(gram - (own := features[mask]).T @ own)
            for mask in self._masks
        ]

    def fit_responses(self, responses: HostArray) -> tuple[HostArray, HostArray]:
        """Return the coefficients and out-of-fold predictions, at the best penalty.

        An output keeps coefficients of 0 unless a penalty beats them significantly.
        """
        units, rhs = self._units, self.features.T @ responses
        predictions = np.empty((len(_PENALTIES), *responses.shape))
        for mask, fold in zip(self._masks, self._fold_decompositions, strict=True):
            own = self.features[mask]
            predictions[:, mask] = own @ self._solve_path(
                *fold, rhs - own.T @ responses[mask]
            )
        gains = predictions * (2 * responses - predictions)
        best, outputs = gains.sum(axis=1).argmax(axis=0), np.arange(responses.shape[1])
        gains = gains[best, :, outputs]
        errors = gains.std(axis=1) * np.sqrt(
            compute_design_effect(gains.T, units) / len(units)
        )
        # With few units the error is itself uncertain, and the best penalty optimistic.
        threshold = 1 + _FEW_UNITS / len(np.unique(units))
        is_significant = gains.mean(axis=1) > threshold * errors
        coef = self._solve_path(*self._full_decomposition, rhs)
        return (
            coef[best, :, outputs].T * is_significant,
            predictions[best, :, outputs].T * is_significant,
        )

    def _solve_path(
        self, values: HostArray, vectors: HostArray, rhs: HostArray
    ) -> HostArray:
        """Return the coefficients for each penalty."""
        shifted = abs(values) + self._penalties[:, None]
        return np.asarray(vectors @ (vectors.T @ rhs / shifted[..., None]))
