"""scikit-learn's habits, tables in a notebook, and the labels of progress bars."""

from functools import partial

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA

from uncertainty_suite import drift, monitors
from uncertainty_suite.core import progress

X = np.random.default_rng(0).normal(size=(120, 4)).astype("float32")
OLD, NEW = X[:80], X[80:] + np.float32([0, 3, 0, 0])
MMD = partial(drift.KernelMMDDriftDetector, n_perm=99, seed=0)
KS = drift.KSDriftDetector
ONLINE = partial(drift.OnlineMMDDriftDetector, ert=5, window_size=2, seed=0)
each_detector = pytest.mark.parametrize("make", [MMD, KS, ONLINE], ids=["mmd", "ks", "online"])


@pytest.fixture(scope="module")
def model():
    layers = [keras.layers.Dense(5, "tanh", name="hidden"), keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((4,)), *layers], name="net")


def verdict(detector, rows=NEW):
    return detector.test(rows) if hasattr(detector, "test") else [*map(detector.update, rows[:3])]


@each_detector
def test_a_clone_shares_the_extractor_and_has_learned_nothing(make, model):
    for extractor in (model, drift.ModelFeatures(model), drift.UntrainedEncoder(4), np.tanh):
        detector = make(feature_extractor=extractor).fit(OLD)
        twin = clone(detector)
        assert twin.feature_extractor is extractor
        assert twin.get_params() == detector.get_params()
        assert not twin.get_learned()
        assert verdict(twin.fit(OLD)) == verdict(detector)


@each_detector
def test_a_reducer_is_set_by_its_parameters_and_the_users_stays(make):
    reducer = PCA(2)
    detector = make(reducer=reducer).fit(OLD).set_params(reducer__n_components=3)
    assert (detector.is_fitted, reducer.n_components) == (False, 2)
    assert detector.fit(OLD).reference_.width == 3
    assert verdict(detector) == verdict(make(reducer=PCA(3)).fit(OLD))


@pytest.mark.parametrize("names", ["code", ["code"], pd.Index(["code"]), {"code"}])
def test_parameters_stay_as_they_were_given(names, tmp_path):
    table = pd.DataFrame({"code": np.arange(40) % 3})
    detector = clone(KS(categorical=names, correction="FDR")).fit(table)
    assert detector.get_params()["categorical"] is names
    assert detector.correction == "FDR"
    detector.save(tmp_path / "ks.h5")
    assert drift.load(tmp_path / "ks.h5").fit(table).column_kinds == {"code": "category"}


def test_a_stream_keeps_its_window_until_the_next_fit():
    detector, expected = ONLINE().fit(OLD), ONLINE().fit(OLD)
    detector.window_size = 4
    assert verdict(detector.reset()) == verdict(expected)


def test_the_series_check_forgets_the_threshold_of_its_labels():
    check = drift.ConceptDriftCheckTimeSeries(need_label=True)
    check.concept_check(np.r_[OLD, NEW][:, 1], [80])
    assert not hasattr(clone(check), "threshold_")
    assert not hasattr(check.set_params(window_size=20), "threshold_")
    assert repr(check) == "ConceptDriftCheckTimeSeries(window_size=20, need_label=True)"


def test_an_experiment_forgets_its_reference():
    detector = KS(reducer=PCA(2))
    experiment = drift.DriftDetectionExperiment(detector, np.tanh).post_training(OLD)
    twin = clone(experiment)
    assert not twin.detector.is_fitted
    assert twin.post_training(OLD).evaluate(OLD, NEW, 5).auc == experiment.evaluate(OLD, NEW, 5).auc
    with pytest.raises(ValueError, match="post_training"):
        experiment.set_params(feature_extractor=np.exp).evaluate(OLD, NEW)
    assert (
        experiment.set_params(detector__reducer__n_components=1).detector.reducer.n_components == 1
    )
    assert (detector.is_fitted, detector.reducer.n_components) == (True, 2)


def test_an_estimators_clone_gives_the_same_estimate(model):
    y, unfitted = model.predict(OLD, verbose=0).argmax(axis=1), monitors.KNN(model, k=2)
    for monitor in (unfitted, monitors.KNN(model, k=2).fit(NEW)):
        estimator = drift.PerformanceEstimator(model, monitor=monitor).fit(OLD, y)
        twin = clone(estimator)
        assert (twin.is_fitted, twin.get_params()) == (False, estimator.get_params())
        assert twin.fit(OLD, y).estimate(NEW) == estimator.estimate(NEW)
    assert not unfitted.is_fitted
    assert twin.set_params(monitor__k=3).fit(OLD, y).estimate(NEW).unfamiliar is not None


def test_a_repr_shows_what_differs_from_the_defaults(model):
    features = drift.ModelFeatures(model, "hidden")
    assert repr(KS(features, PCA(2))) == (
        "KSDriftDetector(feature_extractor=ModelFeatures(<Sequential 'net'>, layer='hidden'), "
        "reducer=PCA(n_components=2))"
    )
    assert repr(drift.UncertaintyFeatures(model, "max_softmax", seed=2)) == (
        "UncertaintyFeatures(<Sequential 'net'>, quantifier='max_softmax', seed=2)"
    )
    assert repr(MMD()) == "KernelMMDDriftDetector(n_perm=99, seed=0)"
    assert repr(drift.DriftDetectionExperiment(KS(), sample_size=5)) == (
        "DriftDetectionExperiment(detector=KSDriftDetector(), sample_size=5)"
    )


def test_results_show_as_tables_in_which_names_stay_text(rng):
    old, new = (pd.DataFrame(x, columns=["a", "<b>", "c", "d"]) for x in (OLD, NEW))
    chances = rng.random(200)
    series = drift.ConceptDriftCheckTimeSeries().concept_check(np.r_[OLD, NEW][:, 1])
    experiment = drift.DriftDetectionExperiment(KS()).post_training(OLD).evaluate(OLD, NEW, 5)
    estimate = (
        drift.PerformanceEstimator().fit(chances, rng.random(200) < chances).estimate(chances)
    )
    for result, column, text in [
        (MMD().fit(old).test(new), "p_value", "0.01"),
        (KS().fit(old).test(new), "is_drift", "&lt;b&gt;"),
        (ONLINE().fit(OLD).update(NEW[0]), "threshold", "time"),
        (series, "location", "1 change in 120 points"),
        (series._replace(locations=[]), "location", "No change in 120 points"),
        (experiment, "true_positive_rate", "AUC: 1.000"),
        (estimate, "auroc", f"{estimate.low:.4g}"),
        (drift.report(old, new), "moved", "What moved: &lt;b&gt;"),
    ]:
        page = result._repr_html_()
        assert column in result.to_frame()
        assert "<table" in page and f"<th>{column}</th>" in page and text in page
        assert "<b>" not in page
    assert series.to_frame()["location"].tolist() == series[2] == [80]


def test_progress_bars_say_what_is_being_done(monkeypatch):
    labels = []
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "_open_bar", lambda _, label, total: labels.append(label) or int)
    x = np.tile(X, (3, 1))
    MMD().fit(x).score(x)
    drift.DriftDetectionExperiment(KS()).post_training(OLD).evaluate(OLD, NEW, 2)
    drift.ConceptDriftCheckTimeSeries().concept_check(np.r_[OLD, NEW][:, 1])
    assert labels == [
        "Comparing all pairs of rows",
        "Scoring clean and drifted batches",
        "Searching the series for changes",
    ]
