"""Plots. Each function returns a Matplotlib figure, and saves it when given `path=`."""

from uncertainty_suite.plots.decisions import *  # noqa: F403
from uncertainty_suite.plots.drift import *  # noqa: F403
from uncertainty_suite.plots.gallery import certainty_gallery  # noqa
from uncertainty_suite.plots.monitors import *  # noqa: F403
