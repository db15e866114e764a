"""The gradient of k(X, Z) @ coef in the embedded coordinates of X."""

from dataclasses import dataclass, replace
from math import isqrt

from scipy import sparse

from .._arrays import FLOAT64, Array, HostArray, InputMatrix, split_range
from .._operator import InMemoryRows, Rows, TileEvaluator
from ..backends import Backend, Formula, Points
from ..kernels import FormulaKernel


@dataclass(frozen=True)
class _DerivativeKernel(FormulaKernel):
    """A kernel's derivative in its pairing, on points that are embedded already."""

    original: Formula

    @property
    def formula(self) -> Formula:
        return self.original.slope

    def profile(self, t: Array) -> Array:
        return self.formula.profile(t)


def compute_embedded_gradients(
    tiles: TileEvaluator, formula: Formula, X: Points, rows: Rows, coef: Array
) -> Array:
    """Return an array of shape (n_outputs, n_samples, n_coordinates)."""
    tiles = replace(
        tiles, context=tiles.context.with_kernel(_DerivativeKernel(formula))
    )
    backend, width = tiles.context.backend, rows.feature_count
    out = backend.xp.zeros((coef.shape[1], len(X), width))
    is_fused = formula.pairing == "sqeuclidean" and tiles.can_fuse(width, width + 1)
    for chunk, Z in rows.iter_chunks():
        if is_fused:
            # Rows in memory may have a tree already.
            is_streaming = tiles.context.budget.is_streaming
            right = InMemoryRows(Z, backend) if is_streaming else rows.to_memory()
            _add_fused(out, tiles, X, right, coef[chunk])
        else:
            _add_by_tiles(out, tiles, formula, X, Z, coef[chunk])
    return out


def _add_fused(
    out: Array, tiles: TileEvaluator, X: Points, right: InMemoryRows, coef: Array
) -> None:
    """Σ a k'(x, z) 2(x - z), from one product with the columns a and a z."""
    backend = tiles.context.backend
    left, Z = InMemoryRows(X, backend), right.points
    columns = backend.xp.empty((len(Z), right.feature_count + 1), tiles.dtype)
    for output in range(len(out)):
        columns[:, 0] = coef[:, output]
        columns[:, 1:] = coef[:, output, None] * Z.coordinates
        sums = tiles.matvec(left, right, columns)
        out[output] += 2 * (sums[:, :1] * X.coordinates - sums[:, 1:])


def _add_by_tiles(
    out: Array,
    tiles: TileEvaluator,
    formula: Formula,
    X: Points,
    Z: Points,
    coef: Array,
) -> None:
    backend = tiles.context.backend
    entries = tiles.context.budget.get_task_entries(len(X) * len(Z))
    height = min(len(X), isqrt(entries))
    width_limit = entries // height
    if formula.pairing == "cityblock" and sparse.issparse(Z.coordinates):
        width_limit = min(width_limit, entries // out.shape[2])

    def compute_tile_sums(position: tuple[slice, slice]) -> list[Array]:
        left, right = X[position[0]], Z[position[1]]
        slopes = tiles.compute_tile(left, right)
        return [
            contract_slopes(
                backend, formula, slopes * coef[position[1], output], left, right
            )
            for output in range(len(out))
        ]

    grid = [
        (i, j)
        for i in split_range(len(X), height)
        for j in split_range(len(Z), width_limit)
    ]
    for (row_slice, _), parts in zip(
        grid, backend.map(compute_tile_sums, grid), strict=True
    ):
        for output, part in enumerate(parts):
            out[output, row_slice] += part


def contract_slopes(
    backend: Backend, formula: Formula, slopes: Array, X: Points, Z: Points
) -> Array:
    """Return Σⱼ slopes[i, j] times the gradient of the pairing of X[i] and Z[j]."""
    x, z = _to_dense(X.coordinates), Z.coordinates
    if formula.pairing == "cityblock":
        return backend.signed_sums(slopes, x, _to_dense(z))
    if formula.pairing == "dot":
        return slopes @ z
    return 2 * (slopes.sum(axis=1).astype(FLOAT64)[:, None] * x - slopes @ z)


def _to_dense(rows: InputMatrix) -> HostArray:
    return rows.toarray() if sparse.issparse(rows) else rows
