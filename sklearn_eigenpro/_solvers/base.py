"""The interface of a solver, with the defaults of an iterative one."""

from abc import ABC, abstractmethod
from functools import partial
from typing import ClassVar

import numpy as np

from .._arrays import DType
from .._linalg import CholeskyFactor
from .._operator import (
    DOUBLE,
    Budget,
    Operator,
    Precision,
    Workload,
    choose_implementation,
)
from .records import (
    STAGNATION_EPOCH_COUNT,
    SolverInfo,
    SolverOptions,
    Stepper,
    require_finite,
)
from .stopping import StoppingCriterion

_MIN_TILE_SIDE = 16
_LOOSE_TOL = 0.03  # which takes two or three epochs


class Solver(ABC):
    """Created as ``Solver(operator, options, output_count)``, which does the set-up."""

    is_direct: ClassVar[bool] = False
    has_fast_convergence: ClassVar[bool] = False
    """Whether it can afford to go below ``tol`` where the model's error is small."""

    info: SolverInfo
    has_numerical_breakdown = False
    """Whether rounding errors have degraded its steps."""
    lowest_used_precision: Precision = DOUBLE
    """Set by a solver that has gone below its operator's precision."""
    stagnation_epoch_count = STAGNATION_EPOCH_COUNT
    """The number of epochs without progress after which it has stalled."""

    @abstractmethod
    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None: ...

    @abstractmethod
    def create_stepper(self) -> Stepper:
        """Start on a new right-hand side."""

    def record_breakdown(self) -> None:
        self.has_numerical_breakdown = True

    @classmethod
    def estimate_bytes(cls, operator: Operator, output_count: int, dtype: DType) -> int:
        """Return the memory that it needs whatever its sizes."""
        return estimate_output_bytes(len(operator), output_count, is_iterative=True)

    @classmethod
    def estimate_batch_budget(cls, operator: Operator, options: SolverOptions) -> int:
        """Return the smallest budget that holds one batch and the preconditioner."""
        return 0

    @classmethod
    def prepare_reference(
        cls, operator: Operator, criterion: StoppingCriterion
    ) -> Operator:
        """Return the float64 operator against which residuals are verified."""
        return operator

    @classmethod
    def prepare_operator(
        cls, operator: Operator, options: SolverOptions, output_count: int
    ) -> Operator:
        """Check the memory and the kernel, and return the operator to solve with."""
        budget, side = operator.budget, _MIN_TILE_SIDE
        fixed = cls.estimate_bytes(operator, output_count, operator.dtype)
        require_memory_for_outputs(
            budget, len(operator), output_count, is_iterative=True
        )
        scratch = Budget.compute_min_total(
            "scratch", side * (48 * side + 3 * operator.row_bytes)
        )
        minimum = max(scratch, cls.estimate_batch_budget(operator, options))
        budget.require_bytes(
            minimum + fixed,
            f"One batch of solver={options.solver!r}",
            "Reduce batch_size, subsample_size or n_components",
        )
        if options.growth > 1:
            budget = budget.expand_to_available_memory()
        workload = Workload(
            minimum if options.max_iter > 1 else None, options.tol < _LOOSE_TOL
        )
        operator = choose_implementation(
            operator.with_budget(budget.reserve_bytes(fixed)), workload
        )
        require_finite(operator.diagonal, operator.dtype)
        if not operator.positive_definite:
            _require_positive_definite(operator, options.rng)
        return operator


def estimate_output_bytes(
    sample_count: int, output_count: int, is_iterative: bool
) -> int:
    """Return the memory for targets, residuals and updates beyond the first output."""
    return 8 * sample_count * (output_count - 1) * (30 if is_iterative else 12)


def require_memory_for_outputs(
    budget: Budget, sample_count: int, output_count: int, is_iterative: bool = False
) -> None:
    """Raise unless the outputs leave a fifth of the budget for the kernel."""
    budget.require_bytes(
        estimate_output_bytes(sample_count, output_count, is_iterative) * 5 // 4,
        f"A fit of {output_count:,} classes or outputs on {sample_count:,} samples",
        "Use fewer of them, or a regressor if y is continuous",
    )


def _require_positive_definite(operator: Operator, rng: np.random.Generator) -> None:
    """Detect, on a subsample, a kernel that would make the iteration diverge."""
    size = min(len(operator), 512, int((operator.budget["blocks"] // 16) ** 0.5))
    rows = np.sort(rng.choice(len(operator), size, replace=False))
    diagonal = abs(operator.diagonal[operator.backend.to_device(rows)])
    build = partial(operator.compute_principal_block, rows)
    CholeskyFactor.from_matrix(operator.backend, build, diagonal, max_jitter=1e-3)
