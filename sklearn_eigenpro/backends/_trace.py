"""Expression graphs of profiles, for NumPy, Numba, CUDA and differentiation."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._arrays import DType, HostArray


def get_zero_offset(dtype: DType) -> float:
    """Return an offset that is negligible except at 0, with a finite inverse root."""
    return float(np.finfo(dtype).tiny) ** 0.75


def is_positive(x: Trace) -> Trace:
    """Return the indicator of x > 0 as an expression. Requires x >= 0."""
    return x / (x + get_zero_offset(x.dtype))


# Per ufunc: its source template, and the partial derivatives of its result y with
# respect to its operands a and b.
_OPERATIONS: dict[np.ufunc, tuple[Any, ...]] = {
    np.add: ("({} + {})", lambda y, a, b: 1, lambda y, a, b: 1),
    np.subtract: ("({} - {})", lambda y, a, b: 1, lambda y, a, b: -1),
    np.multiply: ("({} * {})", lambda y, a, b: b, lambda y, a, b: a),
    np.divide: ("({} / {})", lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    np.negative: ("(-{})", lambda y, a: -1),
    np.power: (
        "pow({}, {})",
        lambda y, a, b: b * a ** (b - 1),
        lambda y, a, b: y * np.log(a),
    ),
    np.minimum: (
        "fmin({}, {})",
        lambda y, a, b: is_positive(b - y),
        lambda y, a, b: 1 - is_positive(b - y),
    ),
    np.sqrt: ("sqrt({})", lambda y, a: 0.5 / y),
    np.exp: ("exp({})", lambda y, a: y),
    np.log: ("log({})", lambda y, a: 1 / a),
    np.tanh: ("tanh({})", lambda y, a: 1 - y * y),
}


class Trace(NDArrayOperatorsMixin):
    """A node of an expression graph: the variable t, or a ufunc and its operands."""

    def __init__(
        self,
        dtype: DType,
        ufunc: np.ufunc | None = None,
        operands: tuple[Trace | float, ...] = (),
    ) -> None:
        self.dtype = dtype
        self._ufunc = ufunc
        self._operands = operands

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Trace:
        if ufunc not in _OPERATIONS or options:
            raise TypeError(
                f"A profile cannot use np.{ufunc.__name__} or in-place operations. "
                f"Supported ufuncs: {', '.join(op.__name__ for op in _OPERATIONS)}. "
                "Pass other kernels as a callable k(X, Z)."
            )
        operands = tuple(x if isinstance(x, Trace) else float(x) for x in inputs)
        return Trace(self.dtype, ufunc, operands)

    @cached_property
    def source(self) -> str:
        """The expression as source code that is valid C and Python."""
        if self._ufunc is None:
            return "t"
        operand_sources = [
            x.source if isinstance(x, Trace) else f"T({x!r})" for x in self._operands
        ]
        return _OPERATIONS[self._ufunc][0].format(*operand_sources)

    @property
    def derivative(self) -> Any:
        """The derivative with respect to t, as a trace or a constant."""
        if self._ufunc is None:
            return 1
        rules = zip(self._operands, _OPERATIONS[self._ufunc][1:], strict=True)
        terms = [
            _multiply_simplified(rule(self, *self._operands), x.derivative)
            for x, rule in rules
            if isinstance(x, Trace)
        ]
        return sum(terms[1:], terms[0])

    def evaluate_in_place(self, t: HostArray) -> None:
        """Overwrite ``t`` with the expression's value.

        Buffers are reused, because allocating a temporary costs as much as an exp.
        """
        values = {"t": t}
        for node, dead_operands in self._program:
            arguments = [
                values[x.source] if isinstance(x, Trace) else x for x in node._operands
            ]
            free_buffers = [values.pop(name) for name in dead_operands]
            out = t if node.source == self.source else next(iter(free_buffers), None)
            operation = _compute_minimum if node._ufunc is np.minimum else node._ufunc
            values[node.source] = operation(*arguments, out=out)

    @cached_property
    def _program(self) -> list[tuple[Any, list[str]]]:
        """The distinct operations in topological order, each with its dead operands."""
        nodes: dict[str, Trace] = {}
        last_use: dict[str, str] = {}

        def visit_node(node: Trace) -> None:
            if node._ufunc and node.source not in nodes:
                traces = [x for x in node._operands if isinstance(x, Trace)]
                list(map(visit_node, traces))
                last_use.update((x.source, node.source) for x in traces)
                nodes[node.source] = node

        visit_node(self)
        return [
            (node, [name for name, consumer in last_use.items() if consumer == source])
            for source, node in nodes.items()
        ]


def _compute_minimum(a: Any, b: Any, *, out: HostArray | None) -> Any:
    """Return ``np.minimum(a, b)`` by ``clip``: three times as fast for a scalar b."""
    return np.clip(a, -np.inf, b, out=out)


def _multiply_simplified(a: Any, b: Any) -> Any:
    """Return ``a * b``, omitting a factor that is the constant 1."""
    a_is_one, b_is_one = (not isinstance(x, Trace) and x == 1 for x in (a, b))
    return b if a_is_one else a if b_is_one else a * b
