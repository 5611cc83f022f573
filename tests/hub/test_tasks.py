"""KerasHub's tasks, built from a config, on raw pixels and raw strings."""

import keras
import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.deploy import runtimes
from uncertainty_suite.engine import Network

from ..laws import contract
from ..laws.contract import Specimen, close, subject_of
from ..laws.zoo import WORDS, pixels, sentences

hub = pytest.importorskip("keras_hub")


def resnet(has_preprocessor=True):
    backbone = hub.models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(12, 12), scale=1 / 255, offset=-0.3)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    return hub.models.ResNetImageClassifier(
        backbone, 3, preprocessor if has_preprocessor else None, dropout=0.3
    )


def vit():
    backbone = hub.models.ViTBackbone((8, 8, 3), (4, 4), 1, 2, 8, 16, 0.1, 0.2)
    converter = hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 64, offset=-1)
    preprocessor = hub.models.ViTImageClassifierPreprocessor(converter)
    return hub.models.ViTImageClassifier(backbone, 3, preprocessor, activation="softmax")


def mix_transformer():
    """Its only noise is `DropPath`."""
    backbone = hub.models.MiTBackbone([2], 1, [1], [1], 0.5, [3], [2], (8, 8, 3), [8])
    preprocessor = hub.models.MiTImageClassifierPreprocessor(
        hub.layers.MiTImageConverter(image_size=(8, 8), scale=1 / 64, offset=-1)
    )
    return hub.models.MiTImageClassifier(backbone, 3, preprocessor)


def text_classifier(family="Bert", length=10):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer, preprocessor, backbone, task = (
        getattr(hub.models, f"{family}{part}")
        for part in ("Tokenizer", "TextClassifierPreprocessor", "Backbone", "TextClassifier")
    )
    return task(
        backbone(len(vocabulary), 1, 2, 8, 16, max_sequence_length=32),
        3,
        preprocessor(tokenizer(vocabulary), sequence_length=length),
    )


def photos(rng, count):
    return pixels(16, 20, 3)(rng, count).astype("uint8")


TASKS = {
    "resnet": Specimen(resnet, photos, "logits"),
    "bert": Specimen(text_classifier, sentences, "logits", without=("to_keras",)),
}
FURTHER = {
    "vit": Specimen(vit, photos),
    "drop_path": Specimen(mix_transformer, photos, "logits", noise="own"),
    "distil_bert": Specimen(lambda: text_classifier("DistilBert"), sentences, "logits"),
}
FEW_CHECKS = ["point_quantifiers", "samples", "msp_monitor", "auto_monitor"]


@pytest.mark.parametrize(
    ("specimen", "check"), contract.cases(TASKS) + contract.cases(FURTHER, FEW_CHECKS)
)
def test_the_laws_hold(specimen, check, tmp_path):
    contract.run(specimen, check, tmp_path)


def test_hidden_layers_see_preprocessed_pixels():
    it = subject_of(TASKS["resnet"])
    bare = TASKS["resnet"].build(make=lambda: resnet(has_preprocessor=False))
    x = keras.ops.convert_to_numpy(it.model.preprocessor(it.x.astype("float32")))
    close(us.features.extract(it.model, it.x), us.features.extract(bare, x))
    ours = us.monitors.get("auto", it.model).fit(it.old, it.labels).get_scores(it.new)
    theirs = (
        us.monitors.get("auto", bare).fit(x[contract.OLD], it.labels).get_scores(x[contract.NEW])
    )
    close(ours, theirs, 0.02)


def test_pixels_are_preprocessed_inside_the_program_and_have_gradients():
    it = subject_of(TASKS["resnet"])
    scores = us.monitors.get("odin", it.model).get_scores(it.new.astype("float32"))
    assert np.isfinite(scores).all()
    network = Network.of(it.model)
    network.open(it.x)
    assert network.route.in_program and network.is_compiled


def test_a_task_is_converted_without_an_example():
    it = subject_of(TASKS["resnet"])
    _, top = us.deploy.to_keras(it.model, "max_softmax").predict(it.new, verbose=0)
    close(top, it.probs[contract.NEW].max(axis=1))


def test_a_changed_preprocessor_is_noticed(tmp_path):
    it, task = subject_of(TASKS["resnet"]), TASKS["resnet"].build()
    monitor = us.monitors.get("msp", task).calibrate(it.x, 0.2)
    monitor.save(tmp_path / "msp.h5")
    task.preprocessor.image_converter.scale = 1 / 128
    with pytest.raises(ValueError, match="changed"):
        monitor.evaluate(it.new)
    with pytest.raises(ValueError, match="another model"):
        us.load(tmp_path / "msp.h5", task)
    probs = contract.as_probs(task.predict(it.new, verbose=0), "logits")
    close(us.monitors.get("msp", task).get_scores(it.new), -probs.max(axis=1))


def test_an_ensemble_of_tasks_trains_with_their_own_optimizer(tmp_path):
    def create(member):
        task = TASKS["resnet"].build(member)
        task.compile(keras.optimizers.Adam(0.02))
        return task, task.output_dense.get_weights()[1]

    it = subject_of(TASKS["resnet"])
    ensemble = us.models.LazyEnsemble(2, tmp_path / "ensemble", default_num_processes=0)
    before = ensemble.create(create)
    ensemble.fit(it.old, it.labels, batch_size=len(it.old), verbose=0)
    after = ensemble.consume(lambda member, task: task.output_dense.get_weights()[1])
    close(abs(np.subtract(after, before)), np.full((2, 3), 0.02), 1e-3)  # Adam's first step


def test_strings_come_in_any_container():
    import pandas as pd
    import tensorflow as tf

    it = subject_of(TASKS["bert"])
    texts, top = it.new.tolist(), it.probs[contract.NEW].max(axis=1)
    batches = tf.data.Dataset.from_tensor_slices(texts).batch(3)
    for x in (texts, np.array(texts), pd.Series(texts), tf.constant(texts), batches):
        close(it.stochastic.predict_quantified(x, "max_softmax")[1], top)
        close(us.monitors.get("msp", it.model).get_scores(x), -top)


def test_padding_changes_no_score():
    it, task = subject_of(TASKS["bert"]), TASKS["bert"].build()
    preprocessor, task.preprocessor = task.preprocessor, None

    def padded(texts, length):
        preprocessor.sequence_length = length
        return keras.tree.map_structure(keras.ops.convert_to_numpy, preprocessor(texts.tolist()))

    for monitor in (
        us.monitors.get("auto", task),
        us.monitors.QuantifierMonitor(task, "mi", num_samples=8),
    ):
        monitor.fit(padded(it.old, 10), it.labels)
        close(monitor.get_scores(padded(it.new, 30)), monitor.get_scores(padded(it.new, 10)), 1e-3)


@pytest.mark.parametrize(
    ("task", "view"),
    [("resnet", lambda x: x[:, :, ::-1]), ("bert", lambda x: [f"{WORDS[0]} {each}" for each in x])],
)
def test_the_kinds_without_dropout_take_raw_inputs(task, view):
    it = subject_of(TASKS[task])
    laplace = us.models.LastLayerLaplace(it.model, prior_precision=1e9).fit(it.old)
    close(laplace.predict(it.new), it.probs[contract.NEW], 1e-3)
    assert laplace.predict_quantified(it.new, "mi")[1].max() < 1e-4
    samples = us.models.AugmentedModel(it.model, [view]).predict_samples(it.new)
    wanted = [
        it.model.predict(x, verbose=0) for x in (it.new, np.array(view(it.new), it.new.dtype))
    ]
    close(samples, np.stack(wanted, axis=1), 1e-3)


def test_an_augmentation_layer_gets_a_tasks_raw_pixels():
    it = subject_of(TASKS["resnet"])
    augmented = us.models.AugmentedModel(it.model, keras.layers.RandomFlip("horizontal"))
    samples = augmented.predict_samples(it.new, 4, seed=0)
    both = [it.model.predict(x, verbose=0)[:, None] for x in (it.new, it.new[:, :, ::-1])]
    plain, flipped = (np.isclose(samples, each, atol=1e-3).all(axis=-1) for each in both)
    assert (plain | flipped).all() and not plain.all()
    served = us.deploy.to_keras(augmented, "ms", 4, seed=0, example=it.new)
    close(served(it.new)[1], augmented.predict_quantified(it.new, "ms", 4, seed=0)[1], 1e-3)


def test_a_guard_s_preprocessing_is_exported_or_named(tmp_path):
    for name, file in {"resnet": "guard.onnx", "bert": "saved_model"}.items():
        it = subject_of(TASKS[name])
        guard = us.Guard(it.model, 0.5, 0.5, monitor="energy", by_class=False)
        guard.calibrate(np.concatenate([it.old, it.old]), np.concatenate([it.labels, it.labels]))
        path = us.deploy.export(guard, tmp_path / file, example=it.new)
        run = (runtimes.onnx if path.suffix else runtimes.saved_model)(path)
        found = run({"input": it.new.astype(object) if name == "bert" else it.new})
        close(found["probabilities"], guard.predict(it.new).probabilities, 1e-3)
    with pytest.raises(ValueError, match="BertTextClassifierPreprocessor"):
        us.deploy.export(guard, tmp_path / "text.onnx")
