import importlib
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.special import expit, logit, softmax

import uncertainty_suite as us
from uncertainty_suite.calibration import RiskController
from uncertainty_suite.metrics import missed_shares


def masks(rng, inputs, shape=(6, 5)):
    """Images whose objects differ in size, and whose pixels are all easy or all hard."""
    each = (inputs, *[1] * len(shape))
    truth = rng.random((inputs, *shape)) < rng.random(each) ** 2
    return expit(rng.normal(size=truth.shape) + truth * 4 * rng.random(each) - 1), truth


@pytest.mark.parametrize("seed", range(20))
def test_the_threshold_is_the_highest_that_the_bound_allows(seed):
    rng = np.random.default_rng(seed)
    probs, truth = masks(rng, rng.integers(19, 60))
    probs, alpha = [probs, probs.round(1), probs**40][seed % 3], rng.choice([0.05, 0.1, 0.4])

    def bound(threshold):
        losses = [np.mean(p[t] < threshold) for p, t in zip(probs, truth, strict=True) if t.any()]
        return (sum(losses) + 1) / (len(probs) + 1)

    controller = RiskController(alpha).fit(probs, truth)
    assert (
        bound(controller.threshold_) <= alpha + 1e-9 < bound(np.nextafter(controller.threshold_, 2))
    )
    np.testing.assert_array_equal(controller.predict(probs), probs >= controller.threshold_)


@pytest.mark.parametrize("inputs", [9, 20, 100])
def test_the_mean_share_missed_is_just_under_alpha(inputs):
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        controller, (probs, truth) = RiskController(0.1).fit(*masks(rng, inputs)), masks(rng, 50)
        found.append(missed_shares(truth, controller.predict(probs)).mean())
    assert 0.1 - 1 / (inputs + 1) - 0.003 < np.mean(found) < 0.1 + 0.003


def test_every_form_of_the_same_masks_gives_one_threshold(tmp_path):
    probs, truth = masks(np.random.default_rng(0), 50)
    expected = RiskController().fit(probs, truth).predict(probs)
    void = np.pad(truth.astype("uint8"), [(0, 0), (0, 0), (0, 2)], constant_values=255)
    for outputs, labels, options in [
        (probs[..., None], truth, {}),
        (probs.reshape(50, -1).tolist(), truth.reshape(50, -1) * 1.0, {}),
        (logit(probs), truth, {"from_logits": True}),
        (np.stack([probs] * 2, axis=1), truth, {"sampled": True}),
        (
            np.pad(probs, [(0, 0), (0, 0), (0, 2)], constant_values=np.nan),
            void,
            {"ignore_class": 255},
        ),
    ]:
        RiskController(**options).fit(outputs, labels).save(tmp_path / "saved.h5")
        found = us.load(tmp_path / "saved.h5").predict(outputs).reshape(50, 6, -1)
        np.testing.assert_array_equal(found[..., :5], expected)
    assert found[..., 5:].all()  # what is unknown is kept


def test_a_map_of_classes_is_read_as_one_hot():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(30, 6, 4)), rng.integers(4, size=(30, 6))
    probs, one_hot = softmax(logits, axis=-1), np.eye(4)[labels]
    sets = RiskController(0.3, from_logits=True).fit(logits, labels).predict(logits)
    np.testing.assert_array_equal(sets, RiskController(0.3).fit(probs, one_hot).predict(probs))
    np.testing.assert_allclose(missed_shares(labels, sets), 1 - (sets * one_hot).sum(-1).mean(-1))


@pytest.mark.core
@pytest.mark.parametrize("sampled", [False, True])
def test_a_model_stands_for_its_outputs(sampled):
    probs, truth = masks(np.random.default_rng(0), 40)
    stack = [keras.layers.Dropout(1e-9), keras.layers.Dense(1, kernel_initializer="ones")]
    model, x = keras.Sequential([keras.Input((6, 5, 1)), *stack]), logit(probs)[..., None]
    model = us.models.stochastic_from_keras(model) if sampled else model
    stream = zip(np.split(x, 4), np.split(truth, 4), strict=True)
    controller = RiskController(model=model, num_samples=2).fit(stream)
    expected = RiskController().fit(probs, truth).predict(probs)
    found = controller.formula(keras.ops.convert_to_tensor(probs, "float32"))
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(found), expected)
    x[3, 0, 0], expected[3] = np.nan, True
    np.testing.assert_array_equal(controller.predict(x)[..., 0], expected)


def test_bad_input_is_named():
    probs, truth = masks(np.random.default_rng(0), 20)
    for arguments, message in [
        ((probs[:8], truth[:8]), "at least 9 calibration inputs, got 8"),
        ((probs, truth[1:]), "19 rows of labels"),
        ((probs, truth[:, :4]), "must have shape"),
        ((probs, 255 * truth), "ignore_class"),
        ((probs, 0 * truth), "No input has a true element"),
        ((logit(probs), truth), "from_logits=True"),
        ((np.where(truth, np.nan, probs), truth), "no NaN"),
        ((truth, probs), "whole numbers"),
        ((probs,), "got none"),
    ]:
        with pytest.raises(ValueError, match=message):
            RiskController().fit(*arguments)


def test_the_plot_shows_the_best_and_the_worst_mask():
    probs, truth = masks(np.random.default_rng(0), 20)
    shares = missed_shares(truth, probs > 0.5)
    histogram, *panels = us.plots.mask_misses(probs, truth, probs > 0.5, 0.1, 2).axes
    assert [line.get_xdata()[0] for line in histogram.lines] == [shares.mean(), 0.1]
    assert [each.get_title() for each in panels] == ["0% missed", f"{shares.max():.0%} missed"]


@pytest.mark.filterwarnings("ignore:The classes")
def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, rng = importlib.import_module("camvid_masks"), np.random.default_rng(0)
    images, labels = 255 * rng.random((20, 8, 8, 3)), rng.integers(12, size=(20, 8, 8))
    probs = keras.ops.convert_to_numpy(example.new_model()(images))
    example.study(probs, images, labels, tmp_path, 2)
    assert "RiskController" in capsys.readouterr().out
    assert (tmp_path / "cars.png").exists()


def test_masks_of_0_and_255_get_the_remedy_that_keeps_the_foreground():
    probs, truth = masks(np.random.default_rng(0), 20)
    with pytest.raises(ValueError, match="foreground of a mask, pass labels == 255"):
        RiskController().fit(probs, truth * np.uint8(255))


def test_it_warns_if_empty_inputs_leave_the_others_much_to_miss():
    probs, truth = np.random.default_rng(0).random((2, 200, 50))
    truth = (truth < probs) & (np.arange(200) < 25)[:, None]
    with pytest.warns(UserWarning, match="Only 25 of the 200 inputs.*may miss 76%"):
        masks = RiskController(0.1).fit(probs, truth).predict(probs)
    assert missed_shares(truth, masks)[:25].mean() == pytest.approx(0.76, abs=0.01)
