"""`uncertainty-suite demo`: a tour on scikit-learn's digits, which needs no download."""

import argparse
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import uncertainty_suite as us


def run(args: argparse.Namespace) -> int:
    """Train a small network, and show its errors, its monitors and a test for drift."""
    args.output.mkdir(parents=True, exist_ok=True)
    data = us.data.load_dataset("digits", pixel_range=(0, 1))
    train, test = data.get_ID_train(), data.get_ID_test()
    print(f"Training a small network with dropout on {len(train.y)} handwritten digits...")
    model = _train(train.x, train.y)
    _show_errors(model, test.x, test.y, args.output)
    _show_monitors(model, data, args.output)
    _show_drift(train.x, test.x)
    return 0


def _train(x: Any, y: Any) -> Any:
    keras.utils.set_random_seed(0)
    model = us.models.StochasticSequential([keras.Input(x.shape[1:]), layers.Flatten()])
    for _ in range(2):
        model.add(layers.Dense(64, activation="relu"))
        model.add(layers.Dropout(0.25))
    model.add(layers.Dense(10, activation="softmax"))
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=20, verbose=0)
    return model


def _show_errors(model: Any, x: Any, y: Any, folder: Path) -> None:
    predictions, doubt = model.predict_quantified(x, "pred_entropy", seed=0)
    wrong = predictions != y
    print(f"\nOf {len(y)} new digits it gets {wrong.sum()} wrong. From most to least certain:\n")
    for fifth, part in enumerate(np.array_split(np.argsort(doubt), 5), start=1):
        errors = wrong[part].sum()
        print(f"  fifth {fifth}: {errors:2} wrong of {len(part)}  {'#' * errors}".rstrip())
    print(
        f"\nThe uncertainty finds the errors with an AUROC of {us.metrics.auroc(wrong, doubt):.3f}."
    )
    us.plots.certainty_gallery(x, predictions, doubt, y, path=folder / "digits.png")
    print(f"The most and least certain digits: {folder / 'digits.png'}")


def _show_monitors(model: Any, data: Any, folder: Path) -> None:
    results = us.benchmark.run(model, data, verbose=0)
    test = data.get_ID_test()
    judgement = us.metrics.judge(test.x, test.y, model=model, seed=0)
    results.write_html(folder / "report.html", sections=[judgement])
    print(f"\nTo catch distorted digits, the best monitor here is {results.recommended!r}.")
    print(f"The report that ranks them all: {folder / 'report.html'}")


def _show_drift(reference: Any, x: Any) -> None:
    detector = us.drift.KernelMMDDriftDetector(seed=0).fit(reference)
    print("\nHas a batch of 100 drifted from the training data?\n")
    for name, batch in {"new digits": x[:100], "the same, faded": 0.8 * x[:100]}.items():
        result = detector.test(batch)
        print(f"  {name}: {'yes' if result.is_drift else 'no'} (p = {result.p_value:.3f})")
