"""Functions and their data on the way to a worker.

For a worker on this machine, large arrays are written once to a scratch file that every worker
maps. That file holds only the arrays' bytes; the pickle itself travels through a pipe.
"""

import io
import marshal
import mmap
import os
import pickle
import tempfile
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

_LARGE_BYTES = 2**18
_ALIGNMENT = 64


class Unsendable(TypeError):
    """Something cannot be pickled, so it cannot leave this process."""


@dataclass(frozen=True)
class Parcel:
    """A pickled value, and where in the file `path` its large arrays lie."""

    pickled: bytes
    path: Path | None = None
    spans: tuple[tuple[int, int], ...] = ()

    def open(self) -> Any:
        """A new copy of the value. Writing to its arrays changes no other copy."""
        if self.path is None:
            return pickle.loads(self.pickled)
        mapped = np.memmap(self.path, mode="c")
        return pickle.loads(self.pickled, buffers=[mapped[a:b] for a, b in self.spans])


def pack(value: Any) -> Parcel:
    """A parcel that needs no file."""
    return Parcel(_dumps(_Pickler, value))


@contextmanager
def packed_in(scratch: str, value: Any) -> Iterator[Parcel]:
    """A parcel whose large arrays lie in the folder `scratch` until the block ends."""
    descriptor, name = tempfile.mkstemp(dir=scratch, prefix="arrays-")
    spans = []
    try:
        with os.fdopen(descriptor, "wb") as file:

            def stays_inside(buffer: pickle.PickleBuffer) -> bool:
                raw = buffer.raw()
                if raw.nbytes >= _LARGE_BYTES:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    spans.append((file.tell(), file.tell() + raw.nbytes))
                    file.write(raw)
                return raw.nbytes < _LARGE_BYTES

            pickled = _dumps(_LocalPickler, value, buffer_callback=stays_inside)
        yield Parcel(pickled, Path(name) if spans else None, tuple(spans))
    finally:
        Path(name).unlink(missing_ok=True)


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of functions, so that a worker's traceback shows the user's lines."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class _LocalPickler(_Pickler):
    """Also keeps out of the pickle the arrays that NumPy would copy into it."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.memmap:
            whole = isinstance(obj.base, mmap.mmap) and obj.mode != "c"
            if whole and obj.filename and Path(obj.filename).exists():
                order = "C" if obj.flags.c_contiguous else "F"
                return np.memmap, (obj.filename, obj.dtype, "c", obj.offset, obj.shape, order)
            return np.asarray, (np.asarray(obj),)
        if type(obj) is np.ndarray and not obj.flags.forc:
            return np.asarray, (np.ascontiguousarray(obj),)
        return super().reducer_override(obj)


def _dumps(pickler: type[cloudpickle.Pickler], value: Any, **options: Any) -> bytes:
    pickled = io.BytesIO()
    try:
        pickler(pickled, protocol=5, **options).dump(value)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise Unsendable(
            f"The function or its data cannot be sent to another process ({error}). Make open "
            "files, generators and tf.data sets inside the function (fit takes a function of the "
            "member's id as x), or pass num_processes=0."
        ) from error
    return pickled.getvalue()
