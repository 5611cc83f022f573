"""Signatures, `clone`, `get_params`, `set_params`, `repr` and the labels of progress bars."""

import inspect
import pydoc
import re

import keras
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from uncertainty_suite import features, monitors, quantifiers
from uncertainty_suite.core import progress
from uncertainty_suite.monitors import KNN, Energy, QuantifierMonitor, tunable


class FromCentre(monitors.Monitor):
    reads = ("features",)
    power: float = tunable(2.0)

    def learn(self, features):
        self.centre_ = features.mean(axis=0)

    def score(self, features):
        return (abs(features - self.centre_) ** self.power).sum(axis=1)


class Scaled(FromCentre):
    """Its constructor has an argument that is not declared, and passes nothing on."""

    def __init__(self, net, factor=1.0):
        super().__init__(net, from_logits=True)
        self.factor = factor

    def score(self, features):
        return self.factor * super().score(features)


@pytest.fixture(scope="module")
def rows(reference):
    return features.Activations(reference.model, reference.x_test[:32])


@pytest.mark.parametrize("name", [*monitors.names(), FromCentre, Scaled, QuantifierMonitor])
def test_help_shows_and_describes_every_parameter(reference, name):
    monitor = monitors.get(name, reference.model)
    kind, params = type(monitor), monitor.get_params()
    _, *arguments = inspect.signature(kind).parameters.values()
    if kind is not Scaled:
        assert {"model": reference.model} | {a.name: a.default for a in arguments} == params
    if not kind.__module__.startswith("uncertainty_suite"):
        return
    assert str(inspect.signature(kind)) in pydoc.plain(pydoc.render_doc(kind))
    assert set(re.findall(r"^    (\w+): ", kind.__doc__, re.MULTILINE)) == set(params)


@pytest.mark.parametrize("name", [*monitors.names(), FromCentre, Scaled])
def test_a_clone_has_learned_nothing_and_then_learns_the_same(reference, rows, name):
    monitor = monitors.get(name, reference.model)
    params, shown = monitor.get_params(), repr(monitor)
    twin = clone(monitor.fit(reference.train).calibrate(rows))
    assert twin.get_params() == monitor.get_params() == params and twin.model is reference.model
    assert repr(twin) == repr(monitor) == shown
    assert twin.threshold is None and not twin.get_learned()
    if twin.needs_fit:
        with pytest.raises(NotFittedError):
            check_is_fitted(twin)
    assert twin.fit(reference.train).calibrate(rows).threshold == monitor.threshold


def test_the_repr_shows_what_was_chosen(reference):
    model = f"model=<Sequential {reference.model.name!r}>"
    assert repr(KNN(reference.model, k=5, threshold=1)) == f"KNN({model}, k=5, threshold=1)"
    assert repr(Energy(reference.model, handles_nan=True)) == f"Energy({model}, handles_nan=True)"


def test_only_a_threshold_that_the_user_gave_is_cloned_also_after_loading(
    reference, rows, tmp_path
):
    def reloaded(monitor):
        monitor.save(tmp_path / "monitor.h5")
        return monitors.load(tmp_path / "monitor.h5", reference.model)

    monitor = KNN(reference.model, threshold=0.3).fit(reference.train)
    assert clone(monitor).threshold == clone(reloaded(monitor)).threshold == 0.3
    monitor.calibrate(rows)
    assert clone(monitor).threshold is clone(reloaded(monitor)).threshold is None
    monitor.threshold = 0.4
    assert clone(monitor).threshold == 0.4
    assert clone(monitor.fit(reference.train).calibrate(rows)).threshold is None
    published = monitors.Gauss(reference.model, thresholds=[4]).fit(reference.train)
    assert clone(published.calibrate(rows)).threshold == 0


def test_a_model_that_is_assigned_does_not_get_the_old_threshold(reference, rows):
    monitor = Energy(reference.model).calibrate(rows)
    monitor.model = keras.models.clone_model(reference.model)  # which has new weights
    with pytest.raises(ValueError, match="changed since"):
        monitor.evaluate(reference.x_test[:2])


def test_set_params_fits_again_as_set_parameters_does(reference, rows):
    monitor = monitors.ViM(reference.model, dimension=4).fit(reference.train).calibrate(rows)
    assert monitor.set_params().threshold is not None
    assert monitor.set_params(model=reference.model, dimension=4).threshold is not None
    assert monitor.set_params(dimension=9) is monitor and monitor.threshold is None
    fresh = monitors.ViM(reference.model, dimension=9).fit(reference.train)
    np.testing.assert_array_equal(monitor.get_scores(rows), fresh.get_scores(rows))
    with pytest.raises(ValueError, match="Did you mean 'handles_nan'"):
        monitor.set_params(dimension=3, handle_nan=True)
    with pytest.raises(TypeError, match="True or False for handles_nan"):
        monitor.set_params(dimension=3, handles_nan="no")
    assert monitor.dimension == 9 and monitor.is_fitted


@pytest.mark.parametrize("name", ["model", "from_logits", "handles_nan"])
def test_another_model_or_reading_of_it_undoes_the_fit(reference, rows, name):
    value = reference.build() if name == "model" else True
    monitor = KNN(reference.model, k=7).fit(reference.train).calibrate(rows)
    monitor.set_params(**{name: value})
    assert monitor.get_params()[name] is value and monitor.k == 7
    assert not monitor.is_fitted and monitor.threshold is None and not monitor.get_learned()
    assert (monitor.network.model, monitor.network.handles_nan) == (
        monitor.model,
        monitor.handles_nan,
    )


def test_a_constructors_own_arguments_are_cloned_changed_and_saved(reference, rows, tmp_path):
    monitor = Scaled(reference.model, 3.0).set_params(power=1).fit(reference.train)
    wanted = 3 * FromCentre(reference.model, power=1).fit(reference.train).get_scores(rows)
    monitor.save(tmp_path / "own.h5")
    for each in (
        clone(monitor).fit(reference.train),
        monitors.load(tmp_path / "own.h5", reference.model),
    ):
        np.testing.assert_allclose(each.get_scores(rows), wanted, rtol=1e-6)
    assert monitor.calibrate(rows).set_params(factor=2.0).threshold is None
    assert (monitor.factor, monitor.power) == (2, 1)


def test_an_argument_that_is_not_kept_stops_only_a_clone(reference, rows):
    class Secretive(Energy):
        def __init__(self, model, shift=0.0, **parameters):
            super().__init__(model, **parameters)
            self._shift = shift

    monitor = Secretive(reference.model, 1.0, temperature=2).calibrate(rows)
    assert repr(monitor).endswith("temperature=2)")
    with pytest.raises(TypeError, match=r"self\.shift = shift"):
        clone(monitor)


def test_a_quantifier_object_keeps_its_settings(reference):
    narrow = quantifiers.PredictionInterval(0.5)
    monitor = QuantifierMonitor(reference.model, narrow, num_samples=4, threshold=1)
    assert monitor.get_params()["quantifier"] is narrow
    assert clone(monitor).get_params() == monitor.get_params()
    assert clone(monitor)._formula is narrow and repr(narrow) in repr(monitor)
    assert monitor.set_parameters(monitor.get_parameters())._formula is narrow
    monitor.set_params(quantifier="interval")
    assert vars(monitor._formula) == vars(quantifiers.get("interval")) and monitor.threshold is None
    assert QuantifierMonitor(reference.model, "mi").name == "mutual_information"


def test_progress_bars_say_what_is_being_done(reference, monkeypatch):
    labels = []
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "_open_bar", lambda _, label, total: labels.append(label) or abs)
    x = reference.x_test[:32]
    knn = KNN(reference.model, k=3).fit(iter([x])).calibrate(iter([x]))
    knn.evaluate(iter([x]))
    monitors.fit_all([knn, monitors.MDS(reference.model)], iter([x]))
    features.extract(reference.model, iter([x]), "logits")
    assert labels == [
        "Fitting knn",
        "Calibrating knn",
        "Scoring with knn",
        "Fitting 2 monitors",
        "Computing logits",
    ]


def test_an_equal_numpy_number_is_no_change(reference):
    monitor = monitors.Energy(reference.model, threshold=-3.0)
    assert monitor.set_params(temperature=np.float64(1)).threshold == -3
    assert monitor.set_params(temperature=np.float64(2)).threshold is None
