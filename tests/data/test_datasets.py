import gzip
import struct
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from PIL import Image

from uncertainty_suite.data.datasets import Dataset, Split
from uncertainty_suite.data.files import read_splits, store
from uncertainty_suite.data.images import PixelRange
from uncertainty_suite.data.loading import HELD_OUT, ArrayDataset, load_dataset


def images(count, shape=(8, 10), seed=0):
    x = np.random.default_rng(seed).integers(0, 256, (count, *shape), "uint8")
    return x, (np.arange(count) % 4).astype("uint8")


ARRAYS = dict(
    zip(["x_train", "y_train", "x_test", "y_test"], images(12) + images(40, seed=1), strict=True)
)


def assert_same(found, expected=ARRAYS):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(found[key], array)


def write_idx(folder, compress):
    folder.mkdir(parents=True)
    for key, array in ARRAYS.items():
        kind = "images" if key[0] == "x" else "labels"
        name = f"{'train' if 'train' in key else 't10k'}-{kind}-idx{array.ndim}-ubyte"
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        content += array.tobytes()
        path = folder / (name + ".gz" * compress)
        path.write_bytes(gzip.compress(content) if compress else content)


@pytest.fixture
def downloads(monkeypatch):
    """Stands in for keras.datasets, and lists what was asked of it."""
    asked = []

    def dataset(name):
        def load_data():
            asked.append(name)
            if name == "cifar100":
                raise Exception("URL fetch failure")
            return images(12), images(40, seed=1)

        return SimpleNamespace(load_data=load_data)

    sets = {name: dataset(name) for name in ("mnist", "fashion_mnist", "cifar10", "cifar100")}
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(datasets=SimpleNamespace(**sets)))
    return asked


def test_archives_in_either_spelling(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    with h5py.File(tmp_path / "a.H5", "w") as file:
        for key, array in ARRAYS.items():
            file[f"{key[2:]}_{key[0].upper()}"] = array
    assert_same(read_splits(tmp_path / "a.npz"))
    assert_same(read_splits(tmp_path / "a.H5"))


@pytest.mark.parametrize(("folder", "compress"), [("Fashion-MNIST", 1), ("FashionMNIST/raw", 0)])
def test_idx_files_by_path_and_by_name(tmp_path, folder, compress, downloads):
    write_idx(tmp_path / folder, compress)
    assert_same(read_splits(tmp_path / folder))
    assert_same(read_splits("fashion_mnist", tmp_path))
    assert downloads == []


def test_parts_in_the_data_folder_are_joined_and_not_mixed_up(tmp_path, downloads):
    for part, rows in ((1, slice(5)), (2, slice(5, None))):
        halves = {key: ARRAYS[key][rows] for key in ("x_train", "y_train")}
        np.savez(tmp_path / f"cifar10_train_{part}.npz", **halves)
    np.savez(tmp_path / "cifar10_test.npz", x_test=ARRAYS["x_test"], y_test=ARRAYS["y_test"])
    np.savez(tmp_path / "cifar100_test.npz", x_test=images(6, (16, 16, 3))[0])
    assert_same(read_splits("CIFAR-10", tmp_path))
    data = load_dataset("cifar10", tmp_path)
    assert data.get_all_subset_names() == ["UnseenObject/Cifar100"]
    assert data.get_OOD_test("UnseenObject/Cifar100").x.shape == (3, 8, 10)
    assert downloads == []


def test_a_name_that_is_not_stored_comes_from_keras(tmp_path, downloads):
    assert_same(read_splits("Fashion-MNIST", tmp_path))
    store("MNIST", tmp_path)
    assert_same(read_splits("mnist", tmp_path))
    assert downloads == ["fashion_mnist", "mnist"]
    with pytest.raises(OSError, match=r"Put cifar100\.npz into the data folder"):
        read_splits("cifar100")


def test_image_folders_number_classes_as_in_training(tmp_path):
    x = images(4, (8, 10, 3))[0]
    for image, name in zip(x, ["Train/b/0", "Train/a/1", "test/b/2", "test/b/.3"], strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"{name}.PNG")
    expected = {"x_train": x[[1, 0]], "y_train": [0, 1], "x_test": x[[2]], "y_test": [1]}
    assert_same(read_splits(tmp_path), expected)
    assert read_splits(tmp_path / "Train", image_shape=(4, 4, 1))["x_test"].shape == (2, 4, 4, 1)


def test_damaged_and_wrong_files_are_named(tmp_path):
    write_idx(tmp_path / "idx", compress=False)
    cut = tmp_path / "idx/t10k-images-idx3-ubyte"
    cut.write_bytes(cut.read_bytes()[:-9])
    (tmp_path / "text.npz").write_text("no arrays")
    np.savez(tmp_path / "keys.npz", images=[1], a=[1], b=[2])
    np.savez(tmp_path / "pickle.npz", x_train=np.array([{}]))
    np.savez(tmp_path / "train.npz", x_train=ARRAYS["x_train"])
    for name, message in {
        "idx": "t10k-images-idx3-ubyte is not a whole IDX file",
        "text.npz": "Cannot read plain arrays",
        "pickle.npz": "Cannot read plain arrays",
        "keys.npz": r"found \['images'",
        "train.npz": "data that the model has not seen",
        "missing.npz": "Found no data set",
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load_dataset(tmp_path / name)


@pytest.mark.parametrize("seed", range(5))
def test_dividing_keeps_each_row_once_and_each_class_in_proportion(seed):
    rng = np.random.default_rng(seed)
    labels, share = rng.geometric(0.3, 300), rng.uniform(0.1, 0.9)
    drawn, rest = Split(np.arange(300), labels).divide(share, seed)
    assert sorted([*drawn.x, *rest.x]) == list(range(300))
    np.testing.assert_array_equal(drawn.y, labels[drawn.x])
    counts = np.bincount(labels)
    assert abs(np.bincount(drawn.y, minlength=len(counts)) - share * counts).max() <= 1


def test_validation_comes_from_the_test_data_by_seed():
    def rows(seed):
        data = ArrayDataset(np.zeros((5, 1)), np.arange(1.0, 41)[:, None], seed=seed)
        return set(data.get_ID_val().x.ravel()), set(data.get_ID_test().x.ravel())

    validation, test = rows(0)
    assert (len(validation), validation | test) == (20, set(range(1, 41)))
    assert rows(0)[0] == validation != rows(1)[0]


def test_a_given_validation_set_is_kept():
    data = load_dataset(ARRAYS | {"x_val": ARRAYS["x_train"][:5]}, pixel_range=(0, 255))
    np.testing.assert_allclose(data.get_ID_val().x, ARRAYS["x_train"][:5], rtol=1e-6)
    assert len(data.get_ID_test()) == 40


def test_the_pairs_of_keras_datasets():
    data = load_dataset((images(12), images(40)), pixel_range=(-1, 1))
    np.testing.assert_allclose(data.get_ID_train().x, images(12)[0] / 127.5 - 1, atol=1e-6)


def test_nothing_given_is_silently_dropped():
    with pytest.raises(ValueError, match="named 'Noise/Gaussian' already"):
        load_dataset(ARRAYS, ood={"Noise/Gaussian": ARRAYS["x_test"]})
    with pytest.raises(TypeError, match="no further options, got pixel_range"):
        load_dataset(load_dataset(ARRAYS), pixel_range=(0, 255))


def test_all_classes_follow_the_pixel_range():
    foreign = {"white": np.full((4, 20, 20, 3), 255, "uint8")}
    unit, signed = (load_dataset(ARRAYS, ood=foreign, pixel_range=(b, 1)) for b in (0, -1))
    assert len(unit.ood_names()) == 8
    for name in unit.ood_names():
        expected = 2 * unit.get_OOD_test(name).x - 1
        np.testing.assert_allclose(signed.get_OOD_test(name).x, expected, atol=1e-5)
    inverted = signed.get_OOD_val("Perturbation/Invert").x
    np.testing.assert_allclose(inverted, -signed.get_ID_val().x, atol=1e-6)


def test_floats_pass_unchanged_and_must_agree_with_the_range():
    x = ARRAYS["x_test"].astype("float32")
    np.testing.assert_array_equal(ArrayDataset(x, x, x[::-1]).get_ID_test().x, x)
    with pytest.raises(ValueError, match="floats from 0 to 255, but the pixel range is 0 to 1"):
        ArrayDataset(x, x, pixel_range=(0, 1))
    with pytest.raises(ValueError, match="other holds floats"):
        ArrayDataset(x / 255, x / 255, ood={"other": x}).get_OOD_val("other")
    with pytest.raises(ValueError, match="one scale in all splits"):
        ArrayDataset(x / 255, ARRAYS["x_test"])


def test_tables_get_noise_shift_and_held_out_classes():
    x = np.random.default_rng(0).normal(size=(6000, 2)) * [1, 100]
    y = np.arange(6000) % 3
    data = ArrayDataset((x, y), (x, np.eye(3)[y]), held_out=[1])
    assert data.ood_names() == ["Noise/Gaussian", "Perturbation/Shift", HELD_OUT]
    normal = data.get_ID_test()
    assert set(normal.y) == set(data.get_ID_train().y) == {0, 2}
    noise = data.get_OOD_test("Noise/Gaussian").x - normal.x
    np.testing.assert_allclose(noise.std(axis=0), [1, 100], rtol=0.08)
    shift = data.get_OOD_test("Perturbation/Shift").x - normal.x
    np.testing.assert_allclose(shift, np.broadcast_to([2, 200], shift.shape), rtol=0.08)
    unseen = [*data.get_OOD_val(HELD_OUT).x[:, 0], *data.get_OOD_test(HELD_OUT).x[:, 0]]
    assert sorted(unseen) == sorted(x[y == 1, 0])


def test_a_users_class_needs_two_methods_and_may_yield_batches():
    class Mine(Dataset):
        validation_split = 0.25

        def get_ID_train(self):
            raise AssertionError("not needed here")

        def get_ID_test(self):
            x, y = images(40)
            return ((x[i : i + 7] / 255, y[i : i + 7]) for i in range(0, 40, 7))

    data = Mine()
    validation, test = data.get_ID_val(), data.held_back("test")
    assert (len(validation), len(test)) == (10, 30)
    np.testing.assert_allclose(data.get_OOD_test("perturbation/invert").x, 1 - test.x, atol=1e-6)
    with pytest.raises(ValueError, match="Did you mean 'Noise/Gaussian'"):
        data.get_OOD_val("Noise/Gauss")


def test_a_stream_of_single_labelled_images():
    x, y = images(40)
    split = Split.read(zip(x, y, strict=True))
    assert_same({"x": split.x, "y": split.y}, {"x": x, "y": y})


def test_validation_data_that_is_the_test_data_is_divided():
    twice = load_dataset(ARRAYS | {"x_val": ARRAYS["x_test"].copy(), "y_val": ARRAYS["y_test"]})
    for usecase in ("val", "test"):
        expected = load_dataset(ARRAYS).held_back(usecase).x
        np.testing.assert_array_equal(twice.held_back(usecase).x, expected)


@pytest.mark.parametrize("kind", ["uint8", "int64"])
def test_flat_pixels_do_not_reach_the_model_unscaled(kind):
    flat = {key: ARRAYS[key].reshape(-1, 80).astype(kind) for key in ("x_train", "x_test")}
    with pytest.raises(ValueError, match="--image-shape"):
        load_dataset(flat)
    with pytest.raises(ValueError, match="--image-shape"):
        load_dataset({key: x // 16 for key, x in flat.items()}, pixel_range=(0, 1))
    assert load_dataset(flat, image_shape=(8, 10)).get_ID_test().x.max() == 1
    assert load_dataset(flat, tabular=True).get_ID_test().x.max() == 255


def test_foreign_floats_up_to_one_are_not_taken_for_black_images():
    data = load_dataset(ARRAYS, pixel_range=(0, 255), ood={"unit": ARRAYS["x_test"] / 255})
    with pytest.raises(ValueError, match="unit holds floats from 0 to 1"):
        data.get_OOD_val("unit")


def test_a_users_class_may_keep_its_own_images_and_pixels():
    class Mine(Dataset):
        images = pixels = ARRAYS["x_test"] / 255

        def get_ID_train(self):
            return self.images[:20]

        def get_ID_test(self):
            return self.images[20:]

    inverted = Mine().get_OOD_test("Perturbation/Invert").x
    np.testing.assert_allclose(inverted, 1 - Mine().held_back("test").x, atol=1e-6)


@pytest.mark.parametrize("gap", [0.0, np.nan, np.inf, -np.inf])
def test_the_measured_range_is_that_of_each_channels_finite_pixels(gap):
    x = np.random.default_rng(0).normal(size=(20, 5, 6, 3)).astype("float32") * [1, 2, 3]
    black, white = x[1:].min(axis=(0, 1, 2)), x[1:].max(axis=(0, 1, 2))
    x[0] = gap
    scale = PixelRange.measure(x)
    np.testing.assert_allclose(scale, [black, white], rtol=1e-6)
    np.testing.assert_allclose(scale.to_unit(x[1:]), (x[1:] - black) / (white - black), atol=1e-6)
    np.testing.assert_allclose(scale.from_unit(scale.to_unit(x[1:])), x[1:], atol=1e-5)


@pytest.mark.parametrize("name", ["Noise/Gaussian", "Noise/SaltAndPepper"])
def test_noise_does_not_depend_on_how_many_images_are_made_at_a_time(name, monkeypatch):
    pair = images(40, (9, 9))
    whole = ArrayDataset(pair, pair).get_OOD_test(name).x
    monkeypatch.setattr("uncertainty_suite.data.datasets._CHUNK_ELEMENTS", 3 * 81)
    np.testing.assert_array_equal(ArrayDataset(pair, pair).get_OOD_test(name).x, whole)
