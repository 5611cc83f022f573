"""`fit` trains each member as Keras would, in an order of its own."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import uncertainty_suite as us
from uncertainty_suite.models import EnsembleError, LazyEnsemble
from uncertainty_suite.models.ensemble import training


@pytest.fixture
def data(digits):
    return digits.x_train[:200], digits.y_train[:200]


@pytest.mark.core
def test_members_learn_and_do_not_depend_on_who_trained_before(ensemble, digits, x, tmp_path):
    twin = LazyEnsemble.load(shutil.copytree(ensemble.model_save_path, tmp_path / "twin"))
    arguments = {"epochs": 4, "batch_size": 100, "validation_split": 0.25}
    histories = ensemble.fit(digits.x_train, digits.y_train, **arguments)
    assert [each.epoch for each in histories] == [[0, 1, 2, 3]] * 3
    labels, _ = ensemble.predict_quantified(digits.x_test, "mean_softmax")
    assert (labels == digits.y_test).mean() > 0.8
    LazyEnsemble.release()
    [alone] = twin.fit(digits.x_train, digits.y_train, models=[2], **arguments)
    assert alone.history == histories[2].history
    np.testing.assert_array_equal(twin.predict(x, models=[2]), ensemble.predict(x, models=[2]))


@pytest.mark.core
def test_fit_gives_the_weights_that_keras_gives(tmp_path, data):
    def create(id_):
        layers = [keras.layers.BatchNormalization(), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input((64,)), *layers])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model, None

    ensemble = LazyEnsemble(2, tmp_path)
    ensemble.create(create)
    plain = keras.saving.load_model(tmp_path / "member-1.keras")
    arguments = {"batch_size": 50, "shuffle": False, "class_weight": {3: 5.0}}
    plain.fit(*data, epochs=2, verbose=0, **arguments)
    for _ in range(2):  # the optimizer's state carries over
        ensemble.fit(*data, **arguments)
    trained = keras.saving.load_model(tmp_path / "member-1.keras")
    assert trained.steps_per_execution == 1
    for found, expected in zip(trained.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("kind", [pytest.param("array", marks=pytest.mark.core), "table", "large"])
def test_each_member_and_each_fit_has_its_own_order(tmp_path, kind, monkeypatch):
    seen = []

    class Spy(keras.layers.Layer):
        def call(self, inputs, training=False):
            if inputs.shape[0] == 8 and training:
                seen.append(keras.ops.convert_to_numpy(inputs)[:, 0].tolist())
            return inputs

        def compute_output_shape(self, shape):
            return shape

    def create(id_):
        model = keras.Sequential([keras.Input((1,)), Spy(), keras.layers.Dense(1, trainable=True)])
        model.layers[1].set_weights([np.ones((1, 1)), np.full(1, id_)])
        model.compile(keras.optimizers.SGD(0.0), "mae", run_eagerly=True)
        return model, None

    if kind == "large":
        monkeypatch.setattr(training, "_COPY_BYTES", 0)
    rows = np.arange(10.0)[:, None]
    ensemble = LazyEnsemble(2, tmp_path, seed=0)
    ensemble.create(create)
    for _ in range(2):
        inputs = pd.DataFrame(rows) if kind == "table" else rows
        histories = ensemble.fit(inputs, rows, validation_split=0.2)
    assert [each.history for each in histories] == [{"loss": [i], "val_loss": [i]} for i in (0, 1)]
    assert [sorted(order) for order in seen] == [list(range(8))] * 4
    assert len(set(map(tuple, seen))) == 4


@pytest.mark.parametrize("kind", [list, keras.callbacks.CallbackList])
def test_each_member_has_its_own_callbacks_and_files(ensemble, data, tmp_path, kind):
    stop = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1)
    callbacks = [
        stop,
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best" / "{epoch}.weights.h5", save_weights_only=True
        ),
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), delete_checkpoint=False),
    ]
    histories = ensemble.fit(*data, epochs=9, callbacks=kind(callbacks), models=[0, 1])
    assert (stop.model, stop.best) == (None, None)
    for id_, history in enumerate(histories):
        assert history.epoch == [0, 1]
        logged = pd.read_csv(tmp_path / f"member-{id_}-log.csv")
        np.testing.assert_allclose(logged["loss"], history.history["loss"])
        assert (tmp_path / "best" / f"member-{id_}-2.weights.h5").exists()
        assert (tmp_path / "backup" / f"member-{id_}" / "latest.weights.h5").exists()


def test_batch_callbacks_see_every_batch_of_each_members_own_data(ensemble, data):
    batches = []

    def callbacks(id_):
        return [
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, logs: batches.append(id_))
        ]

    def own_rows(id_):
        return data[0][: 32 * (id_ + 2)], data[1][: 32 * (id_ + 2)]

    ensemble.fit(own_rows, callbacks=callbacks, models=[0, 1])
    assert sorted(batches) == [0, 0, 1, 1, 1]


def test_a_generator_is_not_left_to_the_first_member(ensemble, data):
    def batches():
        yield data

    with pytest.raises(TypeError, match="x=lambda member"):
        ensemble.fit(batches())
    ensemble.fit(lambda member: batches(), shuffle=False, models=[0, 1])
    steps = ensemble.consume(lambda i, model: int(model.optimizer.iterations), models=[0, 1])
    assert steps == [1, 1]


def test_a_member_is_built_by_its_first_training(tmp_path, data, x):
    def create(id_):
        model = keras.Sequential([keras.layers.Dense(10, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model, None

    ensemble = LazyEnsemble(2, tmp_path)
    with pytest.warns(UserWarning, match="not yet been built"):
        ensemble.create(create)
    with pytest.raises(EnsembleError, match="no weights yet"):
        ensemble.predict(x)
    ensemble.fit(*data)
    assert ensemble.predict_quantified(x, "std")[1].mean() > 0.01


@pytest.mark.filterwarnings("error:Skipping")
def test_mixed_precision_keeps_its_loss_scaling(tmp_path, classifier):
    def create(id_):
        keras.config.set_dtype_policy("mixed_float16")
        return classifier(id_)

    ensemble = LazyEnsemble(1, tmp_path)
    ensemble.create(create)
    assert ensemble.consume(lambda i, m: type(m.optimizer)) == [keras.optimizers.LossScaleOptimizer]


def test_mistakes_change_nothing(ensemble, data, files):
    before = files(ensemble)
    with pytest.raises(TypeError, match="epoch"):
        ensemble.fit(*data, epoch=2)
    with pytest.raises(EnsembleError, match="same number of samples"):
        ensemble.fit(data[0], data[1][:50])
    assert files(ensemble) == before


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It needs TensorFlow's files.")
def test_callbacks_keep_their_urls_and_a_folder_refuses_one(ensemble, data, tmp_path, monkeypatch):
    from tensorflow.io import gfile

    monkeypatch.chdir(tmp_path)
    url, before = f"ram://{tmp_path.name}", {*tmp_path.iterdir()}
    gfile.makedirs(url)
    ensemble.fit(*data, callbacks=[keras.callbacks.CSVLogger(f"{url}/log.csv")], models=[1])
    assert gfile.listdir(url) == ["member-1-log.csv"]
    backup = keras.callbacks.BackupAndRestore(f"{url}/backup")
    training._separate_files(backup, "member-1")
    assert backup.backup_dir == f"{url}/backup/member-1"
    assert backup._weights_path == f"{url}/backup/member-1/latest.weights.h5"
    for opening in (
        lambda: LazyEnsemble(2, url),
        lambda: LazyEnsemble.load(Path(url)),
        lambda: us.callbacks.Snapshots(url, 2),
        lambda: us.models.load_model(url),
    ):
        with pytest.raises(ValueError, match="Expected a local path"):
            opening()
    assert {*tmp_path.iterdir()} == before
