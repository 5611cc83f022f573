"""What `engine/internals.py` and the views assume of Keras."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from uncertainty_suite import engine
from uncertainty_suite.engine import Network, backend, internals

pytestmark = pytest.mark.core
X = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)


@pytest.fixture
def model():
    inner = keras.Sequential([layers.Dense(4, name="a"), layers.Dropout(0.5, name="b")], name="in")
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(2, "softmax", name="out")(inner(inputs) + inputs))


def test_paths_and_order_survive_saving(model, tmp_path):
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert [path for path, _ in engine.walk(each)] == ["in", "in/a", "in/b", "out"]


def test_only_an_unchanged_call_has_a_graph(model):
    class Doubled(keras.Sequential):
        def call(self, x):
            return 2 * super().call(x)

    assert internals.graph_of(model) is model
    assert internals.graph_of(model.get_layer("in")).outputs[0].shape == (None, 4)
    assert internals.graph_of(Doubled([keras.Input((4,)), layers.Dense(1)])) is None


def test_nodes_are_listed_as_they_run(model):
    called = []

    def call(operation, *args, **kwargs):
        called.append(operation)
        return operation(*args, **kwargs)

    outputs = internals.run_graph(model, internals.standardize_inputs(model, X), call)
    assert called == [node.operation for node in internals.nodes(model)]
    np.testing.assert_allclose(ops.convert_to_numpy(outputs), ops.convert_to_numpy(model(X)))


def test_a_view_runs_its_own_copies_and_the_original_does_not(model):
    def silence(original, copy):
        if original.name == "out":
            engine.override(copy, activation=lambda x: 0 * x)

    before = ops.convert_to_numpy(model(X))
    assert not Network.of(model).compile(engine.view(model, silence))(X).any()
    np.testing.assert_array_equal(ops.convert_to_numpy(model(X)), before)


def test_a_view_ignores_the_training_flag(model):
    found = engine.view(model)(X, training=True)
    np.testing.assert_array_equal(ops.convert_to_numpy(found), ops.convert_to_numpy(model(X)))


def test_a_program_writes_no_variable():
    class Counter(keras.Layer):
        def build(self, shape):
            self.count = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.count.assign_add(1)
            return x

    model = keras.Sequential([keras.Input((4,)), Counter()])
    Network.of(model).compile(engine.view(model))(X)
    assert model.get_weights() == [0]


def test_input_gradient_matches_the_formula():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "tanh", use_bias=False)])
    view, (kernel,) = engine.view(model), model.get_weights()
    runner = Network.of(model).compile(
        lambda x: backend.input_gradient(lambda x: ops.sum(view(x)), x)
    )
    np.testing.assert_allclose(runner(X), (1 - np.tanh(X @ kernel) ** 2) * kernel.T, atol=1e-5)


def test_layer_state_is_where_we_read_it(model):
    dense, dropout = model.get_layer("in").layers
    assert list(map(id, internals.own_variables(dense))) == list(map(id, dense.weights))
    assert internals.own_variables(model) == []
    assert internals.seed_generators(dropout) == [dropout.seed_generator]
    assert internals.held_value(dense.kernel).shape == (4, 4)
    assert internals.compile_arguments(model) is None
    model.compile("sgd", "mse")
    assert internals.compile_arguments(model)["loss"] == "mse"


def test_kerass_own_code_is_known_by_its_module():
    class Own(layers.Dense):
        pass

    assert internals.is_built_in(layers.Dense)
    assert not internals.is_built_in(Own)
    assert internals.is_built_in(keras.losses.get("mse"), "losses")
    assert internals.is_built_in(keras.losses.Huber(), "losses")
    assert not internals.is_built_in(layers.Dense, "losses")


def test_a_layer_that_derives_state_when_loaded_is_told_from_a_plain_one():
    for layer in (layers.Dense(1), layers.Conv2D(1, 1), layers.BatchNormalization()):
        assert internals.loads_only_variables(layer)
    assert not internals.loads_only_variables(layers.Normalization())
