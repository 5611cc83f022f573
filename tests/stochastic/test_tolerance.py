"""Adaptive sampling, on models whose true scores are known."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats

import uncertainty_suite as us
from uncertainty_suite.engine import Sampler


class Count(us.quantifiers.Quantifier):
    """Predicts how many samples it was given, and scores their mean."""

    takes_samples = True
    reads = "values"

    def calculate(self, samples):
        return np.full(len(samples), samples.shape[1]), samples.mean(axis=1)[:, 0]


@pytest.fixture(scope="module")
def noisy_sigmoid(build):
    """`noisy_sigmoid(units)` adds standard normal noise to its inputs, which are logits."""
    return functools.cache(
        lambda units: build((units,), layers.GaussianNoise(1.0), layers.Activation("sigmoid"))
    )


@pytest.mark.core
def test_each_input_stops_when_its_standard_error_is_reached(build):
    model = build((1,), layers.GaussianDropout(0.5))  # the standard deviation is the input
    x = np.tile([[0.01], [0.7], [5], [np.nan]], (100, 1))
    counts, means = model.predict_quantified(x, Count(), 100, seed=0, tolerance=0.1)
    assert (counts[0::4] == 8).all() and (counts[2::4] == 100).all()
    assert counts[1::4].mean() == pytest.approx((0.7 / 0.1) ** 2, rel=0.35)
    assert np.isnan(means[3::4]).all()
    samples = model.predict_samples(x, 100, seed=0)[..., 0]
    expected = [row[:count].mean() for row, count in zip(samples, counts, strict=True)]
    np.testing.assert_allclose(means, expected, rtol=1e-4)


def test_a_narrow_unanimous_vote_is_not_taken_for_certainty(noisy_sigmoid):
    model = noisy_sigmoid(1)
    x = np.full((500, 1), stats.norm.isf(0.1))  # eight votes agree 43% of the time
    scores = model.predict_quantified(x, "var_ratio", seed=0, tolerance=0.03)[1]
    assert (scores == 0).mean() < 0.05
    assert scores.mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("as_confidence", [None, True])
def test_undrawn_votes_are_filled_in_with_their_chance(noisy_sigmoid, as_confidence):
    model = noisy_sigmoid(2)
    chances = np.array([0.03, 0.2])  # of a vote for class 0, in each of two units
    x = np.tile(stats.norm.isf(chances), (2000, 1))
    _, scores = model.predict_quantified(x, "vr", 64, None, as_confidence, seed=0, tolerance=0.2)
    scores = -scores if as_confidence else scores
    assert (scores > 0).all() and (scores <= 0.5).all()  # of eight votes, 78% are unanimous
    np.testing.assert_allclose(scores.mean(axis=0), chances + 0.02, atol=0.02)  # errs towards doubt
    counted = model.predict_quantified(x, "vr", 8, seed=0)[1]
    assert (np.square(scores - chances).mean(0) < np.square(counted - chances).mean(0)).all()


@pytest.mark.parametrize("as_confidence", [None, True])
def test_inputs_that_never_settle_get_the_full_result(noisy_sigmoid, as_confidence):
    model = noisy_sigmoid(1)
    x, options = np.linspace(-1, 1, 30)[:, None], {"as_confidence": as_confidence, "seed": 0}
    early = model.predict_quantified(x, ["vr", "pe"], tolerance=1e-6, **options)
    np.testing.assert_allclose(early, model.predict_quantified(x, ["vr", "pe"], **options), 1e-5)


@pytest.mark.parametrize(("trunk", "count"), [(4, 8), (256, 64)])
def test_all_samples_are_drawn_where_rounds_would_cost_more(build, rows, trunk, count):
    shared = [layers.Dense(trunk), layers.Dense(4)]
    model = build((6,), *shared, layers.GaussianNoise(0.01), layers.Dense(1))
    assert (model.predict_quantified(rows(5, 6), Count(), tolerance=1.0)[0] == count).all()


def test_rare_noise_is_waited_for(build):
    scores = build((1,), layers.Dropout(0.1)).predict_quantified(
        np.ones((200, 1)), "std", seed=0, tolerance=0.01
    )[1]
    assert (scores == 0).mean() < 0.02  # eight samples are all alike 43% of the time


def test_the_batch_size_and_a_point_quantifier_change_nothing(classifier, rows):
    x = rows(50, 6)
    alone = classifier.predict_quantified(x, "pe", seed=0, tolerance=0.05)
    both = classifier.predict_quantified(x, ["pe", "pcs"], batch_size=4, seed=0, tolerance=0.05)
    np.testing.assert_allclose(both, [alone, classifier.predict_quantified(x, "pcs")], atol=1e-5)
    assert classifier.predict_quantified(x[:0], "vr", tolerance=0.05)[1].shape == (0,)


@pytest.mark.parametrize("tolerance", [0, -1, np.nan, "0.1", True])
def test_a_bad_tolerance_is_refused(classifier, rows, tolerance):
    with pytest.raises(ValueError, match="above 0"):
        classifier.predict_quantified(rows(2, 6), "vr", tolerance=tolerance)


def test_a_tolerance_may_be_any_kind_of_number(build):
    model = build((1,), layers.GaussianNoise(0.01))
    counts = model.predict_quantified(np.ones((3, 1)), Count(), tolerance=np.int64(1))[0]
    assert (counts == 8).all()


def test_no_pass_has_more_inputs_than_the_batch_size(classifier, rows, monkeypatch):
    x, sizes = rows(50, 6), []
    start = Sampler._passes

    def counted(self, job):
        sizes.append(len(job.rows))
        return start(self, job)

    monkeypatch.setattr(Sampler, "_passes", counted)
    classifier.predict_quantified(x, ["pe", "pcs"], batch_size=4, tolerance=0.05)
    assert max(sizes) == 4


def test_an_output_without_noise_keeps_no_input_sampling():
    inputs = keras.Input((2,))
    outputs = {"noisy": layers.GaussianNoise(0.01)(inputs), "fixed": layers.Softmax()(inputs)}
    model = us.models.StochasticFunctional(inputs, outputs)
    wanted = {"noisy": Count(), "fixed": "pcs"}
    results = model.predict_quantified(np.ones((5, 2)), wanted, tolerance=0.1)
    assert (results["noisy"][0] == 8).all()


def test_a_nan_in_one_score_does_not_settle_the_others(build):
    class Partly(Count):
        def calculate(self, samples):
            counts, means = super().calculate(samples)
            return counts, np.stack([means, means * np.nan], axis=1)

    model = build((1,), layers.GaussianNoise(1.0))
    assert (model.predict_quantified(np.ones((5, 1)), Partly(), tolerance=0.01)[0] == 64).all()


def test_a_quantifier_of_ones_own_sees_a_large_map_whole(build):
    model = build((200, 200, 1), layers.GaussianNoise(1.0))

    class Overall(Count):
        def calculate(self, samples):
            return super().calculate(samples.mean(axis=(2, 3)))

    counts, means = model.predict_quantified(np.ones((2, 200, 200, 1)), Overall(), tolerance=0.01)
    assert (counts == 8).all()
    np.testing.assert_allclose(means, 1, atol=0.01)


@pytest.mark.parametrize(("quantifier", "tolerance"), [("mi", 0.05), ("pe", 0.1), ("vr", 0.05)])
def test_rare_doubt_is_not_missed(trained_on_digits, digits, quantifier, tolerance):
    """With dropout on the pixels, one sample in ten can be sure of another digit."""
    early, full = (
        trained_on_digits.predict_quantified(digits.x_test, quantifier, seed=0, tolerance=each)[1]
        for each in (tolerance, None)
    )
    assert (early < full - 3 * tolerance).mean() <= 0.01
    assert 0 < abs(early - full).mean() < tolerance / 2


def test_a_regressors_spread_is_not_missed_where_one_input_decides_it(build, rows):
    model, x = (
        build((6,), layers.Dropout(0.1), layers.Dense(16, "relu"), layers.Dense(1)),
        rows(600, 6),
    )
    early, full = (model.predict_quantified(x, "std", seed=0, tolerance=t)[1] for t in (0.05, None))
    assert (early < full - 0.15).mean() <= 0.01 and 0 < abs(early - full).mean() < 0.025


@pytest.fixture(scope="module")
def trained_on_digits(digits):
    keras.utils.set_random_seed(0)
    stack = [layers.Dropout(0.2), layers.Dense(100, "relu"), layers.Dense(10, "softmax")]
    model = us.models.StochasticSequential([keras.Input((64,)), *stack])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(np.tile(digits.x_train, (40, 1)), np.tile(digits.y_train, 40), 200, verbose=0)
    return model
