import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from uncertainty_suite import drift, plots


def test_the_curve_is_exact(digits):
    images = digits.x_test.reshape(-1, 8, 8)
    experiment = drift.DriftDetectionExperiment(drift.KSDriftDetector(), drift.UntrainedEncoder())
    experiment.post_training(digits.x_train.reshape(-1, 8, 8))
    auc, (fp, tp) = result = experiment.evaluate(images, drift.gaussian_blur(images, 3), 40)
    scores = np.r_[experiment.all_ind_scores, experiment.all_drifted_scores]
    labels = np.repeat([0, 1], 40)
    assert 0.7 < auc == pytest.approx(roc_auc_score(labels, scores))
    np.testing.assert_allclose((fp, tp), roc_curve(labels, scores, drop_intermediate=False)[:2])
    assert experiment.evaluate(images, drift.gaussian_blur(images, 3), 40)[0] == auc
    (text,) = plots.drift_roc({"KS": result}).axes[0].get_legend().get_texts()
    assert text.get_text() == f"KS (AUC {auc:.2f})"


@pytest.mark.parametrize(("ratio", "size", "rows"), [(0.8, 10, 8), (0.29, 100, 29), (0.5, 5, 2)])
def test_a_drifted_batch_has_its_share_of_rows(ratio, size, rows):
    experiment = drift.DriftDetectionExperiment(drift.KSDriftDetector(), None, ratio, size)
    experiment.post_training(np.zeros(50)).evaluate(np.zeros(400), np.ones(30), num_runs=3)
    assert experiment.all_drifted_scores.tolist() == [rows / size] * 3
    assert experiment.all_ind_scores.tolist() == [0] * 3


def test_bad_settings_say_what_is_needed():
    detector = drift.KernelMMDDriftDetector()
    with pytest.raises(ValueError, match="between 1/10 and 1"):
        drift.DriftDetectionExperiment(detector, None, ood_ratio=0.05)
    experiment = drift.DriftDetectionExperiment(detector, None)
    with pytest.raises(ValueError, match="post_training"):
        experiment.evaluate(np.zeros(20), np.ones(20))
    with pytest.raises(ValueError, match="needs 8 rows of x_ood, got 5"):
        experiment.post_training(np.zeros(20)).evaluate(np.zeros(20), np.ones(5))


@pytest.mark.parametrize(
    ("rows", "lengthscale", "error"), [(100, None, 0), (900, 2, 0), (900, None, 0.03)]
)
def test_mmd_scores_are_the_detectors(rows, lengthscale, error, rng):
    detector = drift.KernelMMDDriftDetector(kernel=drift.GaussianKernel(lengthscale))
    experiment = drift.DriftDetectionExperiment(detector, None, ood_ratio=1)
    clean, drifted = rng.normal(size=(10, 3)), rng.normal(1, size=(10, 3))
    experiment.post_training(rng.normal(size=(rows, 3))).evaluate(clean, drifted, num_runs=1)
    found = [*experiment.all_ind_scores, *experiment.all_drifted_scores]
    np.testing.assert_allclose(
        found, [detector.score(clean), detector.score(drifted)], error + 1e-9
    )
