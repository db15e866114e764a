"""Posterior variances, and calibrated probabilities and intervals."""

from .calibrator import Calibration, Calibrator, LooPredictor
from .intervals import IntervalModel
from .likelihood import compute_log_likelihoods, predict_all_loo
from .local_posterior import create_posterior
from .posterior import Posterior
from .posterior_data import PosteriorData
from .probabilities import ProbabilityLink
from .random_features import has_random_features
from .residuals import CalibrationSamples
from .single_tile import MAX_TILE_QUERIES
from .variances import LooPredictions
