"""Well-known sets in the layouts in which they are published, and torchvision leaves them."""

import codecs
import gzip
import math
import pickle
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.data.image_folders import Listing, list_classes

Arrays = dict[str, np.ndarray]

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
"""The split that each word in the name of a file, a folder or an array stands for."""

IDX_NAME = re.compile(rf"(.*-)?({'|'.join(SPLITS)})-(images|labels)[-.]idx\d-ubyte(?:\.gz)?")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_idx_set(path: Path) -> Arrays:
    """The set that an IDX file belongs to, or the one in a folder; nothing if that has none."""
    folder = path if path.is_dir() else path.parent
    sets: dict[str | None, dict[str, Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("raw/*")]):
        if (match := IDX_NAME.fullmatch(file.name.lower())) and file.is_file():
            key = f"{'x' if match[3] == 'images' else 'y'}_{SPLITS[match[2]]}"
            sets.setdefault(match[1], {})[key] = file
    if not path.is_dir() and (named := IDX_NAME.fullmatch(path.name.lower())):
        sets = {named[1]: sets[named[1]]}
    if len(sets) > 1:
        examples = ", ".join(next(iter(files.values())).name for files in sets.values())
        raise ValueError(f"{folder} holds several sets. Name a file of one, such as: {examples}.")
    return {key: _idx(file) for files in sets.values() for key, file in files.items()}


def _idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        _, kind, axes = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{axes}I", content, 4)
        values = np.frombuffer(content, _IDX_TYPES[kind], math.prod(shape), offset=4 + 4 * axes)
    except (OSError, EOFError, KeyError, ValueError, struct.error, zlib.error) as error:
        raise ValueError(f"{path} is not a whole IDX file ({error}). Fetch it again.") from error
    return values.reshape(shape).astype(values.dtype.newbyteorder("="))


class _NumbersOnly(pickle.Unpickler):
    """Builds arrays of whole numbers, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        def whole(code: Any, *_: Any) -> np.dtype:
            if (dtype := np.dtype(code, copy=True)).kind not in "iu":
                raise pickle.UnpicklingError(f"it holds values of the type {dtype}")
            return dtype

        stand_ins = {
            "_reconstruct": lambda *_: np.empty(0),
            "_frombuffer": lambda data, kind, shape, order: np.frombuffer(
                data, whole(kind)
            ).reshape(shape, order=order),
            "ndarray": None,
            "dtype": whole,
            "encode": lambda text, _: codecs.latin_1_encode(text)[0],
        }
        if module.partition(".")[0] not in ("numpy", "_codecs") or name not in stand_ins:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return stand_ins[name]


def _cifar(train: list[Path], test: Path) -> Arrays:
    def read(file: Path) -> tuple[np.ndarray, np.ndarray]:
        try:
            with file.open("rb") as opened:
                loaded = _NumbersOnly(opened, encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in loaded.items()}
            images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            return images, np.array(batch["labels" if "labels" in batch else "fine_labels"])
        except (pickle.UnpicklingError, EOFError, KeyError, ValueError, AttributeError) as error:
            raise ValueError(f"{file} is not a CIFAR batch ({error}). Fetch it again.") from error

    arrays: Arrays = {}
    for split, files in {"train": train, "test": [test]}.items():
        if files := [*filter(Path.exists, files)]:
            x, y = map(np.concatenate, zip(*map(read, files), strict=True))
            arrays |= {f"x_{split}": x, f"y_{split}": y}
    return arrays


def _svhn(test: Path) -> Arrays:
    from scipy.io import loadmat

    arrays: Arrays = {}
    for split in ("train", "test"):
        if (file := test.with_name(f"{split}_32x32.mat")).exists():
            content = loadmat(file)
            arrays[f"x_{split}"] = np.ascontiguousarray(np.moveaxis(content["X"], -1, 0))
            arrays[f"y_{split}"] = content["y"].ravel().astype(int) % 10  # it labels a 0 as 10
    return arrays


def _dtd(labels: Path) -> dict[str, Listing]:
    """The first of its ten partitions."""
    lists = {
        split: (labels / f"{split}1.txt").read_text().split() for split in ("train", "val", "test")
    }
    classes = sorted({name.partition("/")[0] for names in lists.values() for name in names})
    return {
        split: (
            [labels.parent / "images" / name for name in names],
            [classes.index(name.partition("/")[0]) for name in names],
        )
        for split, names in lists.items()
    }


def _gtsrb(folder: Path) -> dict[str, Listing]:
    import pandas as pd

    trained = [x for x in (folder / "Training", folder / "Final_Training/Images") if x.is_dir()]
    listings = list_classes({"train": trained[0]} if trained else {})
    if (truth := folder.parent / "GT-final_test.csv").exists():
        table = pd.read_csv(truth, sep=";")
        files = [folder / "Final_Test/Images" / name for name in table["Filename"]]
        listings["test"] = files, table["ClassId"].tolist()
    return listings


class Published(NamedTuple):
    """A set's layout.

    Attributes:
        landmark: A file or folder that only this set has, below the folder that it was put in.
        read: Takes the landmark's path, and gives the set's arrays or the `Listing` of each split.
    """

    landmark: str
    read: Callable[[Path], dict[str, Any]]


PUBLISHED = {
    "cifar10": Published(
        "cifar-10-batches-py", lambda x: _cifar(sorted(x.glob("data_batch_?")), x / "test_batch")
    ),
    "cifar100": Published("cifar-100-python", lambda x: _cifar([x / "train"], x / "test")),
    "svhn": Published("test_32x32.mat", _svhn),
    "dtd": Published("dtd/labels", _dtd),
    "gtsrb": Published("GTSRB/Final_Test", lambda x: _gtsrb(x.parent)),
    "imagenet": Published(
        "meta.bin", lambda x: list_classes({"train": x.parent / "train", "test": x.parent / "val"})
    ),
}
"""By name. The sets in IDX files need no entry."""


def published_at(path: Path) -> tuple[Published, Path] | None:
    """The one set that `path` holds or belongs to, and its landmark; None if there is not one."""
    places = [(each, path / each.landmark) for each in PUBLISHED.values()]
    places += [
        (each, path.parent / each.landmark)
        for each in PUBLISHED.values()
        if Path(each.landmark).parts[0] == path.name
    ]
    places += [(each, path) for each in PUBLISHED.values() if path.match(each.landmark)]
    found = {place.resolve(): (each, place) for each, place in places if place.exists()}
    return next(iter(found.values())) if len(found) == 1 else None
