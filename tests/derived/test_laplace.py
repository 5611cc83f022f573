"""`LastLayerLaplace` against the textbook: explicit Jacobians and inverses, in double precision."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import optimize, special
from sklearn.base import clone

import uncertainty_suite as us
from uncertainty_suite.models import LastLayerLaplace

from ..laws.contract import close, with_lively_weights

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
NEW = 3 * X[:8]


def network(*last):
    body = [keras.Input((4,)), layers.Dense(5, "relu"), layers.Dropout(0.5)]
    return with_lively_weights(keras.Sequential([*body, *last]))


class Textbook:
    def __init__(self, model):
        first, offset, kernel, bias = (x.astype(float) for x in model.get_weights())
        self.first, self.offset, self.weights = first, offset, np.vstack([kernel, bias])

    def features(self, x):
        return np.c_[np.maximum(x @ self.first + self.offset, 0), np.ones(len(x))]

    def outputs(self, x):
        return self.features(x) @ self.weights

    def precision(self, curvatures, is_full=True):
        h = self.features(X)
        if is_full:
            return sum(np.kron(np.outer(a, a), b) for a, b in zip(h, curvatures, strict=True))
        return np.kron(h.T @ h, np.mean(curvatures, axis=0))

    def evidence(self, precision, prior):
        logdet = np.linalg.slogdet(precision / prior + np.eye(len(precision)))[1]
        return -(logdet + prior * np.square(self.weights).sum()) / 2

    def covariances(self, precision, prior):
        jacobians = np.stack(
            [np.kron(h, np.eye(self.weights.shape[1])) for h in self.features(NEW)]
        )
        inverse = np.linalg.inv(precision + prior * np.eye(len(precision)))
        return jacobians @ inverse @ jacobians.transpose(0, 2, 1)


@pytest.mark.parametrize(
    ("units", "activation", "form"),
    [
        pytest.param(3, "softmax", "auto", marks=pytest.mark.core),
        (3, None, "kronecker"),
        (1, "sigmoid", "auto"),
        (2, "sigmoid", "kronecker"),
    ],
)
def test_a_classifier_has_the_prior_the_probit_and_the_samples_of_the_textbook(
    units, activation, form
):
    model = network(layers.Dense(units, activation))
    book, is_softmax = Textbook(model), activation != "sigmoid"
    link = (lambda z: special.softmax(z, axis=-1)) if is_softmax else special.expit
    curvatures = [
        np.diag(p) - np.outer(p, p) if is_softmax else np.diag(p * (1 - p))
        for p in link(book.outputs(X))
    ]
    precision = book.precision(curvatures, form == "auto")
    best = optimize.minimize_scalar(lambda log: -book.evidence(precision, np.exp(log)), (-1, 1))
    laplace = LastLayerLaplace(model, form).fit(X, np.arange(64) % units, batch_size=24)
    close(laplace.prior_precision_, np.exp(best.x))

    covariances = book.covariances(precision, laplace.prior_precision_)
    variances = np.einsum("ncc->nc", covariances)
    close(laplace.predict(NEW), link(book.outputs(NEW) / np.sqrt(1 + np.pi / 8 * variances)))

    samples = laplace.predict_samples(NEW, 4096, seed=0).astype(float)
    logits = {None: lambda z: z, "softmax": np.log, "sigmoid": special.logit}[activation](samples)
    centring = np.eye(units) - is_softmax / units
    errors, wanted = (
        (logits - book.outputs(NEW)[:, None]) @ centring,
        centring @ covariances @ centring,
    )
    found = errors.transpose(0, 2, 1) @ errors / 4096
    assert (abs(found - wanted) < 0.1 * wanted.max(axis=(1, 2), keepdims=True)).all()


@pytest.fixture(scope="module")
def regressor():
    model = network(layers.Dense(2))
    y = Textbook(model).outputs(X) + np.random.default_rng(1).normal(0, [0.1, 2], (64, 2))
    return LastLayerLaplace(model).fit(X, y), y


def test_a_regressor_has_the_prior_and_the_noise_of_the_greatest_evidence(regressor):
    laplace, y = regressor
    book = Textbook(laplace.model)
    errors = np.square(y - book.outputs(X)).sum(axis=0)

    def loss(logs):
        prior, *noise = np.exp(logs)
        precision = book.precision([np.diag(np.reciprocal(noise))] * 64)
        return (errors / noise + 64 * np.log(noise)).sum() / 2 - book.evidence(precision, prior)

    best = np.exp(optimize.minimize(loss, np.zeros(3)).x)
    close([laplace.prior_precision_, *laplace.noise_std_**2], best, 1e-3)

    precision = book.precision([np.diag(1 / best[1:])] * 64)
    own = np.einsum("ncc->nc", book.covariances(precision, best[0]))
    (mean, std), (_, doubt) = laplace.predict_quantified(NEW, ["std", "model_variance"], 8)
    samples = laplace.predict_samples(NEW, 8)
    for found in (mean, laplace.predict(NEW), samples.mean(axis=1)):
        close(found, book.outputs(NEW))
    close(doubt, own, 2e-3)
    close([std, samples.std(axis=1)], [np.sqrt(own + best[1:])] * 2, 1e-3)


def test_it_has_the_habits_of_scikit_learn(regressor, capsys):
    laplace, y = regressor
    copy = clone(laplace)
    assert copy.get_params() == laplace.get_params() and copy.model is laplace.model
    assert not copy.is_fitted
    close(copy.fit(X, y, verbose=1).noise_std_, laplace.noise_std_)
    assert "Fitting LastLayerLaplace" in capsys.readouterr().err
    assert not copy.set_params(prior_precision=2).is_fitted
    assert repr(copy) == (
        f"LastLayerLaplace(model=<Sequential {laplace.model.name!r}>, prior_precision=2)"
    )


def test_a_regressors_spread_grows_away_from_its_data(regressor):
    rows = np.concatenate([scale * X[:8] for scale in (1, 10, 100)])
    stds = regressor[0].predict_quantified(rows, "std")[1].reshape(3, -1).mean(axis=1)
    assert stds[2] > 5 * stds[1] > 7 * stds[0]


def test_held_out_rows_set_a_regressors_noise(regressor):
    rng = np.random.default_rng(2)
    x, laplace = rng.normal(size=(1000, 4)), LastLayerLaplace(regressor[0].model)
    y = Textbook(laplace.model).outputs(x) + rng.normal(0, [0.5, 8], (1000, 2))
    batches = ((X[at : at + 16], regressor[1][at : at + 16]) for at in range(0, 64, 16))
    close(laplace.fit(batches).noise_std_, regressor[0].noise_std_)
    np.testing.assert_allclose(laplace.tune(x, y).noise_std_, [0.5, 8], rtol=0.12)


@pytest.mark.parametrize("sampled", [False, True])
def test_held_out_rows_set_a_prior_that_tames_a_classifier_that_is_too_sure(sampled):
    model, rng = network(layers.Dense(3, "softmax")), np.random.default_rng(0)
    x = rng.normal(size=(1024, 4))
    y = (Textbook(model).outputs(x) / 3 + rng.gumbel(size=(1024, 3))).argmax(axis=1)
    laplace = LastLayerLaplace(model, prior_precision=100).fit(X[:10] / 10)

    def loss():
        probs = laplace.predict_samples(x, seed=0).mean(axis=1) if sampled else laplace.predict(x)
        return us.metrics.nll(y, probs)

    before, scaler = loss(), us.calibration.TemperatureScaler(model=laplace).fit(x, y)
    laplace.tune(x, y, sampled=sampled)
    assert laplace.prior_precision_ < 10
    assert loss() < before - 0.03
    with pytest.raises(ValueError, match="changed"):
        scaler.predict(x)


@pytest.mark.parametrize(
    "last",
    [
        lambda: [layers.Dense(1, "tanh")],
        lambda: [layers.Dense(1, bias_initializer="ones"), layers.Lambda(lambda x: x * x)],
        lambda: [layers.Dense(1, "relu")],
        lambda: [layers.RepeatVector(2), layers.Dense(3, "softmax")],
        lambda: [us.layers.GaussianHead()],
    ],
)
def test_a_head_that_is_not_linear_is_refused(last):
    model = network(*last())
    if getattr(model.layers[-1], "activation", None) is keras.activations.relu:
        model.layers[-1].bias.assign([50.0])  # so that it is linear on all these rows
    with pytest.raises(ValueError, match="linear head"):
        LastLayerLaplace(model).fit(X, X[:, 0])


def test_bad_input_is_refused_and_leaves_the_last_fit(regressor):
    laplace, y = regressor
    before, gaps = laplace.prior_precision_, np.where(np.arange(64)[:, None] == 40, np.nan, 1)
    for arguments, message in [
        ((X * gaps, y), "row 40"),
        ((X, y * gaps), "row 40"),
        ((X[:3], y[:3]), "at least 10 rows"),
        ((iter([]),), "at least 10 rows"),
        ((X, y[:-1]), "each of the 64 rows"),
        ((X, y[:, 0]), "must have shape"),
        ((X[:, :3], y), "rows of shape"),
        ((X,), "Pass the targets"),
        ((iter([X]), y), "may shuffle"),
    ]:
        with pytest.raises(ValueError, match=message):
            laplace.fit(*arguments)
    assert laplace.prior_precision_ == before
    with pytest.raises(ValueError, match="Call fit"):
        LastLayerLaplace(laplace.model).predict(X)
    with pytest.raises(ValueError, match="above 0"):
        LastLayerLaplace(laplace.model, prior_precision=0)
    with pytest.raises(TypeError, match="one Keras model"):
        LastLayerLaplace(laplace)


def test_a_large_head_takes_the_kronecker_form_and_goes_stale_with_its_model(monkeypatch):
    model = network(layers.Dense(200), layers.Softmax())
    monkeypatch.setattr("uncertainty_suite.models.laplace._FULL_AT_MOST", 1100)
    laplace = LastLayerLaplace(model).fit(X)
    assert laplace.posterior_.basis.shape == (6, 6)
    with pytest.raises(ValueError, match="kronecker"):
        LastLayerLaplace(model, "full").fit(X)
    with_lively_weights(model, seed=1)
    with pytest.raises(ValueError, match="weights have changed"):
        laplace.predict(X)
