import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as reference

import uncertainty_suite as us
from uncertainty_suite.metrics import judge

rng = np.random.default_rng(0)
LOGITS = 2 * rng.normal(size=(400, 1, 4)) + rng.normal(size=(400, 8, 4))
SAMPLES = special.softmax(LOGITS, axis=-1)
LABELS = (LOGITS.mean(1) + rng.gumbel(size=(400, 4))).argmax(1)
DRAWS = rng.normal(size=(300, 1)) + rng.normal(size=(300, 20)) * rng.uniform(0.2, 1, (300, 1))
TARGETS = DRAWS.mean(1) + DRAWS.std(1) * rng.normal(size=300)


def test_each_row_scores_its_own_predictions():
    table = judge(SAMPLES, LABELS).table
    assert len(table) == 8
    mean = SAMPLES.mean(1)
    vote = stats.mode(SAMPLES.argmax(-1), axis=1)
    for name, classes, doubt in [
        ("max_softmax", mean.argmax(1), -mean.max(1)),
        ("var_ratio", vote.mode, -vote.count),
    ]:
        row = table.loc[name]
        assert row.accuracy == np.mean(classes == LABELS)
        assert row.nll == pytest.approx(reference.log_loss(LABELS, mean))
        assert row.error_auroc == pytest.approx(reference.roc_auc_score(classes != LABELS, doubt))
    assert (table.error_auroc > 0.5).all()


def test_logits_and_one_hot_labels_give_the_same_table():
    table = judge(LOGITS, np.eye(4)[LABELS], from_logits=True).table
    np.testing.assert_allclose(table, judge(SAMPLES, LABELS).table)


def test_with_no_mistakes_there_are_none_to_detect():
    row = judge([0.9, 0.2], [1, 0], "pcs").table.loc["pcs"]
    assert np.isnan(row.error_auroc)
    assert (row.accuracy, row.aurc) == (1, 0)


def test_regression():
    mean, std = DRAWS.mean(1), DRAWS.std(1)
    lower, upper = stats.norm.interval(0.8, mean, std)
    row = judge(DRAWS, TARGETS, coverage=0.8).table.loc["std"]
    assert row.rmse == pytest.approx(reference.root_mean_squared_error(TARGETS, mean))
    assert row.nll == pytest.approx(-stats.norm.logpdf(TARGETS, mean, std).mean())
    assert row.coverage == np.mean((lower <= TARGETS) & (upper >= TARGETS))
    assert row.width == pytest.approx(np.mean(upper - lower))
    np.testing.assert_allclose(judge((mean, std), TARGETS, coverage=0.8).table.loc["std"], row)


def test_variances_deviations_and_intervals_of_one_head_agree():
    head = us.quantifiers.MeanVariance(mean=0, variance=1)
    outputs = np.stack([DRAWS, np.full_like(DRAWS, 0.1)], axis=-1)
    table = judge(outputs, TARGETS, [head.total_variance, head.total_std, head.interval()]).table
    np.testing.assert_allclose(table.iloc[0], table.iloc[1])
    np.testing.assert_allclose(table.drop(columns="nll").iloc[2], table.drop(columns="nll").iloc[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SAMPLES, LABELS[1:]), "399 rows of labels and 400"),
        ((SAMPLES, LABELS + 1), "from 0 to 3"),
        ((SAMPLES * np.nan, LABELS), "no NaN"),
        ((LOGITS, LABELS), "from_logits=True"),
        ((SAMPLES[:, 0], LABELS, "var_ratio"), "Expected samples"),
        ((SAMPLES, LABELS, ["pcs", "std"]), "all of classes or all of regression"),
        ((list(SAMPLES.swapaxes(0, 1)), LABELS), "stack samples or members on axis 1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        judge(*arguments)


def test_plots_show_the_judged_values(tmp_path):
    classes, values = judge(SAMPLES, LABELS, "pcs"), judge(DRAWS, TARGETS)
    curve = classes.evidence["pcs"].reliability
    diagram = us.plots.reliability_diagram({"_in $": classes}, tmp_path / "a.png").axes[0]
    np.testing.assert_allclose(diagram.collections[0].get_offsets().T, curve[:2])
    assert diagram.get_legend().texts[0].get_text() == rf"_in \$: ECE {curve.error:.3f}"

    line = us.plots.risk_coverage(classes).axes[0].lines[0]
    assert line.get_xydata()[-1] == pytest.approx([1, 1 - classes.table.accuracy.item()])
    assert us.plots.score_histograms(classes).axes[0].get_xlabel() == "Confidence"
    inside = us.plots.regression_bands(values).axes[0].collections[1].get_offsets()
    assert len(inside) / len(TARGETS) == values.table.coverage.item()
    assert [len(us.plots.judgement(each).axes) for each in (classes, values)] == [3, 2]
    with pytest.raises(ValueError, match="judgements of regression"):
        us.plots.regression_bands(classes)


def test_arrays_need_no_keras(run_python):
    loaded = run_python("""
        import sys, uncertainty_suite as us
        us.metrics.judge([0.9, 0.2], [1, 1])
        us.calibration.ConformalClassifier(0.5).fit([0.9, 0.2], [1, 1]).predict([0.5])
        print("keras" in sys.modules)
    """)
    assert loaded == "False\n"


def test_one_deviation_for_a_column_of_predictions_is_not_taken_for_an_interval():
    class Pooled(us.quantifiers.Quantifier):
        takes_samples, reads = True, "values"

        def calculate(self, samples):
            return samples.mean(axis=1), samples.std(axis=(1, 2))

    samples = np.random.default_rng(0).normal(size=(50, 8, 1))
    table = us.metrics.judge(samples, np.linspace(-1, 1, 50), [Pooled(), "std"]).table
    np.testing.assert_allclose(*table.to_numpy())


def test_quantifiers_that_read_the_same_probabilities_share_one_reliability_curve():
    legend = us.plots.reliability_diagram(judge(SAMPLES, LABELS)).axes[0].get_legend()
    assert [text.get_text().split(":")[0] for text in legend.texts] == ["max_softmax and 7 more"]
