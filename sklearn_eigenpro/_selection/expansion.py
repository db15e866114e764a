"""Chooses the features that a learned metric derives from the encoded columns."""

from typing import NamedTuple

import numpy as np

from .._additive import AdditiveFunction
from .._arrays import HostArray, Index
from .._transforms import FeatureExpansion
from .additive_basis import find_count_limit
from .additive_trend import TrendEstimator

_MAX_INDICATORS, _MAX_TOTAL_INDICATORS = 12, 400

# A fitted effect contains some of the targets' noise, which the kernel would learn.
# These limits, per degree of freedom, keep that fraction small.
_MIN_CHI_SQUARE, _MIN_TOTAL_CHI_SQUARE, _MIN_SAMPLE_COUNT = 20, 8, 25
_MAX_EFFECT_COMPONENTS = 3

_BASE_SCALE, _EFFECT_SCALE, _TOTAL_SCALE = 0.4, 0.6, 0.2
_MIN_RELATIVE_SIZE = 0.3


class ExpandedFeatures(NamedTuple):
    """The numeric features, the effects and the indicators, in that order."""

    expansion: FeatureExpansion
    sources: Index
    """The encoded feature that each comes from, or their count for the whole trend."""
    scales: HostArray
    """Initial scales: of the standardized feature, or of an indicator's step."""
    indicator_count: int


def build_indicator_expansion(code_counts: Index) -> FeatureExpansion:
    """Return the expansion that replaces categories by one-hot features."""
    knots = [
        np.arange(max(min(count, _MAX_INDICATORS + 1), 2.0)) for count in code_counts
    ]
    indicators, _ = _build_indicators(knots, code_counts)
    return FeatureExpansion(
        np.flatnonzero(code_counts == 0), AdditiveFunction(knots, indicators)
    )


def expand_with_effects(trend: TrendEstimator, has_effects: bool) -> ExpandedFeatures:
    """Return one-hot categories, and optionally the well-determined effects."""
    X, code_counts, basis = trend.samples.X, trend.samples.code_counts, trend.basis
    function, chi_squares = (
        basis.build_function(trend.coef[1:]),
        trend.compute_chi_squares(),
    )
    sizes = np.sqrt(chi_squares / (chi_squares.mean() or 1)) + _MIN_RELATIVE_SIZE
    scales = _BASE_SCALE * np.sqrt(sizes / sizes.sum())
    degrees = np.bincount(basis.group_features, trend.degrees_of_freedom)
    owners = np.repeat(np.arange(X.shape[1]), list(map(len, function.knots)))
    masks = [
        (j, owners == j, _EFFECT_SCALE * scales[j])
        for j, knots in enumerate(function.knots)
        if len(knots) > 2
        and chi_squares[j]
        > _MIN_CHI_SQUARE * max(degrees[j], 1) * trend.samples.output_rank
    ]
    total_degrees = 1 + degrees.sum()
    if (
        len(X) > _MIN_SAMPLE_COUNT * total_degrees
        and chi_squares.sum()
        > _MIN_TOTAL_CHI_SQUARE * total_degrees * trend.samples.output_rank
    ):
        masks.append((X.shape[1], owners >= 0, _TOTAL_SCALE))

    numeric, knot_weights = np.flatnonzero(code_counts == 0), function.compute_basis(X)
    columns, sources, initial_scales = [], numeric.tolist(), list(scales[numeric])
    for source, mask, scale in masks if has_effects else ():
        values = function.values * mask[:, None]
        effects = knot_weights @ values
        _, spreads, directions = np.linalg.svd(effects.T @ effects, hermitian=True)
        count = min(trend.samples.output_rank, _MAX_EFFECT_COMPONENTS)
        if spreads[0] > 0:
            columns.append(values @ directions[:count].T)
            sources += [source] * count
            initial_scales += list(
                scale * np.sqrt(spreads[:count] / spreads[:count].sum())
            )
    indicators, categories = _build_indicators(function.knots, code_counts)
    derived = AdditiveFunction(function.knots, np.hstack([*columns, indicators]))
    return ExpandedFeatures(
        FeatureExpansion(numeric, derived),
        np.array([*sources, *categories], np.intp),
        np.array([*initial_scales, *scales[categories]]),
        len(categories),
    )


def _build_indicators(
    knots: list[HostArray], code_counts: Index
) -> tuple[HostArray, Index]:
    """Return the values of the most frequent codes' indicators, and their features."""
    limit = min(find_count_limit(code_counts, _MAX_TOTAL_INDICATORS), _MAX_INDICATORS)
    sizes = np.array(list(map(len, knots)))
    # The last knot stands for all rarer codes too.
    counts = np.minimum(np.minimum(code_counts, limit), sizes - 1)
    features = np.repeat(np.arange(len(knots)), counts)
    codes = np.arange(len(features)) - (counts.cumsum() - counts)[features]
    values = np.zeros((sizes.sum(), len(features)))
    values[(sizes.cumsum() - sizes)[features] + codes, np.arange(len(features))] = 1
    return values, features
