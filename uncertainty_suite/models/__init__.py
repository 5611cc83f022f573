"""Models that answer `predict_quantified`."""

from uncertainty_suite.models.ensemble import *  # noqa: F403
from uncertainty_suite.models.packed import *  # noqa: F403
