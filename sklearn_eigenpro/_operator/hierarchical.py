"""The operator whose products with all samples use tree summation."""

from collections.abc import Callable
from contextlib import suppress

from .._arrays import Array, HostArray, Index
from .protocol import Operator, WrappedOperator
from .tree import InexactSumError, TreeSummation


class TreeOperator(WrappedOperator):
    """In float64, on the host. Blocks and single rows are still evaluated directly."""

    def __init__(
        self, inner: Operator, error_tolerance: Callable[[], HostArray]
    ) -> None:
        """``error_tolerance`` returns the error norm that ``matvec`` may have."""
        super().__init__(inner)
        tree, formula = inner.build_geometry()
        self._summation = TreeSummation(formula, tree, tree)
        self._error_tolerance = error_tolerance

    def approximate_matvec(self, coef: Array, error_norms: HostArray) -> Array:
        out = self._sum_over_tree(coef, error_norms)
        out += self.ridge.values[:, None] * coef
        return out

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        if rows is columns is None:
            with suppress(InexactSumError):
                return self._sum_over_tree(coef, self._error_tolerance())
        return self.inner.kernel_matvec(coef, rows, columns)

    def _sum_over_tree(self, coef: Array, error_norms: HostArray) -> Array:
        return self._summation.matvec(coef, self.budget, error_norms / len(self) ** 0.5)
