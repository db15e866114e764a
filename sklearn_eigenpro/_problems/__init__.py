"""Model variants. Each is a class that solves its system and builds its model."""

from .checkpoint import Checkpoint
from .exact import ExactProblem
from .incremental import FactoredSamples, IncrementalProblem
from .local import LocalProblem
from .nystrom import NystromProblem
from .problem import KernelSystem, Problem
