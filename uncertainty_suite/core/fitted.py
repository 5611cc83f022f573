"""The base of all that is fitted for a model: monitors, calibrators and drift detectors."""

import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from uncertainty_suite.core import streams
from uncertainty_suite.core.conventions import CURRENT, VERSION_1, Conventions
from uncertainty_suite.core.files import PathLike, load_state, save_state
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.parameters import HasParameters
from uncertainty_suite.core.registry import Registry

FORMAT_VERSION = 2

State = dict[str, Any]
"""`class`, `module`, `parameters`, `learned`, `conventions` and `fingerprint`."""

Columns = list[Any] | dict[Any, list[Any]] | None
"""The names in a DataFrame; or in each of several, by its key or position among the inputs."""

_LIBRARY = "uncertainty_suite"
_CLASSES = Registry[type["Fitted"]]("class")


class NotFittedError(ValueError, RuntimeError):
    """Something was used or saved before its `fit`."""


class Fitted(HasParameters):
    """Has parameters, learns from data, is saved without its model, and notices another model.

    Parameters are the constructor's arguments, kept in attributes of the same names. What is
    learned goes in attributes whose names end in an underscore. Both are saved, so they are arrays,
    numbers, strings, and lists, tuples and dicts of them.

    A subclass learns inside `with self.fitting(x):`. Before it uses what it has learned, it calls
    `check_ready()`, and passes its inputs through `match_columns`.

    Attributes:
        kind: What files and messages call this family of classes.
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
    _fitted_for: Fingerprint | None = None  # the quick fingerprint, which each call compares
    _loaded_for: Fingerprint | None = None  # that of its file, which it keeps until the next fit
    _not_saved: Sequence[str] = ()  # what `fit` assigned under names that no file holds

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _CLASSES.add(cls, *_class_keys(cls.kind, cls.__module__, cls.__name__), replace=True)

    @property
    def name(self) -> str:
        """What messages call it."""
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
        """That of the model as it is now; None if there is no model, or it shows no weights."""
        return None

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def get_learned(self) -> dict[str, Any]:
        """The public attributes that end in an underscore."""
        return {k: v for k, v in vars(self).items() if k.endswith("_") and not k.startswith("_")}

    @contextmanager
    def fitting(self, x: Any = None) -> Iterator[None]:
        """Surround a fit on `x`. It notes the seed, the columns and, at the end, the model.

        If the block fails, everything is as it was before.
        """
        before = dict(vars(self))
        try:
            self.conventions, self.columns_ = CURRENT, columns_of(x)
            if hasattr(self, "seed"):
                self.seed_ = secrets.randbits(63) if self.seed is None else int(self.seed)
            yield
            self._fitted_for, self._loaded_for = self.model_fingerprint(quick=True), None
            assigned = (k for k, v in vars(self).items() if k not in before or before[k] is not v)
            known = {"conventions", *self.get_params(deep=False)}
            self._not_saved = [k for k in assigned if k.strip("_") == k and k not in known]
        except BaseException:
            self.__dict__ = before
            raise

    def match_columns(self, x: Any) -> Any:
        """`x` with the columns of its DataFrames in the order that `fit` saw."""
        return match_columns(x, self.columns_)

    def check_fitted(self) -> None:
        """Raise a `NotFittedError` before `fit`."""
        if not self.is_fitted:
            raise NotFittedError(f"{self.name} is not fitted. Call {self.fit_call} first.")

    def model_change(self, now: Fingerprint | None = None) -> str | None:
        """What has changed in the model since `fit`, if anything has.

        Args:
            now: The model's quick fingerprint, if it is at hand.
        """
        if self._fitted_for is None:
            return None
        now = now or self.model_fingerprint(quick=True)
        return self._fitted_for.change_to(now, self.samples_model) if now else None

    def check_ready(self, now: Fingerprint | None = None) -> None:
        """Raise an error before `fit`, and once the model has changed. See `model_change`."""
        self.check_fitted()
        if change := self.model_change(now):
            raise ValueError(
                f"The model's {change} since {self.name} was fitted, so what it learned no longer "
                f"holds. Call {self.fit_call} again."
            )

    def get_state(self) -> State:
        """All that `from_state` needs besides the model. One fitted object can hold another's."""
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
        """The object that gave `state`, which is of this kind, for the model that it was fitted on.

        Args:
            given: Those of its parameters that a file cannot hold, since they are code.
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
        return fitted

    def save(self, path: PathLike) -> None:
        """Write it to an HDF5 file, with a fingerprint of the model but not the model."""
        save_state(path, self.kind, FORMAT_VERSION, self.get_state())

    @classmethod
    def load(cls, path: PathLike, model: Any = None, **given: Any) -> Self:
        """Open a saved object of this kind. The arguments are those of `from_state`.

        A file holds no code, so a class of your own must be defined or imported first.
        """
        version, state = load_state(path, cls.kind, FORMAT_VERSION)
        if version == 1:
            state = _FROM_VERSION_1[cls.kind](state)
            state["conventions"] = dataclasses.asdict(VERSION_1)
        return cls.from_state(state, model, **given)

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


def columns_of(x: Any) -> Columns:
    """The names of the columns of a DataFrame, or of those in a list, tuple or dict of inputs."""
    if _is_table(x):
        return [*map(_storable, x.columns.tolist())]
    return {key: [*map(_storable, part.columns.tolist())] for key, part in _tables(x)} or None


def match_columns(x: Any, columns: Columns, what: str = "the inputs") -> Any:
    """`x` with the columns in this order, whatever their case. Arrays stay as they are."""
    if columns and isinstance(x, Iterator) and not streams.is_tf_data(x):
        return (_match_batch(batch, columns, what) for batch in x)
    if isinstance(columns, dict):
        tables = {key: match_columns(part, columns.get(key), what) for key, part in _tables(x)}
        if tables and isinstance(x, Mapping):
            return {**x, **tables}
        return type(x)(tables.get(i, part) for i, part in enumerate(x)) if tables else x
    if columns is None or not _is_table(x) or (found := columns_of(x)) == columns:
        return x
    known, spelled = set(columns), {_folded(name): name for name in columns}
    names = [name if name in known else spelled.get(_folded(name), name) for name in found or ()]
    position = {name: index for index, name in enumerate(names)}
    missing = [name for name in columns if name not in position]
    unknown = [name for name in names if name not in known]
    if missing or unknown or not len(columns) == len(position) == len(names):
        raise ValueError(
            f"Expected the {len(columns)} columns of the fit in {what}, each once, got "
            f"{len(names)}. Missing: {missing[:10]}. Unknown: {unknown[:10]}. Pass the same ones."
        )
    return x.iloc[:, [position[name] for name in columns]].set_axis(columns, axis=1)


def _match_batch(batch: Any, columns: Columns, what: str) -> Any:
    if isinstance(batch, tuple | list) and batch:  # x, and perhaps labels and weights
        return (match_columns(batch[0], columns, what), *batch[1:])
    return match_columns(batch, columns, what)


def _is_table(x: Any) -> bool:
    return hasattr(x, "iloc") and hasattr(x, "columns")


def _tables(x: Any) -> list[tuple[Any, Any]]:
    """The DataFrames among several inputs, each with its key or position."""
    if isinstance(x, Mapping):
        return [(key, part) for key, part in x.items() if _is_table(part)]
    if isinstance(x, list | tuple) and x and hasattr(x[0], "shape"):
        return [(index, part) for index, part in enumerate(x) if _is_table(part)]
    return []


def _storable(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_storable, name))
    return name if isinstance(name, str | int | float) else str(name)


def _folded(name: Any) -> str:
    return str(name).strip().casefold()


def _class_keys(kind: str, module: str, name: str) -> list[str]:
    """Our classes may move within the library. A user's is sought in its module, then anywhere."""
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


def _monitor_from_version_1(old: dict[str, Any]) -> State:
    return old | {"fingerprint": {"version_1": old["model"]}}


def _calibrator_from_version_1(old: dict[str, Any]) -> State:
    weights, parameters = old["learned"].pop("fingerprint_"), old["parameters"]
    if "quantifier" in old:
        parameters["quantifier"] = {"name": parameters["quantifier"], "repr": old["quantifier"]}
    old["learned"]["seed_"] = parameters["seed"]
    return old | {"module": None, "fingerprint": weights and {"weights": weights}}


def _detector_from_version_1(old: dict[str, Any]) -> State:
    def names(listed: list[Any] | None) -> Any:  # JSON made lists of a MultiIndex's tuples
        return listed and [tuple(name) if isinstance(name, list) else name for name in listed]

    description, model_hash = old["extractor"] or (None, None)
    encoder = old["encoder"] and {"class": "UntrainedEncoder", "arguments": old["encoder"]}
    numbers, labels, feature_names = old["features"]
    parameters = old["settings"] | {
        "categorical": names(old["settings"]["categorical"]),
        "feature_extractor": {"description": description} | (encoder or {}),
        "reducer": old["reducer"],
    }
    learned = {
        "seed_": old["seed"],
        "columns_": names(old["layout"]["columns"]),
        "row_shape": old["layout"]["shape"],
        "features": [numbers, labels, names(feature_names)],
        "state": old["state"],
    }
    fingerprint = {"version_1": model_hash} if model_hash else None
    own = {"parameters": parameters, "learned": learned, "fingerprint": fingerprint}
    return {"class": old["class"], "module": _LIBRARY} | own


_FROM_VERSION_1: dict[str, Callable[[dict[str, Any]], State]] = {
    "monitor": _monitor_from_version_1,
    "calibrator": _calibrator_from_version_1,
    "drift detector": _detector_from_version_1,
}
