"""`fit` for one member: its own order of rows and its own callbacks, on code compiled once."""

import copy
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import global_state
from uncertainty_suite.models.ensemble import archive, shuffling, tasks
from uncertainty_suite.models.ensemble.tasks import Outcome, Turn

_REUSE_BYTES = 2**26  # larger members train for so long that compiling does not count
_STEPS_AT_ONCE = 64
_SMALL_STEP = 2**20  # weights, and numbers in a batch times 32: Ctrl-C must wait for all the steps
_DATA = ("x", "y", "sample_weight", "validation_data")
_BATCH_HOOKS = [
    f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")
]
_FILES = {keras.callbacks.ModelCheckpoint: "filepath", keras.callbacks.CSVLogger: "filename"}
_FOLDERS = {keras.callbacks.TensorBoard: "log_dir", keras.callbacks.BackupAndRestore: "backup_dir"}

compiled: dict[tuple[Any, ...], tuple[keras.Model, str]] = {}
"""The model that was trained last, and its constants. The next member may move into it."""


@dataclass(frozen=True)
class Fit:
    """Calls `model.fit(**arguments)`."""

    arguments: Mapping[str, Any]

    @classmethod
    def checked(cls, *args: Any, **kwargs: Any) -> tuple["Fit", Any]:
        """Take the arguments of Keras's `fit`, and return `verbose` apart: it is not a member's."""
        arguments = inspect.signature(keras.Model.fit).bind(None, *args, **kwargs).arguments
        del arguments["self"]
        for name, steps in (("x", "steps_per_epoch"), ("validation_data", "validation_steps")):
            if isinstance(arguments.get(name), Iterator) and not arguments.get(steps):
                raise TypeError(
                    f"{name} is a generator, which the first member would use up. Pass a function "
                    f"that makes one for each member: {name}=lambda member: my_generator()."
                )
        if not _is_factory(callbacks := arguments.get("callbacks")):
            arguments["callbacks"] = [*map(_without_model, _listed(callbacks))]
        verbose = arguments.pop("verbose", "auto")
        return cls(arguments), verbose

    @property
    def epochs(self) -> int:
        return max(1, self.arguments.get("epochs", 1) - self.arguments.get("initial_epoch", 0))

    @property
    def is_self_contained(self) -> bool:
        """Whether it holds only arrays and Keras's own code, so that a copy does all the same."""
        data = (self.arguments.get(name) for name in _DATA)
        callbacks = self.arguments["callbacks"]
        return (
            shuffling.arrays_in(*data) is not None
            and not _is_factory(callbacks)
            and all(map(_is_stock, callbacks))
            and not any(isinstance(c, keras.callbacks.LearningRateScheduler) for c in callbacks)
        )

    def __call__(self, turn: Turn) -> Outcome:
        if not self.is_self_contained:
            keras.utils.set_random_seed(turn.seed)
        arguments = _for_member(self.arguments, turn.id)
        callbacks = arguments["callbacks"]
        generator = np.random.default_rng(turn.seed)
        with turn.stored.archive() as file:
            design = archive.Design.read(file)
            key = (*design.key(turn.safe_mode), _may_join_steps(arguments))
            model, constants = compiled.pop(key, (None, None))
            compiled.clear()
            if model is not None and not (
                archive.swap_variables(model, file) and archive.constants(model) == constants
            ):
                model = None
        keeps_caches = model is not None and self.is_self_contained
        reseed = global_state.seed_tensorflow if keeps_caches else keras.utils.set_random_seed
        if model is None:
            reseed(turn.seed)
            model = tasks.load(turn)
            if key[-1] and _gains_from_joined_steps(model):
                model.steps_per_execution = _STEPS_AT_ONCE
        if not model.compiled:
            raise ValueError("It is not compiled. Call model.compile(...) in the create function.")
        was_built = model.built
        reseed(turn.seed)  # whether or not loading has drawn numbers
        others = _seed_layers(model, generator)
        arguments |= shuffling.in_own_order(arguments, generator)
        arguments["callbacks"] = [*callbacks, _Epochs(turn)]
        history = model.fit(**arguments, verbose=0)
        # Code of the user's may keep state outside variables, which the next member must not get.
        stock = not design.custom and all(map(_is_stock, callbacks))
        # PyTorch has nothing compiled to keep, and only a new model draws numbers in a trial pass.
        pays = turn.stored.size < _REUSE_BYTES and keras.config.backend() != "torch"
        if pays and stock and was_built and not others:
            compiled[key] = model, archive.constants(model)
        return tasks.keep(turn, model, tasks.detached(history), check=False)


class _Epochs(Callback):
    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self._turn = turn

    def on_train_begin(self, logs: Any = None) -> None:
        # Only a new model has had a trial batch, for which Keras 3.14 draws from NumPy.
        np.random.seed(self._turn.seed)  # noqa: NPY002

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._turn.advance(1)


def _is_factory(value: Any) -> bool:
    return callable(value) and not hasattr(value, "__getitem__") and not isinstance(value, Callback)


def _listed(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    return keras.tree.flatten(callbacks or [])


def _is_stock(callback: Callback) -> bool:
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return type(callback).__module__.startswith("keras.") and not is_lambda


def _without_model(callback: Callback) -> Callback:
    if not isinstance(callback, Callback):
        raise TypeError(f"Expected Keras callbacks, got {callback!r}.")
    callback = copy.copy(callback)
    Callback.set_model(callback, None)
    return callback


def _for_member(shared: Mapping[str, Any], id_: int) -> dict[str, Any]:
    """Call the arguments that are functions of the member's id, and copy the callbacks."""
    arguments = dict(shared)
    for name in _DATA:
        if _is_factory(shared.get(name)):
            arguments[name] = shared[name](id_)
    if _is_factory(shared.get("x")) and shared.get("y") is None and type(arguments["x"]) is tuple:
        parts = keras.utils.unpack_x_y_sample_weight(arguments["x"])
        named = zip(("x", "y", "sample_weight"), parts, strict=True)
        arguments |= {name: part for name, part in named if part is not None}
    if _is_factory(shared["callbacks"]):
        arguments["callbacks"] = _listed(shared["callbacks"](id_))
        return arguments
    try:
        arguments["callbacks"] = copy.deepcopy(shared["callbacks"])
    except TypeError as error:
        raise TypeError(
            f"Each member needs its own copy of the callbacks, but one cannot be copied ({error}). "
            "Pass a function that makes them: callbacks=lambda member: [...]."
        ) from error
    for callback in arguments["callbacks"]:
        _separate_files(callback, f"member-{id_}")
    return arguments


def _separate_files(callback: Callback, name: str) -> None:
    """Keep members from overwriting, or restoring, each other's logs and checkpoints."""
    for kind, attribute in (_FILES | _FOLDERS).items():
        if isinstance(callback, kind):
            old = str(getattr(callback, attribute))
            path = Path(old)
            new = path.with_name(f"{name}-{path.name}") if kind in _FILES else path / name
            for key, value in vars(callback).items():  # with the paths that it has derived
                if isinstance(value, str) and "path" in key and value.startswith(old):
                    setattr(callback, key, str(new / value.removeprefix(old).lstrip("/\\")))
            setattr(callback, attribute, str(new))


def _seed_layers(model: keras.Model, generator: np.random.Generator) -> bool:
    """Seed dropout and its like. Return whether the model has other state that is not saved."""
    saved = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    unsaved = [variable for variable in model.variables if id(variable) not in saved]
    seeds = [variable for variable in unsaved if variable.name == "seed_generator_state"]
    for variable in seeds:
        variable.assign(np.array([generator.integers(2**31), 0], variable.dtype))
    return len(seeds) < len(unsaved)


def _may_join_steps(arguments: Mapping[str, Any]) -> bool:
    """Whether nobody could tell if several training steps ran in one call."""
    inputs = shuffling.arrays_in(arguments.get("x"))
    if not inputs or shuffling.arrays_in(arguments.get("validation_data")) is None:
        return False
    watched = any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
        for callback in arguments["callbacks"]
        for hook in _BATCH_HOOKS
    )
    numbers = sum(math.prod(n or 1 for n in leaf.shape[1:]) for leaf in inputs)
    small = 32 * numbers * (arguments.get("batch_size") or KERAS_BATCH_SIZE) <= _SMALL_STEP
    counted = arguments.get("steps_per_epoch") or arguments.get("validation_steps")
    return small and not (watched or counted)


def _gains_from_joined_steps(model: keras.Model) -> bool:
    """TensorFlow spends half the time of a small step on the way into its graph."""
    return (
        keras.config.backend() == "tensorflow"
        and model.compiled
        and model.built
        and model.steps_per_execution == 1
        and not model.run_eagerly
        and type(model).train_step is keras.Model.train_step
        and model.count_params() <= _SMALL_STEP
    )
