"""Folders of images, with the pixels and labels of Keras's `image_dataset_from_directory`."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from uncertainty_suite.core.checks import check_fits_in_memory
from uncertainty_suite.data.images import ImageShape
from uncertainty_suite.data.notes import note

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}

Listing = tuple[list[Path], list[int] | None]
"""The files of a split, and their labels if they have any."""


class Pixels(dict[str, np.ndarray]):
    """Splits whose images are floats from 0 to 255, since they were resized, and not yet scaled."""


def read_listed(splits: Mapping[str, Listing], shape: ImageShape | None) -> Pixels:
    """The arrays `x_SPLIT` and `y_SPLIT`, in `shape` or else that of the first image."""
    arrays = Pixels()
    for split, (files, labels) in splits.items():
        arrays[f"x_{split}"] = images = read_images(files, shape)
        shape = images.shape[1:]
        if labels is not None:
            arrays[f"y_{split}"] = np.array(labels)
    return arrays


def list_classes(roots: Mapping[str, Path]) -> dict[str, Listing]:
    """The images of each split's folder, labelled by their class folders if there are any.

    Every class folder counts, even an empty one, and a class has one number in all splits.
    """
    classes: list[str] = []
    listings: dict[str, Listing] = {}
    for split, root in roots.items():
        folders = sorted(x.name for x in root.iterdir() if x.is_dir() and x.name[0] != ".")
        classes += [name for name in folders if name not in classes]
        by_class = {name: image_files(root / name) for name in folders}
        files = [file for own in by_class.values() for file in own]
        if not files:
            listings[split] = required_images(root), None
            continue
        if stray := [x.name for x in root.iterdir() if _is_image(x.name) and x.is_file()]:
            note(f"Skipped the images in {root} that are in no class folder: {sorted(stray)[:5]}.")
        numbers = {name: number for number, name in enumerate(classes)}
        listings[split] = files, [numbers[name] for name, own in by_class.items() for _ in own]
    return listings


def required_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, also behind the links in it. There must be some."""
    links = sorted(x for x in folder.iterdir() if x.is_symlink() and x.is_dir())
    if not (files := [file for each in (folder, *links) for file in image_files(each)]):
        raise ValueError(f"Expected images or IDX files in {folder}, but found none.")
    return files


def image_files(folder: Path) -> list[Path]:
    """The images in and below `folder`, in Keras's order, without hidden ones."""
    files = []
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        files += [Path(root, name) for name in sorted(names) if _is_image(name)]
    return files


def read_images(files: list[Path], shape: ImageShape | None = None) -> np.ndarray:
    """Pixels as Keras reads them: not turned by EXIF, and resized with no antialiasing."""
    if shape is None:
        first = _open(files[0])
        shape = (first.height, first.width, 1 if Image.getmodebase(first.mode) == "L" else 3)
    height, width, channels = shape
    if channels not in _MODES:
        raise ValueError(f"Image files have 1, 3 or 4 channels, but the model takes {channels}.")
    size = 4 * len(files) * height * width * channels
    check_fits_in_memory(size, f"Reading {len(files):,} images like {files[0]}")
    images = np.empty((len(files), *shape), "float32")
    for index, file in enumerate(files):
        images[index] = _resized(_resized(_decode(file, channels), 0, height), 1, width)
    return images


def _is_image(name: str) -> bool:
    return name[0] != "." and Path(name).suffix.lower() in _SUFFIXES


def _open(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            image.load()
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {file} ({error}). Remove or replace it."
        ) from error
    if image.mode.startswith(("I", "F")):  # converting these would clip them to white
        raise ValueError(
            f"Expected 8-bit pixels, but {file} has the mode {image.mode}. Scale the images as "
            "the model expects, and save them as floats in an .npz file."
        )
    return image


def _decode(file: Path, channels: int) -> np.ndarray:
    """Pillow's JPEG decoder and its greys are a few levels off TensorFlow's, which Keras uses."""
    image = _open(file)
    differs = image.format == "JPEG" or (image.format == "PNG" and channels == 1 != len(image.mode))
    if (
        differs
        and channels != 4
        and image.mode != "CMYK"
        and importlib.util.find_spec("tensorflow")
    ):
        import tensorflow as tf

        return tf.io.decode_image(file.read_bytes(), channels).numpy()
    return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))


def _resized(image: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Linear interpolation between the two pixels nearest to each new centre."""
    if (old := image.shape[axis]) == length:
        return image
    centres = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)
    low, high = (image.take(f(centres).astype(int), axis) for f in (np.floor, np.ceil))
    share = (centres % 1).reshape(-1, *[1] * (2 - axis))
    return low * (1 - share) + high * share
