"""What a guard of a classifier says, and how it travels."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import uncertainty_suite as us


def assert_same(found, expected):
    for name, array in expected.to_dict().items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(getattr(found, name), array, rtol=1e-3, atol=1e-5)
        else:
            np.testing.assert_array_equal(getattr(found, name), array, err_msg=name)


@pytest.mark.core
def test_a_verdict_is_what_the_parts_say(guard, mixed):
    verdict, valid = guard.predict(mixed), np.arange(len(mixed)) != 1
    probs = guard.scaler_.predict(guard.model.predict_on_batch(mixed[valid]))
    np.testing.assert_allclose(verdict.probabilities[valid], probs, atol=1e-5)
    np.testing.assert_allclose(verdict.ood_score, guard.monitor_.get_scores(mixed), rtol=1e-3)
    assert (verdict.prediction[valid] == probs.argmax(axis=1)).all()
    assert (verdict.sets[valid] == guard.conformal_.predict(probs)).all()
    is_sure = guard.abstainer_.accept_scores(1 - probs.max(axis=1))
    alarms = guard.monitor_.evaluate(mixed[valid])
    reasons = np.where(alarms, "unfamiliar", np.where(is_sure, "", "unsure"))
    assert verdict.reason[valid].tolist() == reasons.tolist()
    assert set(verdict.reason) == set(us.guard.REASONS) and verdict.reason[2] == "unfamiliar"
    assert (verdict.accepted == (verdict.reason == "")).all()
    row = verdict.to_frame().iloc[1]
    assert (row.prediction, row.reason, row.ood_score, row.is_ood) == (-1, "invalid", np.inf, True)
    assert verdict.sets[1].all() and np.isnan(verdict.probabilities[1]).all()


def test_it_repairs_overconfidence(guard, toy):
    x, _ = toy.draw(1000, 4)
    assert guard.scaler_.temperature_ == pytest.approx(3, rel=0.2)
    assert abs(guard.predict(x).probabilities - toy.truth(x)).mean() < 0.02


def test_a_row_is_judged_alone_from_any_input_and_thread(guard, mixed):
    whole = guard.predict(mixed)
    assert_same(guard.predict(part for part in np.split(mixed, [5, 6, 30])), whole)
    fresh = copy.copy(guard)  # whose program the threads must make
    with ThreadPoolExecutor(4) as pool:
        each = list(pool.map(lambda row: fresh.predict(row[None]).reason[0], mixed))
    assert each == whole.reason.tolist()
    assert guard.predict(mixed[:0]).sets.shape == (0, 3)
    assert list(guard.predict(iter([])).to_frame()) == list(whole.to_frame())


@pytest.mark.core
def test_it_is_saved_and_pickled_for_its_own_model(guard, mixed, toy, tmp_path):
    guard.save(tmp_path / "guard.h5")
    twin = pickle.loads(pickle.dumps(guard))
    loaded = us.load(tmp_path / "guard.h5", us.models.stochastic_from_keras(twin.model))
    for each in (twin, loaded):
        assert_same(each.predict(mixed), guard.predict(mixed))
    with pytest.raises(ValueError, match="another model"):
        us.load(tmp_path / "guard.h5", toy.linear(toy.kernel, activation="softmax"))
    with pytest.raises(TypeError, match=r"us\.load\(path, model\)"):
        us.load(tmp_path / "guard.h5")
    assert us.load(tmp_path / "guard.h5", guard.model, kind=us.Guard).is_fitted
    with pytest.raises(TypeError, match=r"Expected a Monitor in .* holds a Guard"):
        us.load(tmp_path / "guard.h5", guard.model, kind=us.monitors.Monitor)
    twin.model.layers[-1].bias.assign(np.ones(3))
    with pytest.raises(ValueError, match="calibrate"):
        twin.predict(mixed)


def test_a_numpy_monitor_runs_on_the_host_and_is_not_changed(guard, mixed, toy):
    class Largest(us.monitors.Monitor):
        reads = ("inputs",)

        def score(self, inputs):
            return np.abs(inputs).max(axis=1)

    monitor, (x, y) = Largest(guard.model), toy.draw(2000, 2)
    batches = zip(np.split(x, 4), np.split(np.eye(3)[y], 4), strict=True)
    on_host = us.Guard(guard.model, monitor=monitor).calibrate(batches)
    verdict = on_host.predict(iter(np.split(mixed, 2)))
    np.testing.assert_allclose(verdict.probabilities, guard.predict(mixed).probabilities, atol=1e-4)
    assert verdict.ood_score[2] == 90 and verdict.reason[1:3].tolist() == ["invalid", "unfamiliar"]
    assert monitor.threshold is None and "unsure" not in verdict.reason
    with pytest.raises(ValueError, match="namespace"):
        us.deploy.to_keras(on_host)


def test_too_few_rows_are_told_how_many_are_enough(guard, toy):
    x = toy.draw(400, 5)[0]
    y = toy.truth(x).argmax(axis=1)  # the model makes no mistakes, so no row is wasted
    few = us.Guard(guard.model, max_error=0.05, monitor="msp", by_class=False)
    with pytest.raises(ValueError, match=r"max_error=0\.05 needs at least") as error:
        few.calibrate(x[:30], y[:30])
    needed = int(re.search(r"least (\d+)", str(error.value))[1])
    with pytest.raises(ValueError, match=f"got {needed - 1}"):
        few.calibrate(x[: needed - 1], y[: needed - 1])
    with pytest.raises(ValueError, match="not fitted"):
        few.predict(x)
    assert few.calibrate(x[:needed], y[:needed]).is_fitted


def test_columns_are_matched_and_rows_with_gaps_left_out(guard, toy):
    x, y = toy.draw(300, 6)
    frame = pd.DataFrame(x, columns=list("abcd"))
    frame.loc[7, "b"] = None
    named = us.Guard(guard.model, monitor="mds").fit(frame.dropna())
    with pytest.warns(UserWarning, match="starting with row 7"):
        named.calibrate(frame[list("dcba")], pd.Series(y))
    assert sum(named.rows_.values()) == 299
    assert_same(named.predict(frame[list("badc")]), named.predict(frame.to_numpy()))
    with pytest.raises(ValueError, match="Missing"):
        named.predict(frame[list("abc")])


def test_bad_arguments_are_refused(guard, toy):
    x, y = toy.draw(100, 7)
    for wrong, message in [
        ({"alpha": 10}, "alpha"),
        ({"monitor": "knnn"}, "Did you mean"),
        ({"quantifier": "none"}, "Unknown quantifier"),
        ({"monitor": us.monitors.get("msp", toy.linear(toy.kernel))}, "another model"),
        ({"tolerance": 1.0}, "gives classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            us.Guard(guard.model, **wrong).calibrate(x, y)
    for labels, message in [(None, "got none"), (y[:50], "labels for every"), (y + 1, "0 to 2")]:
        with pytest.raises(ValueError, match=message):
            us.Guard(guard.model, monitor=None).calibrate(x, labels)
    both = keras.Model(guard.model.inputs, [guard.model.outputs[0], guard.model.layers[0].output])
    with pytest.raises(ValueError, match="one output"):
        us.Guard(both).calibrate(x, y)


def test_evaluate_sets_each_promise_beside_its_measure(guard, toy, tmp_path):
    x, y = toy.draw(3000, 8)
    found, verdict = guard.evaluate(x, y, ood=x * 30), guard.predict(x)
    covered, wrong = verdict.sets[np.arange(len(y)), y], verdict.prediction != y
    assert found.table.promised.tolist() == pytest.approx([0.9, 0.05, 0.1])
    expected = [covered.mean(), verdict.is_ood.mean(), wrong[verdict.accepted].mean()]
    assert found.table.measured.tolist() == pytest.approx(expected)
    assert found.by_class.coverage.tolist() == [covered[y == each].mean() for each in range(3)]
    assert found.is_kept and found.summary["ood_alarms"] > 0.9
    assert "of class 1" in found.warnings[0]  # whose accepted predictions are often wrong
    shifted = guard.evaluate(2 * x, (y + 1) % 3)
    assert set(shifted.table.status) == {"broken"}
    page = shifted.write_html(tmp_path / "report.html").read_text()
    assert "breaks a promise" in page and f"{100 * shifted.table.measured.iloc[0]:.1f}%" in page


def test_evaluate_tests_the_promise_of_each_class(guard, toy, tmp_path):
    x, y = toy.draw(6000, 8)
    assert guard.class_rows_.sum() == guard.rows_["thresholds"]
    is_missed = ~guard.predict(x).sets[np.arange(len(y)), y]
    # Class 1 gets harder, and the others so much easier that all together are covered.
    rows = np.r_[np.flatnonzero(~is_missed), np.flatnonzero(is_missed & (y == 1)).repeat(3)]
    found = guard.evaluate(x[rows], y[rows])
    assert 0.7 < found.by_class.coverage[1] < 0.82 and found.table.status.coverage == "kept"
    assert found.by_class.status.tolist() == ["kept", "broken", "kept"] and not found.is_kept
    assert f"{found.by_class.coverage[1]:.0%} of class 1" in repr(found)
    assert "breaks a promise" in found.write_html(tmp_path / "report.html").read_text()
    assert "by_class" not in repr(guard.evaluate(x, (y + 1) % 3))
    lucky = copy.copy(guard)
    lucky.class_rows_ = np.array([500, 12, 500])
    found = lucky.evaluate(x[rows], y[rows])
    assert found.by_class.status[1] == "within chance" and "luck of few" in repr(found)


def test_a_changed_setting_needs_a_new_calibration(guard, toy, tmp_path):
    x, y = toy.draw(100, 8)
    for name in ("max_error", "false_alarm_rate", "confidence", "alpha"):
        changed = copy.copy(guard)
        setattr(changed, name, 0.3)
        with pytest.raises(ValueError, match=f"fitted with {name}={getattr(guard, name)}"):
            changed.evaluate(x, y)
        with pytest.raises(ValueError, match="fitted with"):
            changed.save(tmp_path / "guard.h5")
    changed.monitor = changed.max_error = None
    assert changed.calibrate(x, y).conformal_.alpha == 0.3 and changed.monitor_ is None
    changed.check_ready()


def test_it_has_the_habits_of_scikit_learn(guard, toy, tmp_path):
    x, y = toy.draw(150, 9)
    assert repr(guard) == f"Guard(model=<Sequential {guard.model.name!r}>, max_error=0.1)"
    assert clone(guard).get_params() == guard.get_params() and not clone(guard).is_fitted
    knn = us.monitors.KNN(guard.model, k=3)
    first = us.Guard(guard.model, monitor=knn, by_class=False).calibrate(x, y)
    second = clone(first).calibrate(x, y)
    assert second.model is guard.model and second.monitor_.threshold == first.monitor_.threshold
    assert (second.conformal_.predict(toy.truth(x)) == first.conformal_.predict(toy.truth(x))).all()
    assert first.set_params(alpha=0.2, monitor__k=5) is first and not first.is_fitted
    assert first.get_params()["monitor__k"] == 5 and knn.k == 3 and first.monitor_ is None
    with pytest.raises(ValueError, match="alpha"):
        second.set_params(alpha=2)
    assert second.is_fitted and clone(second.monitor_).threshold is None
    second.save(tmp_path / "guard.h5")
    again = us.load(tmp_path / "guard.h5", guard.model).calibrate(x, y)
    assert again.rows_ == second.rows_ and again.monitor_.threshold == second.monitor_.threshold


def test_results_show_as_tables(guard, mixed, toy):
    verdict, found = guard.predict(mixed), guard.evaluate(*toy.draw(64, 3))
    for text in (repr(verdict), verdict._repr_html_()):
        assert f"{verdict.accepted.sum()} of 64 accepted, 1 invalid" in text
        assert "unfamiliar" in text and ".probabilities (64, 3)" in text
    assert len(repr(verdict).splitlines()) < 20 and "0 of 0" in repr(guard.predict(mixed[:0]))
    assert "<table" in verdict._repr_html_() and "<th>false_alarm_rate</th>" in found._repr_html_()
    assert found.to_frame().equals(found.table) and "accuracy" in repr(found)


def test_a_partitioned_table_is_scored_on_a_dask_cluster(guard, mixed, tmp_path):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    table = pd.DataFrame(mixed, columns=list("abcd"))
    dd.from_pandas(table, npartitions=2).to_parquet(tmp_path / "inputs")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster):
        verdicts = dd.read_parquet(tmp_path / "inputs").map_partitions(
            lambda part: guard.predict(part).to_frame(part.index),
            meta=guard.predict(table[:0]).to_frame(),
        )
        found = verdicts.compute()
    expected = guard.predict(table).to_frame()
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-3, atol=1e-5)


def test_many_rows_are_calibrated_in_a_program_as_few_are_without(guard, toy, mixed, monkeypatch):
    monkeypatch.setattr("uncertainty_suite.engine.sizes.is_small_job", lambda rows, width: False)
    compiled = copy.copy(guard).calibrate(*toy.draw(2000, 2))
    assert compiled.monitor_.threshold == pytest.approx(guard.monitor_.threshold, rel=1e-4)
    assert_same(compiled.predict(mixed), guard.predict(mixed))


def test_rounding_does_not_reject_the_rows_that_tie_with_a_threshold():
    """Few rows are calibrated in NumPy, but `predict` is compiled, and so rounds differently."""
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(3, "softmax")])
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.normal(size=(8, 6)), (50, 1)), rng.integers(3, size=400)
    guard = us.Guard(model, monitor="rmd", max_error=0.9).calibrate(x, y)
    verdict = guard.predict(x[:8])
    assert verdict.accepted.all()
    assert not guard.monitor_.alarms(verdict.ood_score + 1e-4 * np.ptp(verdict.ood_score)).any()
    assert guard.abstainer_.accept_scores(verdict.uncertainty + 1e-6).all()
