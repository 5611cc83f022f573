"""Quantifiers run inside the model's program. The same formulas on the host are the oracle."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats

import uncertainty_suite as us
from uncertainty_suite.engine import backend, programs
from uncertainty_suite.quantifiers.arrays import argmax, namespace
from uncertainty_suite.quantifiers.stopping import student_tail


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """What happens, in order: "start", or the number of elements that the host waits for."""
    seen, start, result = [], programs.Program.start, programs.Started.result

    def starting(self, *args, **kwargs):
        seen.append("start")
        return start(self, *args, **kwargs)

    def waiting(self):
        found = result(self)
        seen.append(sum(x.size for x in keras.tree.flatten(found) if x is not None))
        return found

    monkeypatch.setattr(backend, "scores_in_programs", lambda **_: True)  # as on a GPU
    monkeypatch.setattr(programs.Program, "start", starting)
    monkeypatch.setattr(programs.Started, "result", waiting)
    return seen


def fetched(events, call):
    events.clear()
    call()
    return [each for each in events if each != "start"]


class Jitter(keras.Layer):
    """Each of its samples takes a pass."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, x, training=False):
        return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds) if training else x


@pytest.mark.core
def test_every_quantifier_gives_what_it_gives_on_the_host(classifier, rows):
    x = rows(9, 6)
    x[4, 0] = np.nan
    names = ["vr", "pe", "mi", "ms", "std", "interval"]
    expected = us.quantify(classifier.predict_samples(x, 20, seed=0), names)
    found = classifier.predict_quantified(x, names, 20, seed=0)
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        assert ours.dtype == theirs.dtype and ours.flags.writeable
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("noise", [lambda: layers.Dropout(0.5), Jitter])
def test_the_host_waits_once_a_batch_for_results_of_a_fixed_size(build, rows, events, noise):
    model, x = build((6,), noise(), layers.Dense(30, "softmax")), rows(8, 6)
    model.predict_quantified(x, "mi", 4)
    for count in (4, 24):
        assert fetched(events, lambda n=count: model.predict_quantified(x, "mi", n)) == [8 * 7]


@pytest.mark.core
def test_the_next_batch_is_started_before_one_is_waited_for(classifier, rows, events):
    fetched(events, lambda: classifier.predict_quantified(rows(12, 6), "vr", 4, batch_size=4))
    assert events == ["start", "start", 28, "start", 28, 28]


@pytest.mark.core
def test_the_stopping_rule_fetches_no_samples_and_decides_as_the_host_does(
    classifier, rows, events, monkeypatch
):
    def call():
        return classifier.predict_quantified(rows(6, 6), ["pe", "pcs"], 16, seed=0, tolerance=0.05)

    assert max(fetched(events, call)) == 6 * 17
    on_device = call()
    monkeypatch.setattr(backend, "scores_in_programs", lambda **_: False)
    np.testing.assert_allclose(on_device, call(), atol=1e-5)


@pytest.mark.core
def test_a_users_formula_is_traced_if_it_can_be_and_follows_its_settings(classifier, rows, events):
    class Shifted(us.quantifiers.Quantifier):
        takes_samples, shift = True, 0.0

        def calculate(self, probs):
            mean = namespace(probs).mean(probs, axis=1)
            return argmax(mean), next(mean[:, i] + self.shift for i in range(1))

    class NeedsValues(Shifted):
        def calculate(self, probs):
            mean = namespace(probs).mean(probs, axis=1)
            return argmax(mean), np.array(mean.tolist())[:, 0]

    x, shifted = rows(4, 6), Shifted()
    samples = classifier.predict_samples(x, 16, seed=0)
    for quantifier, shift in [(shifted, 0), (shifted, 2), (NeedsValues(), 0)]:
        quantifier.shift = shift
        events.clear()
        scores = classifier.predict_quantified(x, quantifier, 16, seed=0)[1]
        np.testing.assert_allclose(scores, samples[..., 0].mean(axis=1) + shift, atol=1e-5)
        assert quantifier is not shifted or events[-1] == 4 * 7


def test_a_formula_that_calls_the_users_own_code_is_never_frozen(classifier, rows):
    factors = []

    def factor():
        return factors[-1]

    class Scaled(us.quantifiers.Quantifier):
        def calculate(self, probs):
            return argmax(probs), namespace(probs).sum(probs, axis=1) * factor()

    for value in (2, 3):
        factors.append(value)
        scores = classifier.predict_quantified(rows(2, 6), Scaled())[1]
        np.testing.assert_allclose(scores, value, rtol=1e-5)


@pytest.mark.core
def test_a_spread_far_from_zero_keeps_its_precision(build):
    model, x = build((2,), layers.GaussianNoise(0.18)), np.full((50, 2), 1e6)
    samples = model.predict_samples(x, 64, seed=0)
    exact = samples.astype(float)
    for mean, std in (model.predict_quantified(x, "std", 64, seed=0), us.quantify(samples, "std")):
        np.testing.assert_allclose(std, exact.std(axis=1), rtol=1e-4)
        np.testing.assert_allclose(mean, exact.mean(axis=1), rtol=0, atol=0.04)


@pytest.mark.parametrize("freedom", [7, 15, 63])
def test_students_tail_is_scipys(freedom):
    t = np.linspace(-12, 12, 481)
    np.testing.assert_allclose(student_tail(t, freedom), stats.t.sf(t, freedom), atol=1e-3)


def test_an_enormous_number_of_samples_is_refused(classifier, rows):
    with pytest.raises(ValueError, match="at most 1,000,000"):
        classifier.predict_quantified(rows(1, 6), "mi", 10**9)


@pytest.mark.core
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX gives NaN")
def test_a_token_out_of_range_is_refused_under_xla_too(build):
    parts = [layers.Embedding(5, 4), layers.Dropout(0.5), layers.Flatten(), layers.Dense(16)]
    model, x = build((3,), *parts), np.ones((6, 3))
    model.predict_quantified(x, "std")
    x[5, 1] = 5
    with pytest.raises(Exception, match=r"not in \[0, 5\)"):
        model.predict_quantified(x, "std")
