"""Signals and kills, sent to a script that has no main guard.

Set ENSEMBLE_KILLS=50 for the long form of the test with kills at random moments.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import keras
import numpy as np
import psutil
import pytest

from uncertainty_suite.models import EnsembleError, LazyEnsemble

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")

SCRIPT = """
import os, signal, sys, time, keras, numpy as np, uncertainty_suite as us

class Shift(keras.layers.Layer):
    def call(self, x):
        return x + 1

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def wait(id_, model):
    say("working", os.getpid(), Shift()(np.ones(1)).shape[0])
    time.sleep(600)

def advance(id_, model):
    model.set_weights([each + 1 for each in model.get_weights()])
    say("saving", os.getpid())
    return model, None

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:  # a fork for each order saves importing Keras again
    if os.fork() == 0:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        say("parent", os.getpid())
        name, count = line.split()
        try:
            while True:
                us.models.load_model("ensemble").modify(globals()[name], num_processes=int(count))
        except (KeyboardInterrupt, us.models.EnsembleError) as error:
            say("stopped", os.getpid(), type(error).__name__)
            time.sleep(600)
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    (folder / "script.py").write_text(SCRIPT)
    (folder / "tmp").mkdir()
    process = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "tmp")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    lines = queue.Queue()
    threading.Thread(target=lambda: [*map(lines.put, process.stdout)], daemon=True).start()

    def hear(word):
        while (words := lines.get(timeout=300).split())[0] != word:
            assert words[0] != "stopped" or word == "parent", words
        return psutil.Process(int(words[1]))

    def order(name, count):
        print(name, count, file=process.stdin, flush=True)
        return hear("parent")

    def create(id_):
        layer = keras.layers.Dense(1000, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1000,)), layer])
        model.set_weights([each + 10_000 * id_ for each in model.get_weights()])
        return model, None

    ensemble = LazyEnsemble(2, folder / "ensemble", default_num_processes=0)
    ensemble.create(create)
    yield SimpleNamespace(ensemble=ensemble, order=order, hear=hear, tmp=folder / "tmp")
    for each in psutil.Process(process.pid).children(recursive=True):
        each.kill()
    process.kill()
    process.wait()


def ends(process, seconds=20):
    for _ in range(seconds * 50):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_a_second_writer_is_refused_and_ctrl_c_stops_workers(script, files):
    before, parent = files(script.ensemble), script.order("wait", 1)
    worker = script.hear("working")
    with pytest.raises(EnsembleError, match="Another process"):
        script.ensemble.modify(lambda i, model: (model, None))
    with pytest.raises(EnsembleError, match="Another process"):
        LazyEnsemble(2, script.ensemble.model_save_path, delete_existing=True)
    assert script.ensemble.consume(lambda i, model: i) == [0, 1]
    for each in (worker, parent):  # as a terminal does
        each.send_signal(signal.SIGINT)
    assert script.hear("stopped") == parent
    assert not worker.is_running()
    assert files(script.ensemble) == before
    parent.kill()


def test_kills_at_random_moments_leave_whole_members(script):
    rng, ensemble = np.random.default_rng(0), script.ensemble
    cases = [("parent", 0), ("parent", 1), ("worker", 1), ("parent", 0), ("parent", 0)]
    steps = np.array([0, 10_000])
    for number in range(int(os.environ.get("ENSEMBLE_KILLS", 3))):
        target, count = cases[number % len(cases)]
        parent = script.order("advance", count)
        for _ in range(3):
            saver = script.hear("saving")
        family = [parent, *parent.children(recursive=True)]
        if target == "parent" and rng.random() < 0.6:  # aim at the write itself, which is brief
            while not any(ensemble.model_save_path.glob(".partial-*")):
                pass
            time.sleep(rng.uniform(0, 0.003))
        else:
            time.sleep(rng.uniform(0, 0.08))
        if target == "worker":
            saver.kill()
            time.sleep(0.3)
            family += parent.children(recursive=True)
        parent.kill()
        assert all(map(ends, family))

        values = ensemble.consume(lambda i, m: np.unique(np.r_[*map(np.ravel, m.get_weights())]))
        assert [len(each) for each in values] == [1, 1]
        assert (np.ravel(values) > steps).all()
        steps = np.ravel(values)
    ensemble.modify(lambda i, model: (model, None))
    assert not list(ensemble.model_save_path.glob(".partial-*"))
    assert not list(script.tmp.glob("*/worker-*"))
