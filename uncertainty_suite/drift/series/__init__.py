"""Change points in time series.

`check` holds the public class. It has `segments` cut the series at its changes. For that, `signals`
turns each kind of change into a change of level, once `cycles` has found the repeating patterns,
and `shifts` weighs the evidence for a change of level.
"""

from uncertainty_suite.drift.series.check import ConceptDriftCheckTimeSeries, SeriesResult

__all__ = ["ConceptDriftCheckTimeSeries", "SeriesResult"]
