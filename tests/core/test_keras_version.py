import configparser
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from uncertainty_suite.core import keras_version


@pytest.mark.parametrize("version", ["3.14.0", "3.14.0.dev2026010103", "3.100.1", "4.0.0rc1"])
def test_later_versions_pass(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(__version__=version))
    keras_version.check_imported_keras()


def test_the_check_asks_for_what_pip_does():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    wanted = "keras>={}.{}".format(*keras_version.OLDEST)
    assert wanted in setup["options"]["install_requires"].split()


@pytest.mark.parametrize("version", ["3.13.2", "3.9.0", "2.15.0"])
def test_importing_us_after_an_old_keras_says_what_to_do(version, run_python):
    message = run_python(f"""
        import sys, types
        sys.modules["keras"] = types.SimpleNamespace(__version__="{version}")
        try:
            import uncertainty_suite
        except ImportError as error:
            print(error)
    """)
    assert f"needs Keras 3.14 or later, but Keras {version} is imported" in message
    assert "restart the runtime" in message


def test_an_old_keras_that_comes_later_stops_only_the_parts_that_use_it(run_python):
    printed = run_python("""
        import importlib, sys
        import uncertainty_suite as us

        us.calibration.TemperatureScaler().fit([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]], [0, 1, 1])
        assert "keras" not in sys.modules
        import keras
        keras.__version__ = "3.13.2"
        for part in ["models", "layers", "features", "deploy", "models"]:
            try:
                importlib.import_module(f"uncertainty_suite.{part}")
            except ImportError as error:
                print(error)
        print(us.quantify([[0.25, 0.75]], "max_softmax")[1])
    """)
    assert printed.count("needs Keras 3.14 or later") == 5
    assert printed.endswith("[0.75]\n")
