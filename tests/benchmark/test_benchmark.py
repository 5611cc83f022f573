import re

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

from uncertainty_suite import benchmark, features, monitors, plots
from uncertainty_suite.core import progress
from uncertainty_suite.data.loading import HELD_OUT, ArrayDataset, load_dataset
from uncertainty_suite.features.extractor import Extractor
from uncertainty_suite.plots.monitoring import save_each_row
from uncertainty_suite.tuning import Detection, RandomSearch
from uncertainty_suite.tuning.study import FGSM

NOISE, INVERT = "Noise/Gaussian", "Perturbation/Invert"
AWKWARD = "=<b>50%</b> & $x_1$"


@pytest.fixture(scope="module")
def results(model):
    data = load_dataset("digits", pixel_range=(0, 1), ood={AWKWARD: np.ones((40, 8, 8))})
    return benchmark.run(model, data, ["energy", "knn"], ood_classes=[NOISE, INVERT, AWKWARD])


@pytest.mark.core
def test_figures_match_scikit_learn_on_test_data(model, data, results):
    knn = monitors.get("knn", model).fit(data.get_ID_train()).calibrate(data.get_ID_val())
    normal, ood = knn.get_scores(data.get_ID_test()), knn.get_scores(data.get_OOD_test(NOISE))
    labels, scores = np.repeat([0, 1], [len(normal), len(ood)]), np.r_[normal, ood]
    fpr, tpr, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    expected = {
        "AUROC": metrics.roc_auc_score(labels, scores),
        "AUPR": metrics.average_precision_score(labels, scores),
        "FPR95": fpr[tpr >= 0.95].min(),
        "TPR": np.mean(ood > knn.threshold),
        "TNR": np.mean(normal <= knn.threshold),
    }
    row = results.table.set_index(["monitor", "data"]).loc["knn", NOISE]
    assert dict(row[list(expected)]) == pytest.approx(expected, abs=1e-4)
    assert results.recommended == results.ranking.index[0] == "knn"


def test_results_show_as_their_ranking(results):
    page = results._repr_html_()
    assert page.count("<tr") == 3 and "<p>Recommended: knn" in page and "<b>" not in page
    assert [line.split()[0] for line in repr(results).splitlines()[1:3]] == ["knn", "energy"]
    pd.testing.assert_frame_equal(results.to_frame(), results.table)


@pytest.mark.parametrize("verbose", ["auto", 0])
def test_progress_bars_say_what_is_being_done_unless_turned_off(model, data, monkeypatch, verbose):
    labels = set()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "_open_bar", lambda _, label, total: labels.add(label) or abs)
    monkeypatch.setattr(Extractor, "block_rows", lambda self, source: 256)
    benchmark.run(model, data, "mds", ood_classes=[NOISE], verbose=verbose)
    parts = ["normal training", "normal validation", "normal test", f"{NOISE} test"]
    wanted = {"Comparing monitors", *(f"Running the model on {part} data" for part in parts)}
    assert labels == (wanted if verbose else set())


def test_the_recommendation_does_not_look_at_test_data(model, data):
    class Brightness(monitors.Monitor):
        reads = ("inputs",)
        sign = monitors.tunable(1)

        def score(self, x):
            return self.sign * x.mean(axis=(1, 2))

    class Fickle(ArrayDataset):
        def get_OOD_data_specific(self, name, usecase):
            return np.full((30, 8, 8), usecase == "val", "float32")

    fickle = Fickle(data.get_ID_train(), data.get_ID_test(), ood={"flat": None})
    both = {"dark": Brightness(model, sign=-1), "bright": Brightness(model)}
    results = benchmark.run(model, fickle, both, ood_classes=["flat"])
    assert (results.recommended, results.ranking.index[0]) == ("bright", "dark")
    assert both["bright"].threshold is None


def test_the_network_runs_once_per_split_for_all_monitors_and_episodes(model, data, passes):
    names = ["energy", "temperature", "knn", "vim", "react", "gauss", "gram"]
    benchmark.run(model, data, names, ood_classes=[NOISE, INVERT], search=RandomSearch(3))
    assert sum(passes) == 900 + 3 * 449 + 3 * 448


def test_all_monitors_keep_to_the_false_alarm_rate(model, data, tmp_path):
    results = benchmark.run(model, data, ood_classes=[INVERT], false_alarm_rate=0.1)
    page = results.write_html(tmp_path / "report.html").read_text()
    assert re.sub("(?s)<details>.*?</details>", "", page).count("<tr") < 12 < page.count("<tr")
    assert list(results.monitors) == list(monitors.names())
    assert results.table["TNR"].between(0.84, 1).all()


def test_a_regressor_on_a_table_skips_what_needs_classes():
    x = np.random.default_rng(0).normal(size=(600, 5)).astype("float32")
    layers = [keras.Input((5,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    data = ArrayDataset((x[:300], x[:300].sum(axis=1)), x[300:])
    results = benchmark.run(model, data)
    assert "msp" in results.skipped
    assert results.ranking["AUROC"].iloc[0] > 0.7
    with pytest.raises(monitors.NotApplicable):
        benchmark.run(model, data, "msp")


def test_held_out_classes_are_renumbered_for_the_model(classifier):
    data = load_dataset("digits", pixel_range=(0, 1), held_out=[0, 4])
    train = data.get_ID_train()
    model = classifier(train.x.reshape(-1, 64), train.y, classes=8)
    results = benchmark.run(model, data, "mds", ood_classes=[HELD_OUT])
    assert results.mistakes.mean() < 0.1
    assert results.table["AUROC"][0] > 0.8
    with pytest.raises(ValueError, match="--held-out"):
        benchmark.run(model, load_dataset("digits", pixel_range=(0, 1)), "mds")


def test_a_model_that_only_guesses_is_pointed_out(model, data, results):
    test = data.get_ID_test()
    shuffled = ArrayDataset(data.get_ID_train(), (test.x, np.roll(test.y, 1)))
    (warning,) = benchmark.run(model, shuffled, "msp", ood_classes=[NOISE]).warnings
    assert "numbered, as in training" in warning
    assert results.warnings == []


def test_accuracy_and_harm_of_each_class(model, data, results):
    rows = results.table[results.table["monitor"] == "knn"].set_index("data")
    parts = {"ID": data.get_ID_test(), NOISE: data.get_OOD_test(NOISE)}
    normal, noisy = (np.mean(model(p.x).numpy().argmax(1) == p.y) for p in parts.values())
    assert results.accuracies["ID"] == pytest.approx(normal)
    assert list(rows.loc[NOISE, ["accuracy", "harm"]]) == pytest.approx([noisy, 1 - noisy / normal])
    assert np.isnan(rows.loc[AWKWARD, "accuracy"])
    assert rows.loc[AWKWARD, "harm"] == 1
    weighted = np.average(rows["AUROC"], weights=rows["harm"])
    assert results.ranking.loc["knn", "weighted_AUROC"] == pytest.approx(weighted)


def test_the_recommendation_and_the_warning_go_by_harm(model, data, tmp_path):
    class Sees(monitors.Monitor):
        reads = ("inputs",)
        inversion = monitors.tunable(True)

        def score(self, x):
            mean = x.mean(axis=(1, 2))
            return mean > 0.5 if self.inversion else (x * 32 % 1 > 1e-3).any(axis=(1, 2))

    mild = ["Perturbation/Contrast", "Noise/Gaussian"]
    both = {"mild": Sees(model, inversion=False), "grave": Sees(model)}
    results = benchmark.run(model, data, both, ood_classes=[*mild, INVERT])
    assert results.ranking["AUROC"].idxmax() == "mild"
    assert results.recommended == results.ranking.index[0] == "grave"
    assert mild[0] in list(results.missed(harmful=False)["data"])
    results = benchmark.run(model, data, both["mild"], ood_classes=[*mild, INVERT])
    page = results.write_html(tmp_path / "report.html").read_text()
    (warning,) = re.findall('class="warning">(.*)', page)
    assert f"{INVERT} (accuracy {results.accuracies[INVERT]:.1%})" in warning


def test_accuracy_costs_no_further_pass(model, data, passes):
    benchmark.run(model, data, ["knn", "mds"], ood_classes=[NOISE])
    assert sum(passes) == 900 + 2 * 449 + 2 * 448


def test_monitizers_files(results, tmp_path):
    written = results.write_files(tmp_path / "O", latex=True, intervals=True)
    tables = [
        f"O{part}.{kind}" for part in ("", "-id", "-ood", "-auroc") for kind in ("csv", "tex")
    ]
    own = [*tables, "O-spider-plot.png", "O-parallel-line-plot.png"]
    expected = {f"{monitor}_{name}" for monitor in ("energy", "knn") for name in own}
    expected |= {"O-collective.csv", "O-collective.tex"}
    assert {path.name for path in written} == {path.name for path in tmp_path.iterdir()} == expected

    scores, threshold = results.scores["knn"], results.monitors["knn"].threshold
    false, caught = (int((scores[name] > threshold).sum()) for name in ("ID", NOISE))
    table = pd.read_csv(tmp_path / "knn_O.csv", na_values="-", keep_default_na=False, index_col=0)
    assert list(table.index) == ["ID", NOISE, INVERT, f"'{AWKWARD}"]
    assert table.loc["ID", "FPR"] == pytest.approx(100 * false / 448)
    assert table.loc[NOISE, "Precision"] == pytest.approx(100 * caught / (caught + false))
    assert table.loc[NOISE, "TPR-confidence-min"] < table.loc[NOISE, "TPR"]
    assert np.isnan(table.loc["ID", "TPR"])
    collective = pd.read_csv(tmp_path / "O-collective.csv", na_values="-").dropna(subset="AUROC")
    assert list(collective["monitor"]) == list(results.table["monitor"])
    assert list(collective["AUROC"]) == pytest.approx(list(results.table["AUROC"]))
    assert list(collective["TPR"]) == pytest.approx(list(100 * results.table["TPR"]))
    latex = (tmp_path / "knn_O-ood.tex").read_text()
    assert f"& {100 * caught / 448:.2f} &" in latex
    assert r"\textgreater{}50\%" in latex
    assert r"\& \$x\_1\$" in latex


def test_the_report_is_one_file_and_keeps_text_as_text(results, tmp_path):
    table = pd.DataFrame({"<i>": ["<script>", 0.25]})
    figure = plots.spider(pd.DataFrame({"ID": [0.9], AWKWARD: [0.5]}, index=["_hidden"]))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_hidden"]
    section = benchmark.Section("<u>More</u>", "<em>", [table], [figure])
    page = results.write_html(tmp_path / "report.html", [section]).read_text()
    assert "Recommended monitor: knn" in page
    assert f"{results.monitor.threshold:.6g}" in page
    assert not re.search("<(script|i|u|em)>|<b>50%", page)
    assert "&lt;script&gt;" in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))


def test_an_objective_keeps_the_false_alarm_rate_of_the_call(model, data):
    options = {"ood_classes": [NOISE], "objective": Detection([NOISE]), "false_alarm_rate": 0.01}
    results = benchmark.run(model, data, "msp", **options)
    assert results.monitor.evaluate(data.get_ID_val()).sum() == int(450 * 0.01) - 1
    assert "at 1% false alarms" in results.setup["Set on validation data"]


def test_spilled_activations_give_the_same_scores(model, data, monkeypatch):
    def run():
        names = ["auto", "vim", "gram", "odin"]
        return benchmark.run(model, data, names, ood_classes=[NOISE, FGSM], search=RandomSearch(2))

    caches = []

    class Tight(features.Activations):
        def __init__(self, *args):
            super().__init__(*args, memory_mb=0)
            caches.append(self)

    expected = run()
    monkeypatch.setattr(features, "Activations", Tight)
    np.testing.assert_equal(run().scores, expected.scores)
    assert len(caches) == 7
    assert all(cache.bytes_on_disk for cache in caches)


@pytest.mark.parametrize("plot", [plots.spider, plots.parallel_lines])
def test_each_monitors_plot_is_the_one_drawn_for_it_alone(plot, tmp_path):
    shares = pd.DataFrame([[0.9, 0.2, 0.4], [0.5, 1, 0.1]], ["a", "b"], ["ID", NOISE, INVERT])
    save_each_row(plot, shares, [tmp_path / "a.png", tmp_path / "b.png"])
    plot(shares[1:], path=tmp_path / "alone.png")
    a, b, alone = (
        np.asarray(Image.open(tmp_path / f"{name}.png").convert("L"), int)
        for name in ("a", "b", "alone")
    )
    assert (abs(b - alone) > 24).sum() < (abs(a - alone) > 24).sum() / 5


def test_a_monitor_keeps_the_name_that_it_was_asked_for_by(model, data):
    results = benchmark.run(model, data, ["ash", "MSP", "msp"], ood_classes=[NOISE])
    assert list(results.monitors) == ["ash", "msp"]
