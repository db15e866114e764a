"""The kernel system of a dataset, and the interface of the models that solve it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from .._arrays import Array, DType, HostArray, Index, InputMatrix
from .._binary_features import specialize_for_binary
from .._external_kernels import CallableKernel, PrecomputedKernel
from .._model import Model, PolynomialBasis, Trend
from .._operator import (
    Budget,
    DiagonalRegularizer,
    MatrixFreeOperator,
    Operator,
    Projection,
    build_operator,
)
from .._preprocessing import (
    Dataset,
    TrainingSet,
    find_first_occurrences,
    find_scorable,
    infer_groups,
    label_leave_out_units,
)
from .._selection import SelectionData
from .._solvers import SolverOptions, SolverState
from .._uncertainty import LooPredictor, Posterior, PosteriorData
from ..kernels import Kernel, Linear, get_known_transform
from .checkpoint import Checkpoint

_ROUNDING_ERROR = 2e-14


@dataclass(frozen=True)
class KernelSystem:
    """The kernel operator on the distinct training samples, with no ridge yet."""

    dataset: Dataset
    training_set: TrainingSet
    kernel: Kernel
    """The kernel as the user chose it. The operator may hold a faster equivalent."""
    operator: MatrixFreeOperator
    X: InputMatrix
    """The operator's input matrix, on the host."""
    trend: Trend
    """As fitted to the targets alone."""

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        device_X: InputMatrix,
        kernel: Kernel,
        fit_intercept: bool,
        budget: Budget,
        other_inputs: Sequence[InputMatrix] = (),
        merges_groups: bool = True,
        can_center: bool = True,
        polynomial: PolynomialBasis | None = None,
        is_local: bool = False,
    ) -> KernelSystem:
        """Merge duplicates, fit the trend and build the operator.

        ``device_X`` is ``dataset.X``, or a copy on the device. ``other_inputs`` are
        any further samples on which the kernel will be evaluated.
        """
        X, active = dataset.X, dataset.active_indices
        if isinstance(kernel, CallableKernel | PrecomputedKernel):
            kernel.validate_input(X)
        nugget = (
            kernel.compute_nugget(X) if isinstance(kernel, CallableKernel) else None
        )
        first = np.arange(len(active))
        if nugget is None:  # noise on the diagonal distinguishes duplicates
            metric, width = get_known_transform(kernel), X.shape[1]
            scales = metric.compute_length_scales(width) if metric else np.zeros(width)
            if polynomial and polynomial.term_count > 1:  # which uses dropped features
                scales = np.where(np.isfinite(scales), scales, 0)
            first = find_first_occurrences(device_X, active, scales)
        if dataset.groups is not None and not merges_groups:
            keys = first * (dataset.groups.max() + 1) + dataset.groups[active]
            _, leaders, labels = np.unique(keys, return_index=True, return_inverse=True)
            first = leaders[labels]
        y, weights = dataset.targets[active], dataset.weights[active]
        if polynomial:
            trend = Trend.from_polynomial(polynomial, X[active], y, weights)
            values = trend.evaluate(X[active])
            # What a polynomial leaves of polynomial targets is only rounding error.
            values = np.where(
                abs(y - values).max(axis=0) <= _ROUNDING_ERROR * abs(y).max(axis=0),
                y,
                values,
            )
        else:
            trend = Trend.from_targets(y, weights, fit_intercept)
            values = trend.coef
        data = TrainingSet.from_dataset(dataset, first, values)

        if isinstance(kernel, PrecomputedKernel):
            device_X = X = kernel.to_index_matrix(np.arange(X.shape[0]))
        # A local model's cuts lie in the coordinates of the user's kernel.
        fast_kernel = (
            kernel
            if is_local
            else specialize_for_binary(kernel, device_X, *other_inputs)
        )
        may_be_joint = fit_intercept and not polynomial
        if may_be_joint and can_center:
            fast_kernel = trend.center_kernel(fast_kernel, X)
        to_device = budget.backend.to_device
        ridge = DiagonalRegularizer(
            0.0,
            to_device(data.weights),
            0.0 if nugget is None else to_device(nugget[data.support]),
        )
        operator = build_operator(fast_kernel, device_X, data.support, ridge, budget)
        if (
            may_be_joint
            and nugget is None
            and trend.needs_joint_fit(kernel, operator, X, data.support)
        ):
            trend = replace(trend, is_joint=True)
        return cls(dataset, data, kernel, operator, X, trend)

    @property
    def has_low_rank(self) -> bool:
        """Whether the kernel is linear, or spans too little to hold an intercept."""
        return isinstance(self.kernel, Linear) or (
            self.trend.is_joint and not self.trend.polynomial
        )

    @cached_property
    def projection(self) -> Projection | None:
        return self.trend.build_projection(
            self.operator, self.X, self.training_set.support
        )

    @cached_property
    def projected_operator(self) -> Operator:
        """The operator of the system from which a joint trend is eliminated."""
        return (
            self.projection.project_operator(self.operator)
            if self.projection
            else self.operator
        )

    @cached_property
    def groups(self) -> Index | None:
        """For each active sample, its group as given or else its set of copies."""
        dataset, active = self.dataset, self.training_set.active_indices
        if dataset.groups is not None:
            return dataset.groups[active]
        return infer_groups(
            dataset.X,
            active,
            self.training_set.positions,
            dataset.targets[active],
            dataset.task,
        )

    def count_replicates(self) -> HostArray:
        """Return the number of separate measurements in each set of duplicates."""
        data, dataset = self.training_set, self.dataset
        units = label_leave_out_units(
            data.positions, dataset.targets[data.active_indices], dataset.task
        )
        return np.bincount(data.positions[np.unique(units, return_index=True)[1]])

    def build_selection_data(self, counts_replicates: bool) -> SelectionData:
        """Return the data for cross-validation, optionally with replicates' scatter."""
        data, dataset = self.training_set, self.dataset
        scale = data.scale.max() / data.scale
        if dataset.task == "regression" and len(scale) > 1:
            variances = np.average(data.targets**2, axis=0, weights=data.weights)
            scale = np.sqrt(variances + data.scatter.sum(axis=0) / data.weights.sum())
            scale[scale == 0] = 1
        groups = counts = scatter = None
        if self.groups is not None:
            groups = self.groups[np.searchsorted(data.active_indices, data.support)]
            if not (
                np.ptp(groups)
                and find_scorable(data.targets, groups, dataset.task).any()
            ):
                groups = None  # as when each class is one group
        if groups is None and counts_replicates and data.has_duplicates:
            counts, scatter = self.count_replicates(), data.scatter / scale**2
        operator, basis = self.projected_operator, None
        if self.trend.polynomial:
            operator, basis = (
                operator.to_surrogate(),
                self.trend.compute_basis(self.X, data.support),
            )
        return SelectionData(
            operator,
            self.operator,
            data.targets / scale,
            data.scale * scale,
            dataset.task,
            groups,
            counts,
            scatter,
            basis=basis,
        )


class Problem(ABC):
    """A model variant on a kernel system. ``alpha`` may have one value per output."""

    support: Index
    """The row of X that each coefficient belongs to, or -1 if there is none."""
    keeps_training_samples: ClassVar[bool]
    """Whether the model has a coefficient for each distinct training sample."""
    model_operator: MatrixFreeOperator
    """The kernel matrix of the samples that have coefficients."""
    factored_samples: Any = None
    """After a solve, any factorization that the next warm start can extend."""

    def __init__(self, system: KernelSystem, alpha: Any) -> None:
        self.system, self.alpha = system, alpha
        self.backend = system.operator.backend
        self.operator = system.operator.with_alpha(float(np.max(alpha)))
        self.targets = self.backend.to_device(system.training_set.targets)

    def solve(
        self, options: SolverOptions, start: Checkpoint | None
    ) -> Iterator[SolverState]:
        """Yield the solver's state after each epoch."""
        scale, coef = self.system.training_set.scale, None
        if start and (known := start.align_coef(self.support, len(scale))).any():
            coef = self.backend.to_device(known / scale)
        return self._solve_from(options, coef)

    def compute_coef(self, state: SolverState) -> HostArray:
        """Return the coefficients on the host, in the units of the targets."""
        return np.ascontiguousarray(
            self.backend.to_host(state.coef) * self.system.training_set.scale
        )

    def evaluate_expansion(
        self, X: InputMatrix, state: SolverState, dtype: DType
    ) -> Array:
        """Return the model without its trend, in the units of the solver's targets."""
        return self.model_operator.multiply_queries(X, state.coef, dtype, accuracy=1e-7)

    def count_epochs(self, options: SolverOptions) -> int | None:
        """Return the number of epochs, if it does not depend on the residual."""
        return None

    def build_trend(self, state: SolverState) -> Trend:
        """Return the trend that goes with the operator's kernel and ``state.coef``."""
        if state.trend_coef is None:
            return self.system.trend
        return self.system.trend.add_coef(
            self.system.training_set.scale * self.backend.to_host(state.trend_coef)
        )

    @abstractmethod
    def export_samples(self, copy_X: bool) -> tuple[InputMatrix, Index | None]:
        """Return ``X_fit_``, and its rows that have coefficients if not all do."""

    @abstractmethod
    def build_model(self, state: SolverState, max_memory: int | None) -> Model:
        """Return the fitted function. It may share X with the dataset."""

    @abstractmethod
    def build_posterior_data(self, state: SolverState, model: Model) -> PosteriorData:
        """Return what variances need beside the model."""

    def get_loo_predictor(
        self, state: SolverState, posterior: Posterior
    ) -> LooPredictor | None:
        """Return a leave-one-out method, if the posterior's own does not apply."""
        return None

    @abstractmethod
    def _solve_from(
        self, options: SolverOptions, coef: Array | None
    ) -> Iterator[SolverState]: ...
