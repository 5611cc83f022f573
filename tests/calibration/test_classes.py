"""Rare classes, groups and ties."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import uncertainty_suite as us
from uncertainty_suite import metrics
from uncertainty_suite.calibration import Abstainer, ConformalClassifier

every_method = pytest.mark.parametrize("method", ["thr", "aps", "raps"])


def rare(rng, rows):
    """True probabilities, with 8% positives."""
    probs = expit(rng.normal(-2.7, 0.8, rows))
    return probs, (rng.random(rows) < probs).astype(int)


def covered(labels, sets):
    return sets[np.arange(len(labels)), labels]


@every_method
@pytest.mark.parametrize("by_class", [True, None, False])
def test_a_rare_class_is_covered_as_promised(method, by_class):
    rng, found = np.random.default_rng(0), []
    for _ in range(60):
        conformal = ConformalClassifier(0.1, method, by_class=by_class).fit(*rare(rng, 600))
        probs, labels = rare(rng, 1000)
        hits = covered(labels, conformal.predict(probs))
        found.append([hits.mean(), hits[labels == 0].mean(), hits[labels == 1].mean()])
    overall, negatives, positives = np.mean(found, axis=0)
    assert overall > 0.895
    if by_class:
        assert (negatives, positives) == pytest.approx((0.9, 0.91), abs=0.025)
    else:
        assert 0.43 < positives < 0.52 if by_class is None else positives < 0.43


@every_method
def test_by_class_is_a_fit_on_each_class_and_the_default_a_union(method):
    rng = np.random.default_rng(0)
    (probs, labels), (new, _) = rare(rng, 3000), rare(rng, 500)

    def sets(alpha, by_class, rows=slice(None)):
        fitted = ConformalClassifier(alpha, method, by_class=by_class)
        return fitted.fit(probs[rows], labels[rows]).predict(new)

    def each(alpha):
        return np.column_stack([sets(alpha, False, labels == c)[:, c] for c in (0, 1)])

    np.testing.assert_array_equal(sets(0.1, True), each(0.1))
    np.testing.assert_array_equal(sets(0.1, None), sets(0.1, False) | each(0.55))


def test_small_classes_share_a_threshold_and_are_named(simulate):
    probs, labels = simulate(2000)
    first = [np.flatnonzero(labels == c)[:rows] for c, rows in enumerate([200, 9, 8, 7, 0])]
    rows = np.concatenate(first)
    with pytest.warns(UserWarning, match="classes 2, 3, 4 have fewer than the 9 .* share one"):
        conformal = ConformalClassifier(0.1, "thr", by_class=True).fit(probs[rows], labels[rows])
    least = min(probs[first[2], 2].min(), probs[first[3], 3].min())
    assert conformal.thresholds_[0, 1:].tolist() == [probs[first[1], 1].min(), *[least] * 3]
    assert conformal.shared_classes_ == [2, 3, 4]
    with pytest.warns(UserWarning, match="classes 2, 3, 4 .* are in every set"):
        conformal.fit(probs[rows[:215]], labels[rows[:215]])
    assert conformal.predict(np.eye(5))[:, 2:].all()


@every_method
@pytest.mark.parametrize("by_class", [True, None, False])
@pytest.mark.parametrize("smoothing", [0, 0.07])
def test_ties_keep_sets_small(method, by_class, smoothing):
    rng = np.random.default_rng(0)
    said = rng.integers(7, size=20_000)
    labels = np.where(
        rng.random(len(said)) < 0.87, said, (said + rng.integers(1, 7, len(said))) % 7
    )
    probs = ((1 - smoothing) * np.eye(7)[said] + smoothing / 7).astype("float32")
    conformal = ConformalClassifier(0.1, method, by_class=by_class)
    sets = conformal.fit(probs[:10_000], labels[:10_000]).predict(probs[10_000:])
    hits = pd.Series(covered(labels[10_000:], sets))
    assert hits.mean() > 0.895
    assert metrics.set_size(sets) < 3.7
    assert not by_class or hits.groupby(labels[10_000:]).mean().min() > 0.875


@pytest.mark.parametrize("method", ["aps", "raps"])
def test_sets_with_no_draw_cover_and_are_never_empty(simulate, method):
    held_out, (probs, labels) = simulate(3000, temperature=2), simulate(3000, temperature=2)
    first, second = (
        ConformalClassifier(0.1, method, randomized=False, seed=seed).fit(*held_out).predict(probs)
        for seed in (1, 2)
    )
    np.testing.assert_array_equal(first, second)
    assert covered(probs.argmax(axis=1), first).all()
    assert metrics.set_coverage(labels, first) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("by_class", [False, True])
def test_each_group_has_the_sets_of_a_fit_of_its_own(simulate, by_class, tmp_path):
    easy, hard = simulate(500), simulate(500, temperature=4)
    probs, labels = map(np.concatenate, zip(easy, hard, strict=True))
    groups = pd.Series(["easy"] * 500 + ["hard"] * 500, dtype="category")
    ConformalClassifier(by_class=by_class).fit(probs, labels, groups).save(tmp_path / "saved.h5")
    conformal = pickle.loads(pickle.dumps(us.load(tmp_path / "saved.h5")))
    expected = [ConformalClassifier(by_class=by_class).fit(*d).predict(d[0]) for d in (easy, hard)]
    np.testing.assert_array_equal(conformal.predict(probs, groups), np.vstack(expected))
    np.testing.assert_array_equal(conformal.predict(hard[0], ["hard"] * 500), expected[1])
    with pytest.warns(UserWarning, match="'new' had no calibration rows"):
        assert conformal.predict(probs[:1], ["new"]).all()


def test_small_groups_share_a_threshold(simulate):
    probs, labels = simulate(112)
    with pytest.warns(UserWarning, match="groups 1, 2 have fewer .* share one"):
        conformal = ConformalClassifier(by_class=False).fit(probs, labels, [0] * 100 + [1, 2] * 6)
    pooled = ConformalClassifier(by_class=False).fit(probs[100:], labels[100:])
    np.testing.assert_array_equal(conformal.predict(probs, [2] * 112), pooled.predict(probs))


def test_bad_groups_are_named(simulate):
    probs, labels = simulate(50)
    grouped = ConformalClassifier().fit(probs, labels, [0, 1] * 25)
    for call, message in [
        (lambda: grouped.predict(probs), "fitted with groups"),
        (lambda: grouped.predict(probs, [0] * 49), "each of the 50 inputs, got 49"),
        (lambda: ConformalClassifier().fit(probs, labels).predict(probs, labels), "without groups"),
        (lambda: ConformalClassifier().fit(probs, labels, ["a", None] * 25), "row 1 does"),
        (lambda: ConformalClassifier().fit(probs, labels, probs), "Join several attributes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_failed_class_is_pointed_out():
    probs, labels = rare(np.random.default_rng(0), 5000)
    sets = ConformalClassifier(0.1, "thr", by_class=False).fit(probs, labels).predict(probs)
    accepted = Abstainer("max_softmax", max_error=0.07).fit(probs, labels).accept(probs)
    table = metrics.class_table(labels, probs, sets, accepted)
    rows = pd.DataFrame({"error": (probs > 0.5) != labels, "coverage": covered(labels, sets)})
    expected = rows.assign(accepted=accepted).groupby(labels).mean()
    expected["accepted_error"] = rows.error[accepted].groupby(labels[accepted]).mean()
    np.testing.assert_allclose(table.drop(columns="inputs"), expected)
    of_sets, of_errors = metrics.class_failures(table, max_error=0.07)
    assert "only 0% of class 1." in of_sets
    assert "for 100% of class 1." in of_errors

    judged = metrics.judge(probs, labels)
    assert judged.by_class.loc["pcs", 1].tolist()[:3] == pytest.approx(table.loc[1][:3].tolist())
    assert "only 0% of class 1." in repr(judged)
    assert judged.table.ece.iloc[0] == metrics.calibration_error(labels, probs)


def test_sound_classes_are_not_pointed_out(simulate):
    for rows in (20, 100, 5000):
        probs, labels = simulate(rows, temperature=1)
        assert metrics.judge(probs, labels, "max_softmax").failures == {}
