import numpy as np
import pytest

from uncertainty_suite.core.files import atomic_write, load_state, save_state


def test_state_comes_back_whole(tmp_path):
    state = {
        "arrays": [np.arange(6, dtype="float32").reshape(2, 3), np.empty((0, 4)), np.array(3)],
        "names": np.array(["é", "b"]),
        "plain": {"threshold": np.float32(0.5), "open": float("inf"), "none": None},
        "by_class": {0: (1, [2]), ("a", 1): {"$array": "0"}},
    }
    save_state(tmp_path / "a.h5", "thing", 1, state)
    loaded = load_state(tmp_path / "a.h5", "thing", 2).state
    np.testing.assert_equal(loaded, state)
    assert loaded["arrays"][0].dtype == np.float32
    assert loaded["by_class"] == state["by_class"]


def test_other_kinds_newer_versions_and_damage_are_refused(tmp_path):
    path = tmp_path / "a.h5"
    save_state(path, "thing", 2, {"values": np.arange(1000)})
    with pytest.raises(ValueError, match=r"Expected a saved monitor.*found: thing"):
        load_state(path, "monitor", 2)
    with pytest.raises(ValueError, match="Upgrade"):
        load_state(path, "thing", 1)
    whole = path.read_bytes()
    at = whole.index(np.arange(500, 504).tobytes())
    for damaged in (whole[:-100], whole[:at] + b"\xff" + whole[at + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_state(path, "thing", 2)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
