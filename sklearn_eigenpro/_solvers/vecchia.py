"""The Vecchia preconditioner: each sample is conditioned on its nearest predecessors.

That gives a sparse U with A⁻¹ ≈ UᵀU, which is accurate under the screening effect.
"""

from functools import partial

import numpy as np
from scipy import sparse

from .._arrays import HostArray, split_range
from .._operator import MaximinOrdering, Operator

_SAMPLES_PER_TASK = 4096
# Relative to the kernel's variance, and to the variance within a conditioning set.
_CONSTANT_VARIANCE_FACTOR, _SLOPE_VARIANCE_FACTOR = 100, 3
_SPLINE_VARIANCE_FACTOR = 1e6  # so that the rows of U annihilate its polynomials


class VecchiaPreconditioner:
    """U has a row for each sample, in the order of the tree."""

    def __init__(self, operator: Operator, neighbor_count: int) -> None:
        (tree, self._formula), backend = operator.build_geometry(), operator.backend
        self._tree, self._backend, self.rank = tree, backend, neighbor_count
        self._min_degree = operator.min_degree
        self._ridge = operator.ridge.values[tree.order]
        self._columns = np.empty((len(tree), neighbor_count + 1), np.int32)
        self._values = np.empty(self._columns.shape)
        compute_rows = partial(self._compute_rows, MaximinOrdering(tree))
        list(backend.map(compute_rows, split_range(len(tree), _SAMPLES_PER_TASK)))

        self.inverse_scale = float(np.median(self._values[:, -1])) ** 2
        """An estimate of a typical diagonal entry of A⁻¹."""
        chunks = split_range(
            len(tree),
            -(-len(tree) // min(backend.hardware.workers, 8)),
        )
        self._row_blocks = [self._build_row_block(rows) for rows in chunks]

    def __call__(self, residual: HostArray) -> HostArray:
        """Return UᵀU @ residual."""
        order, out = self._tree.order, np.empty_like(residual)
        ordered = residual.take(order, axis=0)
        parts = self._backend.map(lambda U: U.T @ (U @ ordered), self._row_blocks)
        out[order] = sum(parts)
        return out

    def _compute_rows(self, ordering: MaximinOrdering, rows: slice) -> None:
        predecessors, points = (
            ordering.find_predecessors(rows, self.rank),
            self._tree.points,
        )
        conditioning_sets = np.column_stack(
            [predecessors, np.arange(rows.start, rows.stop)]
        )
        # The first samples have too few predecessors, and the whole tree as their set.
        radii = np.where(
            predecessors[:, -1] < 0,
            2 * np.linalg.norm(self._tree.radii[0]),
            np.linalg.norm(points[:, predecessors[:, -1]] - points[:, rows], axis=0),
        )
        trend_variances = self._compute_trend_variances(radii, self._ridge[rows])
        compute_conditionals = self._backend.tree_loops().compile_conditionals(
            self._formula
        )
        compute_conditionals(
            points, self._ridge, conditioning_sets, trend_variances, self._values[rows]
        )
        self._columns[rows] = conditioning_sets.clip(0)

    def _compute_trend_variances(self, radii: HostArray, ridge: HostArray) -> HostArray:
        """Return the variances of polynomials up to degree 2, to add to each kernel.

        They replace the information from samples outside the set. Without them U treats
        smooth functions as rough, and the iteration count grows with the sample count.
        """
        if self._min_degree >= 0:
            degrees, squares = np.arange(3)[:, None], radii**2 + 1e-100
            scale = abs(self._formula.profile(squares * [[1], [4]])).sum(
                axis=0
            ) + np.median(ridge)
            return np.asarray(
                _SPLINE_VARIANCE_FACTOR
                * scale
                / squares**degrees
                * (degrees <= self._min_degree)
            )
        variance, edge_covariance = (
            self._formula.profile(each**2) for each in (np.zeros(1), radii)
        )
        # A kernel that vanishes within the set needs no trend.
        decay = (edge_covariance / variance) ** 8
        local_variance = abs(variance - edge_covariance) + np.minimum(ridge, variance)
        slope_variance = _SLOPE_VARIANCE_FACTOR * local_variance / (radii**2 + 1e-200)
        return np.stack(
            [
                _CONSTANT_VARIANCE_FACTOR * variance * decay,
                slope_variance * decay,
                0 * decay,
            ]
        )

    def _build_row_block(self, rows: slice) -> sparse.csr_array:
        values, columns = self._values[rows].ravel(), self._columns[rows].ravel()
        index_dtype = np.int32 if len(values) < 2**31 else np.int64
        indptr = np.arange(0, len(values) + 1, self.rank + 1, dtype=index_dtype)
        return sparse.csr_array(
            (values, columns, indptr), shape=(len(indptr) - 1, len(self._values))
        )
