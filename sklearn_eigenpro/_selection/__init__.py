"""Selects the hyperparameters that were left to the data: kernel, metric and alpha."""

from .additive_trend import TrendEstimator, TrendSamples
from .auto_alpha import DEFAULT_AUTO_RANGE, choose_auto_alpha, scale_auto_range
from .centers import choose_centers
from .composite_kernel import tune_composite_kernel
from .cross_validation import SelectionData
from .expansion import build_indicator_expansion
from .joint_learning import MIN_ALPHA, STEP_COUNT, JointFit, learn_jointly
from .metric_learning import draw_learning_indices
from .scale import (
    FeatureMoments,
    compute_feature_range,
    compute_moments,
    compute_robust_deviations,
    compute_scale_bandwidth,
)
from .search import ProgressFactory, SearchSpace, select_hyperparameters
