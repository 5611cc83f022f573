"""Train a deep ensemble on MNIST, and compare it with one of its members and with MC dropout.

    python examples/mnist_ensemble.py --data-folder data --ensemble-folder mnist-ensemble

If it is stopped, run it again: members that are finished are kept.
"""

import argparse

import keras
import networks
import numpy as np

import uncertainty_suite as us


def main(data_folder, ensemble_folder, members, epochs, processes):
    data = networks.load("mnist", data_folder)
    x_train, y_train, x, y = (data[key] for key in ("x_train", "y_train", "x_test", "y_test"))

    def create(member):
        order = np.random.default_rng(member).permutation(len(x_train))
        model = networks.lenet()
        model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
        history = model.fit(x_train[order], y_train[order], 128, epochs, verbose=0)
        return model, history.history

    def judge(predictions, doubt):
        wrong = predictions != y
        return 1 - wrong.mean(), us.metrics.auroc(wrong, doubt), us.metrics.aurc(wrong, doubt)

    def judge_alone(member, model):
        stochastic = us.models.stochastic_from_keras(model)
        pairs = stochastic.predict_quantified(x, ["softmax", "ms"], as_confidence=False, seed=0)
        return [judge(*pair) for pair in pairs]

    ensemble = us.models.LazyEnsemble(members, ensemble_folder, False, processes, seed=0)
    ensemble.create(create, resume=True)

    one_model, mc_dropout = np.mean(ensemble.consume(judge_alone), axis=0)
    together = judge(*ensemble.predict_quantified(x, "mean_softmax", as_confidence=False))
    print(f"{'':28}accuracy  error AUROC     AURC")
    for name, (accuracy, auroc, aurc) in {
        "one model (members' mean)": one_model,
        "MC dropout (members' mean)": mc_dropout,
        f"ensemble of {members}": together,
    }.items():
        print(f"{name:28}{accuracy:8.2%}{auroc:13.3f}{aurc:9.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-folder", default="data", help="holds mnist.npz")
    parser.add_argument("--ensemble-folder", default="mnist-ensemble", help="keeps the members")
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--processes", type=int, help="workers; 0 for none, chosen if left out")
    main(**vars(parser.parse_args()))
