import numpy as np
import pytest
from scipy.special import expit, softmax

import uncertainty_suite as us

LOGITS = np.random.default_rng(0).normal(size=(12, 5, 3))
SAMPLES = softmax(LOGITS, axis=-1)


def test_names_classes_and_objects_agree():
    quantifier = us.quantifiers.VariationRatio
    forms = ["vr", "Variation_Ratio", "VARIATIONRATIO", quantifier, quantifier()]
    for result in us.quantify(SAMPLES, forms):
        np.testing.assert_array_equal(result, us.quantify(SAMPLES, "var_ratio"))


def test_a_misspelt_name_lists_the_names():
    with pytest.raises(ValueError, match=r"Did you mean 'var_ratio'.*mean_softmax"):
        us.quantify(SAMPLES, "var_ration")


@pytest.mark.parametrize(("wish", "signs"), [(None, (1, 1)), (True, (-1, 1)), (False, (1, -1))])
def test_as_confidence(wish, signs):
    plain = us.quantify(SAMPLES, ["pe", "ms"])
    turned = us.quantify(SAMPLES, ["pe", "ms"], as_confidence=wish)
    for sign, before, after in zip(signs, plain, turned, strict=True):
        np.testing.assert_array_equal(after, (before[0], sign * before[1]))


def test_alias_dict():
    results = us.quantify(SAMPLES, ("mi", "std"), return_alias_dict=True)
    assert {"mi", "mutu_info", "MutualInformation", "stddev"} <= set(results)
    np.testing.assert_array_equal(results["mutu_info"], us.quantify(SAMPLES, "mi"))


@pytest.mark.parametrize("outputs", [[[0.01], [0.5], [0.99]], [0.01, 0.5, 0.99]])
def test_one_sigmoid_unit_is_two_classes(outputs):
    classes, scores = us.quantify(outputs, "softmax_entropy")
    assert classes.tolist() == [0, 0, 1]
    np.testing.assert_allclose(scores, [0.0807931, 1, 0.0807931], atol=1e-6)


def test_logits_and_multi_label():
    np.testing.assert_allclose(
        us.quantify(LOGITS + 1e4, "mi", from_logits=True), us.quantify(SAMPLES, "mi"), atol=1e-9
    )
    together = us.quantify(LOGITS, "pe", from_logits=True, multi_label=True)
    for unit in range(3):
        alone = us.quantify(expit(LOGITS[..., [unit]]), "pe")
        np.testing.assert_allclose(np.array(together)[..., unit], alone)


def test_pixels_give_maps():
    pixels = softmax(np.random.default_rng(0).normal(size=(2, 8, 8, 3)), axis=-1)
    classes, scores = us.quantify(pixels, "pcs", sampled=False)
    assert classes.shape == scores.shape == (2, 8, 8)
    np.testing.assert_allclose(scores.ravel(), us.quantify(pixels.reshape(-1, 3), "pcs")[1])


def test_a_point_quantifier_reads_the_mean_of_samples():
    np.testing.assert_allclose(
        us.quantify(SAMPLES, "se", sampled=True), us.quantify(SAMPLES.mean(1), "se")
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["vr", "pe", "mi", "ms", "std", "pcs", "se", "sm", "deep_gini"])
def test_a_row_that_is_not_finite_is_nan_alone(name, bad):
    spoilt = SAMPLES.copy()
    spoilt[4, 2, 1] = bad
    classes, scores = us.quantify(spoilt, name, sampled=True)
    assert np.isnan(scores[4]).all()
    assert np.isnan(classes[4]).all() if name == "std" else classes[4] == -1
    clean = us.quantify(np.delete(SAMPLES, 4, 0), name, sampled=True)
    np.testing.assert_allclose(np.delete(scores, 4, 0), clean[1])


@pytest.mark.parametrize(
    ("outputs", "name", "message"),
    [
        (LOGITS, "vr", "from_logits=True"),
        (SAMPLES / 2, "vr", "row 0 sums to 0.5"),
        (SAMPLES, "pcs", "sampled=True or sampled=False"),
        (SAMPLES[:, 0], "vr", r"\(inputs, samples, classes\)"),
        (SAMPLES[:, :1], "vr", "at least 2 samples"),
        (SAMPLES[:, :1], "std", "at least 2 samples"),
        (SAMPLES, "interval", "at least 19 samples"),
        (list(SAMPLES), "std", r"np.stack\(arrays, axis=1\)"),
        (SAMPLES, [], "at least one quantifier"),
    ],
)
def test_bad_input_is_explained(outputs, name, message):
    with pytest.raises(ValueError, match=message):
        us.quantify(outputs, name)


def test_no_rows():
    classes, scores = us.quantify(SAMPLES[:0], "vr")
    assert classes.shape == scores.shape == (0,)


def test_chunks_join_up_and_the_input_is_untouched():
    many = np.tile(SAMPLES, (4000, 1, 1))
    many[-1, 0, 0] = np.nan
    before = many.copy()
    scores = us.quantify(many, "mi")[1]
    np.testing.assert_allclose(scores[:-1], np.tile(us.quantify(SAMPLES, "mi")[1], 4000)[:-1])
    np.testing.assert_array_equal(many, before)


def test_a_large_map_is_scored_in_stripes_with_the_same_result():
    maps = softmax(np.random.default_rng(0).normal(size=(1, 8, 101, 150, 3)), axis=-1)
    as_rows = np.moveaxis(maps[0], 0, 2).reshape(-1, 8, 3)
    for name in ("mi", "pcs", "std"):
        pairs = us.quantify(maps, name, sampled=True), us.quantify(as_rows, name, sampled=True)
        for found, expected in zip(*pairs, strict=True):
            assert found.shape[:3] == (1, 101, 150)
            np.testing.assert_allclose(found.ravel(), expected.ravel(), atol=1e-12)


def test_array_work_does_not_import_keras(run_python):
    printed = run_python("""
        import sys, uncertainty_suite as us
        us.quantify([[0.5, 0.5]], "pcs"), us.metrics, us.calibration, us.data.Source, us.contexts
        print({"keras", "tensorflow"} & set(sys.modules))
    """)
    assert printed == "set()\n"


def test_a_head_counts_unless_an_argument_overrules_it():
    logits, head = [[2.0, -1.0]], us.quantifiers.Head
    assert us.quantify(logits, "pcs", head=head.LOGITS) == us.quantify(
        logits, "pcs", from_logits=True
    )
    assert us.quantify(logits, "pcs", head=head.SIGMOID_LOGITS).scores.shape == (1, 2)
    with pytest.raises(ValueError, match="For regression"):
        us.quantify([[0.5, 0.5]], "pcs", head=head.VALUES)
