"""The Numba loop that routes points through a projection tree."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from ..._arrays import FLOAT64, HostArray
from .jit import compile_loop, make_input_type, make_output_type


@cache
def compile_routing() -> Callable[..., None]:
    """Compile ``route_points(X, cuts, children, out)``; see ``ProjectionTrees``.

    ``out[tree, i]`` gets the leaf, the weight and, if it has the columns for that, the
    gradient of the weight's logarithm.
    """

    def route_points(
        X: HostArray, cuts: HostArray, children: HostArray, out: HostArray
    ) -> None:
        width = X.shape[1]
        for tree in range(len(out)):
            for i in range(len(X)):
                node, weight, row = 0, 1.0, out[tree, i]
                while node >= 0:
                    cut = cuts[tree, node]
                    margin = cut[width]
                    for j in range(width):
                        margin += cut[j] * X[i, j]
                    square = min(margin * margin, 1e100)
                    weight *= math.sqrt(square / (1 + square))
                    for j in range(len(row) - 2):
                        row[2 + j] += cut[j] * margin / (square * (1 + square) + 1e-300)
                    node = children[tree, node, int(margin > 0)]
                row[0], row[1] = ~node, weight

    return compile_loop(
        route_points,
        (
            make_input_type(FLOAT64, 2),
            make_input_type(FLOAT64, 3),
            make_input_type(np.intp, 3),
            make_output_type(FLOAT64, 3),
        ),
    )
