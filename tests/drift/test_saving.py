import json
from pathlib import Path

import h5py
import numpy as np
import pytest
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
        state["reducer"]["estimator"] = ["fractions", "Fraction", {"dict": {}}]
        file.attrs["state"] = json.dumps(state)
    with pytest.raises(ValueError, match="none that scikit-learn offers"):
        drift.load(tmp_path / "ks.h5")


def test_a_stored_file_of_version_1_opens():
    rows = np.sin(np.arange(180.0) ** 2).reshape(60, 3)
    fresh = drift.KernelMMDDriftDetector(99, reducer=PCA(2), seed=7).fit(rows[:40]).test(rows[40:])
    stored = drift.load(Path(__file__).parent / "stored" / "mmd.h5").test(rows[40:])
    assert (stored.statistic, stored.p_value) == pytest.approx((fresh.statistic, fresh.p_value))
    assert stored.statistic == pytest.approx(-0.0285484262)
