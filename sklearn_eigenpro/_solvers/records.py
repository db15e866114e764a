"""The input and output records of the solvers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from .._arrays import Array, DType, Index, add_scaled_columns
from .._operator import QUANTIZED_16, Precision

STAGNATION_EPOCH_COUNT = 8


@dataclass(frozen=True)
class SolverOptions:
    """Solver parameters. None leaves a choice to the solver."""

    solver: str = "auto"
    allows_tree: bool = False
    """Whether the tree solver may replace ``solver``, where it is faster."""
    tol: float = 1e-3
    uses_generalization_error: bool = False
    """Whether to tighten ``tol`` according to the estimated generalization error."""
    max_iter: int = 100
    dtype: DType | None = None
    batch_size: int | None = None
    n_components: int | None = None
    subsample_size: int | None = None
    learning_rate: float | None = None
    condition_number: float | None = None
    min_precision: Precision = QUANTIZED_16
    """The lowest precision that an epoch may use, if its errors are negligible."""
    growth: int = 1
    """The factor by which to enlarge the block solver's subsample."""
    squared_target_norms: Array = None
    """The squared norms that ``tol`` is relative to, if not the first residual's."""
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    progress_callback: Callable[[float], None] = lambda fraction: None
    """Called within an epoch, with the fraction that is complete."""


class SolverInfo(NamedTuple):
    """The solver that ran, with the sizes and the learning rate that it used."""

    solver: str
    batch_size: int
    n_components: int = 0
    learning_rate: float = 1.0


@dataclass(frozen=True)
class Update:
    """A change to the coefficients, and A times it."""

    direction: Array
    operator_product: Array
    fitted_values: Array = 0.0
    """An optional linear function of the direction that is expensive to recompute."""

    def __add__(self, other: Update) -> Update:
        return Update(
            self.direction + other.direction,
            self.operator_product + other.operator_product,
            self.fitted_values + other.fitted_values,
        )

    def add_scaled(self, other: Update, factors: Array) -> Update:
        """Return ``self + other * factors``, overwriting this update's arrays."""
        add_scaled_columns(self.direction, other.direction, factors)
        add_scaled_columns(self.operator_product, other.operator_product, factors)
        return replace(
            self, fitted_values=self.fitted_values + other.fitted_values * factors
        )

    def __mul__(self, factor: Array | float) -> Update:
        return Update(*(part * factor for part in vars(self).values()))


type Stepper = Callable[[Array], Update]
"""Maps a residual to an update. It may keep state between calls."""


type Status = Literal["running", "converged", "stalled"]


class SolverState(NamedTuple):
    """The model after an epoch. Its arrays are not changed afterwards."""

    coef: Array
    fitted: Array
    """The model's values on the training samples."""
    squared_norms: Array
    """aᵀKa for each output."""
    residual: float
    tol: float
    """The relative residual that the solver must reach."""
    status: Status
    alpha: Any
    """The ridge used: a number, or an array with one for each output."""
    info: SolverInfo
    choose_dtype: Callable[[], DType]
    """Returns the dtype that predictions need. It may evaluate a few kernel rows."""
    trend_coef: Array = None
    """What a joint trend adds to the coefficients of its fit to the targets."""
    leave_out: Callable[[Index], tuple[Array, Array]] | None = None
    """For a Nyström model, returns some samples' fitted values and their leverages."""
    primal_coef: Array = None
    """The coefficients of explicit features, if the solver used any."""
    exact_dual_coef: Array = None
    """A⁻¹y, if ``coef`` leaves out its component in the null space of K."""
    local_expansion: Any = None
    """For a local model, its leaves' coefficients. ``coef`` is then its global part."""


def require_finite(values: Array, dtype: DType) -> None:
    """Raise LinAlgError if ``values`` has a NaN or overflows ``dtype``."""
    if not float(abs(values).max()) <= float(np.finfo(dtype).max):
        raise LinAlgError(
            f"The kernel's values overflow {dtype.name}, or are NaN. Scale the "
            "features, for example with StandardScaler, or check the kernel parameters."
        )
