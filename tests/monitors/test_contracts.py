"""What holds for every monitor, and the inputs on which other tools fail."""

from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.datasets import load_digits

from uncertainty_suite import features, metrics, models, monitors
from uncertainty_suite.monitors.auto import moments

pytestmark = pytest.mark.filterwarnings("ignore:The model gets all", "error::RuntimeWarning")
COVARIANCES = ["mds", "rmd", "mahalanobis++", "vim", "auto"]


@pytest.fixture(scope="module")
def everyone(reference):
    """All monitors, fitted and scored together on a stream, and the caches that they read."""
    train = features.Activations(reference.model, reference.x_train, reference.y_train)
    test = features.Activations(reference.model, iter([reference.x_test[:32]]))
    team = monitors.fit_all([monitors.get(n, reference.model) for n in monitors.names()], train)
    scores = dict(zip(monitors.names(), monitors.score_all(team, test), strict=True))
    return SimpleNamespace(team=team, scores=scores, passes=[train.passes, test.passes])


@pytest.fixture(scope="module", params=monitors.names())
def fitted(request, everyone, cached):
    """Tests give it 1 or 32 rows, or cached ones, since each further size is compiled anew."""
    return everyone.team[monitors.names().index(request.param)].calibrate(cached.normal)


@pytest.fixture(scope="module")
def cached(reference, unseen):
    """Normal and unknown digits; ten times the former; noise far beyond their range, and in it."""
    normal, rng = unseen[0], np.random.default_rng(0)
    far_off = 10 * normal, rng.normal(0, 3, normal.shape), rng.random(normal.shape)
    huge = reference.x_test[:32] * np.geomspace(1e-30, 1e30, 32)[:, None]
    normal, unknown, on_huge, *far_off = (
        features.Activations(reference.model, x) for x in (*unseen, huge, *far_off)
    )
    return SimpleNamespace(
        normal=normal, unknown=unknown, far_off=far_off, huge=huge, on_huge=on_huge
    )


@pytest.fixture(scope="module")
def unseen(reference):
    """Digits 0 to 6 that the network was not trained on, and digits 7 to 9."""
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    known = {row.tobytes() for row in reference.x_train.astype("float32")}
    fresh = np.array([row.tobytes() not in known for row in x])
    assert 100 < np.sum(fresh & (y < 7)) < np.sum(y < 7)
    return x[fresh & (y < 7)], x[y >= 7]


def test_it_points_the_right_way(fitted, cached):
    scores = [*map(fitted.get_scores, (cached.normal, cached.unknown))]
    assert metrics.auroc(np.repeat([0, 1], [*map(len, scores)]), np.concatenate(scores)) > 0.6


def test_it_scores_alone_as_in_one_pass_with_all_others(fitted, everyone, reference):
    alone = fitted.get_scores(reference.x_test[:32])
    np.testing.assert_allclose(everyone.scores[fitted.name], alone, 2e-3, 1e-4)
    assert everyone.passes == [1, 1]


def test_huge_inputs_get_the_scores_of_double_precision(fitted, cached):
    if fitted.name != "odin":  # it runs the network again, in single precision
        found = fitted.get_scores(cached.huge)
        np.testing.assert_allclose(found, fitted.get_scores(cached.on_huge), rtol=1e-2, atol=1e-3)
        assert fitted.name == "gram" or np.isfinite(found).all()


def test_it_ignores_batch_size_and_neighbouring_rows(fitted, reference):
    x = reference.x_test[:32]
    whole = fitted.get_scores(x)
    np.testing.assert_allclose(fitted.get_scores(x, batch_size=1), whole, rtol=2e-3, atol=1e-4)
    np.testing.assert_allclose(fitted.get_scores(x[::-1]), whole[::-1], rtol=2e-3, atol=1e-4)


def test_it_survives_saving(fitted, reference, tmp_path):
    fitted.save(tmp_path / "monitor.h5")
    loaded = monitors.load(tmp_path / "monitor.h5", reference.model)
    assert type(loaded) is type(fitted) and loaded.get_parameters() == fitted.get_parameters()
    np.testing.assert_array_equal(*(m.get_scores(reference.x_test[:32]) for m in (loaded, fitted)))


def test_one_row_gets_a_verdict_and_no_row_none(fitted, reference):
    verdict = fitted.evaluate(reference.x_test[:1])
    assert verdict.shape == (1,) and verdict.dtype == bool
    assert fitted.evaluate(reference.x_test[:0]).shape == fitted.evaluate(iter([])).shape == (0,)


def test_rows_of_nan_or_infinity_raise_an_alarm_and_spare_the_others(fitted, reference):
    x = reference.x_test[:32].astype(float)
    clean = fitted.get_scores(x)
    x[0], x[1, 5], x[2, 9] = np.nan, -np.inf, 1e300
    assert fitted.evaluate(x)[:3].all() and fitted.evaluate(x[:1]).all()
    assert fitted.get_scores(x)[3] == pytest.approx(clean[3], rel=2e-3, abs=1e-4)


def test_any_draw_from_its_bounds_is_valid_and_equals_a_fresh_fit(fitted, reference):
    monitor = monitors.get(fitted.name, reference.model).fit(reference.train)
    rng = np.random.default_rng(1)
    for name, parameter in monitor._declared.items():
        if parameter.bounds is not None:
            monitor.set_parameters(
                {name: monitor.get_parameter_bounds([name])[name].get_random_draw(rng)}
            )
    fresh = monitors.get(fitted.name, reference.model, **monitor.get_parameters())
    found = monitor.get_scores(reference.train)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, fresh.fit(reference.train).get_scores(reference.train))


def test_only_those_of_a_team_that_overflow_are_scored_again(reference, cached):
    team = [monitors.get(name, reference.model) for name in ("maxlogit", "mds", "gradnorm")]
    monitors.fit_all(team, reference.train)
    found, wanted = (monitors.score_all(team, x) for x in (cached.huge, cached.on_huge))
    np.testing.assert_allclose(found, wanted, rtol=1e-2, atol=1e-3)
    assert np.finfo("float32").max < np.max(found) < np.inf


@pytest.mark.parametrize("name", monitors.names())
def test_evaluate_before_any_threshold_names_calibrate(reference, name):
    with pytest.raises(ValueError, match="calibrate"):
        monitors.get(name, reference.model).evaluate(reference.x_test)


@pytest.mark.core
def test_energy_on_a_softmax_model_uses_true_logits_and_leaves_the_model(reference):
    model = reference.build()
    before = model.predict(reference.x_test, verbose=0)
    found = monitors.Energy(model).get_scores(reference.x_test)
    wanted = -logsumexp(reference.by_hand(reference.x_test)[2], axis=1)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert model.layers[-1].activation is keras.activations.softmax
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(model(reference.x_test)), before, atol=1e-6
    )


@pytest.mark.parametrize("name", COVARIANCES)
def test_a_singular_covariance_gives_finite_sensible_scores(name):
    """Of 12 features, the training rows span 4: the others are dead, or copies."""
    rng = np.random.default_rng(0)
    layers = [keras.Input((12,)), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    model.set_weights([np.outer(np.arange(12) < 4, [-0.5, 0.5]), np.array([4, -4])])
    y = rng.integers(2, size=600)
    x = rng.normal(size=(600, 4)) + 4 * y[:, None]
    x = np.hstack([x, x, np.zeros_like(x)])
    monitor = monitors.get(name, model).fit(x[:400], y[:400])
    normal, odd = (
        monitor.get_scores(rows)
        for rows in (x[400:], x[400:] + (30 if name == "vim" else 3) * np.eye(12)[10])
    )
    assert np.isfinite(normal).all() and np.isfinite(odd).all()
    if name != "rmd":  # both of its distances grow alike in a dead direction
        assert odd.min() > normal.max()


@pytest.mark.parametrize("name", ["mds", "rmd", "mahalanobis++", "auto", "knn", "box", "gram"])
def test_identical_training_rows_give_finite_scores(reference, name):
    monitor = monitors.get(name, reference.model).fit(np.zeros((60, 64)))
    assert np.isfinite(monitor.get_scores(np.zeros((1, 64)))).all()


@pytest.mark.parametrize("name", ["msp", "gauss-one", "auto"], ids=["smooth", "ties", "auto"])
def test_false_alarms_on_fresh_rows_stay_within_the_rate(reference, name):
    rng = np.random.default_rng(0)
    rows = reference.x_train[rng.integers(len(reference.x_train), size=20_000)]
    rows = rows + rng.normal(0, 0.05, rows.shape)
    monitor = monitors.get(name, reference.model).fit(reference.train)
    every, first = (features.Activations(reference.model, x) for x in (rows, rows[:1000]))
    scores = monitor.get_scores(every)
    assert monitor.calibrate(first).threshold == pytest.approx(np.sort(scores[:1000])[950], 1e-3)
    thresholds = [monitors.threshold_at(rng.choice(scores, 1000), 0.05) for _ in range(400)]
    rate = np.mean(scores > np.array(thresholds)[:, None])
    assert (0 if name == "gauss-one" else 0.049) < rate < 0.051  # three standard errors


@pytest.mark.parametrize("rows, rate", [(19, 0.05), (99, 0.01), (30, 0.1), (1000, 0.05)])
def test_each_row_left_out_in_turn_gives_at_most_the_rate(rows, rate):
    for scores in (np.arange(rows + 1.0), np.arange(rows + 1.0) // 7):
        alarms = [
            s > monitors.threshold_at(np.delete(scores, i), rate) for i, s in enumerate(scores)
        ]
        assert np.mean(alarms) <= rate


def test_too_few_rows_or_too_many_broken_ones_for_the_rate(reference):
    monitor = monitors.Energy(reference.model)
    with pytest.raises(ValueError, match=r"false_alarm_rate=0\.05 needs at least 19 .*got 18"):
        monitor.calibrate(reference.x_test[:18])
    with pytest.raises(ValueError, match="20 of 40 rows always raise an alarm"):
        monitor.calibrate(np.vstack([reference.x_test[:20], np.full((20, 64), np.nan)]))
    assert monitor.threshold is None


@pytest.mark.parametrize(
    "name, at_least",
    [
        ("auto", [0.99, 0.99, 0.99]),
        ("mds", [0.99, 0.99, 0.99]),
        ("mahalanobis++", [0.95, 0.99, 0.99]),
        ("box", [0.99, 0.99, 0.95]),
        ("vim", [0.85, 0.99, 0.95]),
        ("gram", [0.99, 0.99, 0.85]),
        ("knn", [0, 0.9, 0.5]),  # blind to scale, as the next test shows
    ],
)
def test_distance_monitors_alarm_where_logits_grow_more_confident(
    reference, cached, name, at_least
):
    monitor = monitors.get(name, reference.model).fit(reference.train).calibrate(cached.normal)
    energy = monitors.Energy(reference.model).calibrate(cached.normal)
    for rows, share in zip(cached.far_off, at_least, strict=True):
        assert monitor.evaluate(rows).mean() >= share and energy.evaluate(rows).mean() < 0.05


def test_features_of_length_one_hide_a_change_of_scale_that_auto_finds():
    """Without biases, a network's features scale with its input."""
    rng = np.random.default_rng(0)
    layers = [keras.layers.Dense(16, "relu", use_bias=False), keras.layers.Dense(2, use_bias=False)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.set_weights([rng.normal(size=(8, 16)), rng.normal(size=(16, 2))])
    train, normal = np.split(rng.normal(size=(1000, 8)), [700])

    train, normal, scaled = (features.Activations(model, x) for x in (train, normal, 10 * normal))

    def caught(name):
        return monitors.get(name, model).fit(train).calibrate(normal).evaluate(scaled).mean()

    for name in ("knn", "mahalanobis++"):
        assert caught(name) == pytest.approx(0.05, abs=0.005)
    assert caught("auto") > 0.99


@pytest.mark.core
def test_a_stochastic_model_scores_as_its_plain_twin(reference):
    stochastic = models.stochastic_from_keras(reference.model)
    found = monitors.Auto(stochastic).fit(reference.x_train, reference.y_train)
    wanted = monitors.Auto(reference.model).fit(reference.train)
    np.testing.assert_allclose(*(m.get_scores(reference.x_test) for m in (found, wanted)), 1e-3)


def test_sequences_of_several_lengths():
    layers = [keras.layers.Conv1D(4, 1, activation="relu"), keras.layers.GlobalMaxPooling1D()]
    model = keras.Sequential([keras.Input((None, 2)), *layers, keras.layers.Dense(2, "softmax")])
    batches = [np.random.default_rng(n).normal(size=(40, n, 2)) for n in (5, 1, 9)]
    team = monitors.fit_all([monitors.Auto(model), monitors.ReAct(model, layer=0)], iter(batches))
    streamed = np.array(monitors.score_all(team, iter(batches)))
    np.testing.assert_allclose(streamed[:, 40:80], monitors.score_all(team, batches[1]), rtol=1e-3)


@pytest.mark.core
def test_masked_padding_does_not_move_a_score():
    layers = [keras.layers.Embedding(20, 8, mask_zero=True), keras.layers.Dense(8, "tanh")]
    layers += [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    x = np.random.default_rng(0).integers(1, 20, (128, 4))
    padded = np.pad(x, [(0, 0), (0, 5)])
    team = monitors.fit_all([monitors.get(name, model) for name in ("auto", "gram")], x)
    np.testing.assert_allclose(*(monitors.score_all(team, rows) for rows in (padded, x)), 0.01, 0.1)
    words = layers[0].get_weights()[0][x]
    padded[0], words[0] = 0, 0
    for pool, wanted in [("max", words.max(1)), (moments, np.c_[words.mean(1), words.std(1)])]:
        found = features.extract(model, padded, layer=0, pool=pool)
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_auto_bounds_the_width_of_wide_layers():
    model = keras.Sequential([keras.Input((2, 1300)), keras.layers.Identity()])
    x = np.random.default_rng(0).normal(size=(3, 2, 1300))
    found = features.extract(model, x, layer=0, pool=moments)
    assert found.shape == (3, 2 * 434)
    wanted = x.mean(axis=1)[:, 3:6].sum(axis=1), x.std(axis=1)[:, -1]
    np.testing.assert_allclose((found[:, 1], found[:, -1]), wanted, atol=1e-5)


def test_a_regressor_can_be_watched_by_distance():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    )
    x = rng.normal(size=(900, 3))
    monitor = monitors.get("auto", model).fit(x[:450], x[:450, 0]).calibrate(x[450:])
    assert monitor.evaluate(x[450:] + 8).all()
    assert np.median(monitor.get_scores(x[450:] + 8)) > 2 * monitor.threshold
    with pytest.raises(monitors.NotApplicable, match="regressor"):
        monitors.Energy(model).fit(x)


def test_a_regressor_that_is_loaded_without_its_loss(tmp_path):
    layers = [keras.Input((3,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(2)]
    model, x = keras.Sequential(layers), np.random.default_rng(0).normal(size=(200, 3))
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.keras")
    bare = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    team, loaded = monitors.fit_all([monitors.Auto(model), monitors.Gauss(model)], x), []
    for monitor in team:
        monitor.save(tmp_path / "monitor.h5")
        loaded.append(monitors.load(tmp_path / "monitor.h5", bare))
    wanted = monitors.score_all(team, features.Activations(model, x))
    np.testing.assert_allclose(monitors.score_all(loaded, x), wanted, rtol=1e-3, atol=1e-4)


def test_compiling_with_from_logits_as_the_error_advises_helps():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    monitor, x = monitors.MSP(model), np.log([[3.0]])
    with pytest.raises(monitors.NotApplicable, match="from_logits=True"):
        monitor.get_scores(x)
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    assert monitor.get_scores(x) == pytest.approx([-0.75])


@pytest.mark.core
def test_a_stored_file_opens_and_gives_the_same_scores(reference):
    folder = Path(__file__).with_name("stored")
    monitor = monitors.load(folder / "auto-v1.h5", reference.build())
    wanted = np.loadtxt(folder / "auto-v1-scores.txt")
    np.testing.assert_allclose(monitor.get_scores(reference.x_test[:20]), wanted, rtol=2e-3)
    assert monitor.evaluate(10 * reference.x_test).all()
    fresh = monitors.Auto(monitor.model).fit(reference.x_train)
    assert monitor.fit(reference.x_train).get_learned().keys() == fresh.get_learned().keys()
    assert monitor.reads == fresh.reads
