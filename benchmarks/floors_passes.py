"""The floors of floors.py: passes of a plain network, compiled by hand on TensorFlow."""

import functools
import math
import statistics

import harness
import keras
import tensorflow as tf
from floors_networks import BATCH, compiled, take
from optree import tree_map

USUAL = 1000


def median_of(measure, budget):
    """The median of `measure()`, repeated for `budget` seconds, and thrice unless it is slow."""
    times = []
    while sum(times) < (budget if len(times) >= 3 else max(budget, 0.5)):
        times.append(measure())
    return statistics.median(times)


def warm(job, budget=0.3, long=math.inf):
    """The usual time of `job`. The first call is left out, unless it is too `long` to repeat."""
    first = harness.seconds(job)
    return first if first > long else median_of(lambda: harness.seconds(job), budget)


def reading(network, interface):
    """The time to go through the usual rows as a data set."""
    fed = network.fed(USUAL, interface)
    return 0 if interface == "arrays" else warm(lambda: list(fed.x), 0.03)


class Floor:
    """The least time for `step(x, y)` over a network's rows: with XLA or not, in any of `sizes`."""

    def __init__(self, network, step, sizes=(125, 500, 1000)):
        self._data, self._step, self._sizes = (network.x, network.y), step, sizes
        self._program = functools.cache(self._compile)
        self._setting = functools.cache(self._best_setting)

    @functools.cached_property
    def start(self):
        """What a first call takes beyond a later one. XLA would only make it longer."""

        def first():
            return harness.seconds(lambda: self._job(self._compile(False), 1, 1)())

        return median_of(first, 0)

    def seconds(self, rows):
        """Timed anew for each cell, since a shared machine's speed drifts."""
        return warm(self._job(*self._setting(min(rows, USUAL)), rows), 0.05)

    def _best_setting(self, rows):
        @functools.cache
        def row_time(xla, size):
            tried = min(rows, 4 * size)
            return warm(self._job(self._program(xla), size, tried), 0.03) / tried

        sizes = [min(size, rows) for size in self._sizes]
        xla = min((False, True), key=lambda xla: row_time(xla, sizes[0]))
        return self._program(xla), min(sizes, key=lambda size: row_time(xla, size))

    def _compile(self, xla):
        specs = tree_map(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), self._data)
        function = tf.function(self._step, jit_compile=xla, autograph=False)
        return function.get_concrete_function(*specs)

    def _job(self, program, size, rows):
        batches = [take(self._data, slice(i, min(i + size, rows))) for i in range(0, rows, size)]
        return lambda: [program(*tree_map(tf.constant, b)).numpy() for b in batches]


def forward(network, model):
    return Floor(network, lambda x, y: model(x, training=False))


def sampling(network, model, samples):
    """What comes before the dropout once, and the rest `samples` times. It draws no masks."""
    trunk = keras.Model(model.input, model.get_layer("dropout").input)

    def step(x, y):
        repeated = tf.repeat(trunk(x, training=False), samples, axis=0)
        return model.layers[-1](model.get_layer("hidden")(repeated))

    return Floor(network, step)


def training(network, model):
    """The model's own training step. The batch size is part of the job, so it is not chosen."""
    compiled(model).test_on_batch(*take((network.x, network.y), slice(1)))  # builds the loss
    model.optimizer.build(model.trainable_variables)
    return Floor(network, lambda x, y: model.train_step((x, y))["loss"], sizes=[BATCH])
