"""`fit` for one member: its own order of rows and its own callbacks, on code compiled once."""

import copy
import math
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from uncertainty_suite.core import trees
from uncertainty_suite.core.files import is_url
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import epochs, global_state
from uncertainty_suite.models.ensemble import archive, tasks
from uncertainty_suite.models.ensemble.compiled import CompiledMember, Purpose
from uncertainty_suite.models.ensemble.snapshots import Snapshots
from uncertainty_suite.models.ensemble.tasks import Outcome, Work

_REUSE_BYTES = 2**26  # larger members train for so long that compiling does not count
_DATA = ("x", "y", "sample_weight", "validation_data")
_KERAS_DEFAULTS = {
    **dict.fromkeys((*_DATA, "batch_size", "callbacks", "class_weight", "steps_per_epoch")),
    **dict.fromkeys(("validation_steps", "validation_batch_size")),
    **{"epochs": 1, "initial_epoch": 0, "validation_freq": 1},
    **{"validation_split": 0.0, "shuffle": True},
}
# The attribute in which each kind of callback keeps the path that it writes to.
_FILES = {keras.callbacks.ModelCheckpoint: "filepath", keras.callbacks.CSVLogger: "filename"}
_FOLDERS = {
    keras.callbacks.TensorBoard: "log_dir",
    keras.callbacks.BackupAndRestore: "backup_dir",
    Snapshots: "folder",
}
_COPY_BYTES = 2**28  # larger arrays are shuffled batch by batch, not in a copy


@dataclass(frozen=True)
class Fit:
    """Calls `model.fit(**arguments)`."""

    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Fit":
        """Pick and check Keras's arguments among those that were `given` to the ensemble's `fit`.

        Those at Keras's default are left out, since a member's own `fit` may not take them all.
        """
        arguments = {
            name: given[name]
            for name, default in _KERAS_DEFAULTS.items()
            if name == "epochs" or type(given[name]) is not type(default) or given[name] != default
        }
        for name, steps in (("x", "steps_per_epoch"), ("validation_data", "validation_steps")):
            if isinstance(arguments.get(name), Iterator) and not arguments.get(steps):
                raise TypeError(
                    f"{name} is a generator, which the first member would use up. Pass a function "
                    f"that makes one for each member: {name}=lambda member: my_generator()."
                )
        if not _is_factory(callbacks := arguments.get("callbacks")):
            arguments["callbacks"] = [*map(_without_model, _listed(callbacks))]
        return cls(arguments)

    @property
    def epochs(self) -> int:
        """How many epochs each member trains for, at most."""
        return max(1, self.arguments["epochs"] - self.arguments.get("initial_epoch", 0))

    @property
    def is_self_contained(self) -> bool:
        """Whether the arguments hold only arrays and Keras's own callbacks.

        No code of the user's can then notice that a worker runs a copy of them.
        """
        data = (self.arguments.get(name) for name in _DATA)
        callbacks = self.arguments["callbacks"]
        return (
            _arrays_in(*data) is not None
            and not _is_factory(callbacks)
            and all(map(_is_stock, callbacks))
            and not any(isinstance(c, keras.callbacks.LearningRateScheduler) for c in callbacks)
        )

    def __call__(self, work: Work) -> Outcome:
        reseed = global_state.seeding(work.seed)
        reseed()
        arguments = _for_member(self.arguments, work.id)
        callbacks = arguments["callbacks"]
        generator = np.random.default_rng(work.seed)
        compiled = CompiledMember.take(work.stored, work.safe_mode, Purpose.TRAIN)
        compiled = compiled or CompiledMember(work.stored, work.safe_mode, Purpose.TRAIN)
        model, was_built = compiled.model, compiled.model.built
        if not model.compiled:
            raise ValueError(
                archive.why_compile_is_lost(model)
                or "It is not compiled. Call model.compile(...) in the create function."
            )
        reseed()  # loading draws random numbers, but a model from the cache was not loaded
        has_unsaved_state = _seed_layers(model, generator)
        arguments["callbacks"] = [*callbacks, _EpochCounter(work)]
        if (history := epochs.fit(model, arguments, generator)) is None:
            arguments |= _in_own_order(arguments, generator, type(model).fit is keras.Model.fit)
            history = model.fit(**arguments, verbose=0)
        # Code of the user's may keep state outside variables, which the next member must not get.
        stock = not compiled.design.custom and all(map(_is_stock, callbacks))
        # PyTorch has no compiled code to keep. Keras also gives only a new model a trial pass
        # there, which draws random numbers, so a reused model would train to other weights.
        pays = work.stored.size < _REUSE_BYTES and keras.config.backend() != "torch"
        if pays and stock and was_built and not has_unsaved_state:
            compiled.put_back()
        return tasks.keep(work, model, tasks.detached(history), check=False)


class _EpochCounter(Callback):
    """Moves the ensemble's progress bar after each epoch."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras 3.14 draws from NumPy for the trial batch of a new model, and not for a reused one.
        # Seeding here makes both train alike.
        np.random.seed(self._work.seed)  # noqa: NPY002

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._work.advance(1)


def _is_factory(value: Any) -> bool:
    """Whether an argument is a function of the member's id, and not data or a callback."""
    return callable(value) and not hasattr(value, "__getitem__") and not isinstance(value, Callback)


def _listed(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    return keras.tree.flatten(callbacks or [])


def _is_stock(callback: Callback) -> bool:
    """Whether the callback is one of Keras's own, and so runs no code of the user's."""
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return type(callback).__module__.startswith("keras.") and not is_lambda


def _without_model(callback: Callback) -> Callback:
    """A copy that has let go of any model from an earlier `fit`, so that it can be sent."""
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
            given = getattr(callback, attribute)
            old, paths = str(given), posixpath if is_url(given) else os.path  # Path breaks a URL
            folder, file = paths.split(old) if kind in _FILES else (old, "")
            new = paths.join(folder, f"{name}-{file}" if file else name)
            for key, value in vars(callback).items():  # paths that it derived from the old one
                if isinstance(value, str) and "path" in key and value.startswith(old):
                    setattr(callback, key, paths.join(new, value.removeprefix(old).lstrip("/\\")))
            setattr(callback, attribute, Path(new) if isinstance(given, Path) else new)


def _seed_layers(model: keras.Model, generator: np.random.Generator) -> bool:
    """Seed dropout and its like. Return whether the model has other state that is not saved."""
    saved = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    unsaved = [variable for variable in model.variables if id(variable) not in saved]
    seeds = [variable for variable in unsaved if variable.name == "seed_generator_state"]
    for variable in seeds:
        variable.assign(np.array([generator.integers(2**31), 0], variable.dtype))
    return len(seeds) < len(unsaved)


def _arrays_in(*values: Any) -> list[Any] | None:
    """The arrays in these arguments, if they hold nothing else."""
    leaves = [leaf for leaf in keras.tree.flatten(values) if leaf is not None]
    return leaves if all(len(getattr(leaf, "shape", ())) for leaf in leaves) else None


def _in_own_order(
    arguments: Mapping[str, Any], generator: np.random.Generator, takes_batches: bool
) -> dict[str, Any]:
    """The arguments that give this member its own order of rows.

    Keras shuffles arrays by the epoch's number alone, so all members would see the same batches.
    Large arrays become a `PyDataset`, if the model's `fit` is known to take one: `takes_batches`.
    """
    data = {name: arguments.get(name) for name in ("x", "y", "sample_weight")}
    leaves = _arrays_in(data)
    if not leaves or arguments.get("shuffle", True) in (False, "batch"):
        return {}
    if len({leaf.shape[0] for leaf in leaves}) > 1:
        return {}  # Keras will refuse arrays of different lengths, with a good message
    rows = training = leaves[0].shape[0]
    if arguments.get("validation_data") is None:  # the last rows are held out, as in Keras
        training = math.floor(rows * (1.0 - (arguments.get("validation_split") or 0.0)))
    if all(isinstance(leaf, np.ndarray) for leaf in leaves) and (
        takes_batches and sum(leaf.nbytes for leaf in leaves) > _COPY_BYTES and training > 0
    ):
        parts = keras.utils.pack_x_y_sample_weight(**data)
        size = arguments.get("batch_size") or KERAS_BATCH_SIZE
        changes = dict.fromkeys(data) | {"shuffle": False, "validation_split": 0.0}
        if training < rows:
            changes["validation_data"] = trees.take_rows(parts, slice(training, None))
        return changes | {"x": _Batches(parts, training, size, generator)}
    order = np.r_[generator.permutation(training), training:rows]
    return keras.tree.map_structure(lambda leaf: _take(leaf, order), data)


def _take(leaf: Any, order: np.ndarray) -> Any:
    if leaf is None:
        return None
    if hasattr(leaf, "iloc"):
        return leaf.iloc[order]
    if hasattr(leaf, "tocsr"):
        return leaf.tocsr()[order]
    if keras.ops.is_tensor(leaf):
        return keras.ops.take(leaf, order, axis=0)
    return trees.to_numpy(leaf)[order]


class _Batches(keras.utils.PyDataset):
    """The first `rows` rows of arrays, in a new order for each epoch."""

    def __init__(self, parts: Any, rows: int, size: int, generator: np.random.Generator) -> None:
        super().__init__()
        self._parts, self._size, self._generator = parts, size, generator
        self._order = generator.permutation(rows)

    def __len__(self) -> int:
        return math.ceil(len(self._order) / self._size)

    def __getitem__(self, index: int) -> Any:
        return trees.take_rows(self._parts, self._order[index * self._size :][: self._size])

    def on_epoch_end(self) -> None:
        self._order = self._generator.permutation(len(self._order))
