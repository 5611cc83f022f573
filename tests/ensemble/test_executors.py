"""Members on the user's own executor."""

import os
import pickle
import sys
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest

from uncertainty_suite.contexts import CpuOnly
from uncertainty_suite.models import EnsembleError, LazyEnsemble


class Twice(Executor):
    """Runs each task twice, as a cluster does when it loses a worker."""

    def submit(self, function, *args):
        future = Future()
        for _ in range(2):
            result = function(*pickle.loads(pickle.dumps(args)))
        future.set_result(pickle.loads(pickle.dumps(result)))
        return future


def test_a_task_that_runs_twice_changes_a_member_once(ensemble, add_one, counts):
    assert ensemble.modify(add_one, executor=Twice()) == [0, 1, 2]
    assert counts(ensemble) == [1, 1, 1]


def test_threads_give_the_same_members(ensemble, classifier, x, tmp_path):
    threaded = LazyEnsemble(3, tmp_path / "threaded", seed=ensemble.seed)
    with ThreadPoolExecutor(3) as threads:
        threaded.create(classifier, executor=threads)
        found = threaded.predict_samples(x, executor=threads)
        with pytest.raises(ValueError, match="brings its own workers"):
            threaded.predict(x, executor=threads, context=CpuOnly())
    np.testing.assert_array_equal(found, ensemble.predict_samples(x))
    with pytest.raises(EnsembleError, match="after shutdown"):
        threaded.run_model_free(int, executor=threads)


def test_a_dask_cluster_that_cannot_see_the_folder(
    ensemble, classifier, add_one, counts, digits, x
):
    distributed = pytest.importorskip("distributed")
    folder = str(ensemble.model_save_path)

    def hide_the_folder():
        def refuse(event, arguments):
            if event in ("open", "os.scandir", "os.listdir") and folder in str(arguments[0]):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(refuse)

    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(hide_the_folder)
        dask = {"executor": client.get_executor()}
        with pytest.raises(EnsembleError, match="FileNotFoundError"):
            ensemble.run_model_free(lambda i: os.listdir(folder), 1, **dask)  # noqa: PTH208
        assert ensemble.create(classifier, models=[1], **dask) == ["made 1"]
        for _ in range(2):
            ensemble.modify(add_one, **dask)
        assert counts(ensemble) == [2, 2, 2]
        histories = ensemble.fit(digits.x_train[:256], digits.y_train[:256], epochs=2, **dask)
        found = ensemble.predict_samples(x, **dask)
    assert all(each.history["loss"][1] < each.history["loss"][0] for each in histories)
    np.testing.assert_allclose(found, ensemble.predict_samples(x), atol=1e-6)
