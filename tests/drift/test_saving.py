import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler
from sklearn.random_projection import SparseRandomProjection

from uncertainty_suite import drift

REDUCERS = [None, SparseRandomProjection(2), make_pipeline(MinMaxScaler((-1, 1)), PCA(2))]


@pytest.mark.parametrize("reducer", REDUCERS, ids=["plain", "random", "pipeline"])
@pytest.mark.parametrize("kind", [drift.KernelMMDDriftDetector, drift.KSDriftDetector])
def test_a_loaded_detector_gives_the_same_result(kind, reducer, customers, tmp_path):
    detector = kind(reducer=reducer, alpha=0.2, seed=None).fit(customers(80))
    detector.save(tmp_path / "detector.h5")
    loaded, batch = drift.load(tmp_path / "detector.h5"), customers(30)
    assert (loaded.test(batch), loaded.alpha) == (detector.test(batch), 0.2)


def test_a_stream_goes_on_where_it_was_saved(rng, tmp_path):
    x = rng.random((120, 8, 8))
    kernel, encoder = drift.RationalQuadraticKernel(alpha=2), drift.UntrainedEncoder(4, seed=3)
    detector = drift.OnlineMMDDriftDetector(30, 5, encoder, PCA(2), kernel=kernel).fit(x[:100])
    list(map(detector.update, x[100:107]))
    detector.save(tmp_path / "stream.h5")
    loaded = drift.load(tmp_path / "stream.h5")
    assert list(map(loaded.update, x[107:])) == list(map(detector.update, x[107:]))


def test_code_is_passed_again(rng, tmp_path):
    x, reducer, path = rng.normal(size=(60, 3)), FunctionTransformer(np.tanh), tmp_path / "ks.h5"
    detector = drift.KSDriftDetector(np.abs, reducer).fit(x[:40])
    detector.save(path)
    with pytest.raises(ValueError, match="fitted with a function"):
        drift.load(path, reducer=reducer)
    with pytest.raises(ValueError, match="a FunctionTransformer, holds code"):
        drift.load(path, np.abs)
    assert drift.load(path, np.abs, reducer).test(x[40:]) == detector.test(x[40:])


def test_a_file_can_name_only_scikit_learns_estimators(rng, tmp_path):
    drift.KSDriftDetector(reducer=PCA(1)).fit(rng.normal(size=(20, 2))).save(tmp_path / "ks.h5")
    with h5py.File(tmp_path / "ks.h5", "r+") as file:
        state = json.loads(file.attrs["state"])
        state["parameters"]["reducer"]["estimator"] = ["fractions", "Fraction", {"dict": {}}]
        file.attrs["state"] = json.dumps(state)
        del file.attrs["checksum"]
    with pytest.raises(ValueError, match="none that scikit-learn offers"):
        drift.load(tmp_path / "ks.h5")


def test_a_stored_file_of_version_1_opens():
    rows = np.sin(np.arange(180.0) ** 2).reshape(60, 3)
    fresh = drift.KernelMMDDriftDetector(99, reducer=PCA(2), seed=7).fit(rows[:40]).test(rows[40:])
    stored = drift.load(Path(__file__).parent / "stored" / "mmd.h5").test(rows[40:])
    assert (stored.statistic, stored.p_value) == pytest.approx((fresh.statistic, fresh.p_value))
    assert stored.statistic == pytest.approx(-0.0285484262)


def test_columns_with_several_levels_are_kept(customers, tmp_path):
    old, new = (pd.concat({"shop": customers(rows)}, axis=1) for rows in (80, 30))
    detector = drift.KSDriftDetector(categorical=[("shop", "age")]).fit(old)
    detector.save(tmp_path / "ks.h5")
    loaded = drift.load(tmp_path / "ks.h5")
    assert loaded.test(new) == loaded.fit(old).test(new) == detector.test(new)


def test_what_load_is_given_is_never_ignored(rng, tmp_path):
    x, path = rng.normal(size=(60, 3)), tmp_path / "ks.h5"
    detector = drift.KSDriftDetector(drift.UntrainedEncoder(), PCA(2)).fit(x)
    detector.save(path)
    assert drift.load(path, drift.UntrainedEncoder(), PCA(2)).test(x) == detector.test(x)
    for other in ({"feature_extractor": np.abs}, {"reducer": PCA(3)}):
        with pytest.raises(ValueError, match=f"fitted with {next(iter(other))}="):
            drift.load(path, **other)


def test_a_reducer_that_passes_on_tables_can_be_loaded(customers, tmp_path):
    steps = (
        make_column_transformer((MinMaxScaler(), [name])) for name in ("age", "minmaxscaler__age")
    )
    reducer, x = make_pipeline(*steps).set_output(transform="pandas"), customers(60)
    detector = drift.KSDriftDetector(reducer=reducer).fit(x)
    detector.save(tmp_path / "ks.h5")
    assert drift.load(tmp_path / "ks.h5", reducer=reducer).test(x) == detector.test(x)


def test_a_stream_with_another_reducer_gets_its_own_threshold(rng, tmp_path):
    x = rng.normal(size=(200, 3))
    saved, expected = (
        drift.OnlineMMDDriftDetector(30, 5, reducer=FunctionTransformer(each), seed=0).fit(x)
        for each in (np.exp, np.tanh)
    )
    saved.update(x[0])
    saved.save(tmp_path / "stream.h5")
    with pytest.warns(UserWarning, match="threshold is set anew"):
        loaded = drift.load(tmp_path / "stream.h5", reducer=expected.reducer)
    assert list(map(loaded.update, x[:9])) == list(map(expected.update, x[:9]))
