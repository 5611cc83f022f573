"""Deep ensembles whose members live on disk, and run here, in workers or on a cluster."""

from uncertainty_suite.models.ensemble.errors import EnsembleError
from uncertainty_suite.models.ensemble.lazy import LazyEnsemble

__all__ = ["EnsembleError", "LazyEnsemble"]
