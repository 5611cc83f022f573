"""The third law: a row's result depends on that row alone, and on the model as it was at `fit`."""

import gc
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import uncertainty_suite as us

from .contract import (
    NEW,
    OLD,
    Specimen,
    close,
    depends_on_each_row_alone,
    same_distribution,
    subject_of,
    with_lively_weights,
)
from .zoo import VECTORS, ZOO, called, stack, tokens, transformer


def padded(x, more):
    return {name: np.pad(column, [(0, 0), (0, more)]) for name, column in x.items()}


@pytest.mark.core
def test_padding_changes_no_score():
    it = subject_of(ZOO["transformer"])
    for monitor in (
        us.monitors.get("auto", it.model),
        us.monitors.get("mds", it.model, layer_indices=["mixed"]),
        us.monitors.QuantifierMonitor(it.model, "mi", num_samples=8),
    ):
        monitor.fit(it.old, it.labels)
        close(monitor.get_scores(padded(it.new, 9)), monitor.get_scores(it.new), 1e-3)


def test_pooling_takes_the_real_positions():
    it = subject_of(ZOO["transformer"])
    inner = keras.Model(it.model.input, it.model.get_layer("mixed").output)
    maps, real = inner.predict(it.x, verbose=0), it.x["padding_mask"][..., None] > 0
    close(us.features.extract(it.model, it.x, layer="mixed"), maps.mean(axis=1, where=real))
    largest = maps.max(axis=1, where=real, initial=-1)
    close(us.features.extract(it.model, it.x, layer="mixed", pool="max"), largest)


def token_ids(rng, count):
    return tokens(rng, count)["token_ids"]


def tagger_with_a_keras_mask():
    parts = [
        layers.Embedding(12, 8, mask_zero=True),
        layers.Dropout(0.2),
        layers.Dense(3, "softmax"),
    ]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *parts])


def tagger_that_drops_its_mask():
    model = tagger_with_a_keras_mask()
    return keras.Sequential([*model.layers[:1], layers.Conv1D(8, 1), *model.layers[1:]])


TAGGERS = {
    "dropped mask": Specimen(
        lambda: called(tagger_that_drops_its_mask(), token_ids), token_ids, "pixels"
    ),
    "mask input": Specimen(lambda: transformer(for_each_token=True), tokens, "pixels"),
    "Keras mask": Specimen(tagger_with_a_keras_mask, token_ids, "pixels"),
}


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("name", TAGGERS)
def test_padded_tokens_are_not_scored(name):
    it = subject_of(TAGGERS[name])
    real = (it.x["token_ids"] if isinstance(it.x, dict) else it.x) > 0
    point, sampled = it.stochastic.predict_quantified(it.x, ["max_softmax", "mi"], 8)
    close(point[1][real], it.probs.max(axis=-1)[real])
    for classes, scores in (point, sampled):
        np.testing.assert_array_equal(np.isnan(scores), ~real)
        np.testing.assert_array_equal(classes == -1, ~real)
    scores = us.monitors.QuantifierMonitor(it.model, "max_softmax").get_scores(it.x)
    close(scores, -it.probs.max(axis=-1).mean(axis=1, where=real))


@pytest.mark.core
def test_shared_masks_are_those_of_training_and_the_same_for_all_rows():
    it = subject_of(ZOO["sequential"])

    def draw(x, count=16, **options):
        return it.stochastic.predict_samples(x, count, seed=0, shared_masks=True, **options)

    depends_on_each_row_alone(draw, it.new)
    close(draw(it.x, batch_size=5), draw(it.x))
    expected = it.in_training(np.arange(2))
    same_distribution(draw(it.x[:2], expected.shape[1]), expected)


@pytest.mark.parametrize("method", ["thr", "aps", "raps"])
def test_the_same_request_gets_the_same_sets_also_after_loading(method, tmp_path):
    it = subject_of(ZOO["sequential"])
    sets = us.calibration.ConformalClassifier(0.2, method, model=it.stochastic, num_samples=4)
    first = sets.fit(it.old, it.labels).predict(it.x)
    sets.save(tmp_path / "sets.h5")
    for again in (sets, us.load(tmp_path / "sets.h5", it.stochastic)):
        np.testing.assert_array_equal(again.predict(it.x), first)


@pytest.mark.parametrize("has_model", [True, False])
def test_a_row_with_nan_spoils_no_other(has_model):
    it, ours = subject_of(ZOO["sequential"]), us.calibration
    model, x = (it.model, it.x) if has_model else (None, it.probs)
    spoilt, good = x[NEW].copy(), np.arange(len(NEW)) != 2
    spoilt[2, 0] = np.nan

    def results(kind, *arguments, **settings):
        fitted = kind(*arguments, **settings, model=model).fit(x[OLD], it.labels)
        return fitted.predict(spoilt), fitted.predict(x[NEW])

    for scaler in (ours.TemperatureScaler, ours.VectorScaler, ours.IsotonicScaler):
        found, clean = results(scaler)
        close(found[good], clean[good])
        assert np.isnan(found[2]).all()
    for method in ("thr", "aps"):
        found, clean = results(ours.ConformalClassifier, 0.2, method)
        close(found[good], clean[good], 0)
        assert found[2].all()
    (classes, accepted), (_, clean) = results(ours.Abstainer, "max_softmax", coverage=0.9)
    close(accepted[good], clean[good], 0)
    assert classes[2] == -1 and not accepted[2]


def fitted_things(model, x, labels):
    """For each family, a fitted thing and the function that gives its results."""
    monitor = us.monitors.get("mds", model).fit(x, labels).calibrate(x, 0.2)
    scaler = us.calibration.TemperatureScaler(model=model).fit(x, labels)
    detector = us.drift.KernelMMDDriftDetector(
        feature_extractor=us.drift.ModelFeatures(model), seed=0
    ).fit(x)
    return [(monitor, monitor.get_scores), (scaler, scaler.predict), (detector, detector.score)]


def test_columns_are_matched_by_the_names_seen_at_fit():
    it = subject_of(ZOO["sequential"])
    frame = pd.DataFrame(it.x, columns=list("abcdef"))
    for _, results in fitted_things(it.model, frame.iloc[OLD], it.labels):
        close(results(frame[list("fedcba")]), results(frame))
        with pytest.raises(ValueError, match="'a'"):
            results(frame.rename(columns={"a": "z"}))


def test_another_dropout_rate_is_noticed():
    it, model = subject_of(ZOO["sequential"]), ZOO["sequential"].build()
    stochastic = us.models.stochastic_from_keras(model)
    monitor = us.monitors.QuantifierMonitor(model, "mi", num_samples=8).calibrate(it.x, 0.2)
    sets = us.calibration.ConformalClassifier(0.2, model=stochastic).fit(it.old, it.labels)
    model.layers[2].rate = 0.02
    for results in (monitor.evaluate, sets.predict):
        with pytest.raises(ValueError, match="changed"):
            results(it.new)


def test_pruning_a_large_kernel_is_noticed():
    model = with_lively_weights(stack(layers.Dense(600), layers.Dense(600, name="large")))
    x = VECTORS(np.random.default_rng(0), len(OLD))
    things = fitted_things(model, x, OLD % 3)
    kernel = keras.ops.convert_to_numpy(model.get_layer("large").kernel)
    model.get_layer("large").kernel.assign(kernel * (abs(kernel) > np.quantile(abs(kernel), 0.9)))
    for _, results in things:
        with pytest.raises(ValueError, match="changed"):
            results(x)


def test_a_file_refuses_a_model_with_another_rescaling(tmp_path):
    ours, other = (with_lively_weights(stack(first=[layers.Rescaling(s)])) for s in (1, 1 / 255))
    for thing, _ in fitted_things(ours, VECTORS(np.random.default_rng(0), len(OLD)), OLD % 3)[:2]:
        thing.save(tmp_path / "thing.h5")
        us.load(tmp_path / "thing.h5", ours)
        with pytest.raises(ValueError, match="another model"):
            us.load(tmp_path / "thing.h5", other)


@pytest.mark.core
@pytest.mark.parametrize("name", ["sequential", "subclassed"])
def test_nothing_of_ours_keeps_a_model_alive(name):
    def use():
        model, x = ZOO[name].build(), VECTORS(np.random.default_rng(0), len(OLD))
        for _, results in fitted_things(model, x, OLD % 3):
            results(x)
        us.models.stochastic_from_keras(model).predict_quantified(x, ["max_softmax", "mi"], 4)
        return [weakref.ref(each) for each in (model, *model.layers, *model.weights)]

    references = use()
    gc.collect(), gc.collect()
    assert [each() for each in references if each() is not None] == []


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_layer_that_shortens_sequences_of_any_length_has_no_padding():
    parts = [layers.Embedding(12, 4, mask_zero=True), layers.Conv1D(3, 3, activation="softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *parts])
    for length in (5, 7, 9):
        x = np.arange(length)[None, ::-1]
        _, top = us.models.stochastic_from_keras(model).predict_quantified(x, "max_softmax")
        close(top, keras.ops.convert_to_numpy(model(x)).max(axis=-1))


class TagsWithExtras(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.tags = layers.Embedding(12, 4, mask_zero=True), layers.Conv1D(3, 1)

    def call(self, x):
        return keras.ops.softmax(self.tags(self.words(x["words"])) + x["extra"][:, :1, None])


def tagger_with_two_inputs(words, extra, masking, second=None):
    """It drops its mask. With a `second` layer, it tags what that layer makes of `extra`."""
    hidden = layers.Conv1D(3, 1)(masking(words))
    if second is None:
        hidden += layers.Reshape((1, 3))(layers.Dense(3)(layers.Flatten()(extra)))
    else:
        hidden = second(extra) + keras.ops.mean(hidden, 1, keepdims=True)
    return keras.Model({"words": words, "extra": extra}, layers.Softmax()(hidden))


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize(
    "kind", ["features", "category", "float tokens", "frames", "subclassed", "decoder"]
)
def test_padding_is_found_beside_other_inputs_and_not_put_on_them(kind):
    ids = np.array([[3, 1, 0, 0], [2, 5, 7, 0]])
    words, extra, real = ids, np.ones((2, 4), "float32"), ids > 0
    masking, second = layers.Embedding(12, 4, mask_zero=True), None
    if kind == "category":
        extra = np.ones((2, 1), "int32")
    elif kind == "float tokens":
        words, masking = ids.astype("float32"), keras.Sequential([masking])
    elif kind == "frames":
        words, extra = ids[..., None].astype("float32"), np.ones((2, 6, 1), "float32")
        masking = layers.Masking()
    elif kind == "decoder":
        extra, second, real = np.ones_like(ids), layers.Embedding(12, 3), np.ones_like(real)
    x = {"words": words, "extra": extra}
    if kind == "subclassed":
        model = TagsWithExtras()
        model(x)
    else:
        declared = (keras.Input(a.shape[1:], dtype=a.dtype.name, name=key) for key, a in x.items())
        model = tagger_with_two_inputs(*declared, masking, second)
    _, top = us.models.stochastic_from_keras(model).predict_quantified(x, "max_softmax")
    np.testing.assert_array_equal(np.isnan(top), ~real)


class Scales(keras.Layer):
    def __init__(self):
        super().__init__()
        self.temperature, self.factors, self.options = 1.0, np.ones(12, "float32"), {"shift": 0.0}
        self.calls = 0

    def call(self, x):
        self.calls += 1
        return x * self.factors / self.temperature + self.options["shift"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: setattr(layer, "temperature", 5.0),
        lambda layer: layer.factors.fill(3),
        lambda layer: layer.options.update({"shift": 2.0}),
    ],
)
def test_an_edited_constant_of_a_custom_layer_is_followed_and_noticed(edit):
    model, x = with_lively_weights(stack(layer := Scales())), VECTORS(np.random.default_rng(0), 40)
    stochastic = us.models.stochastic_from_keras(model)
    sets = us.calibration.ConformalClassifier(0.2, model=model).fit(x, np.arange(40) % 3)
    stochastic.predict_quantified(x, "max_softmax")
    model(x)
    sets.predict(x)  # a counter is no change
    edit(layer)
    expected = keras.ops.convert_to_numpy(model(x)).max(axis=1)
    close(stochastic.predict_quantified(x, "max_softmax")[1], expected)
    with pytest.raises(ValueError, match="changed"):
        sets.predict(x)


def test_columns_are_matched_in_a_stream_of_data_frames():
    it = subject_of(ZOO["sequential"])
    frame = pd.DataFrame(it.x, columns=list("abcdef"))
    monitor = us.monitors.get("energy", it.model).calibrate(frame, 0.2)
    chunks = (frame.iloc[start : start + 16, ::-1] for start in (0, 16, 32))
    close(monitor.get_scores(chunks), monitor.get_scores(frame))


def test_state_that_a_file_would_lose_is_refused(tmp_path):
    class Forgetful(us.monitors.Monitor):
        def learn(self, logits):
            self.centre = logits.mean(axis=0)

        def score(self, logits):
            return abs(logits - self.centre).sum(axis=1)

    it = subject_of(ZOO["sequential"])
    with pytest.raises(ValueError, match="centre_"):
        Forgetful(it.model).fit(it.x).save(tmp_path / "monitor.h5")
