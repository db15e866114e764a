"""The system of a joint trend, in a form that needs only one product per step."""

from typing import Self

from .._arrays import Array, Index
from .projected import ProjectedOperator
from .protocol import Operator, WrappedOperator


class BorderedOperator(WrappedOperator):
    """Maps z = a + Qβ to Aa + Pβ, for dual coefficients with Pᵀa = 0.

    Unlike the projected operator it needs no KQ, which tree summation cannot give
    precisely enough. Its blocks and its diagonal are those of the surrogate.
    """

    def __init__(self, projected: ProjectedOperator, unprojected: Operator) -> None:
        super().__init__(projected.to_surrogate())
        self.projection, self.unprojected = projected.projection, unprojected

    def recover_solution(self, coef: Array) -> tuple[Array, Array]:
        return self.projection.remove_moments(coef), self.projection.basis.T @ coef

    def matvec(
        self, coef: Array, rows: Index | None = None, columns: Index | None = None
    ) -> Array:
        assert columns is None
        dual_coef, trend_coef = self.recover_solution(coef)
        return (
            self.unprojected.matvec(dual_coef, rows)
            + self.projection.basis[self._to_index(rows)] @ trend_coef
        )

    def to_surrogate(self) -> Operator:
        return self.inner

    def with_alpha(self, alpha: float) -> Self:
        other = super().with_alpha(alpha)
        other.unprojected = self.unprojected.with_alpha(alpha)
        return other
