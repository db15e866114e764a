"""Flexible preconditioned conjugate gradients."""

from collections import deque
from collections.abc import Callable

from .._arrays import Array, dot_columns
from .records import Stepper, Update

_ORTHOGONALITY_TOLERANCE = 1e-4  # relative to the last step length


class ConjugateGradients:
    """A stepper that makes each update A-conjugate to the last ``depth`` updates.

    The step length comes from an exact line search. ``preconditioner`` may vary between
    calls, as the block solver's does. If not, ``depth=1`` is the classical method.
    """

    def __init__(
        self,
        preconditioner: Stepper,
        depth: int,
        on_negative_curvature: Callable[[], None] = lambda: None,
    ) -> None:
        self._preconditioner = preconditioner
        self._history: deque[Update] = deque(maxlen=depth)
        self._step_length: Array = 0.0
        self._on_negative_curvature = on_negative_curvature

    def clear_history(self) -> None:
        self._history.clear()

    def __call__(self, residual: Array) -> Update:
        # A recomputed residual is no longer orthogonal to the earlier directions, and
        # no conjugate direction could remove those components.
        overlap = sum(
            abs(dot_columns(each.direction, residual)) for each in self._history
        )
        correction = None
        if (
            self._history
            and (overlap > _ORTHOGONALITY_TOLERANCE * abs(self._step_length)).any()
        ):
            correction = Update(0 * residual, 0 * residual)
            for previous in self._history:
                correction += previous * dot_columns(
                    previous.direction, residual - correction.operator_product
                )
            residual = residual - correction.operator_product

        update = self._preconditioner(residual)
        for previous in self._history:
            update = update.add_scaled(
                previous, -dot_columns(previous.operator_product, update.direction)
            )
        curvature = dot_columns(update.direction, update.operator_product)
        if float(curvature.min()) < 0:
            self._on_negative_curvature()
        normalized = update * (
            (curvature > 0) / (abs(curvature) + (curvature == 0)) ** 0.5
        )
        self._history.append(normalized)
        self._step_length = dot_columns(normalized.direction, residual)
        step = normalized * self._step_length
        return step if correction is None else correction + step
