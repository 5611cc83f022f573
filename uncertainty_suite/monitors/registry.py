"""Monitors by name, and from files."""

from typing import Any, TypeVar, overload

from uncertainty_suite.compat.names import MONITOR_ALIASES
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.registry import Registry
from uncertainty_suite.monitors import auto, confidence, distances, geometry, ranges, shaping
from uncertainty_suite.monitors.base import Monitor

_M = TypeVar("_M", bound=Monitor)

_FAMILIES = (auto, confidence, shaping, distances, geometry, ranges)
_BUILT_IN = Registry[type[Monitor]](
    "monitor",
    {
        name: member
        for family in _FAMILIES
        for member in vars(family).values()
        if isinstance(member, type) and member.__module__ == family.__name__
        for name in vars(member).get("names", ())
    },
)
for alias, usual in MONITOR_ALIASES.items():
    _BUILT_IN.add(_BUILT_IN.find(usual), alias)


def names() -> list[str]:
    """The names of the built-in monitors.

    >>> names()[:3]
    ['auto', 'msp', 'maxlogit']
    """
    return _BUILT_IN.names()


@overload
def get(name: type[_M], model: Any = None, **parameters: Any) -> _M: ...
@overload
def get(name: str = "auto", model: Any = None, **parameters: Any) -> Monitor: ...
def get(name: str | type[Monitor] = "auto", model: Any = None, **parameters: Any) -> Monitor:
    """Make a monitor by its name.

    >>> import keras, numpy as np
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> x_train, x_val = np.random.default_rng(0).normal(size=(2, 100, 4))
    >>> monitor = get("mds", model).fit(x_train).calibrate(x_val, false_alarm_rate=0.05)
    >>> bool(monitor.evaluate(x_val + 10).all())
    True

    Args:
        name: One of `names()`, in any letter case, or a subclass of `Monitor`.
        model: The trained Keras model to watch.
        **parameters: The arguments of that monitor's class, such as `k=10` or `from_logits=True`.

    Returns:
        The monitor, not yet fitted.

    Raises:
        ValueError: If the name or a parameter is unknown.
    """
    if isinstance(name, type) and issubclass(name, Monitor):
        return name(model, **parameters)
    return _BUILT_IN.find(name)(model, **parameters)


def load(path: PathLike, model: Any) -> Monitor:
    """Open a saved monitor. The class of a monitor of your own must be defined or imported first.

    Args:
        path: The file that `Monitor.save` wrote.
        model: The model that the monitor was fitted on. The file does not hold it.

    Returns:
        The monitor, with what it had learned and its threshold.

    Raises:
        ValueError: If the file holds no monitor, or the model is another one.
    """
    return Monitor.load(path, model)
