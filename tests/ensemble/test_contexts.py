"""What each worker sees. No GPU is needed: these look at what the back ends are told."""

import contextlib
import os
import sys

import keras
import pytest

from uncertainty_suite import contexts
from uncertainty_suite.models import EnsembleError
from uncertainty_suite.models.ensemble import workers


def masks(context):
    return [context.environment(n)["CUDA_VISIBLE_DEVICES"] for n in range(context.num_processes)]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(None, "1 0 1 1"), ("4, 6", "6 4 6 6"), ("GPU-a1,MIG-b2,3", "MIG-b2 GPU-a1 MIG-b2 MIG-b2")],
)
def test_gpus_stay_inside_the_callers_mask(mask, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert masks(contexts.Gpus({1: 3, 0: 1, 7: 0})) == expected.split()


@pytest.mark.parametrize("mask", ["", "-1", "5", "5,-1,2"])
def test_a_gpu_outside_the_mask_is_refused(mask, monkeypatch, ensemble):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    with pytest.raises(ValueError, match="no GPU"):
        ensemble.run_model_free(int, context=contexts.Gpus({1: 1}))


@pytest.mark.parametrize("arguments", [([0, 1],), ({},), ({-1: 1},), ({0: 1.5},), ({0: 1}, 0)])
def test_bad_allocations_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"Expected|must be"):
        contexts.Gpus(*arguments)


def test_a_context_shows_as_the_call_that_makes_it():
    shown = [contexts.CpuOnly(), contexts.Gpus({1: 2, 0: 1}), contexts.Gpus({0: 1}, 512)]
    assert str(shown) == "[CpuOnly(), Gpus({1: 2, 0: 1}), Gpus({0: 1}, memory_limit_mb=512)]"


def test_each_worker_sees_its_own_gpu_and_the_users_hooks(ensemble, monkeypatch):
    class Own(contexts.Gpus):
        def setup(self, worker):
            os.environ["KERAS_WAS_LOADED"] = str("keras" in sys.modules)
            super().setup(worker)

        @contextlib.contextmanager
        def around(self, member):
            os.environ["MEMBER"] = str(member)
            yield

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "93,95")
    before = dict(os.environ)
    names = ["CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE", "KERAS_WAS_LOADED", "MEMBER"]
    with pytest.warns(UserWarning, match="finds no GPU"):
        seen = ensemble.run_model_free(
            lambda i: [os.environ[name] for name in names], 2, context=Own({1: 1}, 512)
        )
    assert seen == [["95", "false", "False", "0"], ["95", "false", "False", "1"]]
    slots = workers.slots_for(Own({1: 1, 0: 1}), 2)
    assert [dict(slot.environment)["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["95", "93"]
    assert dict(os.environ) == before


def test_a_context_that_fails_is_reported_once(ensemble):
    class Broken(contexts.CpuOnly):
        def setup(self, worker):
            raise OSError(
                f"sees {os.environ['CUDA_VISIBLE_DEVICES']} {os.environ['JAX_PLATFORMS']}"
            )

    with pytest.raises(EnsembleError, match="OSError: sees -1 cpu") as caught:
        ensemble.run_model_free(int, context=Broken(), num_processes=1)
    assert caught.value.failed == [0, 1, 2]


def test_contexts_import_no_keras_and_growth_is_announced_to_the_back_ends(run_python):
    printed = run_python("""
        import os, sys
        from uncertainty_suite import contexts
        contexts.enable_dynamic_gpu_growth()
        print("keras" in sys.modules, os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
        print(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
    """)
    assert printed.split() == ["False", "true", "false"]


@pytest.mark.core
@pytest.mark.skipif(keras.config.backend() != "jax", reason="It pins private API of JAX.")
def test_growth_is_refused_once_jax_has_taken_a_gpu(run_python):
    printed = run_python("""
        import os, jax
        from uncertainty_suite.contexts import devices
        devices._jax_gpus = lambda: 1
        for _ in range(2):
            os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
            try:
                print(devices.enable_dynamic_gpu_growth())
            except RuntimeError as error:
                print(error)
            jax.numpy.zeros(1)
    """)
    assert printed.startswith("None\nThe GPU is already in use")
