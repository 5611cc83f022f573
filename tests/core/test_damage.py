"""Damaged files are refused, and a full disk loses nothing."""

import sys

import numpy as np
import pytest

from uncertainty_suite.core.files import load_state, save_state

STATE = {"threshold": 0.5, "mean": np.arange(6.0), "count": np.array(3)}


def test_no_flipped_bit_in_a_value_passes(tmp_path):
    save_state(path := tmp_path / "file.h5", "monitor", 2, STATE)
    whole = path.read_bytes()
    values = [b"0.5", b"threshold", STATE["mean"].tobytes(), b"$array"]
    for value in values:
        for bit in range(0, 8 * len(value), 5):
            damaged = bytearray(whole)
            damaged[whole.index(value) + bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                load_state(path, "monitor", 2)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on the size of files")
def test_a_process_goes_on_after_the_disk_has_filled(run_python):
    printed = run_python("""
        import gc, os, resource, signal
        import keras, numpy as np
        import uncertainty_suite as us

        stack = [keras.Input((4,)), keras.layers.Dense(300), keras.layers.Dense(3, "softmax")]
        model, x = keras.Sequential(stack), np.random.rand(200, 4)
        saved = {
            "knn.h5": us.monitors.get("knn", model).fit(x),
            "served.keras": us.deploy.to_keras(model, "pcs"),
        }
        for name, each in saved.items():
            each.save(name)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))
        for name, each in saved.items():
            try:
                each.save(name)
            except OSError:
                gc.collect()
                print("full")
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        us.load("knn.h5", model), us.load("served.keras")
        print(*sorted(os.listdir()))
    """)
    assert printed.split() == ["full", "full", "knn.h5", "served.keras"]
