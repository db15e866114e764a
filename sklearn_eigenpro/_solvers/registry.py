"""The solvers by name."""

from .base import Solver
from .block import BlockSolver
from .direct import CholeskySolver, EighSolver
from .gradient import GradientSolver
from .momentum import MomentumSolver
from .tree import TreeSolver

SOLVER_TYPES: dict[str, type[Solver]] = {
    "cholesky": CholeskySolver,
    "eigh": EighSolver,
    "block": BlockSolver,
    "tree": TreeSolver,
    "eigenpro": GradientSolver,
    "sgd": GradientSolver,
    "nesterov": MomentumSolver,
    "richardson": MomentumSolver,
    "chebyshev": MomentumSolver,
}

SOLVERS = (
    "auto",
    "direct",
    *(name for name, each in SOLVER_TYPES.items() if not each.is_direct),
)
"""The values of the ``solver`` parameter."""
