"""A global expansion on a few samples, plus a blend of one leaf from each partition."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy import numba

from .._arrays import Array, DType, HostArray, Index, InputMatrix
from .._linalg import ProjectionTrees, Routes, group_by_label
from .._operator import InMemoryRows, Rows, TileEvaluator, embed_queries
from ..backends import Backend, Formula, Points
from .gradients import compute_embedded_gradients
from .model import Model
lazy from ..backends.cpu import distance_loops

_LEAVES_PER_TASK = 16
_MAX_TILE_ENTRIES = 2**18


class LocalExpansion(NamedTuple):
    """The leaves' kernel expansions. The first axis of each array is the partition."""

    trees: ProjectionTrees
    bounds: Index
    """Leaf i has ``members[bounds[i] : bounds[i + 1]]``."""
    members: Index
    """Positions among the model's samples, sorted within each leaf."""
    coef: HostArray
    """For each of the members, in units of ``scale``."""
    scale: HostArray
    centers: Index
    """The positions of the samples that the global part was fitted to."""

    def get_leaf(self, partition: int, leaf: int) -> tuple[Index, HostArray]:
        """Return a leaf's members and coefficients."""
        rows = slice(self.bounds[partition, leaf], self.bounds[partition, leaf + 1])
        return self.members[partition, rows], self.coef[partition, rows]

    def route_points(self, X: Points, needs_gradients: bool = False) -> list[Routes]:
        return self.trees.route_points(
            X.coordinates, len(self.members), needs_gradients
        )

    def map_leaves(
        self,
        task: Callable[[Index, HostArray, Index], HostArray],
        partition: int,
        leaves: Index,
        host: Backend,
    ) -> HostArray:
        """Call ``task(members, coef, queries)`` once per leaf, for a row per query."""
        groups = group_by_label(leaves)

        def run_tasks(start: int) -> list[HostArray]:
            return [
                task(*self.get_leaf(partition, leaf), queries)
                for leaf, queries in groups[start : start + _LEAVES_PER_TASK]
            ]

        results = np.concatenate(
            [
                each
                for part in host.map(run_tasks, range(0, len(groups), _LEAVES_PER_TASK))
                for each in part
            ]
        )
        out = np.empty_like(results)
        out[np.concatenate([queries for _, queries in groups])] = results
        return out


@dataclass(frozen=True, eq=False)
class LocalModel(Model):
    """``coef`` is the global part. A leaf's weight vanishes at its cuts. Host only."""

    expansion: LocalExpansion = field(kw_only=True)

    @property
    def term_count(self) -> int:
        members = self.expansion.members
        return members.size // self.expansion.trees.leaf_count + len(
            self.expansion.centers
        )

    def evaluate(self, X: InputMatrix, backend: Backend, dtype: DType) -> Array:
        context, rows = self._load_rows(backend, dtype)
        points, tiles, expansion = (
            embed_queries(X, context, dtype),
            TileEvaluator(context, dtype),
            self.expansion,
        )
        routes = expansion.route_points(points)
        if len(points) == 1:  # for which one tile is far faster than several
            leaves = [
                expansion.get_leaf(i, each.leaves[0]) for i, each in enumerate(routes)
            ]
            members = np.concatenate([expansion.centers, *(each for each, _ in leaves)])
            coef = np.concatenate(
                [
                    self._center_coef,
                    *(
                        route.weights.astype(dtype) * coef
                        for route, (_, coef) in zip(routes, leaves, strict=True)
                    ),
                ]
            )
            values = _compute_kernel_row(tiles, points, rows, members) @ coef
        else:
            values = tiles.matvec(
                InMemoryRows(points, backend),
                rows[expansion.centers],
                self._center_coef,
            )
            for partition, route in enumerate(routes):
                values += route.weights[:, None] * self._evaluate_leaves(
                    tiles, points, rows, partition, route.leaves
                )
        return values * expansion.scale + self.trend.evaluate(X)

    def _evaluate_leaves(
        self,
        tiles: TileEvaluator,
        points: Points,
        rows: Rows,
        partition: int,
        leaves: Index,
    ) -> HostArray:
        def evaluate_leaf(members: Index, coef: HostArray, queries: Index) -> HostArray:
            if len(queries) * len(members) > _MAX_TILE_ENTRIES:
                return np.asarray(
                    tiles.matvec(
                        InMemoryRows(points[queries], tiles.context.backend),
                        rows[members].to_memory(),
                        coef,
                    )
                )
            if not len(members):
                return np.zeros((len(queries), coef.shape[1]))
            return np.asarray(
                tiles.compute_tile(points[queries], rows[members].load()) @ coef
            )

        return self.expansion.map_leaves(
            evaluate_leaf, partition, leaves, tiles.context.backend
        )

    def _differentiate_expansion(
        self, tiles: TileEvaluator, formula: Formula, points: Points, rows: Rows
    ) -> tuple[Array, Array]:
        expansion, host = self.expansion, tiles.context.backend

        def differentiate_leaf(
            members: Index, coef: HostArray, queries: Index
        ) -> HostArray:
            gradients = compute_embedded_gradients(
                tiles,
                formula,
                points[queries],
                rows[members].to_memory(),
                coef.astype(tiles.dtype),
            )
            return np.asarray(gradients.swapaxes(0, 1))

        routes = expansion.route_points(points, needs_gradients=True)
        values = [
            self._evaluate_leaves(tiles, points, rows, i, each.leaves)
            for i, each in enumerate(routes)
        ]
        blend = sum(
            route.weights[:, None] * each
            for route, each in zip(routes, values, strict=True)
        )
        out = differentiate_leaf(
            expansion.centers, self._center_coef, np.arange(len(points))
        )
        for i, (leaves, weights, log_gradients) in enumerate(routes):
            gradients = expansion.map_leaves(differentiate_leaf, i, leaves, host)
            out += weights[:, None, None] * (
                gradients + (values[i] - blend)[..., None] * log_gradients[:, None]
            )
        return out.swapaxes(0, 1), expansion.scale

    @cached_property
    def _center_coef(self) -> HostArray:
        expansion = self.expansion
        return np.asarray(
            self.coef[expansion.centers] / expansion.scale, expansion.coef.dtype
        )


def _compute_kernel_row(
    tiles: TileEvaluator, point: Points, rows: Rows, members: Index
) -> HostArray:
    """Gathering the samples would take longer than evaluating them in place."""
    formula = tiles.context.formula
    if (
        not (
            formula
            and formula.pairing == "sqeuclidean"
            and isinstance(rows, InMemoryRows)
        )
        or numba.config.DISABLE_JIT
    ):
        return np.asarray(tiles.compute_tile(point, rows[members].load()))
    out = np.empty((1, len(members)), tiles.dtype)
    distance_loops.compile_indexed_row(formula.source(tiles.dtype), tiles.dtype)(
        point.coordinates, rows.points.coordinates, members, out
    )
    return out
