"""The local model: exact solves on the leaves of a few random partitions.

The leaves fit what an exact model of a random subsample leaves, if that global part
lowers their leave-one-out error.
"""

from collections.abc import Iterator
from functools import partial
from math import isqrt
from typing import Any

import numpy as np

from .._arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    HostArray,
    Index,
    InputMatrix,
    compute_max_norm_ratio,
    dot_columns,
)
from .._linalg import CholeskyFactor, ProjectionTrees, compute_loo_residuals
from .._model import LocalExpansion, LocalModel, Model
from .._operator import DOUBLE, SINGLE, MatrixFreeOperator
from .._solvers import (
    SolverInfo,
    SolverOptions,
    SolverState,
    estimate_leaf_bytes,
    require_finite,
    solve_leaves,
)
from .._uncertainty import PosteriorData
from ..backends import NumpyBackend, move_to_host
from .checkpoint import Checkpoint
from .exact import ExactProblem
from .problem import KernelSystem

_PARTITION_COUNT = 4
_MIN_DISAGREEMENT = 0.02  # two more partitions gain about a quarter of this fraction
_TREE_SAMPLES_PER_LEAF, _MIN_TREE_SAMPLES = 128, 50_000
_GLOBAL_SIZE_FACTOR, _MAX_GLOBAL_SIZE = 6, 6000  # the factor is times n_neighbors
_TRIAL_SAMPLE_SIZE, _MIN_GLOBAL_GAIN = 6000, 0.02
_FLOAT32_MARGIN = 4  # since the leaves that were not tried may be worse


class LocalProblem(ExactProblem):
    """Each partition is one epoch. Time and memory are linear in the samples."""

    def __init__(self, system: KernelSystem, alpha: Any, leaf_size: int) -> None:
        super().__init__(system, alpha)
        self._leaf_size = leaf_size

    def solve(
        self, options: SolverOptions, start: Checkpoint | None
    ) -> Iterator[SolverState]:
        """A warm start would save nothing, so ``start`` is ignored."""
        operator, data, rng, to_device = (
            self.operator,
            self.system.training_set,
            options.rng,
            self.backend.to_device,
        )
        count = min(_PARTITION_COUNT, options.max_iter)
        operator.budget.require_bytes(
            self.backend.hardware.workers * estimate_leaf_bytes(self._leaf_size),
            f"n_neighbors={self._leaf_size}",
            "Reduce n_neighbors",
        )
        max_diagonal = (
            operator.compute_kernel_diagonal() + operator.ridge.values
        ).max()
        require_finite(max_diagonal, FLOAT64)
        trees = self._build_trees(count, rng)
        bounds, members, weights = self._assign_leaves(trees)
        leaves = _split_leaves(members[0], bounds[0])
        trials = [
            leaves[i]
            for i in rng.permutation(len(leaves))[
                : _TRIAL_SAMPLE_SIZE // self._leaf_size + 1
            ]
        ]
        operator, residual = self._choose_precision(
            trials, options, float(max_diagonal) < 1e30
        )
        centers, center_coef = self._fit_global_part(operator, trials, rng)
        global_coef, targets = np.zeros(data.targets.shape), data.targets
        if len(centers):
            global_coef[centers] = center_coef
            targets = targets - self.backend.to_host(
                operator.kernel_matvec(to_device(center_coef), None, centers)
            )
        global_norms = dot_columns(
            center_coef, data.targets[centers] - targets[centers]
        )
        coef, blend = (
            np.empty((count, *targets.shape), operator.dtype),
            _Blend(targets, self.backend.to_host(operator.ridge.values)),
        )
        for i in range(count):
            leaves, done = _split_leaves(members[i], bounds[i]), 0
            for rows, solution in zip(
                leaves, solve_leaves(operator, leaves, targets), strict=True
            ):
                coef[i, done : (done := done + len(rows))] = solution[0]
                blend.add_leaf(rows, weights[i, rows], *solution)
                options.progress_callback(done / len(targets))
            self._quadratic_forms, used = blend.quadratic_forms / (i + 1), slice(i + 1)
            residual = max(
                residual,
                compute_max_norm_ratio(
                    blend.jitter_norms / (i + 1),
                    dot_columns(data.targets, data.targets),
                ),
            )
            is_last = i + 1 == count or (i == 1 and _have_same_errors(members, coef))
            final_status: Any = "stalled" if residual > options.tol > 0 else "converged"
            yield SolverState(
                to_device(global_coef),
                to_device(data.targets - blend.compute_errors()),
                to_device(global_norms + blend.squared_norms / (i + 1)),
                residual,
                options.tol,
                final_status if is_last else "running",
                self.alpha,
                SolverInfo("local", self._leaf_size, len(centers)),
                partial(np.dtype, operator.dtype),
                local_expansion=LocalExpansion(
                    trees, bounds[used], members[used], coef[used], data.scale, centers
                ),
            )
            if is_last:
                return

    def count_epochs(self, options: SolverOptions) -> int | None:
        return min(_PARTITION_COUNT, options.max_iter)

    def build_model(self, state: SolverState, max_memory: int | None) -> Model:
        system = self.system
        return LocalModel(
            system.kernel,
            system.X,
            self.support,
            self.compute_coef(state),
            system.trend,
            max_memory,
            expansion=state.local_expansion,
        )

    def build_posterior_data(self, state: SolverState, model: Model) -> PosteriorData:
        nugget = self.operator.ridge.nugget
        return PosteriorData(
            state.alpha,
            nugget if isinstance(nugget, float) else self.backend.to_host(nugget),
            self.system.training_set.weights,
            self._estimate_signal_std(abs(self._quadratic_forms), state.alpha),
            model.trend.intercept,
        )

    def evaluate_expansion(
        self, X: InputMatrix, state: SolverState, dtype: DType
    ) -> Array:
        model = self.build_model(state, self.operator.budget.requested_bytes)
        host = self.backend if self.backend.hardware.on_host else NumpyBackend()
        values = model.evaluate(X, host, dtype) - model.trend.evaluate(X)
        return self.backend.to_device(values / self.system.training_set.scale)

    def _build_trees(self, count: int, rng: np.random.Generator) -> ProjectionTrees:
        operator, n = self.operator, len(self.operator)
        leaf_count = -(-n // self._leaf_size)
        affordable = operator.budget["panel"] // (3 * operator.row_bytes)
        size = min(
            n,
            max(
                min(
                    max(_TREE_SAMPLES_PER_LEAF * leaf_count, _MIN_TREE_SAMPLES),
                    affordable,
                ),
                16 * leaf_count,
            ),
        )
        points = operator.load_points(np.sort(rng.choice(n, size, replace=False)))
        return ProjectionTrees.from_points(
            move_to_host(points.coordinates), leaf_count, count, rng
        )

    def _assign_leaves(self, trees: ProjectionTrees) -> tuple[Index, Index, HostArray]:
        """Return each partition's bounds and members, and its samples' weights."""
        operator, shape = self.operator, (len(trees.cuts), len(self.operator))
        labels, weights = (
            np.empty(shape, np.min_scalar_type(trees.leaf_count)),
            np.empty(shape, np.float16),  # only the training metrics depend on them
        )

        def route_chunk(chunk: slice) -> None:
            points = move_to_host(operator.load_points(chunk).coordinates)
            for i, route in enumerate(trees.route_points(points, len(labels))):
                labels[i, chunk], weights[i, chunk] = route.leaves, route.weights + 1e-7

        list(
            self.backend.map(
                route_chunk,
                operator.budget.split_rows(shape[1], operator.row_bytes // 2),
            )
        )
        sizes = np.array(
            [np.bincount(each, minlength=trees.leaf_count) for each in labels]
        )
        if sizes.max() > 4 * self._leaf_size + 100:
            raise ValueError(
                f"n_neighbors={self._leaf_size} cannot separate {sizes.max():,} "
                "samples, whose "
                "leading principal components are equal. Increase it, or reduce the "
                "features first, as with TruncatedSVD."
            )
        members = np.empty(shape, np.int32 if shape[1] < 2**31 else np.intp)
        for own_members, own_labels in zip(members, labels, strict=True):
            own_members[:] = np.argsort(own_labels, kind="stable")
        return np.pad(sizes.cumsum(axis=1), [(0, 0), (1, 0)]), members, weights

    def _choose_precision(
        self, trials: list[Index], options: SolverOptions, is_bounded: bool
    ) -> tuple[MatrixFreeOperator, float]:
        """Return the fastest operator that meets tol on the trials, and its error."""
        targets, to_device = self.system.training_set.targets, self.backend.to_device
        for precision in (SINGLE, DOUBLE):
            if (options.dtype or precision.dtype) != precision.dtype or (
                precision == SINGLE and not is_bounded and not options.dtype
            ):
                continue
            operator: Any = self.operator.with_precision(precision)
            try:
                solutions = list(
                    solve_leaves(operator, trials, targets, allows_cluster=False)
                )
            except np.linalg.LinAlgError:
                if precision == DOUBLE or options.dtype:
                    raise
                continue
            errors = np.concatenate(
                [
                    targets[rows]
                    - self.backend.to_host(
                        self.operator.matvec(
                            to_device(coef.astype(FLOAT64)), rows, rows
                        )
                    )
                    for rows, (coef, _) in zip(trials, solutions, strict=True)
                ]
            )
            norms = dot_columns(errors, errors) * len(targets) / len(errors)
            residual = compute_max_norm_ratio(norms, dot_columns(targets, targets))
            if _FLOAT32_MARGIN * residual <= options.tol:
                break
        return (
            operator if operator.budget.is_streaming else operator.to_memory(),
            residual,
        )

    def _fit_global_part(
        self,
        operator: MatrixFreeOperator,
        trials: list[Index],
        rng: np.random.Generator,
    ) -> tuple[Index, HostArray]:
        """Return the subsample and its coefficients, or none if they do not help."""
        backend, targets, n = (
            self.backend,
            self.system.training_set.targets,
            len(operator),
        )
        size = min(
            _GLOBAL_SIZE_FACTOR * self._leaf_size,
            _MAX_GLOBAL_SIZE,
            n // 4 + 1,
            isqrt(operator.budget.total // estimate_leaf_bytes(1)),
        )
        centers = np.sort(rng.choice(n, size, replace=False))
        ((coef, _),) = solve_leaves(operator, [centers], targets, allows_cluster=False)

        def sum_loo_errors(rows: Index) -> HostArray:
            own = backend.to_device(targets[rows]).astype(operator.dtype)
            residuals = own - operator.compute_kernel_block(
                rows, centers
            ) @ backend.to_device(coef)
            factor = CholeskyFactor.from_matrix(
                backend,
                partial(operator.compute_principal_block, rows),
                operator.with_subset(rows).diagonal
                + operator.ridge.values[backend.to_device(rows)],
            )
            diagonal, weights = (
                factor.compute_inverse_diagonal(len(rows)),
                self.system.training_set.weights[rows] * ~np.isin(rows, centers),
            )
            return np.array(
                [
                    weights
                    @ backend.to_host(
                        compute_loo_residuals(factor.solve(each), diagonal)
                    )
                    ** 2
                    for each in (own, residuals)
                ]
            )

        without, with_global = np.sum(list(backend.map(sum_loo_errors, trials)), axis=0)
        is_useful = (
            np.mean((with_global + 1e-300) / (without + 1e-300)) < 1 - _MIN_GLOBAL_GAIN
        )
        return (centers, coef) if is_useful else (centers[:0], coef[:0])


class _Blend:
    """Sums over the leaves solved so far, at the training samples."""

    def __init__(self, targets: HostArray, ridge: HostArray) -> None:
        self._targets, self._ridge = targets, ridge
        self._errors = np.zeros(targets.shape)
        self._weights = np.zeros(len(targets), FLOAT32)
        self.quadratic_forms, self.squared_norms, self.jitter_norms = np.zeros(
            (3, targets.shape[1])
        )

    def add_leaf(
        self, rows: Index, weights: HostArray, coef: HostArray, jitter_errors: HostArray
    ) -> None:
        errors, targets = (
            self._ridge[rows, None] * coef + jitter_errors,
            self._targets[rows],
        )
        self._errors[rows] += weights[:, None] * errors
        self._weights[rows] += weights
        self.quadratic_forms += dot_columns(targets, coef)
        self.squared_norms += dot_columns(targets - errors, coef)
        self.jitter_norms += dot_columns(jitter_errors, jitter_errors)

    def compute_errors(self) -> HostArray:
        """Return the targets less the blended values."""
        return self._errors / self._weights[:, None]


def _split_leaves(members: Index, bounds: Index) -> list[Index]:
    return [each for each in np.split(members, bounds[1:-1]) if len(each)]


def _have_same_errors(members: Index, coef: HostArray) -> bool:
    """Return whether the first two partitions agree, so that more would gain little.

    A coefficient is about proportional to its sample's leave-one-out residual.
    """
    first = np.empty_like(coef[0])
    first[members[0]] = coef[0]
    differences = first[members[1]] - coef[1]
    return (
        compute_max_norm_ratio(
            dot_columns(differences, differences), 2 * dot_columns(first, first)
        )
        ** 2
        < _MIN_DISAGREEMENT
    )
