"""All members in one traced graph."""

import keras
import numpy as np
import pytest

from uncertainty_suite.models import LazyEnsemble, Request


class Samples(keras.Layer):
    """The least that an exported model needs."""

    def __init__(self, loaded, **kwargs):
        super().__init__(**kwargs)
        self.loaded, self.built = loaded, True

    def compute_output_spec(self, inputs):
        self.trace = self.loaded.tracer(np.ones((1, 4), "float32"), Request(False, True))
        return super().compute_output_spec(inputs)

    def call(self, inputs):
        return self.trace(inputs, None)[0]

    def get_config(self):
        return {"loaded": keras.saving.serialize_keras_object(self.loaded)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["loaded"]))


@pytest.mark.core
@pytest.mark.filterwarnings("error:Skipping")
def test_a_model_that_owns_the_members_predicts_and_saves(tmp_path, by_keras):
    x = np.random.default_rng(0).normal(size=(9, 4)).astype("float32")

    def create(id_):
        scale = keras.layers.Normalization()
        scale.adapt(x * (id_ + 2))
        layers = [scale, keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    ensemble = LazyEnsemble(2, tmp_path / "ensemble")
    ensemble.create(create)
    inputs, expected = keras.Input((4,)), by_keras(ensemble, x)
    model = keras.Model(inputs, Samples(ensemble.in_memory())(inputs))
    assert ensemble.in_memory() is model.layers[-1].loaded
    model.save(tmp_path / "all.keras")
    for each in (model, keras.saving.load_model(tmp_path / "all.keras", {"Samples": Samples})):
        np.testing.assert_allclose(each.predict_on_batch(x), expected, atol=1e-6)
    ensemble.create(create, models=[1])
    assert ensemble.in_memory() is not model.layers[-1].loaded


def test_a_position_that_any_member_masks_is_padding(tmp_path):
    def create(id_):
        layers = [keras.layers.Masking(id_), keras.layers.Dense(2, "softmax")]
        return keras.Sequential([keras.Input((3, 1)), *layers])

    ensemble = LazyEnsemble(2, tmp_path)
    ensemble.create(create)
    x = np.arange(3, dtype="float32").reshape(1, 3, 1)
    trace = ensemble.tracer(x, Request(False, True))
    samples, point, [real] = trace(keras.ops.convert_to_tensor(x), None)
    assert (tuple(samples.shape), point) == ((1, 2, 3, 2), None)
    assert keras.ops.convert_to_numpy(real).tolist() == [[False, False, True]]
