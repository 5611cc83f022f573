"""Between a member's file and a Keras model."""

import gc
import hashlib
import io
import json
import re
import tempfile
import types
import warnings
import zipfile
from collections import deque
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
from uncertainty_suite.engine import internals
from uncertainty_suite.models.ensemble import store
from uncertainty_suite.models.ensemble.store import Member

_TRUSTED = ("keras", "uncertainty_suite")


@dataclass(frozen=True)
class Design:
    """All that a member's file holds besides its variables.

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
            address = entry.pop("shared_object_id", None)
            if address and entry.get("class_name") != "DTypePolicy":  # shared until first loaded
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
        """Equal where loading would build the same model; a class defined anew is another."""
        return self.digest, safe_mode, *map(keras.saving.get_registered_object, self.custom)


def _custom_name(entry: dict[str, Any]) -> str | None:
    if entry["class_name"] == "__lambda__":
        return "<lambda>"
    if entry["class_name"] == "function":
        name = str(entry["config"])
        builtin = any(hasattr(m, name) for m in (keras.activations, keras.losses, keras.metrics))
        return None if builtin or str(entry.get("module")).startswith("keras.") else name
    module = entry.get("module")
    if module is None and entry.get("registered_name") is None:
        return None  # a tuple, a tensor or the like
    return None if str(module).split(".")[0] in _TRUSTED else entry.get("registered_name")


def load(member: Member, safe_mode: bool) -> keras.Model:
    """Build the member's model."""
    with member.unchanged():
        if member.content is None:
            return _load(member.path, safe_mode)
        with _scratch_file("member.keras") as path:
            path.write_bytes(member.content)
            return _load(path, safe_mode)


def _load(path: Path, safe_mode: bool) -> keras.Model:
    try:
        return keras.saving.load_model(path, safe_mode=safe_mode)
    except (TypeError, ValueError) as error:
        if missing := re.search(r"Could not locate (\w+ '.*?')", str(error)):
            raise TypeError(
                f"Keras does not know the {missing[1]}. Decorate it with "
                "@keras.saving.register_keras_serializable() and import it, or open the ensemble "
                "with custom_objects={name: object}."
            ) from error
        if "safe_mode" in str(error):
            raise ValueError(
                "It holds a Python lambda, which Keras's safe mode refuses to load. Use a named "
                "function or a layer of your own, or, if you trust these files, open the ensemble "
                "with safe_mode=False."
            ) from error
        raise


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
    # Given the archive itself, Keras would skip the checksum and seek slowly through the zip.
    with _scratch_file(store.WEIGHTS) as path, warnings.catch_warnings():
        archive.extract(store.WEIGHTS, path.parent)
        warnings.filterwarnings("error", "Skipping")
        try:
            model.load_weights(path)
        except (ValueError, UserWarning):
            return False
    return True


@contextmanager
def saved(model: keras.Model, revision: int) -> Iterator[Path]:
    """Yield a scratch file that holds the model as a member."""
    optimizer = getattr(model, "optimizer", None)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # Keras added it because of the global dtype policy, and would lose it under another.
        arguments = internals.compile_arguments(model)
        if arguments and arguments["optimizer"] is not optimizer:
            model.compile(**arguments | {"optimizer": optimizer})
    if model.built and isinstance(optimizer, keras.Optimizer) and not optimizer.built:
        optimizer.build(model.trainable_variables)  # as loading will, which expects its variables
    with _scratch_file("member.keras") as path:
        model.save(path)
        # A model that is not built gets its own weights when it is first trained.
        fingerprint = of_weights(model.weights) if model.built else store.UNBUILT
        store.label(path, revision, fingerprint)
        yield path


def why_unloadable(path: Path, safe_mode: bool) -> str | None:
    """The reason that the file cannot be loaded, if there is one."""
    try:
        _load(path, safe_mode)
    except Exception as error:
        return str(error)[:600]
    return None


def constants(model: keras.Model) -> str:
    """A fingerprint of the loaded state that compiling the model may freeze.

    A layer that loads itself in its own way may compute with copies of what it has loaded, as
    `Normalization` does. Swapping variables under compiled code would not reach those.
    """
    frozen: list[Any] = []
    for layer in engine.all_layers(model):
        if not internals.loads_only_variables(layer):
            entries: dict[str, Any] = {}
            layer.save_own_variables(entries)
            frozen += entries.values()
    return " ".join(map(digest, frozen))


def find_custom_objects(model: keras.Model, names: tuple[str, ...]) -> dict[str, Any]:
    """The classes and functions of these names, wherever the model holds them."""
    wanted = {name for name in names if name != "<lambda>"}
    found: dict[str, Any] = {}
    queue, seen = deque([model]), {id(model)}
    while queue and len(found) < len(wanted):
        value = queue.popleft()
        is_code = isinstance(value, type | types.FunctionType)
        code = value if is_code else type(value)
        if (name := keras.saving.get_registered_name(code)) in wanted:
            found.setdefault(name, code)
        if not is_code and not isinstance(value, types.ModuleType | types.FrameType):
            fresh = [each for each in gc.get_referents(value) if id(each) not in seen]
            seen.update(map(id, fresh))
            queue.extend(fresh)
    return found


def reserve_names(model: keras.Model) -> None:
    """Keep new layers from getting the automatic names that a loaded model already has."""
    taken: dict[str, int] = {}
    for layer in (model, *model.layers):
        if parts := re.fullmatch(r"(.+?)(?:_(\d{1,4}))?", layer.name):
            taken[parts[1]] = max(taken.get(parts[1], 0), int(parts[2] or 0))
    for prefix, number in taken.items():
        while keras.backend.get_uid(prefix) <= number:
            pass


@contextmanager
def _scratch_file(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="uncertainty-suite-", dir=process.scratch) as folder:
        yield Path(folder, name)
