"""Creating, changing and reading members in the caller."""

import inspect
import pickle
import random
import weakref

import keras
import numpy as np
import pytest

from uncertainty_suite.contexts import CpuOnly, Gpus
from uncertainty_suite.models import EnsembleError, LazyEnsemble
from uncertainty_suite.models.ensemble import training


def test_modify_keeps_changes_and_consume_does_not(ensemble, add_one, counts):
    assert ensemble.modify(add_one, models=np.array([2, 1])) == [1, 2]
    ensemble.consume(lambda i, model: add_one(i, model)[1])
    assert counts(ensemble) == [0, 1, 1]


def test_run_model_free_needs_no_members(tmp_path):
    empty = LazyEnsemble(2, tmp_path)
    assert empty.run_model_free(lambda i: i * i) == [0, 1]
    assert empty.run_model_free(lambda i: i * i, num_times=4) == [0, 1, 4, 9]


def test_one_failure_does_not_stop_the_others(ensemble, add_one, counts):
    def change(id_, model):
        return add_one(id_, model) if id_ else 1 / id_

    with pytest.raises(EnsembleError, match=r"(?s)member 0: ZeroDivision.*models=\[0\]") as caught:
        ensemble.modify(change)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.failed, error.results) == ([0], {1: 1, 2: 2})
    assert "1 / id_" in error.tracebacks[0]
    assert counts(ensemble) == [0, 1, 1]


def test_ctrl_c_keeps_finished_members_and_frees_the_lock(ensemble, add_one, counts):
    def change(id_, model):
        if id_ == 1:
            raise KeyboardInterrupt
        return add_one(id_, model)

    with pytest.raises(KeyboardInterrupt):
        ensemble.modify(change)
    ensemble.modify(add_one, models=[2])
    assert counts(ensemble) == [1, 0, 1]


def test_a_bare_model_is_kept_and_anything_else_is_explained(ensemble):
    assert ensemble.modify(lambda i, model: model, models=[0]) == [None]
    with pytest.raises(EnsembleError, match=r"return \(model, report\), got None"):
        ensemble.modify(lambda i, model: None, models=[0])


@pytest.mark.core
def test_members_are_seeded_by_seed_and_id(tmp_path):
    def draw(id_):
        tensor = keras.ops.convert_to_numpy(keras.random.uniform((1,)))
        return random.random(), np.random.rand(), float(tensor[0])  # noqa: NPY002

    def draws(name, seed):
        return np.array(LazyEnsemble(3, tmp_path / name, seed=seed).run_model_free(draw))

    np.testing.assert_array_equal(draws("a", 1), draws("b", 1))
    assert np.unique([draws("a", 1), draws("c", 2), draws("d", None), draws("d", None)]).size == 36


@pytest.mark.core
def test_the_caller_is_left_as_it_was(ensemble, classifier, digits, x):
    def rude(id_, model):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(5)
        keras.config.set_dtype_policy("float16")
        keras.config.set_epsilon(0.5)

    def draws(between):
        keras.utils.set_random_seed(0)
        keras.random.uniform((1,))
        between()
        found = [random.random(), np.random.rand(), float(keras.random.uniform(()))]  # noqa: NPY002
        if keras.config.backend() == "tensorflow":
            found.append(float(pytest.importorskip("tensorflow").random.uniform(())))
        if keras.config.backend() == "torch":
            found.append(float(pytest.importorskip("torch").rand(())))
        return found

    def work():
        ensemble.create(classifier, models=[0])
        ensemble.predict(x)
        ensemble.consume(rude, models=[0])

    own = classifier(0)[0]
    before = own.predict(x, verbose=0)
    assert draws(work) == draws(lambda: None)
    assert (keras.config.dtype_policy().name, keras.config.epsilon()) == ("float32", 1e-7)
    np.testing.assert_array_equal(own.predict(x, verbose=0), before)


def test_members_get_the_same_automatic_names(tmp_path):
    names = LazyEnsemble(3, tmp_path).run_model_free(lambda i: keras.metrics.AUC().name)
    assert len(set(names)) == 1


def test_new_layers_do_not_clash_with_loaded_ones(tmp_path):
    def create(id_):
        inputs = keras.Input((2,))
        return keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Dense(2)(inputs))), None

    def extend(id_, model):
        longer = keras.Model(model.input, keras.layers.Dense(5)(model.output))
        return longer, len(longer.layers)

    ensemble = LazyEnsemble(1, tmp_path)
    ensemble.create(create)
    assert ensemble.modify(extend) == [4]


def test_an_unloadable_member_is_kept_and_announced(tmp_path, classifier, x):
    ensemble = LazyEnsemble(2, tmp_path)
    with pytest.warns(UserWarning, match=r"Members \[0, 1\]: Saved, but.*safe_mode=False") as seen:
        reports = ensemble.create(lambda i: classifier(i, [keras.layers.Lambda(lambda v: v * 2)]))
    assert reports == ["made 0", "made 1"]
    assert seen[-1].filename == __file__
    assert LazyEnsemble.load(tmp_path, safe_mode=False).predict(x).shape == (40, 10)
    with pytest.raises(EnsembleError, match="safe_mode=False"):
        ensemble.predict(x)


@pytest.mark.core
@pytest.mark.filterwarnings("error:.*cannot be loaded")
def test_unregistered_layers_and_functions_work(tmp_path, classifier, x):
    class Halve(keras.layers.Layer):
        def call(self, inputs):
            return inputs / 2

    def ones(inputs):
        return keras.ops.ones_like(inputs)

    def gap(labels, outputs):
        return keras.ops.mean(outputs)

    ensemble = LazyEnsemble(2, tmp_path)
    ensemble.create(lambda i: classifier(i, [Halve()], activation=ones, loss=gap))
    assert ensemble.custom_objects == {"Halve": Halve, "ones": ones, "gap": gap}
    assert (ensemble.predict(x) == 1).all()
    with pytest.raises(EnsembleError, match=r"not know 'Halve', 'gap', 'ones'.*custom_objects="):
        LazyEnsemble.load(tmp_path).predict(x)
    assert (
        LazyEnsemble.load(tmp_path, custom_objects=ensemble.custom_objects).predict(x) == 1
    ).all()


def test_models_do_not_pile_up_in_memory(tmp_path):
    made = []

    def create(id_):
        model = keras.Sequential([keras.Input((3000,)), keras.layers.Dense(3000)])
        made.append(weakref.ref(model))
        return model, sum(each() is not None for each in made)

    assert max(LazyEnsemble(3, tmp_path).create(create)) == 1


def test_fit_shows_the_arguments_of_kerass():
    ours, theirs = (inspect.signature(each.fit).parameters for each in (LazyEnsemble, keras.Model))
    shown = [(each.name, each.default) for each in ours.values()]
    assert shown[: len(theirs)] == [(each.name, each.default) for each in theirs.values()]
    assert training._KERAS_DEFAULTS.items() | {("verbose", "auto")} == {*shown[1 : len(theirs)]}


def test_one_bar_covers_all_members(ensemble, digits, capsys):
    ensemble.fit(digits.x_train[:8], digits.y_train[:8], epochs=2, verbose=1)
    output = capsys.readouterr()
    assert (output.out, output.err.count("Training members")) == ("", 1)
    assert "6/6" in output.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": []}, "from 0 to 2"),
        ({"models": [3]}, "from 0 to 2"),
        ({"models": [1, 1]}, "each once"),
        ({"models": [-1]}, "at least 0"),
        ({"models": 2}, "list of members"),
        ({"num_processes": -1}, "at least 0"),
        ({"processes": 2}, "keyword.* 'processes'"),
        ({"context": CpuOnly}, r"such as contexts.CpuOnly\(\)"),
        ({"context": CpuOnly(), "num_processes": 0}, "starts none"),
        ({"context": Gpus({0: 1}), "num_processes": 2}, "room for 1"),
        ({"executor": "dask"}, "get_executor"),
    ],
)
def test_bad_options_are_explained(ensemble, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ensemble.consume(lambda i, model: i, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        ensemble.predict_quantified(x, "var_ratio", **options)
