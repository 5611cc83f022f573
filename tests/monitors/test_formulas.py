"""Each monitor's scores, against pytorch-ood's or against its formula written out naively."""

import keras
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import spearmanr
from sklearn.cluster import KMeans

from uncertainty_suite import features, monitors
from uncertainty_suite.monitors.distances import (
    distance,
    fit_gaussians,
    in_single_precision,
    largest_products,
)
from uncertainty_suite.monitors.numerics import held_out, norm
from uncertainty_suite.monitors.ranges import gram_sums

IN_REFERENCE = [
    "msp",
    "maxlogit",
    "entropy",
    "energy",
    "gen",
    "klmatching",
    "odin",
    "gradnorm",
    "knn",
    "mds",
    "rmd",
    "she",
    "vim",
    "dice",
    "react",
    "ash_p",
    "ash_b",
    "ash_s",
    "scale",
    "nnguide",
    "fdbd",
    "nci",
]
BY_HAND = [
    "auto",
    "temperature",
    "ash_rand",
    "mahalanobis++",
    "gauss",
    "gauss-one",
    "gram",
    "box",
    "feature_cluster",
]


def scores(reference, name, **parameters):
    monitor = monitors.get(name, reference.model, **parameters)
    return monitor.fit(reference.train).get_scores(reference.x_test)


def close(found, wanted, rtol=1e-3):
    np.testing.assert_allclose(found, wanted, rtol=rtol, atol=1e-4)


def mahalanobis(train, labels, test, ridge=1e-6):
    """Each row's squared distance to each class, with the precision matrix and the means."""
    means = np.array([train[labels == c].mean(axis=0) for c in range(7)])
    covariance = np.cov((train - means[labels]).T, bias=True)
    ridge = ridge * np.trace(covariance) / len(covariance)
    precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
    return cdist(test, means, "mahalanobis", VI=precision) ** 2, precision, means


def test_every_monitor_has_an_oracle():
    assert sorted(monitors.names()) == sorted(IN_REFERENCE + BY_HAND)


@pytest.mark.core
@pytest.mark.parametrize("name", IN_REFERENCE)
def test_defaults_rank_as_the_reference_does(reference, name):
    assert spearmanr(scores(reference, name), getattr(reference, f"score_{name}"))[0] >= 0.999


def test_temperature_minimises_the_loss(reference):
    labels = np.where(np.arange(len(reference.y_train)) % 10, reference.y_train, 0)
    train, test = reference.by_hand(reference.x_train)[2], reference.by_hand(reference.x_test)[2]
    best = minimize_scalar(
        lambda t: -log_softmax(train / t, axis=1)[np.arange(len(labels)), labels].mean(),
        bounds=(0.1, 20),
    ).x
    monitor = monitors.Temperature(reference.model).fit(reference.x_train, labels)
    close(monitor.get_scores(reference.x_test), -softmax(test / best, axis=1).max(axis=1))


def test_ash_rand_fills_the_largest_units_by_rank(reference):
    hidden = reference.by_hand(reference.x_test)[1]
    draws = np.append(np.random.default_rng(0).uniform(0, 10, 8), np.zeros(16))
    filled = draws[(-hidden).argsort(axis=1).argsort(axis=1)]
    wanted = -logsumexp(filled @ reference.weights[4] + reference.weights[5], axis=1)
    close(scores(reference, "ash_rand"), wanted)


def test_ash_keeps_exactly_k_units_among_ties(reference):
    shaped = monitors.AshB(reference.model, percentile=50).shape(np.array([[0.0, 4, 0, 0]]))
    assert shaped.tolist() == [[2, 2, 0, 0]]


@pytest.mark.core
def test_react_and_ash_at_an_earlier_layer(reference):
    def energy(edit):
        return -logsumexp(reference.by_hand(reference.x_test, edit)[2], axis=1)

    top = np.percentile(reference.by_hand(reference.x_train)[0], 90)
    close(scores(reference, "react", layer="first"), energy(lambda h: np.minimum(h, top)))
    close(scores(reference, "react", layer=0, maximum=0.5), energy(lambda h: np.minimum(h, 0.5)))
    pruned = energy(lambda h: h * (h >= np.sort(h, axis=1)[:, [-17]]))
    close(scores(reference, "ash_p", layer="0"), pruned)
    with pytest.raises(ValueError, match="does not come before the logits"):
        scores(reference, "ash_p", layer="head")


def test_mahalanobis_plus_plus(reference):
    train, test = (reference.by_hand(x)[1] for x in (reference.x_train, reference.x_test))
    train, test = (h / np.linalg.norm(h, axis=1, keepdims=True) for h in (train, test))
    wanted = mahalanobis(train, reference.y_train, test)[0].min(axis=1)
    close(scores(reference, "mahalanobis++"), wanted)


def test_mds_weighs_layers(reference):
    train, test = reference.by_hand(reference.x_train), reference.by_hand(reference.x_test)
    each = [mahalanobis(train[i], reference.y_train, test[i])[0].min(axis=1) for i in (0, 1)]
    found = scores(reference, "mds", layer_indices=["first", "1"], weights=[2, 0.5])
    close(found, 2 * each[0] + 0.5 * each[1])


@pytest.mark.core
def test_mds_steps_towards_the_nearest_class(reference):
    train, test = (reference.by_hand(x)[0] for x in (reference.x_train, reference.x_test))
    distances, precision, means = mahalanobis(train, reference.y_train, test)
    slope = ((test - means[distances.argmin(axis=1)]) @ precision * (test > 0)) @ reference.weights[
        0
    ].T
    moved = reference.by_hand(reference.x_test - 0.002 * np.sign(slope))[0]
    wanted = mahalanobis(train, reference.y_train, moved)[0].min(axis=1)
    found = scores(reference, "mds", layer_indices="first", perturbation=0.002)
    assert np.isclose(found, wanted, rtol=1e-2).mean() > 0.99  # a slope near 0 may change its sign


def outside_two_sigma(reference, layer):
    train, test = reference.by_hand(reference.x_train), reference.by_hand(reference.x_test)
    own = [train[layer][reference.y_train == c] for c in test[2].argmax(axis=1)]
    pairs = zip(test[layer], own, strict=True)
    return np.array(
        [np.sum(abs(h - rows.mean(axis=0)) > 2 * rows.std(axis=0)) for h, rows in pairs]
    )


def test_gauss_counts_units_and_gives_the_published_verdict(reference):
    counts = [outside_two_sigma(reference, layer) for layer in range(3)]
    close(scores(reference, "gauss"), counts[1] / 24)
    close(scores(reference, "gauss-one"), counts[2])
    monitor = monitors.Gauss(reference.model, layer_indices=[0, 1], thresholds=[9, 4])
    alarms = monitor.fit(reference.train).evaluate(reference.x_test)
    np.testing.assert_array_equal(alarms, (counts[0] >= 9) | (counts[1] >= 4))


def test_box_finds_the_clusters_and_alarms_between_them():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]])
    train = np.vstack([corners, corners + 10])
    box = monitors.Box(model, clustering_threshold=0.5, threshold=0).fit(train)
    test = np.array([[0.5, 0.5], [11, 10], [5, 5], [13, 10.5]])
    assert box.evaluate(test).tolist() == [False, False, True, True]
    close(box.get_scores(test) * train.std(axis=0).sum(), [0, 0, 8, 2])


def naive_gram(maps):
    """`maps` is (channels, positions)."""
    sums = [(maps**r @ (maps**r).T).sum(axis=1) for r in range(1, 6)]
    return np.concatenate([np.sign(s) * abs(s) ** (1 / r) for r, s in enumerate(sums, start=1)])


@pytest.mark.core
@pytest.mark.parametrize("size", [1, 1e6])
def test_gram_sums_equal_those_of_the_matrices(size):
    maps = size * np.random.default_rng(0).normal(0.5, 1, size=(3, 7, 4)).astype("float32")
    model = keras.Sequential([keras.Input((7, 4)), keras.layers.Identity()])
    found = features.extract(model, maps, layer=0, pool=gram_sums)
    close(found, [naive_gram(one.T.astype(float)) for one in maps])


def test_gram(reference):
    train, test = reference.by_hand(reference.x_train), reference.by_hand(reference.x_test)
    held, wanted = held_out(reference.y_train, 10, ""), 0
    for layer in (0, 1):
        known, new = (np.array([naive_gram(h[:, None]) for h in s[layer]]) for s in (train, test))

        def deviation(row, label, known=known):
            own = known[~held & (reference.y_train == label)]
            low, high = own.min(axis=0), own.max(axis=0)
            return np.sum((low - row).clip(0) / (low + 1e-6) + (row - high).clip(0) / (high + 1e-6))

        usual = np.mean([*map(deviation, known[held], train[2][held].argmax(axis=1))])
        wanted += np.array([*map(deviation, new, test[2].argmax(axis=1))]) / usual
    close(scores(reference, "gram"), wanted, rtol=1e-2)


def test_feature_cluster(reference):
    train, test = (reference.by_hand(x)[0] for x in (reference.x_train, reference.x_test))
    each = []
    for centre in KMeans(5, n_init=1, random_state=0).fit(train).cluster_centers_:
        top = centre.argsort()[-5:]
        each.append(abs(centre[top] - test[:, top]).sum(axis=1) / abs(centre[top]).sum())
    close(scores(reference, "feature_cluster", n_cluster=5, layer="first"), np.min(each, axis=0))


def test_auto_is_a_weighted_sum_of_surprises(reference):
    train, test = reference.by_hand(reference.x_train), reference.by_hand(reference.x_test)
    held = held_out(reference.y_train, 5, "")
    labels, count = reference.y_train[~held], held.sum()

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def split(layer, edit=lambda rows: rows):
        return edit(train[layer][~held]), edit(np.vstack([train[layer][held], test[layer]]))

    def standard(known, new):
        logs = np.log(mahalanobis(known, labels, new, 1e-3)[0].min(axis=1))
        return (logs - logs[:count].mean()) / logs[:count].std()

    def surprise(values):
        return -np.log((values[:count] >= values[count:, None]).mean(axis=1).clip(1e-9))

    known, new = split(1, unit)
    distances, precision, means = mahalanobis(known, labels, new, 0.1)
    known, new = (unit((x - means.mean(0)) @ np.linalg.cholesky(precision)) for x in (known, new))
    cosines = new @ unit(np.array([known[labels == c].mean(axis=0) for c in range(7)])).T
    late = [distances.min(axis=1), -cosines.max(axis=1), -logsumexp(split(2)[1], axis=1)]
    parts = np.array(
        [*map(surprise, [*late, np.maximum(standard(*split(0)), standard(*split(0, unit)))])]
    )
    wanted = np.dot([0.2, 0.4, 0.4], parts[:3]) + 0.6 * (parts[3] - np.log(2)).clip(0)
    inside = parts.max(axis=0) < 2.5  # further out, it follows an exponential tail
    assert inside.sum() > 30
    np.testing.assert_allclose(scores(reference, "auto")[inside], wanted[inside], atol=0.1)


def test_single_precision_distances_keep_their_digits_far_from_zero():
    rng, labels = np.random.default_rng(0), np.arange(700) % 7
    rows = (1e4 + labels[:, None] + rng.normal(size=(700, 12))).astype("float32")
    double = fit_gaussians(rows, labels, 1e-3)
    close(distance(rows, in_single_precision(double)), distance(rows, double), 1e-5)


def test_vim_keeps_its_digits_when_the_origin_is_far_away():
    rng = np.random.default_rng(0)
    x, kernel, bias = (rng.normal(size=s).astype("float32") for s in ((200, 9), (9, 3), 3))
    model = keras.Sequential([keras.Input((9,)), keras.layers.Dense(3)])
    model.set_weights([kernel := kernel / 2**14, bias])
    centred = x + bias @ np.linalg.pinv(kernel.astype(float))
    residuals = np.linalg.norm(centred @ np.linalg.svd(centred)[2][3:].T, axis=1)
    logits = x @ kernel + bias
    wanted = abs(logits.max(axis=1).mean()) / residuals.mean() * residuals - logsumexp(logits, 1)
    found = monitors.ViM(model, dimension=3, from_logits=True).fit(x).get_scores(x)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_lengths_neither_overflow_nor_underflow():
    scales = np.array([0, 1e-30, 1e-20, 1, 1e20, 1e37])
    np.testing.assert_allclose(norm(np.float32(np.outer(scales, [3, 4]))), 5 * scales, rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_the_neighbour_search_is_exact(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([3, 50, 1001, 70_003]))
    k = int(rng.integers(1, min(rows, 60) + 1))
    bank, queries = (rng.integers(-9, 9, (n, 3)).astype("float32") for n in (rows, 131))
    found = np.sort(largest_products(queries, bank, k), axis=1)
    np.testing.assert_array_equal(found, np.sort(queries @ bank.T, axis=1)[:, -k:])
