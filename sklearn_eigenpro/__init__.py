"""Exact kernel regression, classification and interpolation for large data."""

from ._estimators import EigenProClassifier, EigenProRegressor, KernelInterpolator

__version__ = "0.3.0"

__all__ = ["EigenProClassifier", "EigenProRegressor", "KernelInterpolator"]
