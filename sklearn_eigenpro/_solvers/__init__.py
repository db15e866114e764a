"""Solvers for (K + ridge) a = y. They take an operator, and never an estimator."""

from .base import require_memory_for_outputs
from .driver import solve
from .leaves import estimate_leaf_bytes, solve_leaves
from .normal_equations import has_many_centers
from .nystrom import solve_nystrom
from .per_output import solve_per_output
from .primal import compute_max_rank, find_low_rank_features, solve_primal
from .records import SolverInfo, SolverOptions, SolverState, require_finite
from .registry import SOLVERS
