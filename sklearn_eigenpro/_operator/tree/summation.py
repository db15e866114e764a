"""Fast multipole summation of ``k(targets, sources) @ coef`` with error control."""

from functools import reduce
from operator import iadd

import numpy as np

from ..._arrays import FLOAT32, FLOAT64, DType, HostArray, Index, split_range
from ...backends import Formula
from ...backends._formula import MAX_FUSED_OUTPUTS
from .cluster_tree import ClusterTree, InteractionLists
from .grids import ChebyshevGrids, choose_orders
from .translations import TranslationGroups
lazy from ..budget import Budget
lazy from ..context import KernelContext

_CHECK_SAMPLE_SIZE = 64
_MIN_LOG_PRECISION, _MAX_LOG_PRECISION = 2.0, 26.0  # see ChebyshevGrids
# Initial error estimates, relative to the norm of the coefficients: of interpolation at
# log_precision=0, and of float32 rounding.
_INITIAL_INTERPOLATION_ERROR = 0.1
_INITIAL_FLOAT32_ERROR = 1.5e-7
_SAFETY_FACTOR = 5  # repeating a product costs more than extra precision
_MAX_ATTEMPTS = 5
_FLOAT64_ERROR = 20 * float(np.finfo(FLOAT64).eps)

_BYTES_PER_VALUE = 24  # per point and output, including the grids
_MAX_THREADS = 16  # each thread has its own accumulator array


class InexactSumError(np.linalg.LinAlgError):
    """Tree summation did not meet its error tolerance."""


def supports_tree(context: KernelContext) -> bool:
    """Return whether the kernel, dimension and backend support tree summation."""
    backend, formula = context.backend, context.formula
    if formula is None or formula.pairing != "sqeuclidean" or context.feature_count > 3:
        return False
    return backend.hardware.has_tree_loops and not backend.cluster and formula.is_smooth


class TreeSummation:
    """Kernel products between two trees, with adaptive interpolation order.

    Each product is compared with a direct sum at random targets. The measured error
    determines the precision of the next product.
    """

    def __init__(
        self, formula: Formula, targets: ClusterTree, sources: ClusterTree
    ) -> None:
        if targets is sources:
            targets = sources = sources.expand_to_cells()
        self._formula, self._targets, self._sources = formula, targets, sources
        self._interactions = (
            [
                (InteractionLists.from_distinct_leaves(sources), True),
                (InteractionLists.from_same_leaf(sources), False),
            ]
            if targets is sources
            else [(InteractionLists.from_trees(targets, sources), False)]
        )
        self._translations = TranslationGroups.from_lists(
            self._interactions[0][0], sources
        )
        diameter = np.linalg.norm(
            abs(targets.centers[0] - sources.centers[0])
            + targets.radii[0]
            + sources.radii[0]
        )
        # A spline kernel grows with the distance.
        self._kernel_scale = abs(
            formula.profile(diameter**2 * np.array([0, 0.1, 0.5]))
        ).max()
        self._interpolation_error = _INITIAL_INTERPOLATION_ERROR * self._kernel_scale
        self._float32_error = _INITIAL_FLOAT32_ERROR * self._kernel_scale
        corners = (abs(tree.centers[0]) + tree.radii[0] for tree in (targets, sources))
        # Squared distances must not overflow float32.
        self._fits_float32 = (
            max(map(max, corners)) < 1e15 and 1e-15 < self._kernel_scale < 1e15
        )
        self._rng = np.random.default_rng(0)

    def matvec(
        self,
        coef: HostArray,
        budget: Budget,
        absolute_tolerance: HostArray | float = 0.0,
        relative_tolerance: float = 0.0,
    ) -> HostArray:
        """Return ``k(targets, sources) @ coef`` within a root-mean-square error.

        The bound per output is ``absolute_tolerance`` plus ``relative_tolerance`` times
        the output's root mean square, and at least the float64 rounding error.
        """
        absolute_tolerance = np.broadcast_to(absolute_tolerance, coef.shape[1])
        targets, sources = self._targets, self._sources
        out = np.empty((len(targets), coef.shape[1]))
        bytes_per_output = (
            _BYTES_PER_VALUE
            * (_count_threads(budget) + 2)
            * max(len(targets), len(sources))
        )
        chunk_size = min(budget["panel"] // bytes_per_output, MAX_FUSED_OUTPUTS)
        for outputs in split_range(coef.shape[1], chunk_size):
            ordered = coef[:, outputs].take(sources.order, axis=0)
            # Normalize to stay within the range of float32.
            scale = abs(ordered).max(axis=0) + 1e-300
            product = self._sum_to_tolerance(
                ordered / scale,
                budget,
                absolute_tolerance[outputs] / scale,
                relative_tolerance,
            )
            out[targets.order, outputs] = scale * product
        return out

    def _sum_to_tolerance(
        self,
        coef: HostArray,
        budget: Budget,
        absolute_tolerance: HostArray,
        relative_tolerance: float,
    ) -> HostArray:
        """Repeat the product at increasing precision until it meets the tolerance."""
        indices = self._rng.integers(len(self._targets), size=_CHECK_SAMPLE_SIZE)
        exact = self._sum_directly(indices, coef, budget)
        coef_norms = np.linalg.norm(coef, axis=0)
        rounding_error = _FLOAT64_ERROR * (
            self._kernel_scale * coef_norms + abs(exact).max(axis=0)
        )
        absolute_tolerance = np.maximum(
            absolute_tolerance + relative_tolerance * _compute_rms(exact),
            rounding_error + 1e-300,
        )
        inverse_tolerance = float((coef_norms / absolute_tolerance).max())
        log_precision, previous_ratio = 0.0, np.inf
        for _ in range(_MAX_ATTEMPTS):
            use_float32 = (
                self._fits_float32 and inverse_tolerance * self._float32_error <= 1
            )
            required_precision = np.log10(
                _SAFETY_FACTOR * inverse_tolerance * self._interpolation_error + 1
            )
            log_precision = min(
                max(required_precision, log_precision + 0.7, _MIN_LOG_PRECISION),
                _MAX_LOG_PRECISION,
            )
            out = self._sum_with_grids(
                coef, log_precision, FLOAT32 if use_float32 else FLOAT64, budget
            )
            errors = _compute_rms(out[indices] - exact)
            error_ratio = float((errors / absolute_tolerance).max())
            is_near_rounding = (
                10 * inverse_tolerance * self._float32_error > error_ratio
            )
            if use_float32 and not error_ratio <= (
                1 if is_near_rounding else max(previous_ratio / 2, 1)
            ):
                # Float32 rounding dominates, so finer grids would not help.
                self._float32_error, log_precision = (
                    2 * error_ratio / inverse_tolerance,
                    0.0,
                )
            elif (errors > rounding_error / 2).any():  # above float64 rounding
                measured = error_ratio / inverse_tolerance * 10**log_precision
                # A low estimate may be sampling noise, so take the geometric mean.
                self._interpolation_error = max(
                    measured, (measured * self._interpolation_error) ** 0.5
                )
            if error_ratio <= 1:
                return out
            if log_precision == _MAX_LOG_PRECISION and not use_float32:
                break
            previous_ratio = error_ratio
        worst = np.argmax(errors / absolute_tolerance)
        raise InexactSumError(
            f'solver="tree" has a summation error of {errors[worst]:.2g}, above its '
            f"tolerance of {absolute_tolerance[worst]:.2g}. Increase tol or alpha, "
            'or use solver="auto".'
        )

    def _sum_with_grids(
        self, coef: HostArray, log_precision: float, dtype: DType, budget: Budget
    ) -> HostArray:
        """Run the upward pass, the interactions and the downward pass."""
        backend, n_threads = budget.backend, _count_threads(budget)
        orders = choose_orders(self._sources, log_precision)
        grid_sizes, point_counts = (
            orders.prod(axis=1),
            np.diff(self._sources.ranges)[:, 0],
        )
        shared = self._translations.select_profitable(
            point_counts, grid_sizes, coef.shape[1]
        )
        sources = targets = ChebyshevGrids(self._sources, orders, backend, shared.boxes)
        if self._targets is not self._sources:
            targets = ChebyshevGrids(
                self._targets, choose_orders(self._targets, log_precision), backend
            )
        (far_lists, is_symmetric), *others = self._interactions
        interactions = [
            (far_lists.remove_entries(shared.entries), is_symmetric),
            *others,
        ]
        starts, groups = (
            sources.grid_starts[shared.boxes].T.copy(),
            shared.describe_groups(grid_sizes),
        )
        add_interactions = backend.tree_loops().compile_interactions(
            self._formula, dtype
        )
        point_sets = targets.points, targets.ranges, sources.points, sources.ranges
        add_translations = (
            backend.tree_loops().compile_translations(self._formula, dtype)
            if len(groups)
            else None
        )
        charges = sources.run_upward_pass(coef)

        def sum_ranges(thread: int) -> HostArray:
            out = np.zeros((coef.shape[1], targets.points.shape[1]))
            ranges = np.flatnonzero(
                np.arange(len(targets.ranges)) // 2 % n_threads == thread
            )
            for lists, symmetric in interactions:
                add_interactions(*point_sets, charges, *lists, ranges, symmetric, out)
            if add_translations:
                add_translations(
                    sources.points,
                    charges,
                    starts,
                    groups[thread::n_threads].copy(),
                    out,
                )
            return out

        return targets.run_downward_pass(
            reduce(iadd, backend.map(sum_ranges, range(n_threads)))
        )

    def _sum_directly(
        self, indices: Index, coef: HostArray, budget: Budget
    ) -> HostArray:
        """Return the exact float64 product at the targets in ``indices``."""
        backend, points = budget.backend, self._targets.points.take(indices, axis=1)
        add_interactions = backend.tree_loops().compile_interactions(
            self._formula, FLOAT64
        )
        source_arrays = (
            self._sources.points,
            self._sources.ranges,
            np.ascontiguousarray(coef.T),
        )
        out = np.zeros((coef.shape[1], len(indices)))
        root_interaction = np.arange(2), np.arange(1), np.arange(1)

        def sum_chunk(chunk: slice) -> None:
            target_range = np.array([[chunk.start, chunk.stop]])
            add_interactions(
                points, target_range, *source_arrays, *root_interaction, False, out
            )

        chunk_size = -(-len(indices) // backend.hardware.workers)
        list(backend.map(sum_chunk, split_range(len(indices), chunk_size)))
        return out.T


def _count_threads(budget: Budget) -> int:
    return min(budget.backend.hardware.workers, _MAX_THREADS)


def _compute_rms(columns: HostArray) -> HostArray:
    return np.asarray(np.sqrt(np.mean(columns**2, axis=0)))
