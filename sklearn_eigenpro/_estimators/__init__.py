"""The scikit-learn side: inputs, parameters, the epoch loop and fitted state."""

from .classifier import EigenProClassifier
from .regressors import EigenProRegressor, KernelInterpolator
