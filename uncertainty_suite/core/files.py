"""Writes that happen in full or not at all, and the HDF5 file that holds what was fitted.

That file's root has the attributes `format`, `version`, `state` and, from version 2 on, `checksum`.
`state` is JSON in which `{"$array": "3"}` stands for the data set `/3`, `{"$text": [...]}` for an
array of strings, `{"$tuple": [...]}` for a tuple, and `{"$items": [[key, value], ...]}` for a dict
whose keys are not all strings.
"""

import functools
import hashlib
import io
import json
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.core.checks import check_fits_in_memory

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"
"""Starts the name of a file that is being written, or whose writer was killed."""

_FORMAT_PREFIX = "uncertainty_suite."
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")  # `Path` leaves one slash; C: is a drive
_READER_SECONDS = 30.0
_inputs = ContextVar[tuple[Path, ...]]("inputs", default=())


def is_url(path: PathLike) -> bool:
    """Whether a path starts with a scheme, as `gs://bucket/file` does."""
    return _URL.match(os.fspath(path)) is not None


def local_path(path: PathLike) -> Path:
    """`Path(path)`, which would take a URL for a local folder such as `gs:`. That is refused."""
    if is_url(path):
        raise ValueError(
            f"Expected a local path, got the URL {os.fspath(path)!r}. Use a local path or a "
            "mounted disk, and copy the files to or from there."
        )
    return Path(path)


def once_unused(change: Callable[[], Any]) -> None:
    """Replace or delete a file. Windows refuses that while it is open, so wait for its readers."""
    deadline = time.monotonic() + (_READER_SECONDS if sys.platform == "win32" else 0)
    while True:
        try:
            change()
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


@contextmanager
def protecting(inputs: Iterable[Path]) -> Iterator[None]:
    """Refuse, inside the block, to overwrite these files or any in these folders."""
    token = _inputs.set(tuple(inputs))
    try:
        yield
    finally:
        _inputs.reset(token)


def check_writable(path: PathLike) -> None:
    """Refuse a URL, a read-only file, and an input that is under `protecting`."""
    target = local_path(path).resolve()
    if not target.exists():
        return
    for each in _inputs.get():
        if any(each.samefile(place) for place in (target, *target.parents)):
            raise ValueError(f"That would overwrite the data in {path}. Choose another name.")
    # Replacing a file needs only the folder's permission, and root has every permission.
    if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is read-only. Choose another name, or make it writable.")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(6)}-{target.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        once_unused(lambda: partial.replace(target))
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_into_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files replace their namesakes in `path`.

    Whatever else is in `path` stays.
    """
    check_writable(path)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path) as partial:
        yield Path(partial)
        for new in sorted(Path(partial).rglob("*")):  # a folder comes before its files
            target = Path(path, new.relative_to(partial))
            if new.is_dir():
                target.mkdir(exist_ok=True)
            else:
                once_unused(functools.partial(new.replace, target))


class Stored(NamedTuple):
    """What a file holds."""

    version: int
    state: dict[str, Any]


def save_state(path: PathLike, kind: str, version: int, state: dict[str, Any]) -> None:
    """Save nested dicts, lists and tuples of arrays, numbers and strings."""
    import h5py

    content = io.BytesIO()  # HDF5 crashes the process some time after a write has failed
    with h5py.File(content, "w") as file:

        def encode(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if value is None or isinstance(value, int | float | str):
                return value
            if isinstance(value, list | tuple):
                items = [*map(encode, value)]
                return items if isinstance(value, list) else {"$tuple": items}
            if isinstance(value, dict):
                if all(isinstance(key, str) and key[:1] != "$" for key in value):
                    return {key: encode(each) for key, each in value.items()}
                return {"$items": [encode([*item]) for item in value.items()]}
            if not isinstance(value, np.ndarray):
                raise TypeError(
                    f"A {kind} can store arrays, numbers, strings, lists and dicts, "
                    f"but this one holds a {type(value).__name__}. Keep its arrays instead."
                )
            if value.dtype.kind in "OUT":
                return {"$text": value.tolist()}
            name = str(len(file))
            file.create_dataset(name, data=value, fletcher32=value.ndim > 0 and value.size > 0)
            return {"$array": name}

        file.attrs["format"] = _FORMAT_PREFIX + kind
        file.attrs["version"] = version
        file.attrs["state"] = json.dumps(encode(state), default=encode)
        file.attrs["checksum"] = _checksum(file)
    with atomic_write(path) as partial:
        partial.write_bytes(content.getbuffer())


def load_state(path: PathLike, kind: str, version: int) -> Stored:
    """Read what `save_state` wrote, refusing other kinds of file and versions above `version`."""
    import h5py

    if not Path(path).is_file():
        raise FileNotFoundError(f"Expected a saved {kind} at {path}, but there is no such file.")
    try:
        with h5py.File(path, "r") as file:
            if (found := _kind_of(file)) != kind:
                found = found or "HDF5 file of another program"
                raise ValueError(f"Expected a saved {kind} in {path}, but found: {found}.")
            if file.attrs["version"] > version:
                raise ValueError(
                    f"{path} has format version {file.attrs['version']}, but this release reads "
                    f"up to {version}. Upgrade uncertainty-suite."
                )
            for name in file:
                check_fits_in_memory(file[name].nbytes, f"An array in {path}")
            if "checksum" in file.attrs and file.attrs["checksum"] != _checksum(file):
                raise OSError("its checksum is wrong")
            decoders: dict[str, Callable[[Any], Any]] = {
                "$array": lambda name: file[name][...],
                "$text": lambda text: np.array(text, dtype=object),
                "$tuple": tuple,
                "$items": dict,
            }

            def decode(entry: dict[str, Any]) -> Any:
                key = next(iter(entry), "")
                return decoders[key](entry[key]) if key in decoders else entry

            state = json.loads(file.attrs["state"], object_hook=decode)
            return Stored(int(file.attrs["version"]), state)
    except (OSError, KeyError, RuntimeError, TypeError, UnicodeError) as error:
        raise ValueError(
            f"{path} is not a saved {kind}, or it is damaged ({error}). Save the {kind} again."
        ) from error


def stored_kind(path: PathLike) -> str | None:
    """The kind that `save_state` was given; None for a folder or any other file."""
    import h5py

    if not Path(path).is_file() or not h5py.is_hdf5(path):
        return None
    try:
        with h5py.File(path, "r") as file:
            return _kind_of(file)
    except OSError as error:
        raise ValueError(f"{path} is damaged ({error}). Copy or save it again.") from error


def _checksum(file: Any) -> str:
    texts = (str(file.attrs[name]) for name in ("format", "version", "state"))
    found = hashlib.sha256(" ".join(texts).encode())
    for name in sorted(file):
        array = np.ascontiguousarray(file[name][...])
        found.update(f"{name} {array.dtype.str} {array.shape}".encode())
        found.update(array.ravel().view(np.uint8).data)
    return found.hexdigest()


def _kind_of(file: Any) -> str | None:
    found = str(file.attrs.get("format", ""))
    return found.removeprefix(_FORMAT_PREFIX) if found.startswith(_FORMAT_PREFIX) else None
