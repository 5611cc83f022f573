"""Which detector best notices blurred CIFAR-10 images? TorchDrift's comparison, with ROC curves.

Each batch has 10 images. In a drifted batch, 8 of them are blurred with severity 2.

    python examples/drift_cifar10.py --data-folder data --model-folder models
"""

import argparse

import networks
import numpy as np
from sklearn.decomposition import PCA

import uncertainty_suite as us


def compare(model, reference, clean, severity, runs):
    """The AUC and ROC curve of each of the three set-ups."""
    features = us.drift.ModelFeatures(model)
    setups = {
        "MMD": (us.drift.KernelMMDDriftDetector(seed=0), features),
        "PCA(2) and KS": (us.drift.KSDriftDetector(reducer=PCA(2)), features),
        "Untrained encoder and KS": (us.drift.KSDriftDetector(), us.drift.UntrainedEncoder()),
    }
    blurred = us.drift.gaussian_blur(clean, severity)
    results = {}
    for name, (detector, extractor) in setups.items():
        experiment = us.drift.DriftDetectionExperiment(
            detector, extractor, ood_ratio=0.8, sample_size=10
        )
        results[name] = experiment.post_training(reference).evaluate(clean, blurred, runs)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    networks.add_folders(parser)
    parser.add_argument("--severity", type=int, default=2)
    parser.add_argument("--runs", type=int, default=200, help="clean and drifted batches")
    parser.add_argument("--reference", type=int, default=1000, help="test images to compare with")
    parser.add_argument("--plot", default="drift_cifar10.png")
    args = parser.parse_args()

    model = networks.trained("cifar10", args.data_folder, args.model_folder)
    # The reference comes from the test split too: a network's features of its own training images
    # differ from those of new images, with no drift at all.
    images = np.random.default_rng(0).permutation(
        networks.load("cifar10", args.data_folder)["x_test"]
    )
    reference, clean = np.split(images, [args.reference])
    results = compare(model, reference, clean, args.severity, args.runs)
    for name, (auc, _) in results.items():
        print(f"{name:<26} AUC {auc:.2f}")
    us.plots.drift_roc(results, args.plot)
