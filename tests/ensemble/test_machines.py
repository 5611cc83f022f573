"""Memory limits, TPUs, and what Windows is documented to do, each on a stand-in."""

import os
from pathlib import Path
from types import SimpleNamespace

import keras
import psutil
import pytest

from uncertainty_suite.contexts import devices, memory, process
from uncertainty_suite.core import files
from uncertainty_suite.models.ensemble import placement, store, workers

GIB = 2**30


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """A machine with 64 GiB free, and a function that lays out its control groups."""
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GIB))
    monkeypatch.setattr(psutil.Process, "children", lambda self, recursive: [])
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def lay_out(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return lay_out


def test_the_tightest_group_above_the_process_limits_the_workers(groups, monkeypatch):
    assert memory.free_bytes() == 64 * GIB
    groups({"own": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": 8 * GIB})
    groups({"job/memory.current": 5 * GIB, "job/memory.stat": f"anon 1\ninactive_file {GIB}"})
    assert memory.free_bytes() == 4 * GIB
    monkeypatch.setattr(placement.loky, "cpu_count", lambda: 32)
    assert placement._affordable() == 2


def test_a_containers_group_of_version_1_is_found_at_the_root(groups):
    groups({"own": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/"})
    groups({"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.usage_in_bytes": GIB})
    assert memory.free_bytes() == 2 * GIB


@pytest.mark.parametrize(
    ("settings", "free"),
    [
        ({"MEM_PER_NODE": "4096"}, 3),
        ({"MEM_PER_NODE": "0"}, 64),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "8", "TASKS_PER_NODE": "2(x3)"}, 7),
    ],
)
def test_slurms_share_for_this_task_is_the_limit(groups, monkeypatch, settings, free):
    for name, value in settings.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert memory.free_bytes() == free * GIB


@pytest.mark.core
def test_a_tpu_is_an_accelerator(monkeypatch):
    tpu = [SimpleNamespace(device_type="TPU", platform="tpu")]
    target, value = {
        "tensorflow": ("tensorflow.config.list_logical_devices", lambda: tpu),
        "jax": ("jax.local_devices", lambda: tpu),
        "torch": ("uncertainty_suite.contexts.devices.sys", SimpleNamespace(modules=["torch_xla"])),
    }[keras.backend.backend()]
    assert devices.has_accelerator() == bool(devices.count_gpus())
    monkeypatch.setattr(target, value)
    assert devices.has_accelerator()


def refusing(method, times):
    """`method`, which first fails as on Windows for a file that is in use."""
    refusals = iter(range(times))

    def call(*args, **kwargs):
        if next(refusals, None) is not None:
            raise PermissionError("in use")
        return method(*args, **kwargs)

    return call


def test_on_windows_a_member_is_replaced_once_its_reader_is_done(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "replace", refusing(Path.replace, 2))
    with pytest.raises(PermissionError):
        store.Store(tmp_path).write(0, b"new")
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    store.Store(tmp_path).write(0, b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_arrays_that_a_worker_still_maps_are_left_to_go_with_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "unlink", refusing(Path.unlink, 1))
    with workers.pickled_in(str(tmp_path), "job") as pickled:
        assert pickled.load() == "job"


def test_a_pipe_that_breaks_while_polled_is_a_dead_worker():
    worker = object.__new__(process.Worker)
    worker._process = SimpleNamespace(exitcode=3, join=lambda seconds: None)

    def poll(seconds=0):
        raise BrokenPipeError

    worker.pipe = SimpleNamespace(poll=poll)
    with pytest.raises(process.WorkerDied, match="status 3"):
        worker.receive()
