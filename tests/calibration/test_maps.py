"""Maps, sequences and sigmoid units: each position is read as a row."""

import tracemalloc
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit, softmax

import uncertainty_suite as us
from uncertainty_suite import calibration, metrics

RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(30, 5, 4, 3)).astype("float32")
MAPS = softmax(2 * LOGITS, axis=-1)
CLASSES = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(axis=-1)
REAL = RNG.random(CLASSES.shape) < 0.8
LABELS = np.where(REAL, CLASSES, 255).astype("uint8")
FLAGS = RNG.random(LOGITS.shape) < expit(LOGITS - [0, 1, 2])

MAKERS = {
    "temperature": calibration.TemperatureScaler,
    "platt": calibration.PlattScaler,
    "isotonic": calibration.IsotonicScaler,
    "sets": partial(calibration.ConformalClassifier, by_class=True),
    "abstainer": partial(calibration.Abstainer, "pcs", coverage=0.7),
}
every = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def answers(fitted, x):
    found = fitted.predict(x)
    return (np.stack(found, axis=-1) if isinstance(found, tuple) else found).astype(float)


def assert_alike(found, expected):
    assert found.shape == expected.shape
    assert np.isclose(found, expected, atol=1e-3, equal_nan=True).mean() > 0.995


def by_rows(make, probs=MAPS):
    found = answers(make().fit(probs[REAL], CLASSES[REAL]), probs.reshape(-1, 3))
    return found.reshape(*probs.shape[:-1], -1)


@every
def test_maps_give_what_their_rows_give(make, tmp_path):
    expected = by_rows(make)
    make(ignore_class=255).fit(MAPS, LABELS).save(tmp_path / "saved.h5")
    fitted = us.load(tmp_path / "saved.h5")
    np.testing.assert_allclose(answers(fitted, MAPS), expected, atol=1e-6)
    np.testing.assert_allclose(answers(fitted, MAPS[0]), expected[0], atol=1e-6)
    assert answers(fitted, MAPS[:0]).shape == expected[:0].shape
    for outputs, labels, options in [
        (MAPS, np.eye(256)[LABELS][..., :3], {}),
        (np.where(REAL[..., None], MAPS, np.nan), LABELS[..., None], {}),
        (2 * LOGITS, LABELS, {"from_logits": True}),
        (np.stack([MAPS] * 2, axis=1), LABELS, {}),
    ]:
        found = answers(make(ignore_class=255, **options).fit(outputs, labels), outputs)
        assert_alike(found[REAL], expected[REAL])
    rows = make(ignore_class=255).fit(MAPS.reshape(-1, 3), LABELS.ravel())
    np.testing.assert_allclose(answers(rows, MAPS), expected, atol=1e-6)


@every
def test_one_map_is_never_read_as_rows_of_samples(make):
    with pytest.raises(ValueError, match="could be samples, or tokens or pixels"):
        make().fit(MAPS[REAL], CLASSES[REAL]).predict(MAPS[0])


def test_a_sequence_may_be_as_long_as_there_are_classes():
    probs, labels = MAPS[:, :3, 0], CLASSES[:, :3, 0]
    assert metrics.nll(labels, probs) == pytest.approx(
        metrics.nll(labels.ravel(), probs.reshape(-1, 3))
    )
    one_hot = np.eye(3)[labels[:, 0]]
    assert metrics.nll(one_hot, probs) == metrics.nll(labels[:, 0], probs.mean(axis=1))


def test_a_position_with_nan_spoils_no_other():
    holed = MAPS.copy()
    holed[3, 1, 2, 0] = np.nan
    for name, unknown in (("platt", np.nan), ("sets", 1), ("abstainer", [-1, 0])):
        fitted = MAKERS[name]().fit(MAPS, CLASSES)
        expected = answers(fitted, MAPS)
        expected[3, 1, 2] = unknown
        np.testing.assert_array_equal(answers(fitted, holed), expected)


@pytest.mark.parametrize("call", [calibration.TemperatureScaler().fit, metrics.judge])
@pytest.mark.parametrize(
    ("outputs", "labels", "message"),
    [
        (MAPS, LABELS, "holds 255. .* ignore_class="),
        (MAPS, CLASSES[1:], "29 rows of labels"),
        (MAPS[1:], CLASSES, "30 rows of labels and 29"),
        (np.moveaxis(MAPS, -1, 1), CLASSES[..., :3], "classes must be on the outputs' last axis"),
        (np.where(np.arange(30)[:, None, None, None] == 7, np.nan, MAPS), CLASSES, "row 7 does"),
    ],
)
def test_bad_maps_are_named(call, outputs, labels, message):
    with pytest.raises(ValueError, match=message):
        call(outputs, labels)


def test_metrics_of_maps_are_those_of_their_rows():
    rows, sets, scores = (CLASSES[REAL], MAPS[REAL]), MAPS > 0.2, MAPS[..., 0]
    adaptive = partial(metrics.calibration_error, adaptive=True)
    for metric in (
        metrics.accuracy,
        metrics.nll,
        metrics.brier_score,
        metrics.calibration_error,
        adaptive,
    ):
        assert metric(LABELS, MAPS, ignore_class=255) == pytest.approx(metric(*rows))
    assert metrics.set_coverage(LABELS, sets, ignore_class=255) == metrics.set_coverage(
        rows[0], sets[REAL]
    )
    assert metrics.set_size(sets) == pytest.approx(sets.sum(axis=-1).mean())
    is_first = np.where(REAL, CLASSES == 0, -1)
    assert metrics.auroc(is_first, scores, ignore_class=-1) == metrics.auroc(
        is_first[REAL], scores[REAL]
    )
    judged, expected = metrics.judge(MAPS, LABELS, ignore_class=255), metrics.judge(*rows[::-1])
    np.testing.assert_allclose(judged.table, expected.table, rtol=1e-6)
    np.testing.assert_allclose(judged.by_class, expected.by_class)
    accepted = np.arange(30) < 10
    each = np.broadcast_to(accepted[:, None, None], REAL.shape)[REAL]
    table = metrics.class_table(LABELS, MAPS, sets, accepted, ignore_class=255)
    np.testing.assert_allclose(table, metrics.class_table(*rows, sets[REAL], each))
    with pytest.raises(ValueError, match="Every label is void"):
        metrics.nll(0 * LABELS, MAPS, ignore_class=0)


@pytest.mark.parametrize("name", ["platt", "isotonic", "sets"])
@pytest.mark.parametrize("shape", [(-1, 3), LOGITS.shape])
def test_each_sigmoid_unit_is_calibrated_by_itself(name, shape):
    probs, flags = expit(2 * LOGITS).reshape(shape), FLAGS.reshape(shape)
    labels = np.where(np.roll(flags, 1) & np.roll(flags, 2), -1, flags)
    found = MAKERS[name](ignore_class=-1).fit(probs, labels).predict(probs)
    for unit in range(3):
        own, known = probs[..., unit].ravel(), labels[..., unit].ravel() >= 0
        expected = MAKERS[name]().fit(own[known], flags[..., unit].ravel()[known]).predict(own)
        if name == "sets":
            np.testing.assert_array_equal(found[..., unit, :].reshape(-1, 2), expected)
        else:
            np.testing.assert_allclose(found[..., unit].ravel(), expected[:, 1], atol=1e-3)


def test_sigmoid_units_are_judged_as_decisions():
    probs, flags = expit(LOGITS).reshape(-1, 3), FLAGS.reshape(-1, 3)
    judged, expected = metrics.judge(probs, flags), metrics.judge(probs.ravel(), flags.ravel())
    np.testing.assert_allclose(judged.table, expected.table, rtol=1e-5)
    assert judged.by_class.loc["pcs", "2 present"].inputs == flags[:, 2].sum()
    assert metrics.calibration_error(flags, probs) == pytest.approx(expected.table.ece.iloc[0])
    np.testing.assert_allclose(
        metrics.class_table(flags, probs), judged.by_class.loc["pcs"].iloc[:, :2]
    )
    assert calibration.Abstainer(coverage=0.5).fit(probs, flags).accept(probs).shape == probs.shape


def test_groups_of_maps_are_groups_of_inputs():
    groups = np.arange(30) % 2
    sets = calibration.ConformalClassifier().fit(MAPS, CLASSES, groups).predict(MAPS, groups)
    alone = calibration.ConformalClassifier().fit(MAPS[1::2], CLASSES[1::2]).predict(MAPS[1::2])
    np.testing.assert_array_equal(sets[1::2], alone)


def dependent(rng, inputs, positions=40):
    """Scores and errors of positions that share their input's luck. The true error is the score."""
    scores = (rng.random((inputs, 1)) + rng.random((inputs, positions))) ** 3 / 16
    wrong = rng.random((inputs, 1)) < scores
    return np.stack([1 - scores, scores], axis=-1), wrong.astype(int)


def test_the_coverage_of_positions_that_depend_on_each_other_is_as_stated():
    rng, (new, _) = np.random.default_rng(0), dependent(np.random.default_rng(1), 300)
    fitted = (
        calibration.ConformalClassifier(0.1, "thr", by_class=False).fit(*dependent(rng, 10))
        for _ in range(100)
    )
    coverage = np.mean([(each.formula(new) * new).sum(axis=-1).mean() for each in fitted])
    assert 0.9 * 10 / 11 <= coverage < 0.93


def test_the_abstainers_promise_holds_for_positions_that_depend_on_each_other():
    rng, (new, _) = np.random.default_rng(0), dependent(np.random.default_rng(1), 1000)
    errors, shares = [], []
    for _ in range(40):
        abstainer = calibration.Abstainer(max_error=0.08, confidence=0.9)
        try:
            accepted = abstainer.fit(*dependent(rng, 400, 40)).formula(-new[..., 0])
        except ValueError:  # no promise is no broken promise
            continue
        some = accepted.any(axis=1)
        errors.append(
            np.mean((new[..., 1] * accepted).sum(axis=1)[some] / accepted.sum(axis=1)[some])
        )
        shares.append(accepted.mean())
    assert sum(error > 0.08 for error in errors) <= 4
    assert len(errors) > 30
    assert np.mean(shares) > 0.35
    with pytest.raises(ValueError, match="at least 60 validation inputs, got 30"):
        calibration.Abstainer(max_error=0.05).fit(MAPS, CLASSES)


def test_large_maps_take_little_memory():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(1, 64, 64, 8)).astype("float32")
    labels = (logits + rng.gumbel(size=(100, 64, 64, 1)) * (np.arange(8) == 0)).argmax(-1)
    probs = np.broadcast_to(softmax(logits, axis=-1), (100, 64, 64, 8))
    options = {"max_positions": 10_000}
    conformal = calibration.ConformalClassifier(0.1, "thr", **options)
    for call in (
        lambda: metrics.nll(labels, probs),
        lambda: metrics.judge(probs, labels, "pcs", **options),
        lambda: conformal.fit(probs, labels).predict(probs),
    ):
        tracemalloc.start()
        found = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10e6 < probs.nbytes
    assert metrics.set_coverage(labels, found) == pytest.approx(0.9, abs=0.01)


def pixelwise(activation="softmax", sampled=False):
    """A model whose logits are twice its inputs."""
    stack = [layers.Dropout(1e-9), layers.Dense(3, activation)]
    model = keras.Sequential([keras.Input((None, None, 3)), *stack])
    model.set_weights([2 * np.eye(3), np.zeros(3)])
    return us.models.stochastic_from_keras(model) if sampled else model


@pytest.mark.parametrize(
    ("activation", "sampled"), [("softmax", False), (None, False), (None, True)]
)
def test_a_models_maps_are_read_as_its_outputs(activation, sampled):
    options = {"model": pixelwise(activation=activation, sampled=sampled), "ignore_class": 255}
    options |= {"num_samples": 2, "batch_size": 8}
    for name in ("platt", "sets", "abstainer"):
        stream = zip(np.split(LOGITS, 6), np.split(LABELS, 6), strict=True)
        for data in ((LOGITS, LABELS), (stream,)):
            fitted = MAKERS[name](**options).fit(*data)
            assert_alike(answers(fitted, LOGITS), by_rows(MAKERS[name]))
    some = {"quantifiers": "pcs", "max_positions": 100}
    expected = metrics.judge(MAPS, LABELS, ignore_class=255, **some).table
    np.testing.assert_allclose(
        metrics.judge(LOGITS, LABELS, **options, **some).table, expected, atol=1e-4
    )


@pytest.mark.parametrize("sampled", [False, True])
def test_a_models_sigmoid_units_are_read_as_its_outputs(sampled):
    model, probs = pixelwise(activation="sigmoid", sampled=sampled), expit(2 * LOGITS)
    for name in ("platt", "sets", "abstainer"):
        fitted = MAKERS[name](model=model, num_samples=2).fit(LOGITS, FLAGS)
        assert_alike(answers(fitted, LOGITS), answers(MAKERS[name]().fit(probs, FLAGS), probs))


@pytest.mark.core
def test_padding_is_left_out_of_batches_of_any_length():
    stack = [layers.Embedding(20, 3, mask_zero=True), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    rng = np.random.default_rng(0)
    tokens = [
        rng.integers(1, 20, (20, n)) * (np.arange(n) < rng.integers(1, n, (20, 1))) for n in (4, 7)
    ]
    batches = [(x, np.where(x > 0, x % 3, -100)) for x in tokens]
    probs = np.concatenate([model.predict_on_batch(x)[x > 0] for x in tokens])
    expected = metrics.judge(probs, np.concatenate([x[x > 0] % 3 for x in tokens]), "pcs").table
    np.testing.assert_allclose(
        metrics.judge(iter(batches), None, "pcs", model=model).table, expected, atol=1e-2
    )
    abstainer = calibration.Abstainer(coverage=0.99, model=model).fit(iter(batches))
    np.testing.assert_array_equal(abstainer.predict(tokens[1])[0] >= 0, tokens[1] > 0)
