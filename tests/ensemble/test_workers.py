"""Warm workers. The tests share two, since each takes seconds to start."""

import os
import signal
import sys
import threading
import types

import keras
import loky
import numpy as np
import pytest

from uncertainty_suite.contexts import Context
from uncertainty_suite.models import EnsembleError, LazyEnsemble
from uncertainty_suite.models.ensemble import placement


@pytest.mark.core
def test_results_do_not_depend_on_the_number_of_workers(tmp_path, classifier, digits, x):
    def trained(count):
        ensemble = LazyEnsemble(3, tmp_path / str(count), default_num_processes=count, seed=3)
        ensemble.create(classifier)
        ensemble.fit(digits.x_train[:60], digits.y_train[:60], batch_size=20)
        return ensemble.predict_samples(x)

    count = 2 if keras.config.backend() == "tensorflow" else 1  # only there do other tests need two
    np.testing.assert_allclose(trained(count), trained(0), atol=1e-5)


def test_workers_stay_warm_and_share_the_cores(ensemble, tmp_path, monkeypatch):
    def look(id_):
        threads = int(os.environ["TF_NUM_INTRAOP_THREADS"])
        growth = os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]
        return os.getpid(), threads, growth, os.getcwd(), os.getenv("LATER")  # noqa: PTH109

    first = ensemble.run_model_free(look, 2, num_processes=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATER", "set")
    second = ensemble.run_model_free(look, 2, num_processes=2)
    assert len({os.getpid(), first[0][0], first[1][0]}) == 3
    share = max(1, loky.cpu_count() // 2)
    assert second == [(pid, share, "true", str(tmp_path), "set") for pid, *_ in first]


def test_custom_layers_travel_both_ways(tmp_path, classifier, x, monkeypatch):
    monkeypatch.setattr(keras.src.saving.object_registration, "GLOBAL_CUSTOM_OBJECTS", {})

    @keras.saving.register_keras_serializable("tests")
    class Registered(keras.layers.Layer):
        def call(self, inputs):
            return inputs * 3

    def create(id_):
        class Local(keras.layers.Layer):
            def call(self, inputs):
                return inputs + 1

        return classifier(id_, [Registered(), Local()])

    ensemble = LazyEnsemble(2, tmp_path, default_num_processes=2)
    ensemble.create(create)
    assert set(ensemble.custom_objects) == {"tests>Registered", "Local"}
    here = ensemble.predict_samples(x, num_processes=0)
    np.testing.assert_allclose(ensemble.predict_samples(x), here, atol=1e-6)


def test_large_arrays_arrive_by_memory_map(ensemble, tmp_path):
    whole = np.arange(2.0**18).reshape(512, 512)
    np.save(tmp_path / "big.npy", whole)
    on_disk = np.load(tmp_path / "big.npy", mmap_mode="r")
    arrays = [whole, whole.T, whole[:, ::2], on_disk, on_disk[5:]]

    def look(id_):
        found = []
        for array in arrays:
            base = array
            while not isinstance(base, np.memmap):
                base = base.obj if isinstance(base, memoryview) else base.base
            found.append((str(base.filename), array[3, 2]))
        arrays[0][3, 2] = -1
        return found

    results = ensemble.run_model_free(look, 4, num_processes=2)
    assert results == [results[0]] * 4
    names, values = zip(*results[0], strict=True)
    assert list(values) == [array[3, 2] for array in arrays]
    assert names[3] == str(tmp_path / "big.npy")
    assert len(set(names)) == 2
    assert not os.path.exists(names[0])  # noqa: PTH110


def test_what_cannot_travel_is_explained_and_costs_no_training(ensemble, add_one, counts):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="num_processes=0"):
        ensemble.consume(lambda i, model: lock.locked(), num_processes=2)
    with pytest.raises(EnsembleError, match="cannot leave its process"):
        ensemble.consume(lambda i, model: threading.Lock(), num_processes=2)
    with pytest.warns(UserWarning, match="Saved, with the report None"):
        ensemble.modify(lambda i, m: (add_one(i, m)[0], threading.Lock()), num_processes=2)
    assert counts(ensemble) == [1, 1, 1]


@pytest.fixture
def moves(ensemble, monkeypatch):
    """Makes workers always seem to pay under the default, and lists the members sent to them."""
    sent, in_workers = [], placement._in_workers

    def record(job, pending, advance, count):
        sent.append([id_ for id_, _ in pending])
        return in_workers(job, pending, advance, count)

    ensemble.default_num_processes = None
    monkeypatch.setattr(placement, "_workers_that_pay", lambda context, left, *_: 2 * (left > 1))
    monkeypatch.setattr(placement, "_in_workers", record)
    return sent


def test_workers_pay_only_for_slow_members_that_leave_cores_idle(monkeypatch):
    monkeypatch.setattr(placement, "_affordable", lambda: 4)
    monkeypatch.setattr(placement.loky, "cpu_count", lambda: 4)
    monkeypatch.setattr(placement.devices, "has_accelerator", lambda: False)
    times = [(60, 60), (60, 240), (0.1, 0.1), (1, 1)]
    assert [placement._workers_that_pay(Context(), 8, *each) for each in times] == [4, 0, 0, 0]
    monkeypatch.setattr(placement.devices, "has_accelerator", lambda: True)
    assert placement._workers_that_pay(Context(), 8, 60, 60) == 0


def test_slow_members_move_to_workers_unless_they_cannot(ensemble, moves, x, by_keras, monkeypatch):
    y, stop = np.arange(len(x)) % 10, keras.callbacks.EarlyStopping("loss")
    assert [each.epoch for each in ensemble.fit(x, y, callbacks=[stop])] == [[0]] * 3
    np.testing.assert_allclose(ensemble.predict_samples(x), by_keras(ensemble, x), atol=1e-6)
    assert moves == [[1, 2]] * 2
    monkeypatch.setitem(sys.modules, "only_here", types.ModuleType("only_here"))
    sys.modules["only_here"].Kind = stop.kind = type("Kind", (), {"__module__": "only_here"})
    assert [each.epoch for each in ensemble.fit(x, y, callbacks=[stop])] == [[0]] * 3
    assert len(moves) == 3


def test_the_default_keeps_the_side_effects_of_the_users_code(ensemble, moves, classifier, x):
    seen, x, y = [], x[:8], np.arange(8)

    class Record(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            seen.append(None)

    schedule = keras.callbacks.LearningRateScheduler(lambda _, rate: seen.append(rate) or rate)
    for call in (
        lambda: ensemble.create(lambda i: seen.append(i) or classifier(i), models=range(3)),
        lambda: ensemble.modify(lambda i, model: (model, seen.append(i))),
        lambda: ensemble.consume(lambda i, model: seen.append(i)),
        lambda: ensemble.run_model_free(seen.append),
        lambda: ensemble.quantify_predictions("std", lambda i, m: seen.append(i) or m(x)),
        lambda: ensemble.fit(x, y, callbacks=[schedule]),
        lambda: ensemble.fit(lambda i: seen.append(i) or (x, y)),
        lambda: ensemble.fit(x, y, callbacks=lambda i: seen.append(i)),
        lambda: ensemble.fit(x, y, callbacks=[Record()]),
    ):
        seen.clear()
        call()
        assert (len(seen), moves) == (3, [])


def test_failed_and_killed_workers_do_not_stop_the_others(tmp_path, classifier):
    class Stubborn(Exception):
        def __init__(self, cannot_be, unpickled):
            super().__init__("stubborn")

    def create(id_):
        if id_ == 0:
            raise Stubborn(1, 2)
        if id_ == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return classifier(id_)

    ensemble = LazyEnsemble(4, tmp_path)
    with pytest.raises(EnsembleError, match=r"member 2: .*SIGKILL") as caught:
        ensemble.create(create, num_processes=2)
    assert (caught.value.failed, caught.value.results) == ([0, 2], {1: "made 1", 3: "made 3"})
    assert "raise Stubborn(1, 2)" in caught.value.tracebacks[0]
    assert ensemble.create(classifier, resume=True) == ["made 0", None, "made 2", None]
