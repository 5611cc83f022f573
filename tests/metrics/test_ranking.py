import numpy as np
import pytest
from sklearn import metrics as reference

from uncertainty_suite import metrics

RANKING = [metrics.auroc, metrics.aupr, metrics.fpr_at_tpr, metrics.roc_curve]


@pytest.mark.parametrize("seed", range(12))
def test_values_are_those_of_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[0, 1, rng.random(rng.integers(1, 400)) < rng.random()]
    scores = (rng.normal(size=len(labels)) + labels).round(seed % 4)  # with ties
    fpr, tpr, _ = reference.roc_curve(labels, scores, drop_intermediate=False)

    assert metrics.auroc(labels, scores) == pytest.approx(reference.roc_auc_score(labels, scores))
    assert metrics.aupr(labels, scores) == pytest.approx(
        reference.average_precision_score(labels, scores)
    )
    np.testing.assert_allclose(metrics.roc_curve(labels, scores), (fpr, tpr))
    for level in (0.07, 0.5, 0.95, 1):
        assert metrics.fpr_at_tpr(labels, scores, level) == pytest.approx(fpr[tpr >= level][0])


def test_a_constant_score_is_no_better_than_chance():
    labels, scores = [0, 0, 0, 1], np.ones(4)
    assert [metric(labels, scores) for metric in RANKING[:3]] == [0.5, 0.25, 1]


def test_infinite_scores_rank_at_the_ends():
    assert metrics.auroc([0, 0, 1, 1], [-np.inf, np.inf, 3, np.inf]) == 0.625


@pytest.mark.parametrize("metric", RANKING)
@pytest.mark.parametrize(
    ("labels", "scores", "message"),
    [
        ([0, 1], [0.1, np.nan], "no NaN.*row 1"),
        ([0, 1, 1], [0.1, 0.2], "3 rows of labels and 2 rows of scores"),
        ([0, 2], [0.1, 0.2], "0 or 1, but row 1 is 2"),
        ([1, 1], [0.1, 0.2], "both 0 and 1"),
        ([], [], "at least one row"),
        ([0, 1], [[0.1, 0.9], [0.2, 0.8]], "one number for each input"),
    ],
)
def test_bad_input_is_named(metric, labels, scores, message):
    with pytest.raises(ValueError, match=message):
        metric(labels, scores)
