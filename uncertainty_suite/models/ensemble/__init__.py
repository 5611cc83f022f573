"""Deep ensembles whose members live on disk, and run here, in workers or on a cluster."""

from uncertainty_suite.models.ensemble.lazy import LazyEnsemble
from uncertainty_suite.models.ensemble.store import EnsembleError

__all__ = ["EnsembleError", "LazyEnsemble"]
