"""How a monitor's parameters are shown, read, changed, cloned and saved."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from uncertainty_suite.compat.names import parameter_name
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.core.parameters import differs
from uncertainty_suite.core.registry import lookup, spelling
from uncertainty_suite.monitors import signatures
from uncertainty_suite.monitors.bounds import Bounds
from uncertainty_suite.monitors.parameters import Parameter

if TYPE_CHECKING:
    from uncertainty_suite.features import Activations
    from uncertainty_suite.monitors.formula import Prepared

_ABOUT_THE_MODEL = ("model", "from_logits", "handles_nan")


# The decorator does nothing at run time. It tells editors and type checkers that the annotated
# attributes of a subclass are the arguments of its constructor.
@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
class Configurable(Fitted):
    """The part of `Monitor` that deals with parameters.

    A class declares its parameters with `tunable`, and its signature is derived from them. Every
    change goes through `set_parameters`: an assignment, `set_params`, the constructor and loading.
    """

    __signature__: ClassVar[inspect.Signature]
    _declared: ClassVar[dict[str, Parameter]]

    model: Any
    from_logits_: bool | None = None
    _values: dict[str, Any]  # of the declared parameters
    _threshold_is_given = False  # by the user, and so not learned from data
    _fitted = False
    _train: "Activations | None" = None  # the rows of the last fit, if a change may need them
    _prepared: "Prepared | None" = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        names = [name for base in cls.__mro__[::-1] for name in vars(base) if name != "threshold"]
        members = {name: getattr(cls, name, None) for name in [*names, "threshold"]}
        cls._declared = {name: p for name, p in members.items() if isinstance(p, Parameter)}
        cls.__signature__ = signatures.constructor_signature(cls, cls._declared)
        cls.__doc__ = signatures.with_inherited_args(cls)

    def get_parameters(self) -> dict[str, Any]:
        """The declared parameters and the present threshold, as JSON values."""
        return copy.deepcopy(self._values)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, as scikit-learn asks for them.

        `threshold` is None here unless you gave it yourself. One that `calibrate` or tuning found
        belongs to the fit, so a clone does not get it. Read it from `monitor.threshold`.

        Args:
            deep: Also give the parameters of parameters, under names like `model__seed`.

        Returns:
            The values by name.
        """
        params = super().get_params(deep)
        return params if self._threshold_is_given else params | {"threshold": None}

    def set_params(self, **params: Any) -> Self:
        """`set_parameters`, in scikit-learn's spelling.

        Args:
            **params: New values, by the names of `get_params`.

        Returns:
            This monitor.
        """
        return self.set_parameters(params)

    def set_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """Change parameters, and fit again on the same rows if one of them needs it.

        Any change clears the threshold, unless a new one comes with it. A change of `model`,
        `from_logits` or `handles_nan` also undoes the fit. So does a change that needs a new fit
        when the rows are gone, as they are after loading.

        Args:
            parameters: New values, by the names of `get_params`.

        Returns:
            This monitor.

        Raises:
            ValueError: If a name is unknown or a value is refused. Nothing is changed then.
        """
        given = self._checked(parameters)
        changed = {name for name, value in given.items() if differs(value, getattr(self, name))}
        values = {p.name: p.default for p in self._declared.values() if p.follows in changed}
        values |= ({"threshold": None} if changed else {}) | given
        if changed <= self._declared.keys():
            draft = copy.copy(self)
            draft._values |= {name: values[name] for name in values if name in self._declared}
            if "threshold" in values:
                draft._threshold_is_given = values["threshold"] is not None
            if any(self._declared[name].refit for name in changed):
                draft._fit_again()
            draft._apply_parameters()
        else:
            draft = self._from_params(self._params_to_rebuild() | values)
        self.__dict__ = vars(draft)
        return self

    def get_parameter_bounds(self, names: Iterable[str] | None = None) -> dict[str, Bounds]:
        """The values that tuning may try. Some bounds depend on the data, and need `fit` first.

        Args:
            names: The parameters. None takes those that tuning searches by default.

        Returns:
            The bounds of each parameter, by its name.
        """
        bounded = {name: p for name, p in self._declared.items() if p.bounds is not None}
        if names is None:
            names = [name for name, p in bounded.items() if p.searched]
        found: dict[str, Bounds] = {}
        for name in [names] if isinstance(names, str) else names:
            parameter = lookup(name, bounded, f"tunable parameter of {self.name}")
            bounds: Any = parameter.bounds
            if callable(bounds):
                self.check_ready()
                bounds = bounds(self)
            found[parameter.name] = bounds
        return found

    def __sklearn_clone__(self) -> Self:
        return self._from_params(self._params_to_rebuild())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_train": None, "_prepared": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _values=dict(self._values), _prepared=None)
        return twin

    def _fit_again(self) -> None:
        """Called when a parameter that `learn` depends on has changed."""

    def _apply_parameters(self) -> None:
        """Called after each change and each fit, to check the parameters and derive from them."""

    def _parameter_defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """A user's constructor may take other arguments. Those kept in an attribute count too."""
        defaults = {"model": inspect.Parameter.empty}
        defaults |= {
            name: a.default for name, a in self._arguments().items() if hasattr(self, name)
        }
        shared = {"from_logits": None, "handles_nan": False}
        return defaults | {name: p.default for name, p in self._declared.items()} | shared

    @classmethod
    def _arguments(cls) -> dict[str, inspect.Parameter]:
        """The named arguments of the constructor, after the model."""
        _, *others = cls.__signature__.parameters.values()
        return {argument.name: argument for argument in others}

    def _checked(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The same values under their proper names, each checked by its declaration."""
        nested = {name: value for name, value in parameters.items() if "__" in str(name)}
        given = {name: value for name, value in parameters.items() if name not in nested}
        # A name like `model__seed` stands for a changed clone of that parameter.
        for owner in {name.partition("__")[0] for name in nested}:
            own = {k: v for k, v in nested.items() if k.startswith(f"{owner}__")}
            replaced = {owner: given[owner]} if owner in given else {}
            given[owner] = self._params_with(replaced | own)[owner]
        checked = {}
        for name, value in given.items():
            if name not in self._declared:
                known = self._parameter_defaults()
                name = spelling(parameter_name(name), known, f"parameter of {self.name}")
            declared = self._declared.get(name)
            checked[name] = declared.checked(value) if declared else value
        return checked

    def _params_to_rebuild(self) -> dict[str, Any]:
        params = self.get_params(deep=False)
        if lost := [name for name in self._arguments() if name not in params]:
            raise TypeError(
                f"{type(self).__name__} cannot be built again, since its constructor does not keep "
                f"{lost[0]!r} in an attribute of that name. Add `self.{lost[0]} = {lost[0]}`, or "
                "declare it with us.monitors.tunable."
            )
        return params

    @classmethod
    def _from_params(cls, params: dict[str, Any]) -> Self:
        """A new monitor. It also works for a subclass whose constructor passes little on."""
        own = {
            name: params.pop(name)
            for name in signatures.named_arguments(cls)
            if name in params and name not in _ABOUT_THE_MODEL
        }
        monitor = cls(params.pop("model"), **own)  # type: ignore[call-arg]
        for name in params.keys() & set(_ABOUT_THE_MODEL) - cls._declared.keys():
            setattr(monitor, name, check_flag(name, params.pop(name)))
        return monitor.set_parameters(params)

    def _parameters_to_save(self) -> dict[str, Any]:
        defaults = self._parameter_defaults()
        others = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if name not in ("model", *self._declared) and differs(value, defaults[name])
        }
        return self.get_parameters() | others

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if model is None:
            raise TypeError("A monitor's file holds no model. Pass its model: load(path, model).")
        return cls._from_params(parameters | given | {"model": model})

    def _learned_to_save(self) -> dict[str, Any]:
        return self.get_learned() | (
            {"threshold_is_given": True} if self._threshold_is_given else {}
        )

    def _restore(self, learned: dict[str, Any]) -> None:
        self._threshold_is_given = bool(learned.pop("threshold_is_given", False))
        super()._restore(learned)


def check_flag(name: str, value: Any) -> Any:
    """Return the value of `from_logits` or `handles_nan`, if it is valid."""
    if value not in (False, True) and (value is not None or name == "handles_nan"):
        raise TypeError(f"Expected True or False for {name}, got {value!r}.")
    return value
