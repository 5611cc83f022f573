import keras
import numpy as np
import pytest
from sklearn.base import clone

from uncertainty_suite import monitors, tuning
from uncertainty_suite.data.datasets import Dataset
from uncertainty_suite.data.loading import load_dataset
from uncertainty_suite.tuning import Detection, GridSearch, RandomSearch, Study
from uncertainty_suite.tuning.study import FGSM

NOISE, BLUR = "Noise/Gaussian", "Perturbation/GaussianBlur"


@pytest.fixture(scope="module")
def study(model, data):
    return Study(model, data)


@pytest.mark.core
def test_each_point_is_refitted_and_the_best_is_kept(model, data, study):
    bounds = {"dimension": tuning.UniqueList([40, 2, 12])}
    objective = Detection(NOISE, tnr_minimum=90)
    tuned = tuning.tune(
        monitors.get("vim", model), study, objective, GridSearch(), parameters=bounds
    )
    expected = {}
    for dimension in bounds["dimension"].values:
        fresh = monitors.get("vim", model, dimension=dimension).fit(data.get_ID_train())
        limit = np.quantile(fresh.get_scores(data.get_ID_val()), 0.9, method="inverted_cdf")
        expected[dimension] = np.mean(fresh.get_scores(data.get_OOD_val(NOISE)) > limit)
    assert len(set(expected.values())) == 3
    assert dict(tuned.history[["dimension", "objective"]].to_numpy()) == expected
    assert tuned.monitor.dimension == max(expected, key=expected.get)
    assert tuned.value == objective(tuned.monitor) == max(expected.values())
    assert tuned.monitor.data is data
    twin = clone(tuned.monitor)
    assert (twin.dimension, twin.threshold) == (tuned.monitor.dimension, None)


def test_the_default_holds_false_alarms_and_never_loses_to_the_defaults(model, data, study):
    tuned = tuning.tune(monitors.get("energy", model), study, search=RandomSearch(10))
    assert tuned.history["temperature"][0] == 1
    assert (
        tuned.monitor.temperature
        == tuned.history["temperature"][tuned.history["objective"].idxmax()]
    )
    assert 0.03 < tuned.monitor.evaluate(data.get_ID_val()).mean() <= 0.05
    assert tuned.to_frame()["temperature"].iloc[0] == tuned.monitor.temperature
    assert tuned._repr_html_().count("<tr") == 6 and "Best of 11 tried: Energy(" in repr(tuned)


def test_a_study_and_an_objective_show_as_tables(study):
    assert study._repr_html_().count("<tr") == 2 + len(study.ood_names)
    assert NOISE in repr(study)
    page = Detection(["<a>", "b"], [1, 3])._repr_html_()
    assert "<td>0.75</td>" in page and "&lt;a&gt;" in page and "<a>" not in page


@pytest.mark.parametrize(
    "objective", [None, lambda m: m.evaluate(m.data.get_OOD_val(NOISE)).mean()]
)
def test_with_nothing_to_search_an_unbounded_objective_calibrates(model, data, study, objective):
    tuned = tuning.tune(monitors.get("msp", model), study, objective)
    expected = np.sort(tuned.monitor.get_scores(data.get_ID_val()))[-int(450 * 0.05)]
    assert tuned.monitor.threshold == pytest.approx(expected)


def test_the_network_runs_once_per_split_for_a_users_objective_too(model, data, passes):
    class Pairs(Dataset):
        wanted = NOISE

        def get_ID_train(self):
            return data.get_ID_train().x, data.get_ID_train().y

        def get_ID_val(self):
            return data.get_ID_val().x.copy(), data.get_ID_val().y

        def get_ID_test(self):
            return data.get_ID_test()

    def accuracy(monitor):
        x, _ = monitor.data.get_ID_val()
        caught = monitor.evaluate(monitor.data.get_OOD_val(monitor.data.wanted)).mean()
        return (caught + 1 - monitor.evaluate(x).mean()) / 2

    tuned = tuning.tune(monitors.get("knn", model), Pairs(), accuracy, RandomSearch(5))
    assert sum(passes) == 900 + 2 * 449
    normal, ood = map(tuned.monitor.get_scores, (data.get_ID_val(), data.get_OOD_val(NOISE)))
    best = max((np.mean(ood > t) + np.mean(normal <= t)) / 2 for t in [*normal, *ood])
    assert tuned.value == pytest.approx(best)


def test_layers_and_their_weights_are_searched_from_one_pass(data, passes):
    hidden = [keras.layers.Dense(units, "relu") for units in (20, 16, 12)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    tuned = tuning.tune(
        monitors.get("mds", model),
        data,
        Detection(NOISE),
        RandomSearch(8),
        parameters=["weights", "layer_indices"],
    )
    assert sum(passes) == 900 + 2 * 449
    drawn = tuned.history[1:]
    assert list(drawn["weights"].map(len)) == list(drawn["layer_indices"].map(len))
    assert drawn["layer_indices"].map(len).nunique() > 1


@pytest.mark.parametrize("search", [GridSearch(), tuning.GradientSearch()])
def test_grid_and_gradient_search_refuse_lists(model, study, search):
    with pytest.raises(ValueError, match="cannot move 'layer_indices'"):
        tuning.tune(monitors.get("mds", model), study, search=search, parameters="layer_indices")


def test_an_objective_cannot_read_test_data(model, study):
    def peek(monitor):
        return monitor.evaluate(monitor.data.get_OOD_test(NOISE)).mean()

    with pytest.raises(ValueError, match="may not read test data"):
        tuning.tune(monitors.get("msp", model), study, peek)


def test_fixed_values_stay_and_a_threshold_of_monitizers_sign_is_refused(model, study):
    fixed = {"temperature": 2.0, "threshold": -6.0}
    assert (
        tuning.tune(monitors.get("energy", model), study, fixed=fixed).monitor.get_parameters()
        == fixed
    )
    with pytest.raises(ValueError, match="the other way round from Monitizer: try -6"):
        tuning.tune(monitors.get("energy", model), study, fixed={"threshold": 6})


def test_each_pareto_row_is_the_best_for_its_weights(model, data, study):
    monitor = monitors.get("vim", model)
    objective = Detection([NOISE, "perturbation / gaussianblur"], tnr_minimum=95)
    table = tuning.pareto(monitor, study, objective, GridSearch(8))
    weights = table[[f"weight-{NOISE}", f"weight-{BLUR}"]].to_numpy()
    results = table[[f"result-{NOISE}", f"result-{BLUR}"]].to_numpy()
    assert weights[:, 0].tolist() == [0, 0.25, 0.5, 0.75, 1]
    values = weights @ results.T
    np.testing.assert_allclose(values.diagonal(), values.max(axis=1))
    assert table["optimal"][1:4].all()
    row = table.iloc[0]
    monitor.set_parameters({name: row[f"param-{name}"] for name in ("dimension", "threshold")})
    assert monitor.evaluate(data.get_OOD_test(BLUR)).mean() == row[f"test-{BLUR}"]


def test_a_users_multi_objective(model, study):
    class Both:
        def get_num_objectives(self):
            return 2

        def set_weights(self, weights):
            self.weights = weights

        def get_columns(self):
            return ["weight-pass", "weight-catch", "result-pass", "result-catch"]

        def evaluate(self, monitor):
            normal, ood = monitor.data.get_ID_val(), monitor.data.get_OOD_val(NOISE)
            rates = [1 - monitor.evaluate(normal).mean(), monitor.evaluate(ood).mean()]
            return self.weights + rates, np.dot(self.weights, rates)

        def __call__(self, monitor):
            return self.evaluate(monitor)[1]

    table = tuning.pareto(monitors.get("msp", model), study, Both(), num_splits=4)
    assert table["result-pass"][2:].is_monotonic_increasing
    assert table["result-pass"].iloc[-1] == 1 > table["result-pass"][2]


@pytest.mark.core
def test_fgsm_steps_along_the_sign_of_the_gradient(model, data, study):
    normal, attacked = data.get_ID_val(), study.split("val", FGSM).x
    kernel, bias, head, offset = model.get_weights()
    hidden = normal.x.reshape(-1, 64).astype(float) @ kernel + bias
    logits = np.maximum(hidden, 0) @ head + offset
    error = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) - np.eye(10)[normal.y]
    slope = ((error @ head.T) * (hidden > 0)) @ kernel.T
    right = logits.argmax(axis=1) == normal.y
    expected = (normal.x + 0.1 * (np.sign(slope) * right[:, None]).reshape(-1, 8, 8)).clip(0, 1)
    assert np.isclose(attacked, expected, atol=1e-6).mean() > 0.9999
    assert not right.all()


def test_a_mean_of_softmaxes_is_checked_and_attacked_without_logits(model, study):
    x = keras.Input((8, 8))
    averaged = keras.Model(x, keras.layers.Average()([model(x), model(x)]))
    averaged.compile(loss="sparse_categorical_crossentropy")
    with pytest.warns(UserWarning, match="pixels from 0 to 1"):
        attacked = Study(averaged, "digits").split("val", FGSM).x
    assert np.isclose(attacked, study.split("val", FGSM).x).mean() > 0.999


@pytest.mark.parametrize("pixel_range", [(0, 16), (-1, 1)])
def test_a_model_of_another_pixel_scale_is_not_fed_zero_to_one(classifier, model, pixel_range):
    stated = load_dataset("digits", pixel_range=pixel_range)
    other = classifier(stated.get_ID_train().x, stated.get_ID_train().y)
    with pytest.raises(ValueError, match="--pixel-range"):
        Study(other, "digits")
    with pytest.warns(UserWarning, match="pixels from 0 to 1, since no range was stated"):
        assert Study(model, "digits").data.get_ID_val().x.max() == 1


def test_unlabelled_pixels_need_a_stated_scale():
    model = keras.Sequential([keras.Input((8, 8)), keras.layers.Flatten(), keras.layers.Dense(3)])
    x = np.zeros((50, 8, 8), "uint8")
    with pytest.raises(ValueError, match="no telling the pixels' scale"):
        Study(model, {"x_train": x, "x_test": x})


@pytest.mark.parametrize(("own", "alarms"), [(None, 89), (0.1, 44)])
def test_an_objective_without_a_rate_takes_that_of_the_call(model, data, study, own, alarms):
    objective = Detection(NOISE, false_alarm_rate=own)
    tuned = tuning.tune(monitors.get("msp", model), study, objective, false_alarm_rate=0.2)
    assert tuned.monitor.evaluate(data.get_ID_val()).sum() == alarms


def test_bounds_for_the_threshold_are_not_ignored(model, study):
    bounds = {"threshold": tuning.FloatBounds(-1, 0)}
    with pytest.raises(ValueError, match="threshold takes no bounds"):
        tuning.tune(monitors.get("msp", model), study, parameters=bounds)


def test_an_objective_that_loops_over_batches_runs_the_network_once_on_each(model, data, passes):
    def accuracy(monitor):
        parts = monitor.data.get_ID_val(), monitor.data.get_OOD_val(NOISE)
        false, caught = (sum(monitor.evaluate(x).sum() for x, _ in part) for part in parts)
        return caught - false

    tuned = tuning.tune(monitors.get("energy", model), data, accuracy, RandomSearch(3))
    assert sum(passes) == 3 * 449
    assert tuned.value == accuracy(tuned.monitor)


def test_an_objective_never_sees_test_rows_that_were_given_for_validation(model, data):
    class Twice:
        get_ID_train = data.get_ID_train
        get_ID_val = get_ID_test = data.get_ID_test

    study = Study(model, Twice())
    seen, reported = ({x.tobytes() for x in study.given(part).x} for part in ("val", "test"))
    assert (len(seen), len(reported), seen & reported) == (224, 224, set())
