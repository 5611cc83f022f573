"""The first law, for the forms of input and the meanings of outputs that the zoo does not vary."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import uncertainty_suite as us

from .contract import NEW, OLD, Specimen, Subject, close, subject_of
from .zoo import VECTORS, ZOO, only_on, stack


def top_by_each_entry_point(model, x):
    yield us.models.stochastic_from_keras(model).predict_quantified(x, "max_softmax")[1]
    yield -us.monitors.get("msp", model).get_scores(x)
    yield us.features.extract(model, x, "outputs").max(axis=1)


@pytest.mark.core
def test_a_data_frame_feeds_named_inputs_by_column_name():
    it = subject_of(ZOO["wide_and_deep"])
    frame = pd.DataFrame(it.x)
    for columns in (["income", "age", "city"], ["city", "age", "income"]):
        for top in top_by_each_entry_point(it.model, frame[columns]):
            close(top, it.probs.max(axis=1))
    judged = us.metrics.judge(frame.iloc[OLD], it.labels, "max_softmax", model=it.model)
    close(judged.table.nll.item(), -np.log(it.probs[OLD, it.labels]).mean())


def test_one_row_may_be_a_dict_of_scalars():
    it = subject_of(ZOO["wide_and_deep"])
    row = {name: column[3].item() for name, column in it.x.items()}
    for top in top_by_each_entry_point(it.model, row):
        close(top, it.probs[3:4].max(axis=1))


@only_on("tensorflow")
def test_a_distributed_data_set_is_read():
    import tensorflow as tf

    it = subject_of(ZOO["sequential"])
    batches = tf.data.Dataset.from_tensor_slices(it.x).batch(20)
    distributed = tf.distribute.MirroredStrategy(["CPU:0"]).experimental_distribute_dataset(batches)
    for top in top_by_each_entry_point(it.model, distributed):
        close(top, it.probs.max(axis=1))


@only_on("tensorflow")
def test_a_feature_space_with_strings_reads_a_data_set_and_a_data_frame():
    import tensorflow as tf

    frame = pd.DataFrame({"plan": ["free", "pro", "team", "pro"], "age": np.float32([1, 5, 2, 9])})
    batches = tf.data.Dataset.from_tensor_slices(frame.to_dict("list")).batch(3)
    space = keras.utils.FeatureSpace({"plan": "string_categorical", "age": "float_normalized"})
    space.adapt(batches)
    model = keras.Model(
        space.get_inputs(), layers.Dense(3, "softmax")(space.get_encoded_features())
    )
    expected = model.predict(batches, verbose=0).max(axis=1)
    for x in (batches, frame):
        for top in top_by_each_entry_point(model, x):
            close(top, expected)


@pytest.mark.parametrize("name", ["own_predict_step", "own_predict"])
def test_hidden_layers_see_the_inputs_that_predict_gives_them(name):
    it, plain = subject_of(ZOO[name]), ZOO["subclassed"].build()
    close(us.features.extract(it.model, it.x), us.features.extract(plain, it.x / 255))
    ours = us.monitors.get("auto", it.model).fit(it.old, it.labels).get_scores(it.new)
    theirs = us.monitors.get("auto", plain).fit(it.old / 255, it.labels).get_scores(it.new / 255)
    close(ours, theirs, 0.02)


def quartic(targets, predicted):
    return ops.mean((targets - predicted) ** 4, axis=-1)


@pytest.fixture(params=[quartic, None], ids=["custom loss", "not compiled"])
def linear(request):
    """Three linear outputs, of which the model does not say what they are."""

    def make():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(12, "relu"), layers.Dense(3)])
        if request.param:
            model.compile("sgd", request.param)
        return model

    return Subject(Specimen(make, VECTORS, "values"))


def test_real_targets_show_that_a_model_is_a_regressor(linear):
    with pytest.raises(us.monitors.NotApplicable):
        us.monitors.get("msp", linear.model).fit(linear.old, linear.labels)
    auto = us.monitors.get("auto", linear.model).fit(linear.old, linear.labels)
    assert auto.calibrate(linear.x, 0.1).evaluate(5 * linear.new).all()


def test_class_labels_or_from_logits_show_that_outputs_are_logits(linear):
    expected = -ops.convert_to_numpy(ops.softmax(linear.outputs)).max(axis=1)
    by_labels = us.monitors.get("msp", linear.model).fit(linear.old, OLD % 3)
    close(by_labels.get_scores(linear.x), expected)
    close(us.monitors.get("msp", linear.model, from_logits=True).get_scores(linear.x), expected)


def test_with_neither_the_outputs_are_not_guessed(linear):
    with pytest.raises(ValueError, match="from_logits"):
        us.monitors.get("msp", linear.model).get_scores(linear.x)
    with pytest.raises(ValueError, match="from_logits"):
        us.models.stochastic_from_keras(linear.model).predict_quantified(linear.x, "max_softmax")


class FillsIn(keras.Layer):
    def call(self, x):
        return ops.where(ops.isnan(x), 0.0, x)


def with_gaps(rng, count):
    x = VECTORS(rng, count)
    return np.where(rng.uniform(size=x.shape) < 0.2, np.nan, x)


FILLS_IN = Specimen(lambda: stack(layers.Dropout(0.3), first=[FillsIn()]), with_gaps)


def test_a_model_that_fills_in_nan_is_trusted_by_quantifiers_and_monitors():
    it = subject_of(FILLS_IN)
    top, has_gap = it.probs.max(axis=1), np.isnan(it.x).any(axis=1)
    close(it.stochastic.predict_quantified(it.x, "max_softmax", handles_nan=True)[1], top)
    close(us.monitors.get("msp", it.model, handles_nan=True).get_scores(it.x), -top)
    assert (np.isinf(us.monitors.get("msp", it.model).get_scores(it.x)) == has_gap).all()
    auto = us.monitors.get("auto", it.model, handles_nan=True).fit(it.old, it.labels)
    close(auto.get_scores(it.new), auto.get_scores(np.nan_to_num(it.new)))


def test_a_model_that_fills_in_nan_is_trusted_by_sets_and_judge():
    it = subject_of(FILLS_IN)
    sets = us.calibration.ConformalClassifier(0.2, "thr", model=it.model, handles_nan=True)
    on_arrays = us.calibration.ConformalClassifier(0.2, "thr").fit(it.probs[OLD], it.labels)
    close(sets.fit(it.old, it.labels).predict(it.new), on_arrays.predict(it.probs[NEW]), 0)
    judged = us.metrics.judge(it.old, it.labels, "max_softmax", model=it.model, handles_nan=True)
    close(judged.table.nll.item(), -np.log(it.probs[OLD, it.labels]).mean())


@pytest.mark.parametrize("kind", ["ModelFeatures", "UncertaintyFeatures"])
def test_a_model_that_fills_in_nan_is_trusted_by_drift_detectors(kind):
    it = subject_of(FILLS_IN)

    def statistic(old, new, **options):
        extractor = getattr(us.drift, kind)(it.model, **options)
        return (
            us.drift.KernelMMDDriftDetector(feature_extractor=extractor, seed=0).fit(old).score(new)
        )

    filled = statistic(np.nan_to_num(it.old), np.nan_to_num(it.new))
    close(statistic(it.old, it.new, handles_nan=True), filled)
