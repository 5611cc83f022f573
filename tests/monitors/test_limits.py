"""Blind spots, extreme values, few rows and many classes."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import rel_entr, softmax
from scipy.stats import spearmanr

from uncertainty_suite import features, metrics, monitors

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def linear(kernel, activation="softmax"):
    head = layers.Dense(kernel.shape[1], activation, use_bias=False)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), head])
    model.set_weights([kernel])
    return model


def test_on_one_feature_a_monitor_tells_a_huge_value_apart_or_refuses():
    model, x = linear(np.array([[-1.0, 1.0]])), np.linspace(-1, 2, 120)[:, None]
    train = features.Activations(model, x, x[:, 0] > 0)
    new, refused = features.Activations(model, np.array([[0.5], [1e6]])), set()
    for name in monitors.names():
        try:
            usual, huge = monitors.get(name, model).fit(train).get_scores(new)
        except monitors.NotApplicable:
            refused.add(name)
        else:  # clipping is what react is for
            assert abs(usual - huge) > 1e-3 or name == "react", name
    assert refused == {"knn", "mahalanobis++", "nci", "fdbd", "vim", "ash_rand"}


def test_other_blind_monitors_refuse():
    rng = np.random.default_rng(0)
    model, x = linear(rng.normal(size=(4, 2))), rng.normal(size=(100, 4))
    on_a_line, mostly_zero = np.outer(x[:, 0], [1, 2, 3, 4]), x * (x > 1.8)
    for monitor, rows, labels in [
        (monitors.KNN(model), on_a_line, None),
        (monitors.RMD(model), x, np.zeros(100)),
        (monitors.ReAct(model), mostly_zero, None),
        (monitors.DICE(model, percentile=100), x, None),
    ]:
        with pytest.raises(monitors.NotApplicable, match=r"blind|alike"):
            monitor.fit(rows, labels)
    react = monitors.ReAct(model, percentile=99).fit(mostly_zero)
    react.percentile = react.get_parameter_bounds()["percentile"].low
    assert react.maximum_ > 0


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_features_of_an_extreme_size_rank_as_ordinary_ones(size):
    """The head undoes the size, so the logits stay the same."""
    rng = np.random.default_rng(0)
    kernel, x = rng.normal(size=(6, 3)), rng.random((200, 6)).astype("float32")
    names = set(monitors.names()) - {"odin", "gram", "ash_rand", "temperature"}  # have own units

    def scores(factor):
        model = linear(kernel / factor)
        team = [monitors.get(name, model) for name in sorted(names)]
        monitors.fit_all(team, factor * x[:170], (x[:170] @ kernel).argmax(axis=1))
        new = factor * (3 * x[170:] - 1)
        return monitors.score_all(team, features.Activations(model, new) if factor == 1 else new)

    for name, found, wanted in zip(sorted(names), scores(size), scores(1), strict=True):
        assert spearmanr(found, wanted)[0] > 0.99, name


def test_ten_thousand_classes_in_bounded_memory():
    rng = np.random.default_rng(0)
    kernel, x = rng.normal(size=(8, 10_000)), rng.normal(size=(103, 8))
    model, new = linear(kernel), x[100:]
    train = features.Activations(model, x[:100])
    cached = features.Activations(model, new)
    train.load("logits"), cached.load("logits")
    tracemalloc.start()
    team = [monitors.get(name, model).fit(train) for name in ("fdbd", "klmatching")]
    in_numpy = monitors.score_all(team, cached)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # a table of all pairs of classes has 400 MB
    fdbd, kl = monitors.score_all(team, new)
    np.testing.assert_allclose(in_numpy, [fdbd, kl], rtol=1e-3)
    known = softmax(x[:100] @ kernel, axis=1)
    templates = [known[known.argmax(1) == c].mean(axis=0) for c in np.unique(known.argmax(1))]
    for row, logits in enumerate(new @ kernel):
        assert kl[row] == pytest.approx(rel_entr(softmax(logits), templates).sum(1).min(), 1e-3)
        others = np.arange(10_000) != logits.argmax()
        gaps = np.linalg.norm(kernel[:, others] - kernel[:, ~others], axis=0)
        margin = np.mean((logits.max() - logits[others]) / gaps)
        assert fdbd[row] == pytest.approx(
            -margin / np.linalg.norm(new[row] - x[:100].mean(0)), 1e-3
        )


KINDS = {
    "1,000 classes": ((6,), (1000, "softmax"), lambda rng: rng.integers(1000, size=100)),
    "regressor": ((6,), (2,), lambda rng: rng.normal(size=(100, 2))),
    "multi-label": ((6,), (5, "sigmoid"), lambda rng: rng.random((100, 5)) < 0.3),
    "pixels": ((4, 4, 3), (3, "softmax"), lambda rng: rng.integers(3, size=(100, 4, 4))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_auto_fits_any_kind_of_model_on_a_hundred_rows(kind):
    (shape, arguments, labels), rng = KINDS[kind], np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input(shape), layers.Dense(16, "relu"), layers.Dense(*arguments)]
    )
    x = rng.normal(size=(200, *shape))
    monitor = monitors.Auto(model).fit(x[:100], labels(rng))
    scores = monitor.get_scores(features.Activations(model, np.vstack([x[100:], x[100:] + 4])))
    assert metrics.auroc(np.repeat([0, 1], 100), scores) > 0.9


def test_auto_says_how_many_rows_it_needs(reference):
    monitor = monitors.Auto(reference.model).fit(reference.x_train[:10], reference.y_train[:10])
    assert np.isfinite(monitor.get_scores(reference.train)).all()
    with pytest.raises(ValueError, match="at least 10 rows, got 9"):
        monitor.fit(reference.x_train[:9])
