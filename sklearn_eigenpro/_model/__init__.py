"""The fitted function: its trend, its kernel expansion and its gradients."""

from .checksum import ChecksumGuard
from .gradients import contract_slopes
from .local_model import LocalExpansion, LocalModel
from .model import Model, compute_linear_slopes
from .polynomial import TREND_DEGREES, PolynomialBasis
from .trend import Trend
