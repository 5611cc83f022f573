"""The default monitor."""

from uncertainty_suite.monitors.mahalanobis import MDS


class Auto(MDS):
    names = ("auto",)
