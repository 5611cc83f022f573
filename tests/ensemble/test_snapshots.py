"""One fit leaves an ensemble."""

import pickle

import keras
import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.callbacks import Snapshots

X = np.ones((8, 1), "float32")
DATA = {"x": X, "y": 99 * X, "batch_size": 2, "verbose": 0}


def climber(rate=0.5):
    """Its one weight rises by the learning rate in each step."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(rate), "mae")
    return model


def rise(steps, rate=0.5):
    return sum(rate * (1 + np.cos(np.pi * step / steps)) / 2 for step in range(steps))


def heights(folder, **options):
    return us.load(folder).predict_samples(X[:1], **options).ravel()


class Kill(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) == 11:
            raise KeyboardInterrupt


@pytest.mark.core
def test_members_are_the_ends_of_cosine_cycles(tmp_path):
    model, snapshots = climber(), pickle.loads(pickle.dumps(Snapshots(tmp_path, 2, warm_up=1)))
    model.fit(**DATA, epochs=4, callbacks=[snapshots])
    expected = np.cumsum([rise(5), rise(5), rise(6)])[1:]
    np.testing.assert_allclose(heights(tmp_path), expected, rtol=1e-5)
    member = keras.saving.load_model(tmp_path / "member-0.keras")
    assert [each.optimizer.learning_rate.numpy() for each in (model, member)] == [0.5, 0.5]
    with pytest.raises(FileExistsError, match="delete_existing=True"):
        model.fit(**DATA, epochs=4, callbacks=[snapshots])
    model.fit(**DATA, callbacks=[Snapshots(tmp_path, 1, delete_existing=True)])
    np.testing.assert_allclose(heights(tmp_path), expected[-1] + rise(4), rtol=1e-5)


def test_a_killed_run_keeps_its_members_and_goes_on(tmp_path):
    def fit(*others):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        climber().fit(**DATA, epochs=5, callbacks=[backup, Snapshots(tmp_path, 4), *others])

    with pytest.raises(KeyboardInterrupt):
        fit(Kill())
    np.testing.assert_allclose(heights(tmp_path, models=[0, 1]), [rise(5), 2 * rise(5)], rtol=1e-5)
    fit()
    np.testing.assert_allclose(heights(tmp_path), rise(5) * np.arange(1, 5), rtol=1e-5)


def test_a_fit_after_an_interrupt_starts_from_the_optimizers_own_rate(tmp_path):
    model = climber()
    with pytest.raises(KeyboardInterrupt):
        model.fit(**DATA, epochs=4, callbacks=[Snapshots(tmp_path, 1), Kill()])
    before = model.get_weights()[0].item()
    model.fit(**DATA, callbacks=[Snapshots(tmp_path, 1)])
    assert model.get_weights()[0].item() - before == pytest.approx(rise(4), 1e-5)


def test_an_early_stop_is_reported_and_later_epochs_complete_the_ensemble(tmp_path):
    model, stop = climber(), keras.callbacks.EarlyStopping("loss", min_delta=99)
    with pytest.warns(UserWarning, match=r"1 of 3 members.*models=\[0\]"):
        model.fit(**DATA, epochs=6, callbacks=[Snapshots(tmp_path, 3), stop])
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.25)
    model.fit(**DATA, initial_epoch=6, epochs=8, callbacks=[Snapshots(tmp_path, 3), halve])
    expected = np.cumsum([rise(8), rise(4, 0.25), rise(4, 0.25)])
    np.testing.assert_allclose(heights(tmp_path), expected, rtol=1e-5)


def test_what_cannot_work_is_refused_before_training(tmp_path):
    schedule, folder = keras.optimizers.schedules.CosineDecay(0.1, 9), tmp_path / "ensemble"
    stream = {"x": ((X, X) for _ in range(9)), "shuffle": False, "verbose": 0}
    for model, data, message in (
        (climber(schedule), DATA, "schedule of its own"),
        (climber(), DATA, "at least 6 training steps"),
        (climber(), stream, "steps_per_epoch"),
    ):
        with pytest.raises(ValueError, match=message):
            model.fit(**data, callbacks=[Snapshots(folder, 3)])
    assert not folder.exists()
