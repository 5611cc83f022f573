"""The contexts on a real GPU, measured with nvidia-smi. Run once for each back end."""

import os
import shutil
import subprocess

import keras
import numpy as np
import pytest

from uncertainty_suite import contexts
from uncertainty_suite.contexts import devices
from uncertainty_suite.models import EnsembleError, LazyEnsemble

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")


def used_megabytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


@pytest.fixture
def take():
    """Makes a task that fills this many MiB, and tells its process and the GPUs that it sees."""

    def make(megabytes):
        def task(id_):
            block = keras.ops.ones((megabytes, 2**18))
            return os.getpid(), devices.count_gpus(), float(keras.ops.max(block))

        return task

    LazyEnsemble.release()
    return make


def test_cpu_only_takes_nothing(tmp_path, take):
    before = used_megabytes()
    [seen] = LazyEnsemble(1, tmp_path).run_model_free(
        take(64), context=contexts.CpuOnly(), num_processes=1
    )
    assert seen[1:] == (0, 1.0)
    assert used_megabytes() - before < 50


def test_growth_lets_workers_share_a_card_and_the_caller_takes_none(
    tmp_path, take, classifier, digits
):
    before = used_megabytes()
    ensemble = LazyEnsemble(3, tmp_path, default_num_processes=3, seed=0)
    seen = ensemble.run_model_free(take(256))
    assert len({pid for pid, *_ in seen}) == 3
    assert all(gpus > 0 for _, gpus, _ in seen)
    taken = used_megabytes() - before
    print(f"three growing workers took {taken} MiB")
    assert 3 * 256 < taken < 3 * 2500
    ensemble.create(classifier)
    ensemble.fit(digits.x_train, digits.y_train, epochs=4, batch_size=100)
    labels, _ = ensemble.predict_quantified(digits.x_test, "mean_softmax")
    assert np.mean(labels == digits.y_test) > 0.8
    ensemble.release()
    assert used_megabytes() - before < 50


def test_a_cap_holds_for_each_worker(tmp_path, take):
    ensemble, capped = LazyEnsemble(2, tmp_path), contexts.Gpus({0: 2}, memory_limit_mb=2048)
    assert [each[1:] for each in ensemble.run_model_free(take(512), context=capped)] == [(1, 1)] * 2
    with pytest.raises(EnsembleError, match=r"(?i)out of memory|exhausted") as caught:
        ensemble.run_model_free(take(2560), context=capped)
    assert caught.value.failed == [0, 1]


def test_growth_in_the_main_process(run_python):
    LazyEnsemble.release()
    before = used_megabytes()
    printed = run_python("""
        import subprocess, keras, uncertainty_suite as us
        us.contexts.enable_dynamic_gpu_growth()
        float(keras.ops.max(keras.ops.ones((256, 2**18))))
        subprocess.run(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
    """)
    assert 256 < sum(map(int, printed.split())) - before < 2500


@pytest.mark.skipif(keras.config.backend() == "torch", reason="PyTorch always grows")
def test_growth_that_comes_too_late_is_refused(run_python):
    printed = run_python("""
        import keras, uncertainty_suite as us
        keras.ops.ones(1)
        try:
            us.contexts.enable_dynamic_gpu_growth()
        except RuntimeError as error:
            print(error)
    """)
    assert "before making any model" in printed
