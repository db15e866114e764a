"""The terms of the additive model, in groups that each have a prior variance."""

import numpy as np
from scipy import sparse

from .._additive import AdditiveFunction
from .._arrays import FLOAT32, HostArray, Index

LINEAR, RAMPS, LEVELS = range(3)

_MIN_PIECES, _MAX_PIECES, _SAMPLES_PER_PIECE = 24, 64, 150
_MAX_RAMP_TERMS, _MAX_LEVEL_TERMS = 1000, 600  # of all features together
_MIN_LEVEL_TERMS = 8
_KNOT_SAMPLE_SIZE = 20_000


class AdditiveBasis:
    """Centered terms for each feature. The first term is the constant.

    A number has a monotonic coordinate and a ramp between each pair of knots. A
    category has an indicator for each of its most frequent codes.
    """

    def __init__(self, X: HostArray, code_counts: Index) -> None:
        self.code_counts, limit = (
            code_counts,
            find_count_limit(code_counts, _MAX_LEVEL_TERMS),
        )
        subsample = X[:: len(X) // _KNOT_SAMPLE_SIZE + 1]
        gap_counts = np.count_nonzero(
            np.diff(np.sort(subsample, axis=0), axis=0), axis=0
        )
        piece_count = min(
            find_count_limit(gap_counts[code_counts == 0], _MAX_RAMP_TERMS),
            _MAX_PIECES,
            max(len(X) // _SAMPLES_PER_PIECE, _MIN_PIECES),
        )
        knots, blocks, groups = [], [], []
        for j, code_count in enumerate(code_counts):
            if code_count:
                count = min(code_count, max(limit, _MIN_LEVEL_TERMS))
                knots.append(np.arange(count + 1.0))
                parts = {LEVELS: np.eye(count + 1, count)}
            else:
                column = subsample[:, j].astype(float)
                knots.append(_choose_knots(column, piece_count))
                heights = compute_piece_heights(column, knots[j])
                ramps = np.tri(len(knots[j]), len(heights), -1)
                parts = {LINEAR: ramps @ heights[:, None]}
                parts |= {RAMPS: ramps * heights**0.5} if len(heights) > 1 else {}
            blocks.append(np.hstack(list(parts.values())))
            groups += [(j, kind, part.shape[1]) for kind, part in parts.items()]
        self.group_features, self.group_kinds, sizes = np.array(groups).T
        self.term_groups = np.repeat(np.arange(len(groups)), sizes)
        """The group of each term after the constant."""
        self._blocks, self._terms = (
            blocks,
            sparse.block_diag(list(map(sparse.coo_array, blocks)), "csr", FLOAT32),
        )
        self._function = AdditiveFunction(knots, np.empty((self._terms.shape[0], 0)))
        self._means = self._function.compute_basis(subsample).mean(axis=0) @ self._terms

    def compute_terms(self, X: HostArray) -> HostArray:
        """Return an array of shape (n_samples, n_terms), in float32."""
        out = np.ones((len(X), 1 + len(self.term_groups)), FLOAT32)
        terms = self._function.compute_basis(X).astype(FLOAT32) @ self._terms
        np.subtract(terms.toarray(), self._means.astype(FLOAT32), out=out[:, 1:])
        return out

    def build_function(self, coef: HostArray) -> AdditiveFunction:
        """Return the sum of the terms after the constant, times ``coef``."""
        bounds = np.cumsum([block.shape[1] for block in self._blocks])[:-1]
        parts = zip(
            self._blocks,
            np.split(self._means, bounds),
            np.split(coef, bounds),
            strict=True,
        )
        values = [(block - means) @ part for block, means, part in parts]
        return AdditiveFunction(self._function.knots, np.vstack(values))


def find_count_limit(counts: Index, total: int) -> int:
    """Return the highest cap on ``counts`` with which they sum to at most ``total``."""
    limits = np.arange(1, total + 1)
    sums = np.minimum(counts[:, None], limits).sum(axis=0)
    return max(int(np.count_nonzero(sums <= total)), 1)


def compute_piece_heights(column: HostArray, knots: HostArray) -> HostArray:
    """Return the rises of a coordinate of unit variance, between values and ranks."""
    ordered = np.sort(column)
    ranks = sum(np.searchsorted(ordered, knots, side) for side in ("left", "right"))

    def standardize_values(values: HostArray) -> HostArray:
        values = values / (abs(values).max() or 1)
        deviation = np.interp(column, knots, values).std()
        return np.asarray(values / deviation if deviation > 1e-12 else 0 * values)

    return np.diff(
        standardize_values(
            standardize_values(knots - knots[0]) + standardize_values(np.asarray(ranks))
        )
    )


def _choose_knots(column: HostArray, piece_count: int) -> HostArray:
    """Return quantiles, with those of the distinct values added if many coincide."""
    distinct = np.unique(column)
    if len(distinct) == 1:
        return np.append(distinct, distinct + abs(distinct) + 1)
    if len(distinct) <= piece_count + 1:
        return distinct
    levels = np.linspace(0, 1, piece_count + 1)
    knots = np.unique(np.quantile(column, levels, method="nearest"))
    if len(knots) < piece_count // 2:
        levels = np.linspace(0, 1, piece_count + 2 - len(knots))
        knots = np.union1d(knots, np.quantile(distinct, levels, method="nearest"))
    return knots
