"""Quantifiers as monitors."""

import keras
import numpy as np
import pytest
from scipy.special import entr, softmax
from scipy.stats import spearmanr

from uncertainty_suite import models, monitors, quantifiers
from uncertainty_suite.monitors import QuantifierMonitor


@pytest.fixture(scope="module")
def dropout(reference):
    *hidden, head = reference.model.layers
    return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dropout(0.3), head])


@pytest.mark.core
@pytest.mark.parametrize("name", ["var_ratio", "mean_softmax"])
def test_it_gives_the_models_uncertainty_with_confidences_negated(
    reference, dropout, name, tmp_path
):
    model, x = models.stochastic_from_keras(dropout), reference.x_test
    monitor = QuantifierMonitor(model, name, num_samples=256).fit(reference.train).calibrate(x)
    wanted = model.predict_quantified(x, name, 256, as_confidence=False, seed=5)[1]
    found = monitor.get_scores(x)
    assert abs(found - wanted).mean() < 0.03 and spearmanr(found, reference.score_msp)[0] > 0.9
    np.testing.assert_array_equal(monitor.get_scores(x, batch_size=7), found)
    monitor.save(tmp_path / "monitor.h5")
    np.testing.assert_array_equal(
        monitors.load(tmp_path / "monitor.h5", model).get_scores(x), found
    )


def test_a_plain_model_shares_a_pass_with_other_monitors_and_nan_alarms(reference, dropout):
    x = np.vstack([reference.x_test[:5], np.full((1, 64), np.nan)])
    both = [QuantifierMonitor(dropout, quantifiers.MaxSoftmax()), monitors.MSP(dropout)]
    found, wanted = monitors.score_all(both, x)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)
    assert found[-1] == np.inf and both[0].name == "max_softmax"


def test_settings_that_a_file_would_lose_are_refused(dropout, tmp_path):
    monitor = QuantifierMonitor(dropout, quantifiers.PredictionInterval(0.5), threshold=1)
    with pytest.raises(ValueError, match=r"'interval' does not give PredictionInterval\(0.5\)"):
        monitor.save(tmp_path / "monitor.h5")
    assert not any(tmp_path.iterdir())


def test_an_ensemble(reference, tmp_path):
    def member(id_):
        model = reference.build()
        model.set_weights([*reference.weights[:4], *(w / (id_ + 1) for w in reference.weights[4:])])
        return model, None

    ensemble = models.LazyEnsemble(2, tmp_path / "ensemble", default_num_processes=0)
    ensemble.create(member)
    monitor = QuantifierMonitor(ensemble, "pred_entropy").calibrate(reference.x_test)
    logits = reference.by_hand(reference.x_test)[2]
    wanted = entr((softmax(logits, axis=1) + softmax(logits / 2, axis=1)) / 2).sum(axis=1)
    assert spearmanr(monitor.get_scores(reference.x_test), wanted)[0] > 0.9999
    monitor.save(tmp_path / "monitor.h5")
    assert monitors.load(tmp_path / "monitor.h5", ensemble).threshold == monitor.threshold
    with pytest.raises(monitors.NotApplicable, match="QuantifierMonitor"):
        monitors.Energy(ensemble)

    ensemble.modify(lambda id_, _: member(id_ + 1))
    with pytest.raises(ValueError, match="another model"):
        monitors.load(tmp_path / "monitor.h5", ensemble)
    with pytest.raises(ValueError, match="weights have changed"):
        monitor.evaluate(reference.x_test)
