"""Files that release 0.1.0 wrote give the scores, thresholds and verdicts that they gave then."""

import json
import shutil

import numpy as np
import pytest

from .version_1 import CASES, FOLDER

EXPECTED = json.loads((FOLDER / "results.json").read_text())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version-1")
    shutil.unpack_archive(FOLDER / "files.zip", folder)
    return folder


def check(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        value = np.asarray(value)
        if key == "drawn_sets":
            # The draw for the last class hashes the outputs' bits, which differ between processors.
            assert (found[key] != value).sum(axis=1).max() <= 1
        elif value.dtype.kind == "f":
            np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-5, err_msg=key)
        else:
            np.testing.assert_array_equal(found[key], value, err_msg=key)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_file_gives_its_results_also_when_saved_again(name, files, tmp_path):
    case = CASES[name]
    loaded = case.load(files / f"{name}.h5")
    loaded.save(tmp_path / "again.h5")
    check(case.results(loaded), EXPECTED[name])
    check(case.results(case.load(tmp_path / "again.h5")), EXPECTED[name])
