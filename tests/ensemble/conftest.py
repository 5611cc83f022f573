import shutil

import keras
import numpy as np
import pytest

from uncertainty_suite.models import LazyEnsemble


@pytest.fixture(scope="session")
def classifier():
    """A create function. It is a closure, so it reaches workers that cannot import the tests."""

    def create(id_, first=(), activation="softmax", loss="sparse_categorical_crossentropy"):
        layers = [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.2)]
        model = keras.Sequential(
            [keras.Input((64,)), *first, *layers, keras.layers.Dense(10, activation)]
        )
        model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
        return model, f"made {id_}"

    return create


@pytest.fixture(scope="session")
def _made_once(tmp_path_factory, classifier):
    made = LazyEnsemble(3, tmp_path_factory.mktemp("ensemble"), default_num_processes=0, seed=7)
    made.create(classifier)
    return made.model_save_path


@pytest.fixture
def ensemble(_made_once, tmp_path):
    """Three untrained members in a folder of the test's own, run in the caller by default."""
    folder = shutil.copytree(_made_once, tmp_path / "ensemble")
    return LazyEnsemble(3, folder, default_num_processes=0)


@pytest.fixture
def x(digits):
    return digits.x_test[:40]


@pytest.fixture(scope="session")
def by_keras():
    """The oracle: `(inputs, members, ...)`, from each file as Keras alone loads and runs it."""

    def outputs(ensemble, x, ids=None):
        ids = range(ensemble.num_models) if ids is None else ids
        paths = [ensemble.model_save_path / f"member-{id_}.keras" for id_ in ids]
        models = [keras.saving.load_model(path, compile=False) for path in paths]
        return np.stack([keras.ops.convert_to_numpy(model(x)) for model in models], axis=1)

    return outputs


@pytest.fixture(scope="session")
def files():
    return lambda ensemble: {p.name: p.read_bytes() for p in ensemble.model_save_path.glob("[!.]*")}


@pytest.fixture(scope="session")
def add_one():
    """A map function whose every application can be counted in the last bias."""

    def change(id_, model):
        model.layers[-1].bias.assign_add(np.ones(10, "float32"))
        return model, id_

    return change


@pytest.fixture(scope="session")
def counts():
    def read(ensemble):
        return ensemble.consume(lambda i, m: float(m.get_weights()[-1][0]), num_processes=0)

    return read


@pytest.fixture(scope="package", autouse=True)
def _no_workers_left():
    yield
    LazyEnsemble.release()
