"""scikit-learn's habits: `get_params`, `set_params`, `clone` and a short `repr`."""

import dataclasses
import functools
import inspect
from typing import Any, Self

import numpy as np

from uncertainty_suite.core.display import describe
from uncertainty_suite.core.registry import lookup


class HasParameters:
    """Keeps each argument of its constructor in an attribute of the same name.

    `sklearn.base.clone` gives a new object with the same parameters, which has learned nothing. A
    Keras model or an ensemble among them is shared and not copied, since nothing here changes it.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, as scikit-learn asks for them.

        Args:
            deep: Also give the parameters of parameters, under names like `reducer__n_components`.

        Returns:
            The values by name.
        """
        params = {name: getattr(self, name) for name in self._parameter_defaults()}
        for name, value in list(params.items()) if deep else ():
            params |= {f"{name}__{key}": each for key, each in _parameters_of(value).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change parameters, all or none, and forget what was learned with the old ones.

        Args:
            **params: New values, by the names of `get_params`. A part that is changed through a
                name like `reducer__n_components` is cloned first.

        Returns:
            This object.

        Raises:
            ValueError: If a name is unknown, or the constructor refuses a value.
        """
        if params:
            self.__dict__ = vars(type(self)(**self._params_with(params)))
        return self

    def __sklearn_clone__(self) -> Self:
        from sklearn.base import clone

        return type(self)(
            **{
                name: clone(value) if name != "model" and _has_parameters(value) else value
                for name, value in self.get_params(deep=False).items()
            }
        )

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    def __repr__(self) -> str:
        defaults = self._parameter_defaults()
        shown = {name: describe(value) for name, value in self.get_params(deep=False).items()}
        chosen = [f"{k}={text}" for k, text in shown.items() if text != describe(defaults[k])]
        return f"{type(self).__name__}({', '.join(chosen)})"

    @classmethod
    @functools.cache  # reading a signature takes longer than a small fit
    def _parameter_defaults(cls) -> dict[str, Any]:
        """The name and the default of each parameter, in the constructor's order."""
        arguments = inspect.signature(cls).parameters.values()
        named = [a for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
        defaults = {argument.name: argument.default for argument in named}
        if dataclasses.is_dataclass(cls) and any(a.kind is a.VAR_KEYWORD for a in arguments):
            return {
                each.name: each.default for each in dataclasses.fields(cls) if each.init
            } | defaults
        return defaults

    def _params_with(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments after these changes, of which some may reach into a part."""
        params = self.get_params(deep=False)
        own_names = {name: name for name in params}
        of_parts: dict[str, dict[str, Any]] = {}
        for key, value in changes.items():
            name, _, inner = key.partition("__")
            name = lookup(name, own_names, f"parameter of {type(self).__name__}")
            if inner:
                of_parts.setdefault(name, {})[inner] = value
            else:
                params[name] = value
        for name, values in of_parts.items():
            if not _parameters_of(params[name]):
                raise ValueError(
                    f"{name}__{next(iter(values))} needs a {name} that has parameters, but it is "
                    f"{describe(params[name])}. Set {name} itself."
                )
            params[name] = _changed_part(params[name], values)
        return params


def differs(new: Any, old: Any) -> bool:
    """Values that cannot be compared with a plain yes or no, such as arrays, count as different."""
    if new is old:
        return False
    unequal = new != old
    return bool(unequal) if isinstance(unequal, bool | np.bool_) else True


def _changed_part(part: Any, changes: dict[str, Any]) -> Any:
    """A new part with these parameters. If it has them already, it stays, and so keeps its fit."""
    now = _parameters_of(part)
    if not any(name not in now or differs(value, now[name]) for name, value in changes.items()):
        return part
    if _has_parameters(part):
        from sklearn.base import clone

        return clone(part).set_params(**changes)
    names, what = {name: name for name in now}, f"parameter of {type(part).__name__}"
    return dataclasses.replace(part, **{lookup(k, names, what): v for k, v in changes.items()})


def _parameters_of(part: Any) -> dict[str, Any]:
    """Those that it has in scikit-learn's way, or the fields of a dataclass such as a kernel."""
    if _has_parameters(part):
        return dict(part.get_params())
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        return {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.init}
    return {}


def _has_parameters(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)
