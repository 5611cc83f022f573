"""Folders of images against Keras's own reader, and sets in their published layouts."""

import os
import pickle
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

from uncertainty_suite.data import load_dataset
from uncertainty_suite.data.files import read_splits
from uncertainty_suite.data.notes import FileNote

X = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), "uint8")
Y = [0, 0, 1, 1]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, **options)


def write_idx(folder, prefix, x):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        for kind, array in {"images": x, "labels": np.array(Y, "uint8")}.items():
            head = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            name = f"{prefix}{split}-{kind}-idx{array.ndim}-ubyte"
            (folder / name).write_bytes(head + array.tobytes())


@pytest.mark.parametrize("shape", [(12, 9, 3), (50, 41, 1)])
def test_pixels_and_labels_are_those_of_keras(tmp_path, shape):
    import keras

    turned = Image.Exif()
    turned[0x0112] = 6
    for split in ("train", "test"):
        save(tmp_path / f"set/{split}/a/1.jpg", X[0, :20], exif=turned)
        save(tmp_path / f"set/{split}/a/deeper/0.png", X[1])
        (tmp_path / f"set/{split}/b, empty").mkdir()
        save(tmp_path / "elsewhere/2.png", X[2, ..., 0])
        (tmp_path / f"set/{split}/c").symlink_to(tmp_path / "elsewhere")
        save(tmp_path / f"set/{split}/preview.png", X[3])
    colours = "rgb" if shape[2] == 3 else "grayscale"
    ((x, y),) = keras.utils.image_dataset_from_directory(
        tmp_path / "set/train", color_mode=colours, image_size=shape[:2], shuffle=False
    )
    with pytest.warns(FileNote, match="preview.png"):
        data = load_dataset(
            tmp_path / "set",
            read_as=shape,
            pixel_range=(-1, 1),
            ood={"Own": tmp_path / "set/train/a"},
        )
    np.testing.assert_array_equal(data.get_ID_train().y, y)
    np.testing.assert_allclose(data.get_ID_train().x, x / 127.5 - 1, atol=1e-4)
    foreign = data.get_OOD_test("Own").x
    assert abs(foreign - (x / 127.5 - 1).numpy()).max(axis=(1, 2, 3)).min() < 1e-4


def test_the_idx_set_that_was_named_is_read(tmp_path):
    for number, name in enumerate(["digits", "letters", "mnist"]):
        write_idx(tmp_path, f"emnist-{name}-", X[..., number])
    found = read_splits(tmp_path / "emnist-letters-test-images-idx3-ubyte")
    np.testing.assert_array_equal([found["x_train"], found["x_test"]], [X[..., 1]] * 2)
    with pytest.raises(ValueError, match="several sets"):
        read_splits(tmp_path)


@pytest.fixture(scope="module")
def monitizer(tmp_path_factory):
    """The folder that torchvision leaves, with the same four images in every split."""
    root = tmp_path_factory.mktemp("data")
    for name in ("MNIST", "FashionMNIST"):
        write_idx(root / name / "raw", "", X[..., 0])
    flat = X.transpose(0, 3, 1, 2).reshape(4, -1).copy()
    for folder, names, key in [
        ("cifar-10-batches-py", ["data_batch_1", "test_batch"], "labels"),
        ("cifar-100-python", ["train", "test"], b"fine_labels"),
    ]:
        (root / folder).mkdir()
        for name, protocol in zip(names, (2, 5), strict=True):
            (root / folder / name).write_bytes(pickle.dumps({"data": flat, key: Y}, protocol))
    for split in ("train", "test"):
        savemat(
            root / f"{split}_32x32.mat", {"X": np.moveaxis(X, 0, -1), "y": [[10], [10], [1], [1]]}
        )
    names = [f"{label:05}/{i}" for i, label in enumerate(Y)]
    for i, name in enumerate(names):
        for place in ("dtd/dtd/images", "train", "val"):
            save(root / place / f"{name}.png", X[i])
        save(root / f"gtsrb/GTSRB/Training/{name}.ppm", X[i])
        save(root / f"gtsrb/GTSRB/Final_Test/Images/{i}.ppm", X[i])
    (root / "dtd/dtd/labels").mkdir()
    for split in ("train", "val", "test"):
        (root / f"dtd/dtd/labels/{split}1.txt").write_text("".join(f"{x}.png\n" for x in names))
    truth = pd.DataFrame({"Filename": [f"{i}.ppm" for i in range(4)], "ClassId": Y})
    truth.to_csv(root / "gtsrb/GT-final_test.csv", sep=";")
    (root / "meta.bin").touch()
    return root


@pytest.mark.parametrize(
    "name",
    ["CIFAR10", "Cifar100", "SVHN", "DTD", "GTSRB", "ImageNet", "/gtsrb", "/cifar-100-python"],
)
def test_published_layouts_are_read_by_name_and_by_path(monitizer, name):
    found = read_splits(f"{monitizer}{name}" if name[0] == "/" else name, monitizer)
    for split in ("train", "test"):
        np.testing.assert_array_equal(found[f"x_{split}"], X)
        np.testing.assert_array_equal(found[f"y_{split}"], Y)


def test_foreign_sets_are_used_or_named_as_skipped(monitizer):
    with pytest.warns(FileNote, match=r"does not have: UnseenObject/KMNIST\.$"):
        data = load_dataset("mnist", monitizer)
    names = data.get_all_subset_names()
    assert len(names) == 4
    for name in names:
        x = data.get_OOD_test(name).x
        assert x.shape == (2, 32, 32) and 0.8 < x.max() <= 1


def test_a_pickles_code_is_not_run(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "cifar-100-python").mkdir()
    (tmp_path / "cifar-100-python/test").write_bytes(pickle.dumps({"data": Makes()}))
    with pytest.raises(ValueError, match="asks to run"):
        read_splits("cifar100", tmp_path)
    assert not (tmp_path / "made").exists()
