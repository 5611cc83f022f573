"""Load a member's `.keras` file as a model, and save a model as such a file."""

import gc
import hashlib
import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras

from uncertainty_suite import engine
from uncertainty_suite.contexts import process
from uncertainty_suite.core.fingerprint import digest, of_weights
from uncertainty_suite.engine import attributes, internals
from uncertainty_suite.models.ensemble import store
from uncertainty_suite.models.ensemble.store import Member
from uncertainty_suite.models.portability import portable_optimizers

_TRUSTED = ("keras", "uncertainty_suite")
_LAMBDA = "<lambda>"
_GARBAGE_BYTES = 2**25
_MODEL_OVERHEAD_BYTES = 2**21  # its layers and traced graphs
_ABOUT_COMPILE = re.compile("compile|optimizer")

_loadable: set[tuple[str, bool]] = set()  # designs that have loaded before, and need no trial
_dropped_bytes = 0  # an estimate of the models that wait for the garbage collector


@dataclass(frozen=True)
class Design:
    """A member's architecture and compile settings: all that its file holds but the variables.

    Members of one design can share one compiled model, into which their variables are swapped.

    Attributes:
        digest: Equal for members that differ in their variables alone.
        custom: The names of the classes and functions in it that are the user's own.
    """

    digest: str
    custom: tuple[str, ...]

    @classmethod
    def read(cls, archive: zipfile.ZipFile, optimizer: bool = True) -> "Design":
        shared: dict[int, int] = {}
        custom = set()

        def visit(entry: dict[str, Any]) -> dict[str, Any]:
            # Keras identifies shared objects by their addresses, which differ in each process.
            # Layers share their dtype policy only until they are first loaded, so that is ignored.
            address = entry.pop("shared_object_id", None)
            if address and entry.get("class_name") != "DTypePolicy":
                entry["shared_object_id"] = shared.setdefault(address, len(shared))
            if "class_name" in entry and (name := _custom_name(entry)):
                custom.add(name)
            return entry

        config = json.loads(archive.read(store.CONFIG), object_hook=visit)
        if not optimizer:
            (config.get("compile_config") or {}).pop("optimizer", None)
        assets = [(e.filename, e.CRC) for e in archive.infolist() if "/" in e.filename]
        text = json.dumps([config, sorted(assets)])
        return cls(hashlib.sha256(text.encode()).hexdigest(), tuple(sorted(custom)))

    def key(self, safe_mode: bool) -> tuple[Any, ...]:
        """A value that is equal if loading would build the same model.

        It holds the user's classes themselves, since a notebook may define one anew.
        """
        return self.digest, safe_mode, *map(keras.saving.get_registered_object, self.custom)

    def why_unloadable(self, safe_mode: bool) -> str | None:
        """What Keras lacks to build such a model, and the remedy; None if it lacks nothing."""
        if safe_mode and _LAMBDA in self.custom:
            return (
                "It holds a Python lambda, which Keras's safe mode refuses to load. Use a named "
                "function or a layer of your own, or, if you trust these files, open the ensemble "
                "with safe_mode=False."
            )
        names = (name for name in self.custom if name != _LAMBDA)
        if unknown := [name for name in names if not keras.saving.get_registered_object(name)]:
            return (
                f"Keras does not know {', '.join(map(repr, unknown))}. Decorate each with "
                "@keras.saving.register_keras_serializable() and import it, or open the ensemble "
                "with custom_objects={name: object}."
            )
        return None


def _custom_name(entry: dict[str, Any]) -> str | None:
    """The name in one entry of a configuration, if that is a class or function of the user's."""
    if entry["class_name"] == "__lambda__":
        return _LAMBDA
    if entry["class_name"] == "function":
        name = str(entry["config"])
        builtin = any(hasattr(m, name) for m in (keras.activations, keras.losses, keras.metrics))
        return None if builtin or str(entry.get("module")).startswith("keras.") else name
    module = entry.get("module")
    if module is None and entry.get("registered_name") is None:
        return None  # a tuple, a tensor or the like
    return None if str(module).split(".")[0] in _TRUSTED else entry.get("registered_name")


def load(member: Member, safe_mode: bool, optimizer: bool = True) -> keras.Model:
    """Build the member's model, compiled as it was; without its `optimizer` if it only predicts."""
    with member.unchanged():
        if member.content is None:
            return _load(member.path, safe_mode, optimizer)
        with _scratch_file("member.keras") as path:
            path.write_bytes(member.content)
            return _load(path, safe_mode, optimizer)


def load_for_prediction(member: Member, safe_mode: bool) -> keras.Model:
    """Build the member's model without its optimizer. It must have weights."""
    model = load(member, safe_mode, optimizer=False)
    if not model.built:
        raise ValueError(
            f"Member {member.id} has no weights yet. Train it, or start it with a keras.Input."
        )
    return model


def _load(path: Path, safe_mode: bool, optimizer: bool) -> keras.Model:
    _count_garbage(path)
    optimizers = portable_optimizers(path)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = keras.saving.load_model(path, optimizers, safe_mode=safe_mode)
    except (TypeError, ValueError) as error:
        with zipfile.ZipFile(path) as file:
            if fault := Design.read(file).why_unloadable(safe_mode):
                raise ValueError(fault) from error
        raise
    if unrestored := [each for each in engine.all_layers(model) if _overrides_compile(each)]:
        with zipfile.ZipFile(path) as file:
            _restore_compile(model, unrestored, file, optimizers, safe_mode, optimizer)
        caught = [each for each in caught if not _ABOUT_COMPILE.search(str(each.message))]
    for each in caught:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    if not optimizer:
        for each in (model, *unrestored):
            each.optimizer = None  # its variables need neither memory nor loading
    return model


def _restore_compile(
    root: keras.Model,
    models: list[keras.Model],
    file: zipfile.ZipFile,
    custom_objects: dict[str, Any],
    safe_mode: bool,
    optimizer: bool,
) -> None:
    """Compile the models that override `compile`, which Keras leaves with their defaults.

    The file holds what the override passed on to Keras's own `compile`, so that is called again.
    """
    configs = {}

    def note(entry: dict[str, Any]) -> dict[str, Any]:
        if "compile_config" in entry:
            configs[entry["config"].get("name")] = entry["compile_config"]
        return entry

    configs[root.name] = json.loads(file.read(store.CONFIG), object_hook=note).get("compile_config")
    for model in models:
        if config := configs.get(model.name):
            arguments = keras.saving.deserialize_keras_object(config, custom_objects, safe_mode)
            keras.Model.compile(model, **arguments)
            if optimizer and model.built and model.optimizer is not None:
                model.optimizer.build(model.trainable_variables)
        if not config or (optimizer and why_compile_is_lost(model)):
            model.compiled = False  # so that nothing trains it with the defaults
    if optimizer and any(model.compiled for model in models):
        _load_variables(root, file)


def _overrides_compile(layer: keras.Layer) -> bool:
    """Whether it is a model that overrides `compile` but not `compile_from_config`."""
    return (
        isinstance(layer, keras.Model)
        and type(layer).compile is not keras.Model.compile
        and type(layer).compile_from_config is keras.Model.compile_from_config
    )


def why_compile_is_lost(model: keras.Model) -> str | None:
    """The reason that a file cannot hold all that the model was compiled with, if there is one."""
    if _overrides_compile(model) and (names := attributes.assigned_by(type(model), "compile")):
        return (
            f"{type(model).__name__}.compile sets {', '.join(sorted(names))}, which Keras does not "
            "save, so the member is loaded uncompiled. Give the class get_compile_config and "
            "compile_from_config, or compile and fit it in a function for `modify`."
        )
    return None


def try_loading(
    path: Path, model: keras.Model, safe_mode: bool
) -> tuple[dict[str, Any], str | None]:
    """Load a model's new file on trial.

    Returns:
        The user's classes and functions that the file needs, as found in `model`; and the error,
        if it does not load even with those.
    """
    with zipfile.ZipFile(path) as file:
        design = Design.read(file)
    held = attributes.custom_objects(model) if design.custom else {}
    needed = {name: held[name] for name in design.custom if name in held and name != _LAMBDA}
    if (design.digest, safe_mode) not in _loadable:
        try:
            with keras.saving.custom_object_scope(needed):
                _load(path, safe_mode, optimizer=True)
        except Exception as error:
            return needed, str(error)[:600]
        if not design.custom:
            _loadable.add((design.digest, safe_mode))
    return needed, None


def have_equal_weights(members: Sequence[Member]) -> bool:
    """Whether all hold the same weights. It builds no model."""
    if len({member.fingerprint for member in members}) == 1:
        return True
    if all(member.labelled for member in members):
        return False
    first = _stored_weights(members[0])
    return all(_stored_weights(member) == first for member in members[1:])


def _stored_weights(member: Member) -> list[str]:
    """A digest of each weight, without the layers' names and the state of training."""
    digests = []

    def visit(name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset) and not name.startswith(("optimizer/", "metrics/")):
            digests.append(digest(entry[...]))

    with member.archive() as file, h5py.File(io.BytesIO(file.read(store.WEIGHTS))) as weights:
        weights.visititems(visit)
    return digests


def swap_variables(model: keras.Model, archive: zipfile.ZipFile) -> bool:
    """Give a model of the same design this archive's variables; say whether all were replaced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping")
        try:
            _load_variables(model, archive)
        except (ValueError, UserWarning):
            return False
    return True


def _load_variables(model: keras.Model, archive: zipfile.ZipFile) -> None:
    # Given the archive itself, Keras would skip the checksum and seek slowly through the zip.
    with _scratch_file(store.WEIGHTS) as path:
        archive.extract(store.WEIGHTS, path.parent)
        model.load_weights(path)


def settle_optimizer(model: keras.Model) -> None:
    """Before saving, bring the model's optimizer into the form in which it will be loaded."""
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # Keras added it because of the global dtype policy, and would lose it under another.
        arguments = internals.compile_arguments(model)
        if arguments and arguments["optimizer"] is not optimizer:
            keras.Model.compile(model, **arguments | {"optimizer": optimizer})
    if model.built and isinstance(optimizer, keras.Optimizer) and not optimizer.built:
        optimizer.build(model.trainable_variables)


@contextmanager
def saved(model: keras.Model, revision: int) -> Iterator[Path]:
    """Yield a scratch file that holds the model as a member."""
    with _scratch_file("member.keras") as path:
        model.save(path)
        # A model that is not built gets its own weights when it is first trained.
        fingerprint = of_weights(model.weights) if model.built else store.UNBUILT
        store.label(path, revision, fingerprint)
        _count_garbage(path)
        yield path


def reserve_names(model: keras.Model) -> None:
    """Keep new layers from getting the automatic names that a loaded model already has."""
    taken: dict[str, int] = {}
    for layer in (model, *model.layers):
        if parts := re.fullmatch(r"(.+?)(?:_(\d{1,4}))?", layer.name):
            taken[parts[1]] = max(taken.get(parts[1], 0), int(parts[2] or 0))
    for prefix, number in taken.items():
        while keras.backend.get_uid(prefix) <= number:
            pass


def collect_garbage() -> None:
    """Free the models that are no longer used, once they take enough memory.

    Keras's models refer to themselves, so only a full collection frees them, and that is too slow
    to run after each small member.
    """
    global _dropped_bytes
    if _dropped_bytes > _GARBAGE_BYTES:
        _dropped_bytes = 0
        gc.collect()


def _count_garbage(path: Path) -> None:
    global _dropped_bytes
    _dropped_bytes += path.stat().st_size + _MODEL_OVERHEAD_BYTES


@contextmanager
def _scratch_file(name: str) -> Iterator[Path]:
    """Yield a path in a temporary folder.

    Windows cannot delete a file that a failed load has left open. That error is ignored, since it
    would hide why the load failed.
    """
    with tempfile.TemporaryDirectory(
        prefix="uncertainty-suite-", dir=process.scratch, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder, name)
