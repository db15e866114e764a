"""One epoch of a mini-batch solver, which evaluates half of the kernel matrix."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from .._arrays import Array, dot_columns
from .._linalg import Partition
from .._operator import Operator
from .preconditioner import Preconditioner
from .records import Update


class BatchStep(NamedTuple):
    """A batch's step g, with Φ_Bᵀ g and (A_BB - Φ_B Φ_Bᵀ) g."""

    coef: Array
    projection: Array
    diagonal_product: Array


class Batch(Protocol):
    """A batch B that can compute its step."""

    def feature_matvec(self, coef: Array) -> Array:
        """Return Φ_B @ coef."""

    def compute_step(self, residual: Array) -> BatchStep:
        """Return the step for the batch's residual."""


class SweepResult(NamedTuple):
    """An epoch's update. Its steps δ lower the objective by slope - curvature / 2."""

    update: Update
    squared_steps: Array
    """δᵀδ for each output."""
    slope: Array
    """δᵀr for each output."""
    curvature: Array
    """δᵀ(A - ΦΦᵀ)δ for each output."""


def run_sweep(
    operator: Operator,
    preconditioner: Preconditioner,
    partition: Partition,
    batches: Iterable[Batch],
    residual: Array,
    progress_callback: Callable[[float], None],
    initial_projection: Array | float = 0.0,
) -> SweepResult:
    """Take one step on each batch in turn, starting from the exact ``residual``.

    The steps equal those of a plain mini-batch loop. The update's operator product is
    exact on the partition's samples. The deflated kernel must be zero on all others.
    ``operator`` provides the entries between batches, and may have a lower precision.
    The update includes a[S] += W @ ``initial_projection``.
    """
    xp, output_count = operator.backend.xp, residual.shape[1]
    order = operator.backend.to_device(partition.order)
    batch_size = max((each.stop - each.start for each in partition.slices), default=1)
    sweep = operator.start_sweep(partition.order, output_count, batch_size)

    # Each of these sums is rounded in the operator's precision anyway.
    ordered_residual = residual.astype(operator.dtype, copy=False)[order]
    steps = xp.zeros_like(ordered_residual)  # δ
    # A δ from each sample's own and earlier batches.
    lower_product = xp.zeros_like(ordered_residual)
    # Φᵀ δ is added to this after each batch.
    projection = xp.zeros((preconditioner.rank, output_count)) - initial_projection
    for rows, batch in zip(partition.slices, batches, strict=True):
        earlier_product = sweep.lower_matvec(rows.stop - rows.start)
        step = batch.compute_step(
            ordered_residual[rows] - earlier_product + batch.feature_matvec(projection)
        )
        sweep.record_step(step.coef)
        steps[rows] = step.coef
        lower_product[rows] = (
            earlier_product
            + step.diagonal_product
            + batch.feature_matvec(step.projection)
        )
        projection += step.projection
        progress_callback((rows.stop / len(order)) ** 2)

    # a[B] += g and a[S] -= W Φ_Bᵀ g, for all batches at once.
    direction = xp.zeros(residual.shape)
    direction[order] = steps
    direction[preconditioner.device_subsample] -= preconditioner.factor_matvec(
        projection
    )
    deflated_product = sweep.upper_matvec()
    deflated_product += lower_product
    product = preconditioner.feature_matvec(-projection)
    deflated_product += product[order]
    product[preconditioner.device_subsample] = 0
    product[order] = deflated_product
    return SweepResult(
        Update(direction, product),
        squared_steps=dot_columns(steps, steps),
        slope=dot_columns(steps, ordered_residual),
        curvature=dot_columns(steps, deflated_product),
    )
