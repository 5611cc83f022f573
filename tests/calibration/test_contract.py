"""What every calibrator does alike: files, and errors."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from uncertainty_suite import calibration, quantifiers

MAKERS = {
    "temperature": calibration.TemperatureScaler,
    "vector": calibration.VectorScaler,
    "platt": calibration.PlattScaler,
    "by_class": partial(calibration.ConformalClassifier, by_class=True),
    "isotonic": calibration.IsotonicScaler,
    "thr": partial(calibration.ConformalClassifier, method="thr"),
    "raps": partial(calibration.ConformalClassifier, 0.2, "RAPS", penalty=0.01),
    "abstainer": partial(calibration.Abstainer, "pcs", max_error=0.3),
}
every = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@every
def test_a_loaded_one_gives_the_same_answers(make, simulate, tmp_path):
    probs, labels = simulate(500)
    before = probs.copy()
    fitted = make().fit(probs, labels)
    fitted.save(tmp_path / "saved.h5")
    loaded = calibration.load(tmp_path / "saved.h5")
    assert repr(loaded) == repr(fitted)
    np.testing.assert_array_equal(loaded.predict(probs), fitted.predict(probs))
    np.testing.assert_array_equal(probs, before)


@every
def test_no_rows_give_no_results(make, simulate):
    probs, labels = simulate(500)
    fitted = make().fit(probs, labels)
    for empty in (probs[:0], []):
        assert np.shape(fitted.predict(empty)) == (
            (2, 0) if isinstance(fitted, calibration.Abstainer) else (0, 5)
        )


def test_a_quantifier_without_a_name_of_its_own_is_asked_for(tmp_path):
    samples = np.random.default_rng(0).normal(size=(50, 30))
    fitted = calibration.ConformalRegressor(0.1, quantifiers.PredictionInterval(0.5))
    fitted.fit(samples, samples[:, 0]).save(tmp_path / "saved.h5")
    with pytest.raises(ValueError, match=r"PredictionInterval\(0.5\). Pass that one"):
        calibration.load(tmp_path / "saved.h5")
    loaded = calibration.load(tmp_path / "saved.h5", quantifier=fitted.quantifier)
    np.testing.assert_array_equal(loaded.predict(samples), fitted.predict(samples))


def test_a_stored_file_still_gives_its_sets():
    conformal = calibration.load(Path(__file__).parent / "stored" / "aps.h5")
    first = np.linspace(0.5, 0.95, 16)
    sizes = conformal.predict(np.column_stack([first, (1 - first) * 0.75, (1 - first) / 4])).sum(1)
    assert sizes.tolist() == [1, 2, 2, 1, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]


@every
def test_bad_input_is_named(make, simulate, tmp_path):
    probs, labels = simulate(500)
    holed = np.where(np.arange(500)[:, None] == 7, np.nan, probs)
    for arguments, message in [
        ((holed, labels), "no NaN.*row 7"),
        ((probs, labels + 1), "from 0 to 4"),
        ((probs, labels[1:]), "499 rows of labels and 500 rows"),
        ((probs / 2, labels), "sums to 0.5"),
        ((probs[:0], labels[:0]), "at least one row"),
    ]:
        with pytest.raises(ValueError, match=message):
            make().fit(*arguments)
    with pytest.raises(ValueError, match="for 5 classes, as at fit, got 3"):
        make().fit(probs, labels).predict(simulate(5, 3)[0])
    with pytest.raises(RuntimeError, match="not fitted"):
        make().predict(probs)
    with pytest.raises(RuntimeError, match="not fitted"):
        make().save(tmp_path / "saved.h5")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: calibration.ConformalClassifier(10), "between 0 and 1"),
        (lambda: calibration.ConformalClassifier(method="apps"), "Did you mean 'aps'"),
        (lambda: calibration.ConformalClassifier(penalty=-1), "at least 0"),
        (lambda: calibration.ConformalRegressor(quantifier="pcs"), "quantifier of regression"),
        (lambda: calibration.Abstainer(), "one of max_error and coverage"),
        (lambda: calibration.Abstainer(max_error=0.1, confidence=95), "between 0 and 1"),
        (lambda: calibration.TemperatureScaler(model="model.keras"), "must be a Keras model"),
    ],
)
def test_bad_parameters_are_refused_at_once(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
