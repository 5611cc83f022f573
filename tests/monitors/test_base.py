"""Parameters, thresholds, custom monitors and the refusal of another model."""

import copy
import json

import keras
import numpy as np
import pytest
import threadpoolctl

from uncertainty_suite import monitors
from uncertainty_suite.monitors import (
    FloatBounds,
    IntegerBounds,
    LayerSubset,
    ListOfBounds,
    UniqueList,
)
from uncertainty_suite.monitors.thresholds import most_accurate_threshold


class FromCentre(monitors.Monitor):
    reads = ("features",)
    power = monitors.tunable(2.0, FloatBounds(1, 4))

    def learn(self, features):
        self.centre_ = features.mean(axis=0)

    def score(self, features):
        return (abs(features - self.centre_) ** self.power).sum(axis=1)


def test_a_custom_monitor_fits_scores_and_is_saved(reference, tmp_path):
    monitor = monitors.get(FromCentre, reference.model, power=1).fit(reference.x_train)
    monitor.calibrate(reference.x_test).save(tmp_path / "own.h5")
    loaded = monitors.load(tmp_path / "own.h5", reference.build())
    train, test = (reference.by_hand(x)[1] for x in (reference.x_train, reference.x_test))
    wanted = abs(test - train.mean(axis=0)).sum(axis=1)
    np.testing.assert_allclose(loaded.get_scores(reference.x_test), wanted, rtol=1e-4)
    assert (loaded.name, loaded.threshold) == ("FromCentre", monitor.threshold)


def test_a_score_of_the_wrong_shape_is_refused(reference):
    class Wide(monitors.Monitor):
        def score(self, logits):
            return logits

    with pytest.raises(ValueError, match="one number a row"):
        Wide(reference.model).get_scores(reference.x_test)


def test_names_aliases_and_mistakes(reference):
    assert type(monitors.get(model=reference.model)) is monitors.Auto
    for alias, name in {"ASH": "ash_p", "mds_new": "mds", "gaussian": "gauss"}.items():
        assert monitors.get(alias, reference.model).name == name
    with pytest.raises(ValueError, match="Did you mean 'energy'"):
        monitors.get("enrgy", reference.model)
    with pytest.raises(ValueError, match="Did you mean 'temperature'"):
        monitors.Energy(reference.model, temprature=2)
    with pytest.raises(ValueError, match=r"Unknown layer.*first, second, head"):
        monitors.MDS(reference.model, layer_indices=["third"])
    with pytest.raises(TypeError, match="Expected a Keras model, got str"):
        monitors.Energy("model.keras")
    with pytest.raises(ValueError, match=r"Call fit\("):
        monitors.KNN(reference.model).get_scores(reference.x_test)


def test_a_change_of_parameters_clears_the_threshold_unless_one_comes_with_it(reference):
    monitor = monitors.Energy(reference.model).calibrate(reference.x_test)
    assert monitor.set_parameters({"temperature": 1.0}).threshold is not None
    monitor.temperature = np.float32(2)
    assert monitor.threshold is None
    monitor.set_parameters({"temperature": 3, "threshold": np.float64(-4)})
    assert json.dumps(monitor.get_parameters()) == '{"temperature": 3, "threshold": -4.0}'


@pytest.mark.parametrize(
    "name, change",
    [
        ("vim", {"dimension": 24}),
        ("energy", {"temperature": 0}),
        ("energy", {"threshold": float("nan")}),
        ("dice", {"percentile": 101}),
        ("knn", {"k": 10**6}),
        ("mds", {"weights": [1, 2]}),
        ("gauss", {"layer_indices": [0, 1], "thresholds": [1, 2, 3]}),
    ],
)
def test_a_refused_change_loses_nothing(reference, name, change):
    monitor = monitors.get(name, reference.model).fit(reference.train).calibrate(reference.x_test)
    before = monitor.get_parameters(), monitor.get_scores(reference.x_test).tolist()
    with pytest.raises(ValueError):
        monitor.set_parameters(change)
    assert (monitor.get_parameters(), monitor.get_scores(reference.x_test).tolist()) == before


def test_a_refit_that_has_no_data_asks_for_fit(reference, tmp_path):
    streamed = monitors.MDS(reference.model).fit(iter([(reference.x_train, reference.y_train)]))
    streamed.save(tmp_path / "mds.h5")
    for monitor in (streamed, monitors.load(tmp_path / "mds.h5", reference.model)):
        monitor.layer_indices = "first"
        with pytest.raises(ValueError, match=r"is not fitted\. Call fit"):
            monitor.get_scores(reference.x_test)


def test_a_second_fit_clears_the_threshold_and_the_first_keeps_a_given_one(reference):
    monitor = monitors.KNN(reference.model, threshold=0.3).fit(reference.train)
    assert monitor.threshold == 0.3
    assert monitor.fit(reference.x_test).threshold is None


def test_labels_may_be_one_hot_smoothed_a_column_or_part_of_a_stream(reference):
    x, y = reference.x_train, reference.y_train
    wanted = monitors.MDS(reference.model).fit(x, y).get_scores(x[:9])
    for given in [
        (x, np.eye(7)[y]),
        (x, 0.9 * np.eye(7)[y] + 0.01),
        (x, y[:, None]),
        (x, y.tolist()),
        (iter([(x, y)]),),
    ]:
        np.testing.assert_allclose(
            monitors.MDS(reference.model).fit(*given).get_scores(x[:9]), wanted
        )


def test_bad_training_data_is_named(reference):
    x, y, monitor = reference.x_train.copy(), reference.y_train, monitors.MDS(reference.model)
    with pytest.raises(ValueError, match="from 0 to 6"):
        monitor.fit(x, y + 1)
    with pytest.raises(ValueError, match="10 rows of labels"):
        monitor.fit(x, y[:10])
    with pytest.raises(ValueError, match="at least one row"):
        monitor.fit(x[:0])
    x[17, 0] = np.nan
    with pytest.raises(ValueError, match=r"starting with row 17.*handles_nan=True"):
        monitor.fit(x, y)
    assert not monitor.is_initialized


def test_another_model_is_refused(reference, tmp_path):
    model = reference.build()
    monitor = monitors.KNN(model).fit(reference.x_train).calibrate(reference.x_test)
    energy = monitors.Energy(model).calibrate(reference.x_test)
    monitor.save(tmp_path / "knn.h5")
    with pytest.raises(ValueError, match="another model"):
        monitor.get_scores(reference.train)

    model.compile("sgd", "sparse_categorical_crossentropy")
    model.train_on_batch(reference.x_train[:8], np.zeros(8))
    with pytest.raises(ValueError, match="another model"):
        monitors.load(tmp_path / "knn.h5", model)
    for stale in (monitor, energy):
        with pytest.raises(ValueError, match="weights have changed"):
            stale.evaluate(reference.x_test)
        stale.fit(reference.x_train).calibrate(reference.x_test).evaluate(reference.x_test)


def test_pruning_a_kernel_or_replacing_the_head_is_noticed(reference):
    def prune(model):
        model.set_weights(
            [w * (abs(w) > 0.1) if w.shape == (48, 24) else w for w in model.get_weights()]
        )

    def new_head(model):
        model.pop()
        model.add(keras.layers.Dense(7))

    for change in (prune, new_head):
        monitor = monitors.Energy(reference.build()).calibrate(reference.x_test)
        change(monitor.model)
        with pytest.raises(ValueError, match="weights have changed"):
            monitor.evaluate(reference.x_test)


@pytest.mark.core
def test_a_change_to_any_one_layer_is_noticed():
    words = keras.layers.Embedding(70_000, 4)
    dense = [keras.layers.Dense(4, use_bias=place % 3 > 0) for place in range(20)]
    model = keras.Sequential([keras.Input((), dtype="int32"), words, *dense])
    monitor, x = monitors.Energy(model, from_logits=True), np.arange(20)
    for layer in model.layers:
        monitor.calibrate(x)
        layer.set_weights([weight + 0.01 for weight in layer.get_weights()])
        with pytest.raises(ValueError, match="weights have changed"):
            monitor.evaluate(x)
    monitor.calibrate(x)
    model.trainable = False
    assert monitor.evaluate(x).sum() <= 1


def test_a_deep_copy_scores_alike(reference):
    monitor = monitors.MDS(reference.build()).fit(reference.x_train)
    twin = copy.deepcopy(monitor)
    np.testing.assert_allclose(*(m.get_scores(reference.x_test) for m in (twin, monitor)))


def test_blas_gets_its_threads_back_even_after_an_error(reference):
    class Broken(monitors.Monitor):
        reads = ("features",)

        def score(self, features):
            raise KeyError

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        with pytest.raises(KeyError):
            Broken(reference.model).get_scores(reference.x_test)
        assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("theirs", [1, 3])
def test_a_limit_that_another_thread_lifts_meanwhile_stays_lifted(reference, theirs):
    class Overlapping(monitors.Monitor):
        reads = ("features",)

        def score(self, features):
            limit.restore_original_limits()
            return features[:, 0]

    with threadpoolctl.threadpool_limits(2, "blas"):
        limit = threadpoolctl.threadpool_limits(theirs, "blas")
        Overlapping(reference.model).get_scores(reference.x_test)
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        assert all(library["num_threads"] == 2 for library in libraries)


def test_a_model_that_is_saved_and_loaded_is_the_same_model(reference, tmp_path):
    monitors.Energy(reference.model, threshold=1).save(tmp_path / "energy.h5")
    reference.model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert monitors.load(tmp_path / "energy.h5", again).threshold == 1


@pytest.mark.parametrize("seed", range(10))
def test_the_optimal_threshold_is_as_accurate_as_any(seed):
    rng = np.random.default_rng(seed)
    labels = np.append(rng.integers(2, size=30), [0, 1])
    scores = np.append(rng.integers(6, size=31) + seed % 3 * labels[:31], np.inf)
    best = max(np.mean((scores > t) == labels) for t in np.arange(-1, 10))
    assert np.mean((scores > most_accurate_threshold(labels, scores)) == labels) == best


def test_get_optimal_threshold_takes_labels_first(reference):
    monitor, x = monitors.MDS(reference.model).fit(reference.train), reference.x_train[:20]
    labels, x = np.repeat([0, 1], 20), np.vstack([x, 10 * x])
    monitor.threshold = monitor.get_optimal_threshold(labels, x)
    np.testing.assert_array_equal(monitor.evaluate(x), labels)
    with pytest.raises(ValueError, match="labels come first"):
        monitor.get_optimal_threshold(x, labels)
    with pytest.raises(ValueError, match="both kinds"):
        monitor.get_optimal_threshold(0 * labels, x)


def test_bounds_draw_all_their_values_and_no_others():
    rng = np.random.default_rng(0)

    def drawn(bounds):
        return {json.dumps(bounds.get_random_draw(rng)) for _ in range(200)}

    assert drawn(IntegerBounds(1, 3)) == drawn(UniqueList([1, 2, 3])) == {"1", "2", "3"}
    assert drawn(LayerSubset([1, 2])) == {"[1]", "[2]", "[1, 2]"}
    assert drawn(ListOfBounds([IntegerBounds(0, 1), UniqueList([7])])) == {"[0, 7]", "[1, 7]"}
    assert 7 < np.median([*map(float, drawn(FloatBounds(1, 100, log=True)))]) < 14
    assert FloatBounds(1, 100, log=True).get_grid_params(3) == [1, 10, 100]
    with pytest.raises(ValueError, match="random search"):
        LayerSubset([1]).get_grid_params(2)
    with pytest.raises(ValueError, match="low ≤ high"):
        FloatBounds(0.8, 0.13)
