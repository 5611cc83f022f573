"""What both batch detectors promise."""

import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.preprocessing import OneHotEncoder

from uncertainty_suite import drift

MMD = partial(drift.KernelMMDDriftDetector, n_perm=99)
KS = drift.KSDriftDetector
each_detector = pytest.mark.parametrize("make", [MMD, KS], ids=["mmd", "ks"])


def assert_alarms_hold(alarms, alpha=0.05):
    assert sum(alarms) <= stats.binom.ppf(0.995, len(alarms), alpha)


@each_detector
@pytest.mark.parametrize(("reducer", "width"), [(None, 4), (PCA(2), 150)], ids=["plain", "pca"])
def test_false_alarms_stay_under_alpha(make, reducer, width, rng):
    """With more features than rows, a reducer fitted on the compared rows would always alarm."""
    alarms = []
    for seed in range(200 if reducer else 600):
        x = rng.normal(size=(70, width))
        alarms.append(make(reducer=reducer, seed=seed).fit(x[:40]).test(x[40:]).is_drift)
    assert_alarms_hold(alarms)
    assert np.mean(alarms) >= 0.015


@each_detector
def test_ties_and_dead_features_raise_no_false_alarms(make, rng):
    alarms = []
    for seed in range(80):
        x = np.column_stack([np.zeros(60), rng.random(60) < 0.1, rng.poisson(0.3, 60)])
        alarms.append(make(seed=seed).fit(x[:40]).test(x[40:]).is_drift)
    assert_alarms_hold(alarms)


@each_detector
def test_mixed_tables_raise_no_false_alarms(make, customers):
    tables = (
        customers(90).assign(name=[chr(0x4E00 + row) for row in range(90)]) for _ in range(60)
    )
    assert_alarms_hold([make(seed=0).fit(x[:70]).test(x[70:]).is_drift for x in tables])


@each_detector
@pytest.mark.parametrize("rows", [30, 700])
def test_equal_constant_samples_have_p_one(make, rows):
    result = make().fit(np.full((rows, 3), 0.1)).test(np.full((rows, 3), 0.1))
    assert result.p_value == 1
    assert result.statistic == pytest.approx(0, abs=1e-6)


@each_detector
def test_precision_is_no_drift(make, rng):
    x = rng.integers(4, size=(600, 3)) / 10
    assert not make(seed=0).fit(x[:300]).test(x[300:].astype("float32")).is_drift


@each_detector
@pytest.mark.parametrize("reducer", [None, PCA(6)], ids=["plain", "pca"])
@pytest.mark.parametrize("change", [{"plans": (0.1, 0.2, 0.7)}, {"age": 60}], ids=["text", "age"])
def test_drift_in_any_column_of_a_table_is_found(make, reducer, change, customers):
    detector = make(reducer=reducer, seed=0).fit(customers(400))
    assert detector.test(customers(200, **change)).is_drift


@each_detector
def test_columns_are_matched_by_name(make, customers):
    detector, batch = make(seed=0).fit(customers(100)), customers(50)
    assert detector.test(batch.iloc[:, ::-1].rename(columns=str.upper)) == detector.test(batch)
    with pytest.raises(ValueError, match=r"Missing: \['age'\]. Unknown: \['years'\]"):
        detector.test(batch.rename(columns={"age": "years"}))


def test_a_reducer_can_pick_columns_by_name(customers):
    reducer = make_column_transformer((OneHotEncoder(), ["plan"]), sparse_threshold=1)
    detector = KS(reducer=reducer).fit(customers(400))
    assert not detector.test(customers(200, age=90)).is_drift
    assert detector.test(customers(200, plans=(0.1, 0.2, 0.7))).is_drift


@each_detector
def test_infinity_is_named_and_never_judged(make, rng):
    x = rng.normal(size=(20, 4))
    detector = make().fit(x)
    x[3, 1], x[7, 2] = np.nan, np.inf
    for call in (make().fit, detector.test):
        with pytest.raises(ValueError, match="row 7, column 2"):
            call(x)
    assert np.isfinite(detector.test(x[8:]).statistic)


@each_detector
def test_bad_batches_say_what_is_needed(make, rng):
    x = rng.normal(size=(20, 4))
    with pytest.raises(ValueError, match=r"Call fit\(reference\)"):
        make().test(x)
    with pytest.raises(ValueError, match="at least 2 rows"):
        make().fit(x[:1])
    detector = make().fit(x)
    for batch in (x[:1], x[:0], x[0]):
        with pytest.raises(ValueError, match="at least 2 rows"):
            detector.test(batch)
    with pytest.raises(ValueError, match=r"shape \(4,\).*\(20, 3\)"):
        detector.test(x[:, :3])
    with pytest.warns(UserWarning, match="no drift is large enough"):
        make().fit(x[:3]).test(x[3:5] + 100)


def test_stray_text_among_numbers_is_refused(rng):
    with pytest.raises(ValueError, match=r"row 50 .* 'about 3'"):
        KS().fit(pd.DataFrame({"x": [*map(str, rng.random(50)), "about 3"]}))


def test_a_failed_fit_keeps_the_old_one(rng):
    x = rng.normal(size=(60, 8))
    detector = KS(reducer=PCA(5)).fit(x[:40])
    before = detector.test(x[40:])
    with pytest.raises(ValueError, match="half of the reference, 4 rows"):
        detector.fit(x[:8])
    assert detector.test(x[40:]) == before


@each_detector
def test_a_seed_repeats_and_nothing_of_the_users_changes(make, rng):
    x, reducer = rng.normal(size=(90, 30)), PCA(2, svd_solver="randomized")
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    first, second = (make(reducer=reducer, seed=5).fit(x[:60]).test(x[60:]) for _ in range(2))
    assert first == second
    assert not hasattr(reducer, "components_")
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


@each_detector
def test_every_form_of_input_gives_one_result(make, rng):
    x = rng.normal(size=(60, 2, 3))
    expected = make(seed=0).fit(x[:40]).test(x[40:])
    batches = ((part, np.zeros(10)) for part in np.split(x[:40], 4))
    assert make(seed=0).fit(batches).test(x[40:].tolist()) == expected


def test_work_on_arrays_does_not_import_keras(run_python):
    code = """
        import sys
        import numpy as np
        import uncertainty_suite as us

        x = np.random.default_rng(0).random((300, 8, 8))
        us.drift.KSDriftDetector(us.drift.UntrainedEncoder()).fit(x).save("ks.h5")
        us.drift.load("ks.h5").test(us.drift.gaussian_blur(x))
        us.drift.KernelMMDDriftDetector().fit(x).test(x)
        result = us.drift.ConceptDriftCheckTimeSeries().concept_check(x[:, 0, 0])
        us.plots.concept_drift(x[:, 0, 0], result)
        print({"keras", "tensorflow"} & set(sys.modules))
    """
    assert run_python(code).strip() == "set()"


@each_detector
def test_a_table_may_come_in_chunks_or_as_an_array(make, customers):
    old, new = (customers(rows)[["income", "active"]] for rows in (100, 50))
    expected = make(seed=0).fit(old).test(new)
    detector = make(seed=0).fit(iter([old[:60], old[60:]]))
    assert detector.test(new.iloc[:, ::-1]) == detector.test(new.to_numpy(float)) == expected
