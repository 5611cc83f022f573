"""What monitors, calibrators and detectors do alike."""

from dataclasses import dataclass

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy.stats import ttest_ind

import uncertainty_suite as us
from uncertainty_suite.core.columns import columns_of, match_columns
from uncertainty_suite.core.conventions import CURRENT
from uncertainty_suite.core.fitted import NotFittedError
from uncertainty_suite.drift.base import BatchDetector

X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)) * [1, 5], columns=["a", "b"])
Y = np.arange(60) % 3


def classifier(scale=1.0):
    seeded = keras.initializers.GlorotNormal(0)
    hidden = [layers.Dense(600, "relu", kernel_initializer=seeded) for _ in range(2)]
    head = layers.Dense(3, "softmax", kernel_initializer=seeded)
    stack = [layers.Rescaling(scale), *hidden, layers.Dropout(0.3), head]
    return keras.Sequential([keras.Input((2,)), *stack])


def monitor(model):
    return us.monitors.KNN(model, k=3).fit(X).calibrate(X)


def threshold(model):
    return us.monitors.Energy(model).calibrate(X)


def sets(model):
    return us.calibration.ConformalClassifier(0.3, "thr", model=model).fit(X, Y)


def detector(model):
    return us.drift.KSDriftDetector(us.drift.ModelFeatures(model, 1)).fit(X[:30])


def sampling_monitor(model):
    return us.monitors.QuantifierMonitor(model, num_samples=4).calibrate(X)


def sampling_sets(model):
    return sets(us.models.stochastic_from_keras(model))


def sampling_detector(model):
    features = us.drift.UncertaintyFeatures(model, "mi", num_samples=4, seed=3)
    return us.drift.KSDriftDetector(features).fit(X[:30])


def use(fitted, x=X):
    if isinstance(fitted, us.monitors.Monitor):
        return fitted.get_scores(x)
    return fitted.score(x) if isinstance(fitted, BatchDetector) else fitted.predict(x)


PLAIN = [monitor, threshold, sets, detector]
SAMPLING = [sampling_monitor, sampling_sets, sampling_detector]


@pytest.mark.parametrize("fit", PLAIN)
def test_columns_are_matched_by_name_also_after_loading(fit, tmp_path):
    fitted = fit(model := classifier())
    fitted.save(tmp_path / "saved.h5")
    expected = use(fitted, X.to_numpy())
    for each in (fitted, us.load(tmp_path / "saved.h5", model)):
        assert (type(each), each.columns_, each.conventions) == (type(fitted), ["a", "b"], CURRENT)
        np.testing.assert_array_equal(use(each, X[["b", "a"]]), expected)
        with pytest.raises(ValueError, match=r"Missing: \['b'\]"):
            use(each, X.rename(columns={"b": "c"}))


def test_columns_of_activations_and_of_monitors_that_share_a_pass():
    model, swapped = classifier(), X[["b", "a"]]
    first = us.monitors.MDS(model).fit(us.features.Activations(model, X))
    second = us.monitors.MDS(model).fit(swapped)
    expected = [first.get_scores(X.to_numpy()), second.get_scores(swapped.to_numpy())]
    np.testing.assert_array_equal(us.monitors.score_all([first, second], X), expected)
    with pytest.raises(ValueError, match="in that order"):
        first.get_scores(us.features.Activations(model, swapped))


def test_tables_among_several_inputs_are_matched_too():
    swapped = X[["b", "a"]]
    assert match_columns([Y, swapped], columns_of([Y, X]))[1].equals(X)
    assert match_columns({"t": swapped, "y": Y}, columns_of({"t": X, "y": Y}))["t"].equals(X)


@pytest.mark.core
@pytest.mark.parametrize("fit", PLAIN)
def test_pruning_and_other_rescaling_are_noticed(fit, tmp_path):
    fitted = fit(model := classifier())
    fitted.save(tmp_path / "saved.h5")
    with pytest.raises(ValueError, match=r"another model.*Rescaling 1: scale was 1, and is 0.5"):
        us.load(tmp_path / "saved.h5", classifier(0.5))
    kernel = model.layers[2].kernel
    whole = kernel.numpy()
    for kept in (abs(whole) > np.quantile(abs(whole), 0.9), np.arange(600) != 77):
        kernel.assign(whole * kept)
        with pytest.raises(ValueError, match="weights have changed"):
            use(fitted)
    kernel.assign(whole)
    model.layers[3].rate = 0.02
    use(fitted)
    model.layers[0].scale = 2.0
    with pytest.raises(ValueError, match="scale was 1, and is 2"):
        use(fitted)


@pytest.mark.parametrize("fit", SAMPLING)
def test_what_samples_notices_another_dropout_rate(fit, tmp_path):
    fitted = fit(model := classifier())
    fitted.save(tmp_path / "saved.h5")
    stochastic = us.models.stochastic_from_keras(model)
    use(us.load(tmp_path / "saved.h5", stochastic))
    model.layers[3].rate = 0.02
    for call in (lambda: use(fitted), lambda: us.load(tmp_path / "saved.h5", stochastic)):
        with pytest.raises(ValueError, match=r"rate was 0\.3, and is 0\.02"):
            call()


@pytest.mark.core
def test_a_change_to_one_value_of_any_small_weight_is_noticed():
    stack = [layer for _ in range(4) for layer in (layers.Dense(40), layers.BatchNormalization())]
    model = keras.Sequential([keras.Input((2,)), *stack, layers.Dense(3, "softmax")])
    fitted = [threshold(model), sets(model)]
    for weight in model.weights:
        before = weight.numpy()
        weight.assign(before + (np.arange(before.size) == 1).reshape(before.shape))
        for each in fitted:
            with pytest.raises(ValueError, match="weights have changed"):
                use(each)
        weight.assign(before)
    assert [len(use(each)) for each in fitted] == [60, 60]


@dataclass
class MeanShift(BatchDetector):
    alpha: float = 0.05
    feature_extractor: object = None
    reducer: object = None
    seed: int | None = None
    categorical: tuple = ()

    def _test(self, batch):
        t, p = ttest_ind(self.reference_.numbers, batch.numbers, equal_var=False)
        p_value = min(1.0, p.min() * len(p))
        return us.drift.DriftResult(abs(t).max(), p_value, p_value <= self.alpha)

    def _statistic(self, batch):
        return self._test(batch).statistic


class Priors(us.calibration.Calibrator):
    def __init__(self, smoothing=1.0):
        super().__init__()
        self.smoothing = smoothing

    def fit(self, labels):
        self.counts_ = {int(c): float(np.sum(labels == c) + self.smoothing) for c in set(labels)}
        return self


def test_a_users_own_classes_save_and_load(tmp_path):
    shift = MeanShift(0.1).fit(X)
    shift.save(tmp_path / "shift.h5")
    loaded = us.drift.load(tmp_path / "shift.h5")
    assert (loaded.test(X + 1), loaded.alpha, loaded.seed_) == (shift.test(X + 1), 0.1, shift.seed_)
    Priors(2.0).fit(Y).save(tmp_path / "priors.h5")
    priors = us.load(tmp_path / "priors.h5")
    assert (type(priors), priors.smoothing) == (Priors, 2.0)
    assert priors.counts_ == {0: 22.0, 1: 22.0, 2: 22.0}


def test_a_class_that_is_not_defined_is_named():
    state = Priors().fit(Y).get_state() | {"class": "Elsewhere"}
    with pytest.raises(ValueError, match=r"class Elsewhere.*Import or define"):
        us.calibration.Calibrator.from_state(state)


def test_nothing_is_saved_before_fit_and_a_failed_fit_changes_nothing(tmp_path):
    for each in (MeanShift(), Priors(), us.monitors.MDS(classifier())):
        with pytest.raises(NotFittedError, match="not fitted"):
            each.save(tmp_path / "saved.h5")
    shift = MeanShift().fit(X)
    before = shift.test(X + 1), shift.seed_, shift.columns_
    with pytest.raises(ValueError, match="at least 2 rows"):
        shift.fit(X[["b"]][:1])
    assert (shift.test(X + 1), shift.seed_, shift.columns_) == before


def test_load_opens_models_and_says_what_is_amiss(tmp_path):
    (model := classifier()).save(tmp_path / "model.keras")
    threshold(model).save(tmp_path / "monitor.h5")
    assert us.load(tmp_path / "model.keras").predict_samples(X, 2).shape == (60, 2, 3)
    with pytest.raises(TypeError, match="Pass its model"):
        us.load(tmp_path / "monitor.h5")
    with pytest.raises(TypeError, match="Leave it out"):
        us.load(tmp_path / "model.keras", model)
    with pytest.raises(FileNotFoundError, match="nothing is there"):
        us.load(tmp_path / "absent.h5")
