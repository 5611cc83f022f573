"""Which monitors a benchmark compares, and which of the settings are meant for each."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from uncertainty_suite import monitors as registry
from uncertainty_suite.compat.names import parameter_name
from uncertainty_suite.monitors import Monitor, NotApplicable
from uncertainty_suite.tuning.searches import LAYER_PARAMETERS
from uncertainty_suite.tuning.tuner import Searched, with_bounds

_log = logging.getLogger(__name__)


class MonitorSet:
    """The monitors of a benchmark. The arguments are those of `run`, where `wanted` is `monitors`.

    Attributes:
        monitors: Each one by its name in the tables. Those that the user passed are copies.
        skipped: Why each of those that only "all" asked for cannot work on this model.
        searches_layers: Whether tuning will try several layers.
    """

    def __init__(
        self, model: Any, wanted: Any, fixed: Mapping[str, Any] | None, parameters: Searched
    ) -> None:
        self.monitors: dict[str, Monitor] = {}
        self.skipped: dict[str, str] = {}
        self._optional: set[str] = set()
        self._fixed = dict(fixed or {})
        self._searched = with_bounds(parameters)
        self.searches_layers = any(name in LAYER_PARAMETERS for name in self._searched or ())
        for label, template in self._expand(wanted):
            with self.skipping(label):
                own = isinstance(template, Monitor)
                monitor = copy.copy(template) if own else registry.get(template, model)
                name = label or monitor.name
                if own and name in self.monitors:
                    name = f"{name} ({len(self.monitors) + 1})"
                self.monitors.setdefault(name, monitor)
        if not self.monitors and not self.skipped:
            raise ValueError("Expected at least one monitor, such as 'auto' or 'all', got none.")
        for key in [*self._fixed, *(self._searched or ())]:
            if not any(_has(monitor, key) for monitor in self.monitors.values()):
                known = dict.fromkeys(p for m in self.monitors.values() for p in m.get_parameters())
                raise ValueError(f"No monitor has a parameter {key!r}. They have: {[*known]}.")
        for name, monitor in list(self.monitors.items()):
            with self.skipping(name):
                monitor.set_parameters(self.settings(name)["fixed"])

    def settings(self, name: str) -> dict[str, Any]:
        """The `fixed` and `parameters` that this monitor has."""

        def own(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if _has(self.monitors[name], key)}

        searched = None if self._searched is None else own(self._searched)
        return {"fixed": own(self._fixed), "parameters": searched}

    @contextmanager
    def skipping(self, name: str) -> Iterator[None]:
        """Drop a monitor that cannot work here, unless it was asked for by name."""
        try:
            yield
        except ValueError as error:
            if name not in self._optional:
                raise
            self.monitors.pop(name, None)
            self.skipped[name] = str(error)
            _log.debug("Skipped %s", name, exc_info=not isinstance(error, NotApplicable))

    def _expand(self, wanted: Any) -> Iterator[tuple[str, Any]]:
        """Pairs of a label, which may be empty, and what to build."""
        if isinstance(wanted, Mapping):
            yield from ((str(label), template) for label, template in wanted.items())
            return
        for template in wanted if isinstance(wanted, list | tuple) else [wanted]:
            if isinstance(template, str) and template.strip().casefold() == "all":
                self._optional.update(registry.names())
                yield from zip(registry.names(), registry.names(), strict=True)
            else:
                yield template.strip().casefold() if isinstance(template, str) else "", template


def _has(monitor: Monitor, key: str) -> bool:
    name = parameter_name(key) if monitor.name == "odin" else key  # as in Monitizer
    return name in monitor.get_parameters()
