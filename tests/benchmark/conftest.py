import keras
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from uncertainty_suite.data.loading import load_dataset


def fitted_classifier(x, y, classes=10):
    """A random hidden layer under a logistic regression: accurate, and quick to make."""
    rng = np.random.default_rng(0)
    flat = x.reshape(len(x), -1)
    kernel = rng.normal(size=(flat.shape[1], 48)) / (4 * flat.std() * 3)
    bias = 0.5 - flat.mean(axis=0) @ kernel
    head = LogisticRegression(max_iter=300).fit(np.maximum(flat @ kernel + bias, 0), y)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.Flatten(),
            keras.layers.Dense(48, "relu", name="hidden"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(classes, "softmax"),
        ]
    )
    model.set_weights([kernel, bias, head.coef_.T, head.intercept_])
    return model


@pytest.fixture(scope="session")
def classifier():
    return fitted_classifier


@pytest.fixture(scope="session")
def data():
    return load_dataset("digits", pixel_range=(0, 1))


@pytest.fixture(scope="session")
def model(data):
    train = data.get_ID_train()
    return fitted_classifier(train.x, train.y)


@pytest.fixture
def passes(monkeypatch):
    """The number of rows that the network has been given since the fixture was made."""
    from uncertainty_suite.engine.programs import Program

    counted = []
    call = Program.__call__

    def counting(self, batch, *args, **kwargs):
        counted.append(len(keras.tree.flatten(batch)[0]))
        return call(self, batch, *args, **kwargs)

    monkeypatch.setattr(Program, "__call__", counting)
    return counted
