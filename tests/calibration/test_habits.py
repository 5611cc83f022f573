"""Calibrators work with scikit-learn's tools, and results show in a notebook."""

import pickle

import keras
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, cross_validate

import uncertainty_suite as us
from uncertainty_suite import calibration, metrics

OF_CLASSES = {
    "TemperatureScaler(from_logits=False)": {"max_positions": 5000},
    "PlattScaler()": {"ignore_class": 9},
    "VectorScaler(seed=3)": {"seed": 4},
    "IsotonicScaler(handles_nan=True)": {"handles_nan": False},
    "ConformalClassifier(alpha=0.2, method='raps', by_class=True)": {"method": "thr"},
    "Abstainer(quantifier='pcs', max_error=0.7)": {"max_error": None, "coverage": 0.5},
    "RiskController(alpha=0.3)": {"alpha": 0.2},
}
OF_VALUES = {
    "ConformalRegressor(alpha=0.2, min_std=0.1)": {"alpha": 0.3},
    "AdaptiveConformal(alpha=0.2, window=50)": {"gamma": 0.1},
}


def made(text):
    return eval(text, vars(calibration).copy())


def check_habits(original, changes, x, y):
    params = original.get_params()
    expected = original.fit(x, y).predict(x)
    twin = clone(original)
    assert twin.get_params() == original.get_params() == params
    assert original.is_fitted and not twin.is_fitted and not twin.get_learned()
    np.testing.assert_array_equal(twin.fit(x, y).predict(x), expected)

    assert twin.set_params(**changes) is twin and twin.get_params() == params | changes
    with pytest.raises(ValueError, match="not fitted"):
        twin.predict(x)
    fresh = type(original)(**params | changes)
    np.testing.assert_array_equal(twin.fit(x, y).predict(x), fresh.fit(x, y).predict(x))
    np.testing.assert_array_equal(original.predict(x), expected)


@pytest.mark.parametrize(("text", "changes"), (OF_CLASSES | OF_VALUES).items())
def test_it_clones_and_shows_the_call_that_makes_it(text, changes, simulate):
    x, y = simulate(300, 3)
    if text in OF_VALUES:
        x, y = (x if "Regressor" in text else x[:, 0]), np.full(300, 0.3)
    original = made(text)
    check_habits(original, changes, x, y)
    assert repr(original) == repr(pickle.loads(pickle.dumps(original))) == text


def test_clones_share_the_model(simulate):
    x, y = simulate(100, 3)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")], name="net")
    model.set_weights([4 * np.eye(3), np.zeros(3)])
    for text, changes in OF_CLASSES.items():
        original = made(text).set_params(model=model)
        check_habits(original, changes, x, y)
        assert clone(original).model is model and "model=<Sequential 'net'>" in repr(original)
    regressor = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    check_habits(calibration.ConformalRegressor(model=regressor), {"alpha": 0.3}, x, y / 2)


def test_a_refused_change_leaves_it_fitted(simulate):
    conformal = calibration.ConformalClassifier().fit(*simulate(50))
    for changes, message in [({"alpha": 10}, "between 0 and 1"), ({"alhpa": 0.2}, "'alpha'")]:
        with pytest.raises(ValueError, match=message):
            conformal.set_params(**changes)
    assert conformal.is_fitted and conformal.alpha == 0.1


def test_a_grid_search_finds_the_method_with_the_smallest_sets(simulate):
    search = GridSearchCV(
        calibration.ConformalClassifier(0.1),
        {"method": ["aps", "thr"], "by_class": [False]},
        scoring=lambda conformal, x, y: -metrics.set_size(conformal.predict(x)),
        error_score="raise",
    )
    probs, labels = simulate(1000)
    assert search.fit(probs, labels).best_estimator_.method == "thr"
    assert metrics.set_coverage(labels, search.predict(probs)) == pytest.approx(0.9, abs=0.005)


def test_cross_validation_scores_what_each_fold_would(simulate):
    def score(scaler, x, y):
        return metrics.nll(y, scaler.predict(x))

    probs, labels = simulate(300, temperature=2)
    found = cross_validate(calibration.PlattScaler(), probs, labels, scoring=score, cv=3)
    expected = [
        score(calibration.PlattScaler().fit(probs[old], labels[old]), probs[new], labels[new])
        for old, new in KFold(3).split(probs)
    ]
    np.testing.assert_allclose(found["test_score"], expected)


def test_results_unpack_and_show_as_tables(simulate):
    probs, labels = simulate(500)
    wrong, scores = probs.argmax(axis=1) != labels, -probs.max(axis=1)
    results = {
        "lower upper": calibration.ConformalRegressor()
        .fit((scores, 1), labels)
        .predict((scores, 1)),
        "prediction accepted": calibration.Abstainer(coverage=0.5).fit(probs).predict(probs),
        "confidence accuracy inputs": metrics.reliability_curve(labels, probs),
        "fpr tpr": metrics.roc_curve(wrong, scores),
        "coverage risk": metrics.risk_coverage_curve(wrong, scores),
    }
    for columns, result in results.items():
        frame, page = result.to_frame(), result._repr_html_()
        assert list(frame) == columns.split()
        np.testing.assert_array_equal(frame.T, [*result])
        assert all(f"<th>{name}</th>" in page for name in frame) and page.count("<tr") < 20


def test_tables_of_several_outputs_have_a_row_for_each():
    mean, std = np.arange(40.0).reshape(20, 2), np.arange(1.0, 41).reshape(20, 2)
    decisions = calibration.Abstainer("std", coverage=0.5).fit((mean, std)).predict((mean, std))
    frame = decisions.to_frame()
    assert frame.loc[0, 1].tolist() == [1, True] and frame.loc[19, 0].tolist() == [38, False]

    judged = metrics.judge(calibration.Bounds(mean - 1, mean + 1), mean + 0.5)
    [evidence] = judged.evidence.values()
    expected = {"prediction": 7, "score": 1, "loss": 0.5, "lower": 6, "upper": 8}
    assert evidence.to_frame().loc[3, 1].to_dict() == expected
    assert judged.to_frame().equals(judged.table) and "<th>rmse</th>" in judged._repr_html_()
    assert calibration.Bounds(1.0, 2.0).to_frame().to_numpy().tolist() == [[1, 2]]


def test_a_notebook_can_show_a_figure_without_pyplot():
    figure = us.plots.risk_coverage(metrics.judge([0.9, 0.6, 0.2], [1, 0, 0], "pcs"))
    assert figure._repr_png_().startswith(b"\x89PNG")
