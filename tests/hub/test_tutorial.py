"""The tutorial on a pretrained model runs, and what it says of its results is true."""

import warnings

import numpy as np
import pytest
from pytest import approx

from ..snippets import FENCE, TUTORIALS, picture_sources, run_page

hub = pytest.importorskip("keras_hub")

PAGE = TUTORIALS / "pretrained-model.md"
REPOSITORY = "timm/resnet18.a1_in1k"


def can_fetch_preset():
    try:
        from huggingface_hub import hf_hub_download

        for name in ("config.json", "model.safetensors"):
            hf_hub_download(REPOSITORY, name)
    except Exception as error:  # each version of the client has errors of its own
        warnings.warn(f"A random ResNet stands in for {REPOSITORY}: {error!r}", stacklevel=2)
        return False
    return True


def random_resnet(preset, **options):
    """Its random features are good enough for the guard to find a threshold for `max_error`."""
    assert preset == f"hf://{REPOSITORY}"
    backbone = hub.models.ResNetBackbone(
        [64], [7], [64, 64, 256], [1, 1, 1], [1, 2, 2], "basic_block"
    )
    converter = hub.layers.ResNetImageConverter((224, 224), scale=1 / 64, offset=-3)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    return hub.models.ResNetImageClassifier(backbone, preprocessor=preprocessor, **options)


def test_the_pretrained_model(tmp_path, monkeypatch, run_python):
    is_pretrained = can_fetch_preset()
    if not is_pretrained:
        monkeypatch.setattr(hub.models.ImageClassifier, "from_preset", random_resnet)
    it = run_page(PAGE, tmp_path)
    assert picture_sources(PAGE, tmp_path)

    # The last snippet is a whole program, which gives the guard's verdicts with nothing of ours.
    server = FENCE.findall(PAGE.read_text())[-1][2]
    forbid = "import sys; sys.modules.update(keras=None, tensorflow=None, uncertainty_suite=None)\n"
    verdict = it.guard.predict(np.load(tmp_path / "request.npy"))
    pairs = zip(verdict.prediction, verdict.reason, strict=True)
    expected = [f"{prediction} {reason or 'accepted'}" for prediction, reason in pairs]
    assert run_python(forbid + server).splitlines() == expected

    if is_pretrained:
        check_quality(it)
        assert verdict.is_ood[3:].all() and verdict.is_ood[:3].sum() == 1


def check_quality(it):
    judged = it.judged.table.iloc[0]
    assert judged["accuracy"] == approx(0.92, abs=0.02)
    assert judged["error_auroc"] == approx(0.85, abs=0.04)
    wrong = (it.guesses != it.y_test)[it.doubt.argsort()]
    assert not wrong[:10].any() and wrong[-10:].sum() >= 3
    assert np.sort(it.on_photos.max(axis=1))[-10] > 0.98

    measured = it.evaluation.table["measured"].to_dict()
    quoted = {"coverage": 0.95, "false_alarm_rate": 0.04, "accepted_error": 0.05}
    assert measured == approx(quoted, abs=0.015)
    assert it.evaluation.is_kept
    assert it.verdict.accepted.mean() == approx(0.87, abs=0.05)

    *refused, upside_down = (each.accepted.mean() for each in it.verdicts.values())
    assert refused == [0, 0, 0]
    assert upside_down == approx(0.5, abs=0.12)
