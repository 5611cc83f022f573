"""Every form of the same rows gives the same samples."""

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import sparse

import uncertainty_suite as us
from uncertainty_suite.core import progress
from uncertainty_suite.data import Source

X = np.random.default_rng(0).normal(size=(23, 6)).astype("float32")
Y = np.arange(23)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, i):
        return X[5 * i : 5 * i + 5], Y[5 * i : 5 * i + 5]


def tf_data(*arrays):
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(*arrays)


def torch_loader(_):
    data = pytest.importorskip("torch.utils.data")
    return data.DataLoader(list(zip(X, Y, strict=True)), batch_size=4)


def hdf5(folder):
    return h5py.File(folder / "x.h5", "w").create_dataset("x", data=X)


def memory_map(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


def one_buffer(_):
    buffer = np.empty((1, 6), "float32")
    for row in X:
        buffer[:] = row
        yield (buffer,)


FORMS = {
    "float64": lambda _: X.astype(float),
    "lists": lambda _: X.tolist(),
    "in a list": lambda _: [X],
    "tensor": lambda _: keras.ops.convert_to_tensor(X),
    "DataFrame": lambda _: pd.DataFrame(X, index=Y[::-1]).astype({0: object, 1: "Float32"}),
    "sparse": lambda _: sparse.coo_matrix(X),
    "HDF5": hdf5,
    "memory map": memory_map,
    "PyDataset": lambda _: Batches(),
    "PyDataset with workers": lambda _: Batches(workers=2, max_queue_size=2),
    "generator": lambda _: ((X[i : i + 7], Y[i : i + 7], None) for i in range(0, 23, 7)),
    "generator of rows": lambda _: iter(X),
    "generator with one buffer": one_buffer,
    "tf.data": lambda _: tf_data((X, Y)).batch(6),
    "one label a batch": lambda _: tf_data(X).batch(6).map(lambda x: (x, 0)),
    "unbatched tf.data": lambda _: tf_data((X, Y)),
    "PyTorch loader": torch_loader,
}


@pytest.fixture(scope="module")
def model():
    stack = [keras.Input((6,), name="x"), layers.Dropout(0.3), layers.Dense(3, "softmax")]
    return us.models.StochasticSequential(stack)


@pytest.mark.core
@pytest.mark.parametrize("form", FORMS)
def test_forms(model, form, tmp_path):
    found = model.predict_samples(FORMS[form](tmp_path), 4, batch_size=8, seed=0)
    np.testing.assert_allclose(found, model.predict_samples(X, 4, 8, seed=0), atol=1e-6)


@pytest.mark.core
def test_several_inputs():
    b, a = keras.Input((6,), name="b"), keras.Input((1,), name="a", dtype="int32")
    model = us.models.StochasticFunctional(
        [b, a], layers.Dropout(1e-7)(b) + keras.ops.cast(a, "float32")
    )
    named = {"a": Y, "b": X, "unused": np.full(23, np.nan)}
    for x in ([X, Y], named, tf_data(named), iter([((X, Y), None)])):
        np.testing.assert_allclose(model.predict_samples(x, 2)[:, 1], X + Y[:, None], atol=1e-5)
    with pytest.raises(ValueError, match=r"inputs \['b', 'a'\], got the keys \['b'\]. Add \['a'\]"):
        model.predict_samples({"b": X})
    with pytest.raises(ValueError, match=r"same number of rows, got \[23, 5\]"):
        model.predict_samples([X, Y[:5]])


def test_steps(model):
    endless = tf_data(X).batch(5).repeat()
    assert len(model.predict_samples(endless, 4, steps=2)) == 10
    assert len(model.predict_samples(tf_data(X).repeat(), 4, batch_size=8, steps=5)) == 40
    assert len(model.predict_samples(X, 4, batch_size=8, steps=2)) == 16
    with pytest.raises(ValueError, match="never ends"):
        model.predict_samples(endless)


@pytest.mark.parametrize(
    ("declared", "element", "rows"),
    [
        ((28, 28, 1), (28, 28, 1), 1),
        ((28, 28, 1), (28, 28), 1),
        ((28, 28, 1), (28, 28, 28), 28),
        ((None, 1), (7, 1), 1),
        ((None,), (7,), 1),
        ((1,), (7,), 7),
        ((7,), (7, 7), 7),
    ],
)
def test_rows_are_told_from_batches(declared, element, rows):
    (batch,) = Source(iter([np.zeros(element)]), shapes=[declared]).batches(99)
    assert len(batch) == rows


@pytest.mark.parametrize("seed", range(10))
def test_any_stream_is_cut_into_equal_batches(seed):
    rng = np.random.default_rng(seed)
    cuts, size = np.sort(rng.integers(0, 24, 6)), int(rng.integers(1, 12))
    stream = zip(np.split(X, cuts), np.split(Y, cuts), strict=True)
    xs, ys = zip(*Source(stream).labelled(size), strict=True)
    assert all(len(x) == size for x in xs[:-1])
    np.testing.assert_array_equal(np.concatenate(xs), X)
    np.testing.assert_array_equal(np.concatenate(ys), Y)


def test_arrays_on_disk_are_read_once_and_in_chunks(model):
    reads = []

    class OnDisk:
        shape = X.shape

        def __getitem__(self, rows):
            reads.append(len(X[rows]))
            return X[rows]

    model.predict_quantified(OnDisk(), ["vr", "pcs", "mi"], 4, batch_size=8)
    assert reads == [1, 8, 8, 7]


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (X[0], {}, r"pass x\[None\]"),
        (X[:, :4], {}, r"rows of shape \(6,\).*got rows of shape \(4,\)"),
        ("x.npy", {}, "Load the file first"),
        (pd.DataFrame([["a"] * 6]), {}, "got text such as 'a'"),
        (X, {"num_samples": 1}, "at least 2 samples"),
        (X, {"num_samples": 2.5}, "num_samples must be an integer"),
        (X, {"batch_size": 0}, "batch_size must be at least 1"),
        (X, {"num_samples": 4, "sample_size": 8}, "Pass one of them"),
        (X, {"num_sample": 4}, "num_sample"),
    ],
)
def test_bad_input_is_explained(model, x, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict_quantified(x, "var_ratio", **arguments)


def test_only_long_calls_show_a_bar(model, capsys, monkeypatch):
    def shown(quiet_seconds, **arguments):
        monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
        model.predict_samples(X, 4, batch_size=8, **arguments)
        return "23/23" in capsys.readouterr().err

    assert shown(0) and shown(1e6, verbose=1)
    assert not shown(1e6) and not shown(0, verbose=0)
