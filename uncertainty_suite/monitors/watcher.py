"""How a monitor is tied to its model: what the outputs mean, and whether it is still the same."""

from dataclasses import field
from typing import TYPE_CHECKING, Any

from uncertainty_suite.core import streams
from uncertainty_suite.core.columns import Columns, columns_of, columns_to_match
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.features import Activations, Extractor
from uncertainty_suite.monitors.configurable import Configurable
from uncertainty_suite.quantifiers.arrays import SameArray


class Watcher(Configurable):
    """The part of `Monitor` that deals with the model and the columns of its inputs."""

    if TYPE_CHECKING:  # so that editors list these among each subclass's arguments
        model: Any = field(kw_only=False)
        from_logits: bool | None = None
        handles_nan: bool = False
        _network: Extractor = field(init=False)

    @property
    def network(self) -> Extractor:
        """What reads the model's signals, in the way that this monitor was fitted with."""
        from_logits = self.from_logits_ if self.from_logits is None else self.from_logits
        wanted, own = (from_logits, self.handles_nan, self.conventions), self._network
        now = own.from_logits, own.handles_nan, own.conventions
        if wanted != now or own.model is not self.model:
            self._network = Extractor.of(self.model, *wanted)
        return self._network

    def assume(self, from_logits: bool | None, handles_nan: bool) -> None:
        """For a guard or a benchmark: pass on what the user told it about the model.

        Args:
            from_logits, handles_nan: As in the constructor. What the monitor knows already stays.
        """
        self.handles_nan |= handles_nan
        if self.network.from_logits is None:
            self.from_logits = from_logits

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        return self.network.fingerprint(quick)

    def check_ready(self, now: Fingerprint | None = None) -> None:
        super().check_ready(now)
        classes = getattr(self, "model_classes_", None)
        if classes and self.network.is_studied and classes != self.network.classes:
            was = f"a classifier of {classes} classes" if classes > 1 else "a regressor"
            raise ValueError(
                f"{self.name} was fitted on this model as {was}, but its loss no longer says so. "
                "Compile it with the loss that it had then, or call fit again."
            )

    def match_columns(self, x: SameArray) -> SameArray:
        """Put the columns of any DataFrame in the order that `fit` saw.

        Args:
            x: As for `fit`.

        Returns:
            The input with its columns reordered.

        Raises:
            ValueError: If columns are missing or unknown, or cached `Activations` have others.
        """
        if isinstance(x, Activations) and x.columns and self.columns_ not in (None, x.columns):
            raise ValueError(
                f"Expected Activations of the columns {self.columns_}, as at the fit, got those of "
                f"{x.columns}. Make them from the columns in that order."
            )
        return super().match_columns(x)

    def _columns_to_match(self, x: Any) -> Columns:
        if isinstance(x, Activations):
            return x.columns
        example = self.network.network.example if self.network.is_keras else None
        return columns_to_match(columns_of(x), example)

    def _decide_on_logits(self, targets: Any) -> None:
        """Set `from_logits_` by the loss or these targets. If neither tells, it stays as it is."""
        asked = Extractor.of(self.model, self.from_logits, self.handles_nan)
        if asked.is_studied and not asked.network.route.obstacle:
            decided = asked.decided_by(targets).from_logits
            self.from_logits_ = self.from_logits_ if decided is None else decided

    def _decide_on_logits_from(self, x: Any, batch_size: int | None, steps: int | None) -> Any:
        """The same by the labels in `x`. That opens a stream, so use the result in place of `x`."""
        if isinstance(x, Activations):
            self._decide_on_logits(x.first_labels)
            return x
        source = self.network.open(self.match_columns(x), steps, batch_size)
        self._decide_on_logits(source.first_labels())
        return source if streams.is_stream(x) else x
