"""Work under `own_global_state` leaves no trace, whatever Keras changes in place."""

import random

import keras
import numpy as np
import pytest
from keras.src.backend.common.global_state import get_global_attribute

from uncertainty_suite.engine import global_state

pytestmark = pytest.mark.core


def lazily_made_variable():
    with keras.StatelessScope():
        return keras.Variable("ones", (2,))


def test_variables_that_were_made_inside_are_not_initialised_again():
    lazily_made_variable()  # from now on Keras has a list of uninitialised variables
    for _ in range(2):
        with global_state.own_global_state({}):
            lazily_made_variable()
    np.testing.assert_array_equal(lazily_made_variable().numpy(), [1, 1])


def test_the_callers_uninitialised_variables_are_left_to_the_caller():
    with keras.StatelessScope(initialize_variables=False):
        waiting = keras.Variable("ones", (2,))
    with global_state.own_global_state({}):
        lazily_made_variable()
    lazily_made_variable()
    np.testing.assert_array_equal(waiting.numpy(), [1, 1])


def test_scopes_and_names_stay_apart():
    number = keras.backend.get_uid("apart")
    with keras.RematScope(), keras.name_scope("outer"):
        with global_state.own_global_state({}):
            assert keras.Variable(1.0, name="inner").path == "inner"
            keras.backend.get_uid("apart")
            keras.RematScope().__enter__()  # as after an interrupt
        assert keras.Variable(1.0, name="mine").path == "outer/mine"
    assert get_global_attribute("remat_scope_stack") == []
    assert keras.backend.get_uid("apart") == number + 1


def test_the_callers_stream_of_random_numbers_goes_on():
    def second_draw(between):
        with global_state.own_global_state({}):
            keras.utils.set_random_seed(0)
            keras.random.normal((3,))
            between()
            return keras.ops.convert_to_numpy(keras.random.normal((3,)))

    def other_work():
        with global_state.own_global_state({}):
            keras.random.normal((3,))

    np.testing.assert_array_equal(second_draw(other_work), second_draw(lambda: None))


def test_seeding_draws_what_keras_draws_also_when_a_seed_is_repeated():
    def draws(set_seed):
        with global_state.own_global_state({}):
            set_seed()
            numbers = [random.random(), np.random.random(), keras.random.normal(())]  # noqa: NPY002
            if keras.backend.backend() == "tensorflow":
                import tensorflow as tf

                shuffled = tf.data.Dataset.range(30).batch(30).map(tf.random.shuffle)
                numbers += [tf.random.normal(()), *next(iter(shuffled))]
            return [*map(float, numbers)]

    first, again = draws(global_state.seeding(918)), draws(global_state.seeding(918))
    assert first == again == draws(lambda: keras.utils.set_random_seed(918))
    assert first != draws(global_state.seeding(919))
