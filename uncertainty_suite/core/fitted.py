"""The base of all that is fitted for a model: monitors, calibrators and drift detectors."""

import dataclasses
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from uncertainty_suite.core.columns import Columns, columns_of, match_columns
from uncertainty_suite.core.conventions import CURRENT, VERSION_1, Conventions
from uncertainty_suite.core.files import PathLike, load_state, save_state
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.migrations import FROM_VERSION_1
from uncertainty_suite.core.parameters import HasParameters, differs
from uncertainty_suite.core.registry import Registry

FORMAT_VERSION = 2

State = dict[str, Any]
"""`class`, `module`, `parameters`, `learned`, `conventions` and `fingerprint`."""

_Inputs = TypeVar("_Inputs", bound=Any)
_LIBRARY = "uncertainty_suite"
_CLASSES = Registry[type["Fitted"]]("class")


class NotFittedError(ValueError, RuntimeError):
    """Something was used or saved before its `fit`."""


class Fitted(HasParameters):
    """Learns from data, is saved without its model, and refuses to go on if the model changes.

    Parameters are the constructor's arguments, kept in attributes of the same names. What is
    learned goes in attributes whose names end in an underscore. Both are saved, so they are arrays,
    numbers, strings, and lists, tuples and dicts of them.

    A subclass learns inside `with self.fitting(x):`. Before it uses what it has learned, it calls
    `check_ready()`, and passes its inputs through `match_columns`.

    Attributes:
        kind: The name of this family of classes in files and messages, such as "monitor".
        conventions: How the model's scores were computed at `fit`, and so are computed now.
        seed_: The parameter `seed`, or the one that `fit` drew in its place.
        columns_: The columns that `fit` saw, if it was given a DataFrame.
    """

    kind: ClassVar[str] = "fitted object"
    fit_call: ClassVar[str] = "fit"
    """How messages tell the user to fit it."""

    conventions: Conventions = CURRENT
    seed_: int | None = None
    columns_: Columns = None
    _fitted_for: Fingerprint | None = None  # the model's quick fingerprint at the fit
    _loaded_for: Fingerprint | None = None  # the fingerprint in its file, to save again
    _not_saved: Sequence[str] = ()  # attributes that `fit` set without a final underscore
    _settings: Mapping[str, Any] = {}  # `_binding_settings` as they were at the fit

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _CLASSES.add(cls, *_class_keys(cls.kind, cls.__module__, cls.__name__), replace=True)

    @property
    def name(self) -> str:
        """Its name in messages."""
        return type(self).__name__

    @property
    def is_fitted(self) -> bool:
        """Whether it is ready for use."""
        return bool(self.get_learned())

    @property
    def samples_model(self) -> bool:
        """Whether it reads samples, so that the model's noise must stay as it was too."""
        return False

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        """The fingerprint of the model as it is now. A subclass that has a model overrides this.

        Args:
            quick: Read only some of the weights, which is cheap enough for every call.

        Returns:
            None if there is no model, or if it shows no weights.
        """
        return None

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def get_learned(self) -> dict[str, Any]:
        """What `fit` has learned: the public attributes that end in an underscore, by name."""
        return {k: v for k, v in vars(self).items() if k.endswith("_") and not k.startswith("_")}

    @contextmanager
    def fitting(self, x: Any = None) -> Iterator[None]:
        """Surround a subclass's fit. If the block fails, the object is as it was before.

        It sets `seed_` and `columns_` at the start, and takes the model's fingerprint at the end.

        Args:
            x: The inputs of the fit, from which the names of the columns are taken.

        Yields:
            Nothing.
        """
        before = dict(vars(self))
        try:
            self.conventions, self.columns_, self._settings = CURRENT, columns_of(x), {}
            if hasattr(self, "seed"):
                self.seed_ = secrets.randbits(63) if self.seed is None else int(self.seed)
            yield
            self._fitted_for, self._loaded_for = self.model_fingerprint(quick=True), None
            self._settings = self._binding_settings()
            assigned = (k for k, v in vars(self).items() if k not in before or before[k] is not v)
            known = {"conventions", *self.get_params(deep=False)}
            self._not_saved = [k for k in assigned if k.strip("_") == k and k not in known]
        except BaseException:
            self.__dict__ = before
            raise

    def match_columns(self, x: _Inputs) -> _Inputs:
        """Put the columns of any DataFrame in the order that `fit` saw.

        Args:
            x: Any input.

        Returns:
            The input with its columns reordered. Arrays stay as they are.
        """
        return match_columns(x, self.columns_)

    def check_fitted(self) -> None:
        """Check that `fit` has been called.

        Raises:
            NotFittedError: If it has not.
        """
        if not self.is_fitted:
            raise NotFittedError(f"{self.name} is not fitted. Call {self.fit_call} first.")

    def model_change(self, now: Fingerprint | None = None) -> str | None:
        """What has changed in the model since `fit`, if anything has.

        Args:
            now: The model's quick fingerprint, if the caller has taken it already.

        Returns:
            Words such as "weights have changed", or None.
        """
        if self._fitted_for is None:
            return None
        now = now or self.model_fingerprint(quick=True)
        return self._fitted_for.change_to(now, self.samples_model) if now else None

    def check_ready(self, now: Fingerprint | None = None) -> None:
        """Check that it is fitted, and that its model and its settings are as they were then.

        Args:
            now: The model's quick fingerprint, if the caller has taken it already.

        Raises:
            ValueError: If any of this is not so.
        """
        self.check_fitted()
        if change := self.model_change(now):
            raise ValueError(
                f"The model's {change} since {self.name} was fitted, so what it learned no longer "
                f"holds. Call {self.fit_call} again."
            )
        for name, then in self._settings.items():
            if differs(value := getattr(self, name), then):
                raise ValueError(
                    f"{self.name} was fitted with {name}={then!r}, and promises nothing for "
                    f"{name}={value!r}. Call {self.fit_call} again, or set it back."
                )

    def get_state(self) -> State:
        """What `save` writes, as a dict. A fitted object stores its fitted parts this way.

        Raises:
            ValueError: If it is not ready, or has learned something that a file would lose.
        """
        self.check_ready()
        if names := self._not_saved:
            raise ValueError(
                f"Fitting {self.name} set {', '.join(names)}, which its file would lose. End the "
                f"name of what is learned in an underscore ({names[0]}_), or start it with one if "
                "it need not be saved."
            )
        fingerprint = self._loaded_for
        if fingerprint is None and (fingerprint := self.model_fingerprint()):
            fingerprint = dataclasses.replace(fingerprint, version_1=None)
        return {
            "class": type(self).__name__,
            "module": type(self).__module__,
            "parameters": self._parameters_to_save(),
            "learned": self._learned_to_save(),
            "conventions": dataclasses.asdict(self.conventions),
            "fingerprint": fingerprint and dataclasses.asdict(fingerprint),
        }

    @classmethod
    def from_state(cls, state: State, model: Any = None, **given: Any) -> Self:
        """Rebuild an object of this kind from the result of its `get_state`.

        Args:
            state: That result.
            model: The model that it was fitted on.
            **given: Those of its parameters that a file cannot hold, since they are code.

        Returns:
            The fitted object.

        Raises:
            ValueError: If the model is not the one that it was fitted on.
        """
        fitted: Any = _stored_class(cls.kind, state)._from_parameters(
            dict(state["parameters"]), model, **given
        )
        fitted.conventions = Conventions(**state["conventions"])
        if state["fingerprint"] is not None:
            fitted._loaded_for = then = Fingerprint(**state["fingerprint"])
            now = fitted.model_fingerprint()
            if change := now and then.change_to(now, fitted.samples_model):
                raise ValueError(
                    f"This {cls.kind} belongs to another model, with other weights or settings: "
                    f"the model's {change} since the fit. Pass the model that it was fitted on, "
                    "or fit again."
                )
        fitted._restore(dict(state["learned"]))
        fitted._fitted_for = fitted.model_fingerprint(quick=True)
        fitted._settings = fitted._binding_settings()
        return fitted

    def save(self, path: PathLike) -> None:
        """Write it to an HDF5 file, which holds a fingerprint of the model but not the model.

        Args:
            path: A local file. It is replaced only once the new one is complete.

        Raises:
            ValueError: If it is not fitted, or the model has changed since.
        """
        save_state(path, self.kind, FORMAT_VERSION, self.get_state())

    @classmethod
    def load(cls, path: PathLike, model: Any = None, **given: Any) -> Self:
        """Open a saved object of this kind.

        A file holds no code, so a class of your own must be defined or imported first.

        Args:
            path: The file that `save` wrote.
            model: The model that it was fitted on, if it had one.
            **given: Those of its parameters that a file cannot hold, since they are code.

        Returns:
            The fitted object.

        Raises:
            ValueError: If the file is damaged or of another kind, or the model is another one.
        """
        version, state = load_state(path, cls.kind, FORMAT_VERSION)
        if version == 1:
            state = FROM_VERSION_1[cls.kind](state)
            state["conventions"] = dataclasses.asdict(VERSION_1)
        return cls.from_state(state, model, **given)

    def _binding_settings(self) -> dict[str, Any]:
        """The parameters that need a new fit if the user assigns other values to them."""
        return {}

    def _parameters_to_save(self) -> dict[str, Any]:
        """The parameters in a form that a file can hold, and that `_from_parameters` reads."""
        return {k: v for k, v in self.get_params(deep=False).items() if k != "model"}

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        return cls(**parameters | given | ({} if model is None else {"model": model}))

    def _learned_to_save(self) -> dict[str, Any]:
        """What was learned, in a form that a file can hold, and that `_restore` reads."""
        return self.get_learned()

    def _restore(self, learned: dict[str, Any]) -> None:
        vars(self).update(learned)


def from_state_of_kind(kind: str, state: State, model: Any = None) -> Any:
    """`from_state`, for a state that is kept beside the `kind` of its class."""
    return _stored_class(kind, state).from_state(state, model)


def _class_keys(kind: str, module: str, name: str) -> list[str]:
    """The names under which a class is registered, in the order in which to look for it.

    Ours are found without their module, so that they can move within the library.
    """
    if module.partition(".")[0] == _LIBRARY:
        return [f"{kind} {_LIBRARY}.{name}"]
    return [f"{kind} {module}.{name}", f"{kind} {name}"]


def _stored_class(kind: str, state: State) -> type[Fitted]:
    name, module = state["class"], state["module"]
    keys = _class_keys(kind, module, name) if module else [f"{kind} {_LIBRARY}.{name}"]
    for key in keys if module else [*keys, f"{kind} {name}"]:
        if found := _CLASSES.get(key):
            return found
    raise ValueError(
        f"This file holds a {kind} of the class {name}, from {module or 'a module of yours'}, "
        "which is not defined here. Import or define that class first."
    )
