"""Kernel products in nearly linear time, for points in one to three dimensions.

This is a fast multipole method with Chebyshev interpolation. The kernel is smooth far
from a box of points, so a grid of Chebyshev nodes approximates the box, as a source or
as a target.
"""

from .cluster_tree import ClusterTree
from .maximin import MaximinOrdering
from .summation import InexactSumError, TreeSummation, supports_tree
