"""Label digits in rounds, with `us.select` against random and margin sampling.

Each row is in the pool three times, with a little noise, as frames of a video would be.

python examples/active_learning.py --seeds 5
"""

import argparse

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import uncertainty_suite as us

FIRST, EACH_ROUND, ROUNDS, STEPS = 20, 40, 3, 100
STRATEGIES = {
    "Random": lambda doubt, features, rng: rng.permutation(len(doubt))[:EACH_ROUND],
    "Margin, top k": lambda doubt, features, rng: np.argsort(-doubt)[:EACH_ROUND],
    "`select`": lambda doubt, features, rng: us.select(doubt, EACH_ROUND, seed=rng.integers(2**31)),
    "`select` with features": lambda doubt, features, rng: us.select(
        doubt, EACH_ROUND, features, seed=rng.integers(2**31)
    ),
}


def network():
    """One compiled model, and a function that trains it from fresh weights."""
    model = keras.Sequential(
        [keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", jit_compile=True)
    model.optimizer.build(model.trainable_variables)
    untrained = {str(i): x.numpy() for i, x in enumerate(model.optimizer.variables)}

    def train(x, y, rng):
        model.set_weights([rng.normal(0, 0.1, weight.shape) for weight in model.weights])
        model.optimizer.load_own_variables(untrained)
        for rows in rng.integers(len(x), size=(STEPS, 64)):
            model.train_on_batch(x[rows], y[rows])

    return model, train


def run(model, train, strategy, copies, seed):
    """The test accuracy at the end, and how many different digits were labelled."""
    rng = np.random.default_rng(seed)
    x, y = load_digits(return_X_y=True)
    x, order = (x / 16).astype("float32"), rng.permutation(len(x))
    origin, test = np.repeat(order[:1200], copies), order[1200:]
    pool = x[origin] + rng.normal(0, 0.01, (len(origin), 64)).astype("float32")
    labelled = rng.permutation(len(pool))[:FIRST]
    train(pool[labelled], y[origin[labelled]], rng)
    for _ in range(ROUNDS):
        rest = np.setdiff1d(np.arange(len(pool)), labelled)
        probs, features = (
            us.features.extract(model, pool, each)[rest] for each in ("probs", "features")
        )
        _, doubt = us.quantify(probs, "pcs", as_confidence=False)
        labelled = np.append(labelled, rest[strategy(doubt, features, rng)])
        train(pool[labelled], y[origin[labelled]], rng)
    accuracy = us.metrics.accuracy(y[test], us.features.extract(model, x[test], "probs"))
    return accuracy, len(set(origin[labelled]))


def main(seeds, copies):
    model, train = network()
    print(
        f"| Strategy | Accuracy | Different digits, of {FIRST + ROUNDS * EACH_ROUND} |\n"
        + "|---" * 3
        + "|"
    )
    for name, strategy in STRATEGIES.items():
        accuracy, different = zip(
            *(run(model, train, strategy, copies, seed) for seed in range(seeds)), strict=True
        )
        error = np.std(accuracy, ddof=1) / seeds**0.5
        print(
            f"| {name} | {np.mean(accuracy):.1%} ± {error:.1%} | {np.mean(different):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5, help="at least 2")
    parser.add_argument("--copies", type=int, default=3, help="of each row in the pool")
    main(**vars(parser.parse_args()))
