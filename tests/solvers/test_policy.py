"""The policy's choice of solver and of fallback, as tables."""

from dataclasses import replace

import pytest

from sklearn_eigenpro._operator import (
    DOUBLE,
    FAST_FLOAT32,
    PRECISION_LEVELS,
    QUANTIZED_16,
    SINGLE,
)
from sklearn_eigenpro._solvers.policy import (
    IterationStats,
    SolverConfig,
    SolverConstraints,
    choose_first_config,
    choose_next_config,
)

DEFAULTS = SolverConstraints(
    solver="auto",
    sample_count=10_000,
    output_count=1,
    max_direct_size=3000,
    precisions=PRECISION_LEVELS,
    positive_definite=True,
    allows_growth=True,
    tree_dimension=0,
    has_good_tree_preconditioner=lambda: True,
    is_within_budget=lambda config: True,
    can_allocate=lambda config: True,
)
BLOCK = SolverConfig("block", QUANTIZED_16, allows_direct=True)
BLOCK_64 = replace(BLOCK, precision=DOUBLE)
CHOLESKY, TREE = SolverConfig("cholesky", DOUBLE), SolverConfig("tree", DOUBLE)
EIGH = SolverConfig("eigh", DOUBLE)
SGD = SolverConfig("sgd", DOUBLE)

PLANE = {"tree_dimension": 2}
NO_DIRECT_MEMORY = {"can_allocate": lambda config: not config.is_direct}
POOR_PRECONDITIONER = {"has_good_tree_preconditioner": lambda: False}


def make_history(rate, epoch_count, **fields):
    """Return epochs whose residual falls by ``rate`` each, toward a tol of 1e-6."""
    residuals = [0.5 * rate**epoch for epoch in range(epoch_count)]
    return [
        IterationStats(each, each**2, remaining_factor=each / 1e-6, **fields)
        for each in residuals
    ]


FAST, SLOW, STALLED = make_history(0.1, 3), make_history(0.95, 4), make_history(1, 17)
ERROR = [IterationStats()]
RESIDUAL_GAP = [IterationStats(1e-4, 1e-8, "residual_gap", precision=QUANTIZED_16)]
BREAKDOWN = [IterationStats(10.0, 1.0, has_numerical_breakdown=True)]


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({}, BLOCK),
        ({"sample_count": 3000}, CHOLESKY),
        ({"sample_count": 3000} | NO_DIRECT_MEMORY, BLOCK),
        ({"sample_count": 3000, "is_within_budget": lambda config: False}, BLOCK),
        ({"output_count": 200}, SolverConfig("cholesky", SINGLE)),
        ({"precisions": [DOUBLE]}, BLOCK_64),
        ({"solver": "direct"}, CHOLESKY),
        ({"solver": "sgd"}, SolverConfig("sgd", QUANTIZED_16)),
        (PLANE, TREE),
        (PLANE | POOR_PRECONDITIONER, BLOCK),
        (PLANE | POOR_PRECONDITIONER | {"sample_count": 25_000}, TREE),
        (PLANE | {"can_allocate": lambda config: config != TREE}, BLOCK),
        (PLANE | {"solver": "tree", "sample_count": 10}, TREE),
        ({"tree_dimension": 3}, BLOCK),
    ],
)
def test_first_config_follows_the_constraints(constraints, expected):
    assert choose_first_config(DEFAULTS._replace(**constraints)) == expected


def test_tree_without_coordinates_raises_value_error():
    with pytest.raises(ValueError, match='solver="tree" requires'):
        choose_first_config(DEFAULTS._replace(solver="tree"))


@pytest.mark.parametrize(
    ("config", "history", "constraints", "expected"),
    [
        (BLOCK, FAST, {}, BLOCK),
        (BLOCK, RESIDUAL_GAP, {}, replace(BLOCK, precision=FAST_FLOAT32)),
        (BLOCK, ERROR, {}, BLOCK_64),
        (BLOCK, BREAKDOWN, {}, BLOCK_64),
        (BLOCK, SLOW, {}, CHOLESKY),
        (BLOCK, SLOW, {"sample_count": 30_000}, replace(BLOCK, growth=4)),
        (BLOCK, SLOW, NO_DIRECT_MEMORY, replace(BLOCK, growth=4)),
        (BLOCK, SLOW, NO_DIRECT_MEMORY | {"allows_growth": False}, BLOCK),
        (BLOCK_64, BREAKDOWN, {}, replace(BLOCK_64, fallback_alpha=1e-12)),
        (BLOCK_64, ERROR, {}, CHOLESKY),
        (BLOCK_64, ERROR, NO_DIRECT_MEMORY, None),
        (replace(CHOLESKY, precision=SINGLE), ERROR, {}, CHOLESKY),
        (CHOLESKY, ERROR, {"sample_count": 3000}, EIGH),
        (CHOLESKY, ERROR, {"positive_definite": False}, EIGH),
        (CHOLESKY, ERROR, {}, SolverConfig("block", DOUBLE)),
        (CHOLESKY, [IterationStats(1e-5)] * 2, {}, None),
        (EIGH, ERROR, {}, None),
        (TREE, make_history(1e-3, 2), PLANE, TREE),
        (TREE, SLOW, PLANE, BLOCK),
        (TREE, SLOW, PLANE | {"solver": "tree"}, TREE),
        (TREE, ERROR, PLANE | {"solver": "tree"}, None),
        (SGD, SLOW, {"solver": "sgd"}, SGD),
        (SGD, STALLED, {"solver": "sgd"}, None),
    ],
)
def test_next_config_follows_the_history(config, history, constraints, expected):
    assert (
        choose_next_config(config, history, DEFAULTS._replace(**constraints))
        == expected
    )
