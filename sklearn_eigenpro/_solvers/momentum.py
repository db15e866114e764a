"""Full-gradient acceleration: Nesterov, second-order Richardson and Chebyshev.

With the gradient step T(a) = a + ηP(y - Aa) and the velocity v = a - a⁻:

- Nesterov: a⁺ = T(a + θv), so v⁺ = θv + ηP(r - θAv);
- the other two: a⁺ = a⁻ + ω(T(a) - a⁻), so v⁺ = (ω - 1)v + ωηPr.
"""

from dataclasses import replace
from math import sqrt

from .._arrays import Array
from .._operator import Operator
from .gradient import GradientSolver
from .records import SolverOptions, Stepper, Update


class MomentumSolver(GradientSolver):
    """Momentum recurrences for a possibly wrong estimate κ of the condition number."""

    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None:
        super().__init__(
            operator, replace(options, batch_size=len(operator)), output_count
        )
        kappa = options.condition_number or self._estimate_condition_number(
            operator, options.max_iter
        )
        self._rho = 1 - 1 / kappa
        self.stagnation_epoch_count += int(2 * sqrt(kappa))

    def create_stepper(self) -> Stepper:
        velocity: Update | None = None
        omega = 2.0  # Chebyshev's ω, whose recurrence starts here

        def compute_update(residual: Array) -> Update:
            nonlocal velocity, omega
            omega = 1 / (1 - self._rho**2 * omega / 4)
            velocity = velocity and self._compute_velocity(residual, velocity, omega)
            if velocity is None:  # at the start, or after the learning rate was halved
                velocity, omega = self.run_epoch(residual), 2.0
            return velocity

        return compute_update

    def _estimate_condition_number(self, operator: Operator, max_iter: int) -> float:
        """Return the ridge's bound on κ, capped at what ``max_iter`` epochs resolve."""
        # The error falls by e every sqrt(κ)/2 epochs or so: this allows about 1e-3.
        max_kappa = (max_iter / 5) ** 2
        relative_ridge = float((operator.ridge.values / operator.diagonal).min())
        return max(1 / max(self.info.learning_rate * relative_ridge, 1 / max_kappa), 2)

    def _compute_velocity(
        self, residual: Array, velocity: Update, omega: float
    ) -> Update | None:
        """Return the next velocity, or None if the learning rate had to be halved."""
        rho = self._rho
        if self.info.solver == "nesterov":
            momentum = velocity * ((1 - sqrt(1 - rho)) / (1 + sqrt(1 - rho)))
            # Nesterov's method is stable for ηλ < 4/3 only, the others up to 2.
            step = self.try_epoch(
                residual - momentum.operator_product, max_overshoot=4 / 3
            )
            return step and momentum + step
        if self.info.solver == "richardson":
            omega = 2 / (1 + sqrt(1 - rho**2))
        step = self.try_epoch(residual)
        return step and velocity * (omega - 1) + step * omega
