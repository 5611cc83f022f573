"""Each quantifier against a row-by-row oracle that shares no code with it."""

import statistics
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import uncertainty_suite as us
from uncertainty_suite.quantifiers import MeanVariance, PredictionInterval, Quantifier


def vote(samples):
    counts = Counter(int(np.argmax(p)) for p in samples)
    winner = min(counts, key=lambda label: (-counts[label], label))
    return winner, counts[winner]


def bits(p):
    return stats.entropy(p, base=2)


POINT = {
    "max_softmax": lambda p: (np.argmax(p), max(p)),
    "pcs": lambda p: (np.argmax(p), sorted(p)[-1] - sorted(p)[-2]),
    "softmax_entropy": lambda p: (np.argmax(p), bits(p)),
    "deep_gini": lambda p: (np.argmax(p), 1 - np.dot(p, p)),
}
SAMPLED = {
    "var_ratio": lambda P: (vote(P)[0], 1 - vote(P)[1] / len(P)),
    "pred_entropy": lambda P: (vote(P)[0], bits(sum(P))),
    "mutual_information": lambda P: (vote(P)[0], bits(sum(P)) - statistics.mean(map(bits, P))),
    "mean_softmax": lambda P: (np.argmax(sum(P)), max(sum(P)) / len(P)),
    "std": lambda P: (sum(P) / len(P), [statistics.pstdev(column) for column in P.T]),
}


def test_every_built_in_quantifier_has_an_oracle():
    known = map(us.quantifiers.get, us.quantifiers.names())
    ours = {each.name for each in known if type(each).__module__.startswith("uncertainty_suite.")}
    assert ours == {*POINT, *SAMPLED, "interval", "model_variance"}  # those are in tests/regression


def random_probs(seed, *shape):
    return np.random.default_rng(seed).dirichlet(np.full(shape[-1], 0.4), shape[:-1])


@pytest.mark.parametrize("classes", [2, 5, 40])
@pytest.mark.parametrize("name", POINT | SAMPLED)
def test_values(name, classes):
    probs = random_probs(classes, 30, 6, classes)
    outputs = probs[:, 0] if name in POINT else probs
    expected = [(POINT | SAMPLED)[name](row) for row in outputs]
    for found, wanted in zip(us.quantify(outputs, name), zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.core
@pytest.mark.parametrize(
    "quantifier", [*POINT, *SAMPLED, PredictionInterval(0.5), MeanVariance(0, std=1).interval()]
)
def test_the_same_lines_run_on_tensors(quantifier):
    from keras import ops

    quantifier = us.quantifiers.get(quantifier)
    probs = random_probs(0, 9, 6, 4).astype("float32")
    outputs = probs if quantifier.takes_samples else probs[:, 0]
    found = quantifier.calculate(ops.convert_to_tensor(outputs))
    for tensor, array in zip(found, quantifier.calculate(outputs), strict=True):
        np.testing.assert_allclose(ops.convert_to_numpy(tensor), array, atol=1e-5)


def test_certainty_has_entropy_zero():
    _, scores = us.quantify([[1.0, 0.0]], "softmax_entropy")
    assert scores[0] == 0 and not np.signbit(scores[0])


def test_ties_go_to_the_lowest_class():
    prediction, margin = us.quantify([[0.2, 0.4, 0.4]], "pcs")
    assert (prediction[0], margin[0]) == (1, 0)
    assert us.quantify([[[0, 0, 1.0], [0, 1.0, 0]]], "var_ratio")[0] == [1]


@pytest.mark.parametrize("shape", [(40, 3), (3, 40)])
def test_a_tied_sample_has_one_vote_also_beside_an_unknown_row(shape):
    probs = np.random.default_rng(0).multinomial(4, [1 / 3] * 3, shape) / 4
    expected = [SAMPLED["var_ratio"](row) for row in probs[1:]]
    probs[0] = np.nan
    found = np.transpose(us.quantify(probs, "var_ratio"))
    np.testing.assert_allclose(found, [(-1, np.nan), *expected])
    unknown_and_tied = [[[np.nan, np.nan]] * 2, [[0.5, 0.5]] * 2]
    np.testing.assert_array_equal(us.quantify(unknown_and_tied, "var_ratio")[1], [np.nan, 0])


def test_mutual_information_is_never_negative():
    same = np.repeat(random_probs(1, 500, 1, 7).astype("float32"), 13, axis=1)
    scores = us.quantify(same, "mi")[1]
    assert scores.min() >= 0 and scores.max() < 1e-5


@pytest.mark.parametrize(("samples", "coverage"), [(19, 0.9), (64, 0.9), (40, 0.95), (5, 0.5)])
def test_an_interval_covers_a_further_sample(samples, coverage):
    draws = np.random.default_rng(0).uniform(size=(20_000, samples + 1))
    bounds, width = us.quantify(draws[:, 1:], PredictionInterval(coverage))
    tails = [(1 - coverage) / 2, (1 + coverage) / 2]
    np.testing.assert_allclose(bounds.T, np.quantile(draws[:, 1:], tails, 1, method="weibull"))
    np.testing.assert_allclose(width, bounds[:, 1] - bounds[:, 0])
    inside = (bounds[:, 0] <= draws[:, 0]) & (draws[:, 0] <= bounds[:, 1])
    assert inside.mean() == pytest.approx(coverage, abs=0.01)


@pytest.mark.parametrize(
    ("spread", "encode"), [("std", np.sqrt), ("variance", np.abs), ("log_variance", np.log)]
)
def test_variance_splits_into_noise_and_model(spread, encode):
    means, variances = np.array([[1.0, 3.0]]), encode(np.array([[2.0, 14.0]]))
    layouts = [
        (np.stack([means, variances], -1), 0, 1),
        ({"mu": means, "s": variances}, "mu", "s"),
        ([variances, means], 1, 0),
    ]
    for outputs, mean_at, spread_at in layouts:
        head = MeanVariance(mean_at, **{spread: spread_at})
        parts = [head.noise_variance, head.model_variance, head.total_variance, head.total_std]
        results = us.quantify(outputs, parts)
        np.testing.assert_allclose(np.squeeze(results), [[2, 8], [2, 1], [2, 9], [2, 3]])
        bounds, _ = us.quantify(outputs, head.interval(0.8))
        np.testing.assert_allclose(bounds[0], stats.norm(2, 3).interval(0.8))


def test_one_sample_keeps_its_own_spread():
    assert us.quantify([[[0.0, 2.0]]], MeanVariance(0, std=1).total_std) == ([0], [2])


def test_a_negative_variance_is_not_certainty():
    outputs = [[[0.0, -1.0], [0.0, 1.0]], [[0.0, 1.0], [0.0, 1.0]]]
    scores = us.quantify(outputs, MeanVariance(0, variance=1).total_std)[1]
    np.testing.assert_array_equal(scores, [np.nan, 1])


def test_the_spread_is_never_guessed():
    with pytest.raises(ValueError, match="exactly one of variance="):
        MeanVariance(0)
    with pytest.raises(ValueError, match="told to read 2, but the model gives 2 columns"):
        us.quantify(np.ones((1, 2, 2)), MeanVariance(0, std=2).total_std)


def test_a_repr_tells_quantifiers_apart():
    text = "MeanVariance(0, log_variance=1).interval(0.5)"
    assert repr(eval(text)) == text


def test_a_users_quantifier_can_have_a_name(monkeypatch):
    registry = us.quantifiers.base._REGISTRY
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))

    @us.quantifiers.register
    class LastClass(Quantifier):
        names = ("last",)

        def calculate(self, probs):
            return probs.argmax(-1), probs[..., -1]

    assert (
        us.quantify([[0.7, 0.3]], "LAST") == us.quantify([[0.7, 0.3]], "lastclass") == ([0], [0.3])
    )

    class Impostor(LastClass):
        names = ("PCS",)

    with pytest.raises(ValueError, match="already belongs"):
        us.quantifiers.register(Impostor)


def test_a_score_without_rows_is_refused():
    class Careless(Quantifier):
        def calculate(self, probs):
            return probs.argmax(-1), probs.max()

    with pytest.raises(ValueError, match="one row for each"):
        us.quantify([[0.7, 0.3]], Careless)


def test_a_quantifier_of_ones_own_rounds_alike_alone_and_in_a_batch():
    """Conformal sets read the mean through one, and draw by a hash of its bits."""

    class Mean(us.quantifiers.Quantifier):
        takes_samples = True

        def calculate(self, probs):
            return probs.argmax(axis=-1), probs.mean(axis=1)

    samples = np.random.default_rng(0).dirichlet(np.ones(10), (100, 64)).astype("float32")
    alone = [us.quantify(row[None], Mean())[1][0] for row in samples]
    np.testing.assert_array_equal(us.quantify(samples, Mean())[1], alone)
