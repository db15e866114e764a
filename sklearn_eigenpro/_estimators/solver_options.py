"""Converts the estimator's parameters to the solvers' options."""

from typing import NamedTuple

import numpy as np

from .._solvers import SolverOptions
from .parameters import SOLVER_OPTION_TYPES, Parameters, draw_seed, parse_dtype


class AutoTol(NamedTuple):
    """What ``tol="auto"`` stands for."""

    tol: float
    uses_generalization_error: bool = True


def build_solver_options(
    parameters: Parameters,
    has_validation: bool,
    earlier_epoch_count: int,
    auto: AutoTol,
) -> SolverOptions:
    """Return the options. ``earlier_epoch_count`` gives a warm start new batches."""
    requested = {
        name: convert(parameters[name])
        for name, convert in SOLVER_OPTION_TYPES.items()
        if parameters[name] != "auto"
    }
    solver = parameters["solver"]
    if solver == "auto":  # it never ignores a request
        for name in ("batch_size", "n_components", "subsample_size"):
            if {"condition_number", name} <= requested.keys():
                raise ValueError(
                    f"condition_number={requested['condition_number']:g} selects "
                    f'solver="chebyshev" and {name}={requested[name]} selects '
                    'solver="block". Remove one, or set solver.'
                )
        if "condition_number" in requested:
            solver = "chebyshev"
        elif "learning_rate" in requested or parameters.get("stop_at_zero_error"):
            solver = "eigenpro"
        elif requested or has_validation or parameters["tol"] == 0:
            solver = "block"
    return SolverOptions(
        allows_tree=parameters["solver"] == "auto"
        and not requested
        and solver != "eigenpro",
        solver=solver,
        tol=auto.tol if parameters["tol"] == "auto" else float(parameters["tol"]),
        uses_generalization_error=parameters["tol"] == "auto"
        and auto.uses_generalization_error,
        max_iter=int(parameters["max_iter"]),
        dtype=parse_dtype(parameters["dtype"]),
        rng=np.random.default_rng(
            [draw_seed(parameters["random_state"]), earlier_epoch_count]
        ),
        **requested,
    )
