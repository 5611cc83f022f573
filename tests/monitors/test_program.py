"""The formulas inside a program and a traced graph, against the same on the host."""

import keras
import numpy as np
import pytest
from scipy.special import expit

from uncertainty_suite import features, monitors
from uncertainty_suite.core import trees
from uncertainty_suite.engine import backend, programs
from uncertainty_suite.monitors.program import Team
from uncertainty_suite.quantifiers.arrays import namespace

in_programs = pytest.mark.skipif(not backend.scores_in_programs(), reason="scored on the host")


def traced(monitor, x):
    with backend.without_gradients():
        found = monitor.tracer(x)(backend.to_tensors(x.astype("float32")))
    return trees.map_leaves(trees.to_numpy, found)


def on_host(monitor, x):
    return monitor.get_scores(features.Activations(monitor.model, x))


def linear(kernel, activation="softmax"):
    kernel = np.array(kernel, "float32")
    head = keras.layers.Dense(kernel.shape[1], activation, use_bias=False)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), head])
    model.set_weights([kernel])
    return model


@pytest.fixture
def returned(monkeypatch):
    """The shapes of what each program has handed to the host."""
    shapes, result = [], programs.Started.result

    def noted(self):
        found = result(self)
        shapes.append([x.shape for x in trees.leaves(found)])
        return found

    monkeypatch.setattr(programs.Started, "result", noted)
    return shapes


@pytest.mark.core
def test_each_traced_formula_gives_the_scores_of_the_host(reference):
    x = reference.x_test[:32]
    team = [monitors.get(name, reference.model) for name in monitors.names()]
    team += [
        monitors.MDS(reference.model, layer_indices="all", perturbation=0.002),
        monitors.AshS(reference.model, layer="first"),
    ]
    cached = features.Activations(reference.model, x)
    for monitor in monitors.fit_all(team, reference.train):
        outputs, _, scores = traced(monitor, x)
        wanted = monitor.get_scores(cached)
        np.testing.assert_allclose(scores, wanted, 1e-3, 1e-4, err_msg=monitor.name)
    np.testing.assert_allclose(outputs, reference.model.predict_on_batch(x), atol=1e-6)


@in_programs
def test_a_team_is_one_program_that_returns_scores_and_serves_the_next_fit(reference, returned):
    def fitted(rows):
        team = [monitors.get(name, reference.model) for name in ("msp", "knn", "vim", "auto")]
        return monitors.fit_all(team, reference.x_train[rows], reference.y_train[rows])

    x, network = reference.x_test[:32], reference.extractor.network
    teams, compiled = [fitted(slice(300)), fitted(slice(300, 0, -1))], []
    for team in teams:
        returned.clear()
        found = monitors.score_all(team, x)
        assert returned == [[(32, 4)]]
        compiled.append([each for each in network._cache.values() if isinstance(each, Team)][-1])
        np.testing.assert_allclose(found, [on_host(each, x) for each in team], 1e-3, 1e-4)
    assert compiled[0] is compiled[1]


@pytest.mark.core
def test_sure_rows_do_not_tie():
    model, z = linear([[1, 0]]), np.array([[1.0], [17], [20], [30], [200]])
    doubt, sharp = expit(-z[:, 0]), monitors.Temperature(model, temperature=1.0)
    flat = monitors.Temperature(model, temperature=1e6)
    team = [monitors.MSP(model), sharp, flat, monitors.Entropy(model), monitors.GEN(model)]
    msp, sharp, flat, nats, gen = monitors.score_all(team, z)
    np.testing.assert_allclose([1 + msp[:4], 1 + sharp[:4]], [doubt[:4]] * 2, rtol=5e-3)
    np.testing.assert_allclose(flat + 0.5, 0.5 - expit(z[:, 0] / 1e6), rtol=1e-4)
    wanted = -doubt * np.log(doubt) - (1 - doubt) * np.log1p(-doubt)
    np.testing.assert_allclose(nats[:4], wanted[:4], rtol=1e-4)
    np.testing.assert_allclose(gen, 2 * (doubt * (1 - doubt)) ** 0.1, rtol=1e-4)


def test_ties_at_a_threshold_raise_no_alarm_wherever_it_was_set(reference):
    rows = np.repeat(reference.x_test[:8], 4, axis=0)
    cached = features.Activations(reference.model, rows)
    for name in ("energy", "gauss"):
        monitor = monitors.get(name, reference.model).fit(reference.train)
        for first, then in ((cached, rows), (rows, cached)):
            wanted = monitor.calibrate(first, 0.3).evaluate(first)
            np.testing.assert_array_equal(monitor.evaluate(then), wanted)
            np.testing.assert_array_equal(monitor.alarms(traced(monitor, rows).scores), wanted)


class Portable(monitors.Monitor):
    reads = ("features",)
    factor = 1.0

    def learn(self, features):
        self.centre_ = features.mean(axis=0)

    def score(self, features):
        xp = namespace(features)
        return self.factor * xp.sum(xp.abs(features - self.centre_), axis=1)


class ForNumPy(Portable):
    def score(self, features):
        return abs(features - self.centre_).sum(axis=1)


class NeedsValues(Portable):
    def score(self, features):
        xp = namespace(features)
        return xp.sum(xp.abs(np.asarray(features) - self.centre_), axis=1)


@in_programs
@pytest.mark.parametrize("kind, width", [(Portable, 1), (ForNumPy, 7), (NeedsValues, 7)])
def test_a_formula_of_your_own_runs_where_it_can(reference, returned, kind, width):
    monitor, x = kind(reference.model).fit(reference.train), reference.x_test[:32]
    distances = abs(reference.by_hand(x)[1] - monitor.centre_).sum(axis=1)
    np.testing.assert_allclose(monitor.get_scores(x), distances, rtol=1e-4)
    assert returned[-1][0] == (32, width)
    if kind is not Portable:
        with pytest.raises(monitors.NotApplicable, match="cannot become part of a graph"):
            monitor.tracer(x)


def test_a_program_freezes_nothing_of_a_monitor_or_its_model(reference, monkeypatch):
    monitor, x = Portable(reference.model).fit(reference.train), reference.x_test[:32]
    monitor.get_scores(x)
    monitor.centre_[:] = 0
    monkeypatch.setattr(Portable, "factor", 2.0)
    np.testing.assert_allclose(monitor.get_scores(x), 2 * reference.by_hand(x)[1].sum(1), 1e-4)

    pruned = monitors.AshP(model := linear([[1, 0], [0, 1]]), percentile=50)
    for size in (1, 3):
        model.set_weights([size * np.eye(2)])
        found = pruned.get_scores(np.array([[2.0, 1]]))
        assert found == pytest.approx([-np.logaddexp(2 * size, 0)])


def test_a_quantifier_monitor_is_traced_with_its_masks():
    layers = [keras.layers.Dropout(0.3), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    x = np.random.default_rng(0).normal(size=(8, 4))
    monitor = monitors.QuantifierMonitor(model, "mi", num_samples=4, seed=3)
    outputs, _, scores = traced(monitor, x)
    np.testing.assert_allclose(scores, monitor.get_scores(x), atol=1e-5)
    np.testing.assert_allclose(outputs, model.predict_on_batch(x), atol=1e-6)
