"""Algorithms that solvers, selection and uncertainty estimates share."""

from .cholesky import CholeskyFactor, FactoredMatrix, invert_stack
from .eigen import WeightedEigendecomposition, compute_top_eigenpairs
from .growing_cholesky import GrowingCholesky
from .kriging import KrigingFactor
from .leave_one_out import compute_loo_residuals
from .neighbors import compute_feature_distances, find_nearest, find_smallest
from .partition import (
    Partition,
    draw_random_batches,
    make_projection_function,
    partition_by_random_projection,
    project_on_anchor_axes,
)
from .pivoted_cholesky import CANDIDATES_PER_PIVOT, factor_pivoted_cholesky
from .projection_trees import ProjectionTrees, Routes, group_by_label
