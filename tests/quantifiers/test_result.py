"""`Quantified` is a pair that also shows as a table."""

import pickle

import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.quantifiers import Quantified, Quantifier

PROBS = np.array([[0.9, 0.1], [0.4, 0.6], [np.nan, 0.5]])
RANDOM = np.random.default_rng(0)


def test_it_is_a_pair_in_every_form_of_call():
    one = us.quantify(PROBS[:1], "max_softmax")
    assert one == ([0], [0.9]) == pickle.loads(pickle.dumps(one))
    assert one[0] is one.predictions and one[-1] is one.scores and len(one) == 2
    listed = us.quantify(PROBS, ["pcs", "max_softmax"])
    by_alias = us.quantify(PROBS, "pcs", return_alias_dict=True)
    by_output = us.quantify({"a": PROBS}, {"a": "pcs"})
    assert {type(each) for each in [*listed, *by_alias.values(), by_output["a"]]} == {Quantified}


def test_the_table_has_a_row_for_each_input():
    table = us.quantify(PROBS, "max_softmax").to_frame()
    assert list(table) == ["prediction", "score"]
    np.testing.assert_array_equal(table, [[0, 0.9], [1, 0.6], [-1, np.nan]])
    assert us.quantify(PROBS[:0], "pcs").to_frame().shape == (0, 2)


@pytest.mark.parametrize(
    ("shape", "quantifier", "columns"),
    [
        ((1,), "std", "prediction score"),
        ((2,), "std", "prediction_0 prediction_1 score_0 score_1"),
        ((), "interval", "lower upper score"),
        ((2,), "interval", "lower_0 lower_1 upper_0 upper_1 score_0 score_1"),
        ((3, 3), "interval", "mean_score max_score"),
        ((33,), "std", "mean_score max_score"),
    ],
)
def test_the_columns_follow_the_shape(shape, quantifier, columns):
    samples = RANDOM.normal(size=(4, 20, *shape))
    samples[0] = np.nan
    result = us.quantify(samples, quantifier, as_confidence=True)
    assert list(result.to_frame()) == columns.split()
    assert len(result.to_frame()) == 4
    assert (".scores" in result._repr_html_()) == ("mean_score" in columns)


def test_a_map_is_summarised_without_its_padding():
    scores = np.array([[[1, 3], [np.nan, np.nan]], [[np.nan] * 2] * 2])
    table = Quantified(np.zeros((2, 2, 2), int), scores).to_frame()
    np.testing.assert_array_equal(table, [[2, 3], [np.nan, np.nan]])


def test_two_probabilities_are_not_taken_for_bounds():
    class Distribution(Quantifier):
        def calculate(self, probs):
            return probs, probs.max(axis=-1)

    table = us.quantify(PROBS, Distribution()).to_frame()
    assert list(table) == ["prediction_0", "prediction_1", "score"]


def test_several_outputs_lend_their_names_which_stay_text():
    result = us.quantify({"<b>": PROBS, "size": PROBS}, "pcs")
    assert list(result.to_frame()) == [
        *("<b>_prediction", "<b>_score"),
        *("size_prediction", "size_score"),
    ]
    assert "&lt;b&gt;_score" in result._repr_html_() and "<b>" not in result._repr_html_()
