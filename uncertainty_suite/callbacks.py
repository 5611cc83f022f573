"""Keras callbacks."""

from uncertainty_suite.models.ensemble.snapshots import Snapshots

__all__ = ["Snapshots"]
