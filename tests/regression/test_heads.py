import keras
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mean_pinball_loss

import uncertainty_suite as us
from uncertainty_suite.core.trees import to_numpy
from uncertainty_suite.layers import GaussianHead, QuantileHead
from uncertainty_suite.losses import GaussianNLL, Pinball
from uncertainty_suite.quantifiers import Head

KINDS = {"gaussian": (GaussianHead, GaussianNLL), "quantiles": (QuantileHead, Pinball)}


def new_model(head, loss, *before, shape=(1,)):
    model = keras.Sequential([keras.Input(shape), *before, head])
    model.compile(keras.optimizers.Adam(0.02), loss, jit_compile=keras.backend.backend() == "jax")
    return model


@pytest.mark.parametrize("kind", [pytest.param("gaussian", marks=pytest.mark.core), "quantiles"])
def test_targets_need_no_scaling_and_the_model_saves(kind, noisy_line, tmp_path):
    keras.utils.set_random_seed(0)
    (x, y, _), (new, _, std) = noisy_line(2048), noisy_line(200, seed=1)
    shifts, scales = np.array([1e5, 1e-4, -3e7]), np.array([10, 1e-5, 1e7])
    head, loss = KINDS[kind]
    model = new_model(head(units=3), loss())
    model.fit(np.tile(x, (12, 1)), np.tile(shifts + scales * y[:, None], (12, 1)), 96, verbose=0)
    model.save(tmp_path / "model.keras")

    loaded = us.load(tmp_path / "model.keras")
    mean, spread = loaded.predict_quantified(new, "std")
    assert abs((mean - shifts) / scales - 2 * new).max() < 0.15
    assert np.median(abs(np.log(spread / scales / std[:, None])), axis=0).mean() < 0.2
    assert loaded.loss.get_config() == model.loss.get_config()


@pytest.mark.core
def test_only_the_real_targets_of_training_set_the_scale():
    rng, head = np.random.default_rng(0), GaussianHead()
    tokens, y = rng.integers(0, 3, (24, 4)), rng.normal(500, 3, (24, 4))
    weights = np.repeat(np.arange(24)[:, None] % 3, 4, axis=1)
    real = (tokens > 0) & (weights > 0)
    model = new_model(head, GaussianNLL(), keras.layers.Embedding(3, 2, mask_zero=True), shape=(4,))
    other = (tokens, y + 1e3, weights)
    model.fit(tokens, y * real, 8, sample_weight=weights, validation_data=other, verbose=0)
    assert head.target_mean.numpy() == pytest.approx(y[real].mean(), rel=1e-5)
    assert head.target_variance.numpy() == pytest.approx(y[real].var(), rel=1e-3)


@pytest.mark.core
def test_the_members_of_a_packed_ensemble_learn_the_scale():
    plain = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4), GaussianHead()])
    model = us.models.pack(plain, num_estimators=2, separately=GaussianHead)
    model.compile("sgd", GaussianNLL())
    model.train_on_batch(np.zeros((4, 1)), 1e5 + np.array([-10, 10, -10, 10]))
    mean, std = model.predict_quantified(np.zeros((1, 1)), "std")
    assert mean.item() == pytest.approx(1e5, abs=1) and 8 < std.item() < 10


@pytest.mark.core
def test_a_model_without_a_training_flag_learns_the_scale_from_fit_alone():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.last = GaussianHead()

        def call(self, x):
            return self.last(x)

    model, x = Own(), np.zeros((2, 1), "float32")
    model.compile("sgd", GaussianNLL())
    model.fit(x, np.array([90.0, 110.0]), validation_data=(x, np.zeros(2)), verbose=0)
    GaussianNLL()(np.zeros(2), model(x))
    assert model.last.target_mean.numpy() == 100
    mean, std = us.models.stochastic_from_keras(model).predict_quantified(x, "std")
    np.testing.assert_allclose([mean, std], np.full((2, 2, 1), [[[100]], [[8.3]]]), atol=0.1)


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="Its steps are stateless.")
def test_a_training_step_of_ones_own_learns_the_scale_and_a_test_step_does_not():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.last = GaussianHead()

        def call(self, x):
            return self.last(x)

        def train_step(self, data):
            return self.test_step(data)

        def test_step(self, data):
            return {"loss": self.compute_loss(y=data[1], y_pred=self(data[0]))}

    model, x = Own(), np.zeros((2, 1), "float32")
    model.compile("sgd", GaussianNLL(), run_eagerly=True)
    model.train_on_batch(x, np.array([90.0, 110.0]))
    model.test_on_batch(x, np.zeros(2))
    assert model.last.target_mean.numpy() == 100


def test_a_head_that_cannot_learn_its_scale_or_its_spread_says_so():
    model = new_model(keras.layers.TimeDistributed(GaussianHead()), GaussianNLL(), shape=(2, 1))
    model.run_eagerly = True
    with pytest.warns(UserWarning, match=r"adapt\(targets\)"):
        model.train_on_batch(np.ones((1, 2, 1)), np.ones((1, 2)))
    with pytest.warns(UserWarning, match="does not teach it one"):
        us.metrics.judge(np.ones((2, 1)), [1, 2], model=new_model(GaussianHead(), "mse"))


def test_a_frozen_head_keeps_the_scale_that_it_was_adapted_to():
    head = QuantileHead(trainable=False)
    head.build((None, 1))
    head.adapt([90, 110])
    Pinball()(np.zeros(4), head(np.ones((4, 1)), training=True))
    assert (head.target_mean.numpy(), head.target_variance.numpy()) == (100, 100)
    assert to_numpy(head(np.zeros((1, 1))))[0, 1] == 100


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", [0.0, 0.1, 1e5])
def test_equal_targets_give_a_finite_loss_and_some_spread(kind, target):
    head, loss = (each() for each in KINDS[kind])
    assert np.isfinite(to_numpy(loss(np.full(3, target), head(np.ones((3, 1)), training=True))))
    outputs = to_numpy(head(np.zeros((1, 1))))
    assert us.quantify(outputs[:, None], "std", head=head.head)[1] > 0


@pytest.mark.parametrize("levels", [(0.1, 0.9), (0.01, 0.2, 0.5, 0.6, 0.7)])
def test_quantiles_never_cross(levels):
    rng, head = np.random.default_rng(0), QuantileHead(levels, units=2)
    head.build((None, 3))
    head.adapt(rng.normal(1e5, 1, (10, 2)))
    x = rng.normal(size=(500, 3)) * 10.0 ** rng.integers(-3, 8, (500, 1))
    assert (np.diff(head.head.split(to_numpy(head(x))), axis=0) >= 0).all()


def test_the_losses_agree_with_scipy_and_scikit_learn():
    rng = np.random.default_rng(0)
    y, outputs = rng.normal(size=(50, 2)), rng.uniform(0.5, 2, (50, 4))
    expected = -stats.norm.logpdf(y, outputs[:, :2], outputs[:, 2:]).mean()
    for beta in (0, 0.5, 1):
        assert float(GaussianNLL(beta)(y, outputs)) == pytest.approx(expected, rel=1e-5)
    low, high = (
        mean_pinball_loss(y, outputs[:, i : i + 2], alpha=a) for i, a in ((0, 0.2), (2, 0.7))
    )
    assert float(Pinball((0.2, 0.7))(y, outputs)) == pytest.approx((low + high) / 2, rel=1e-5)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It uses a GradientTape.")
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_beta_weighs_the_gradient_by_a_constant_power_of_the_variance(beta):
    import tensorflow as tf

    outputs = tf.Variable([[1.0, 3.0]])
    with tf.GradientTape() as tape:
        loss = GaussianNLL(beta)([[7.0]], outputs)
    plain = np.array([[-6 / 3**2, 1 / 3 - 6**2 / 3**3]])
    np.testing.assert_allclose(tape.gradient(loss, outputs), 9**beta * plain, rtol=1e-5)


def test_a_head_keeps_full_precision_under_a_mixed_policy():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2), GaussianHead()])
    finally:
        keras.config.set_dtype_policy("float32")
    model.layers[-1].adapt([1e5, 1e5 + 2])
    assert to_numpy(model(np.zeros((1, 1))))[0, 0] == 1e5 + 1


def test_a_loss_tells_what_a_head_of_ones_own_means():
    model = new_model(keras.layers.Dense(2, "softplus"), GaussianNLL())
    x = np.ones((3, 1), "float32")
    mean, std = us.models.stochastic_from_keras(model).predict_quantified(x, "std")
    np.testing.assert_allclose(np.hstack([mean, std]), to_numpy(model(x)), rtol=1e-6)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: QuantileHead((0.9, 0.1)), "levels that rise"),
        (lambda: QuantileHead(()), "levels that rise"),
        (lambda: Pinball((5, 95)), "Write 5% as 0.05"),
        (lambda: GaussianHead(0), "units must be at least 1"),
        (lambda: GaussianNLL(2), "at most 1"),
        (lambda: GaussianHead().adapt([1.0]), "is not built"),
        (lambda: GaussianNLL()(np.ones((4, 2)), np.ones((4, 2))), r"targets of shape \(4, 1\)"),
        (lambda: GaussianNLL()(np.ones(4), np.ones((4, 4))), r"targets of shape \(4, 2\)"),
        (lambda: GaussianNLL()(np.ones(4), np.ones((4, 1))), "End the model with a GaussianHead"),
        (
            lambda: Pinball((0.1, 0.5, 0.9))([1.0], QuantileHead()(np.ones((1, 1)), training=True)),
            "the same quantiles",
        ),
        (lambda: us.quantify([[0.5, 0.5]], "pcs", head=Head.GAUSSIAN), "is a regressor"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def mae(y, outputs):
    return keras.losses.mean_absolute_error(y, outputs[..., :1])


@pytest.mark.parametrize(
    ("last", "metric", "message"),
    [
        pytest.param(GaussianHead, "mae", "picks its column", marks=pytest.mark.core),
        (GaussianHead, keras.metrics.RootMeanSquaredError(), "picks its column"),
        (lambda: keras.layers.Dense(2), mae, "GaussianHead"),
        (lambda: keras.layers.Dense(2, "relu"), mae, "GaussianHead"),
    ],
)
def test_training_that_cannot_work_is_refused(last, metric, message):
    model = keras.Sequential([keras.Input((1,)), last()])
    model.compile("sgd", GaussianNLL(), metrics=[metric], run_eagerly=True)
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(np.ones((3, 1)), np.ones(3))


def test_a_metric_may_pick_the_mean():
    model, y = keras.Sequential([keras.Input((1,)), GaussianHead()]), np.arange(3.0)
    model.compile("sgd", GaussianNLL(), metrics=[mae], run_eagerly=True)
    wanted = abs(to_numpy(model(y[:, None]))[:, 0] - y).mean()
    assert model.train_on_batch(y[:, None], y)[1] == pytest.approx(wanted, rel=1e-5)
