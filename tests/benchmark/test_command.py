import shlex
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from uncertainty_suite import cli, monitors, tuning
from uncertainty_suite.cli.benchmark import objective_of, search_of, searched_of
from uncertainty_suite.compat.configs import MonitorConfig, OptimizationConfig

OPTIMISATION = """\
[Optimization]
output_plots = True
[Optimization.Objective]
type = single-objective
function = OptimalForOODClassSubjectToFNR
file =
[Optimization.Objective.Specification]
ood_classes = Noise/Gaussian,Perturbation/Light
tnr_minimum = 80
[Optimization.Optimizer]
type = grid-search
[Optimization.Optimizer.Random]
episodes = 7
[Optimization.Optimizer.Grid-search]
grid_count = 3
[Optimization.Optimizer.Gradient-descent]
episodes = 5
learning_rate = 0.5
[Multi-Objective]
num_splits = 2
"""
MONITOR = """\
[Monitor]
location = monitizer
name = "gaussian"
[Monitor.Parameter.Optimization]
parameters = ["thresholds"]
parameter_bounds =
[Monitor.Parameter.Default]
parameter_values = {"layer_indices": ["1"]}
"""


@pytest.fixture
def command(model, tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder that has the model, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    model.save("model.keras")

    def run(flags, status=0):
        assert cli.main(["benchmark", "-nn", "model.keras", *shlex.split(flags)]) == status
        return capsys.readouterr()[bool(status)]

    return run


def ini(tmp_path, text):
    (tmp_path / "file.ini").write_bytes(text.encode())
    return tmp_path / "file.ini"


@pytest.mark.parametrize(
    "retype",
    [
        str,
        str.upper,
        lambda text: text.replace("-", " - "),
        lambda text: "\ufeff" + text.replace("\n", "  # a remark\r\n"),
        lambda text: text.replace(" = ", ": ").replace("80", "80%").replace(",", ",\n  "),
    ],
)
def test_an_optimisation_file_however_it_is_typed(tmp_path, retype):
    config = OptimizationConfig(ini(tmp_path, retype(OPTIMISATION)))
    assert (search_of(config), config.num_splits) == (tuning.GridSearch(3), 2)
    assert (config.output_plots, config.multi_objective) == (True, False)
    objective = objective_of(config, None)
    assert [name.lower() for name in objective.ood_classes] == ["noise/gaussian"]
    assert objective.tnr_minimum == 80


def test_each_optimiser_reads_its_own_section(tmp_path):
    searches = {"random": tuning.RandomSearch(7), "gradient-descent": tuning.GradientSearch(5, 0.5)}
    for name, search in searches.items():
        text = OPTIMISATION.replace("grid-search", name)
        assert search_of(OptimizationConfig(ini(tmp_path, text))) == search


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grid_count", "grid_cuont", "Did you mean 'grid_count'"),
        ("[Multi-Objective]", "[Multi-Objectiv]", "Did you mean 'Multi-Objective'"),
        ("= 3", "= 3.5", "grid_count .* a whole number"),
        ("= 80", "= 0.8", "Write 95 for 95%"),
        ("tnr_minimum = 80", "", "needs a tnr_minimum"),
        ("single-", "multi-", "is a single objective"),
        ("type = grid-search", "", "Expected `type = ...`"),
        ("[Optimization]\n", "", "not an INI file"),
    ],
)
def test_mistakes_in_it_are_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        config = OptimizationConfig(ini(tmp_path, OPTIMISATION.replace(old, new)))
        search_of(config), objective_of(config, None)


def test_a_monitor_file(tmp_path):
    expected = MonitorConfig("gaussian", {"thresholds": None}, {"layer_indices": ["1"]})
    for text in (MONITOR, MONITOR.replace('"', "'")):
        assert MonitorConfig.read(ini(tmp_path, text)) == expected
    bounded = MONITOR.replace("bounds =", 'bounds = {"k": [1, 9], "t": [1.0, 9]}')
    searched = searched_of(MonitorConfig.read(ini(tmp_path, bounded)))
    assert [searched["k"], searched["t"]] == [tuning.IntegerBounds(1, 9), tuning.FloatBounds(1, 9)]


def test_tuning_by_monitizers_flags_saves_the_monitor_that_it_reports_on(command, model, data):
    Path("o.ini").write_text(OPTIMISATION.replace("/", " / "))
    command("-d digits -m energy -op -oo o.ini -e -ec short -c -l -o out/run --log run.log")
    monitor = monitors.load("out/run-monitor.h5", model)
    assert monitor.evaluate(data.get_ID_val()).sum() == int(0.2 * 449)
    table = pd.read_csv("out/run-ood.csv", index_col="data")
    assert list(table.index) == data.ood_names()[:3]
    caught = monitor.evaluate(data.get_OOD_test("Noise/Gaussian")).mean()
    assert table.loc["Noise/Gaussian", "TPR"] == pytest.approx(100 * caught)
    assert all(Path(f"out/run{end}").exists() for end in (".html", ".tex", "-tuning.png"))
    assert "Set up energy" in Path("run.log").read_text()


def test_a_monitor_file_with_layers_by_position(command, model):
    Path("o.ini").write_text(OPTIMISATION.replace("grid-search", "random"))
    Path("m.ini").write_text(MONITOR)
    command("-d digits -mc m.ini -oo o.ini -ec auroc -ed INVERT")
    assert list(pd.read_csv("results-auroc.csv")["data"]) == ["Perturbation/Invert"]
    assert not Path("results.csv").exists()
    assert len(monitors.load("results-monitor.h5", model).layer_indices) == 1


def test_a_multi_objective_writes_the_pareto_table_and_plot(command):
    text = OPTIMISATION.replace("single", "multi").replace("ClassSubject", "ClassesSubject")
    Path("o.ini").write_text(text)
    assert "pixels from 0 to 1" in command("-d digits -m energy -op -oo o.ini")
    table = pd.read_csv("results.csv")
    assert list(table["weight-Noise/Gaussian"]) == [0, 0.5, 1]
    assert (table["result-id"] >= 0.8).all()
    assert Path("results.png").exists()


def test_a_users_data_set_monitor_and_objective(command, data):
    Path("mine.py").write_text("""
import uncertainty_suite as us

class Data(us.data.Dataset):
    digits = us.data.load_dataset("digits")
    def get_ID_train(self): return self.digits.get_ID_train()
    def get_ID_test(self): return self.digits.get_ID_test().x
    def get_all_subset_names(self): return ["Mine/Blank"]
    def get_OOD_data_specific(self, name, usecase): return 0 * self.digits.get_ID_val().x

class Faint(us.monitors.Monitor):
    reads = ("inputs",)
    power = us.monitors.tunable(1.0, us.tuning.FloatBounds(1, 3))
    def score(self, x): return -(x**self.power).mean(axis=(1, 2))

class UserObjective:
    def __init__(self, config): self.wanted = config.additional_objective_info.getfloat("my_power")
    def __call__(self, monitor): return -abs(monitor.get_parameters()["power"] - self.wanted)
""")
    text = OPTIMISATION.replace("file =", "file = mine.py").replace("tnr_", "my_power = 2\ntnr_")
    Path("o.ini").write_text(text)
    printed = command("-d mine.py:Data -mu mine.py -mu-name Faint -oo o.ini -ed mine -ec auroc")
    assert "power=2," in printed
    assert pd.read_csv("results-auroc.csv").to_numpy().tolist() == [["Mine/Blank", 1]]


def test_foreign_sets_and_dropout_share_one_table(command):
    np.savez("white.npz", x=np.full((30, 20, 20, 3), 255, "uint8"))
    command("-d digits -m knn msp -p \"{'k': 3}\" -q var_ratio --ood white.npz -ed white -ec auroc")
    table = pd.read_csv("results-collective.csv", index_col="monitor")
    assert list(table.index) == ["knn", "msp", "var_ratio"]
    assert table.loc["knn", "AUROC"] > 0.99
    assert "know when it is wrong" in Path("results.html").read_text()


def test_setup_stores_a_set_with_its_foreign_classes(tmp_path, monkeypatch):
    split = np.zeros((2, 8, 8), "uint8"), np.arange(2)
    for name in ("mnist", "fashion_mnist", "cifar10", "cifar100"):
        monkeypatch.setattr(getattr(keras.datasets, name), "load_data", lambda: (split, split))
    assert cli.main(["benchmark", "--setup", "CIFAR10", "--data-folder", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cifar10.npz", "cifar100.npz"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "-d DATA"),
        ("-d digits -m enrgy", "Did you mean 'energy'"),
        ("-d digits -m energy -p '{\"threshold\": 6}'", "the other way round from Monitizer"),
        ("-d digits -m energy -p '{\"k\": 6}'", "No monitor has a parameter 'k'"),
        ("-d digits -m energy -p k=6", "as JSON"),
        ("-d digits -m energy -ed fog", "No OOD class has 'fog'"),
        ("-d digits -m energy --false-alarm-rate 5", "Write 5% as 0.05"),
        ("-d digits --ood a/test b/test", "the same name"),
        ("-d digits --ood fog.npz", "Found no data set 'fog.npz'"),
        ("-d digits --ood fog.csv -o fog", "would overwrite fog.csv"),
        ("-d digits --ood run-ood.csv -o run", "would overwrite run-ood.csv"),
        ("-d mine.py", "mine.py:MyData"),
    ],
)
def test_bad_flags_are_explained_and_write_nothing(command, flags, message):
    assert message in command(flags, status=2)
    assert [path.name for path in Path().iterdir()] == ["model.keras"]


def test_a_data_set_with_no_base_and_an_objective_with_no_arguments(command, model, data):
    Path("mine.py").write_text("""
import uncertainty_suite as us
digits = us.data.load_dataset("digits")

class Data:
    wanted = "Perturbation/Rotate"
    def get_ID_train(self): return digits.get_ID_train()
    def get_ID_val(self): return digits.get_ID_val().x
    def get_ID_test(self): return digits.get_ID_test().x

class UserObjective:
    def __call__(self, monitor):
        caught = monitor.evaluate(monitor.data.get_OOD_val(monitor.data.wanted))
        return caught.mean() - monitor.evaluate(monitor.data.get_ID_val()).mean()
""")
    Path("o.ini").write_text(OPTIMISATION.replace("file =", "file = mine.py"))
    command("-d mine.py:Data -m msp -op -oo o.ini -ed rotate -ec auroc")
    monitor = monitors.load("results-monitor.h5", model)
    normal, ood = map(
        monitor.get_scores, (data.get_ID_val(), data.get_OOD_val("Perturbation/Rotate"))
    )
    gains = [np.mean(ood > t) - np.mean(normal > t) for t in [monitor.threshold, *normal]]
    assert gains[0] == pytest.approx(max(gains))
