"""scikit-learn's common estimator checks, with default and iterative solvers."""

import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

DEFAULT_ESTIMATORS = [EigenProRegressor(), EigenProClassifier(), KernelInterpolator()]
ITERATIVE_ESTIMATORS = [
    clone(estimator).set_params(solver="block", tol=1e-10)
    for estimator in DEFAULT_ESTIMATORS
]

# The checks set max_iter=5 and pass duplicate samples with conflicting targets.
pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:.*repeat the features"),
]


@parametrize_with_checks(
    [*DEFAULT_ESTIMATORS, *ITERATIVE_ESTIMATORS, EigenProRegressor("precomputed")]
)
def test_estimator_checks_pass_on_cpu(estimator, check):
    check(estimator)


@parametrize_with_checks(
    [
        clone(estimator).set_params(backend="cupy")
        for estimator in (ITERATIVE_ESTIMATORS[0], *DEFAULT_ESTIMATORS[1:])
    ]
)
def test_estimator_checks_pass_on_cupy(cupy_backend, estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", DEFAULT_ESTIMATORS, ids=repr)
def test_dataframe_column_names_are_consistent(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
