from dataclasses import dataclass

import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.fitted import Fitted


@dataclass(repr=False, eq=False)
class Mean(Fitted):
    model: object = None
    reducer: object = None
    power: float = 1.0

    def __post_init__(self):
        if self.power <= 0:
            raise ValueError("power must be above 0")

    def fit(self, x):
        with self.fitting(x):
            self.mean_ = sum(x) / len(x)
        return self


def test_a_clone_shares_the_model_copies_its_parts_and_has_learned_nothing():
    model = object()
    fitted = Mean(model, PCA(2), 3.0).fit([1, 2])
    copy = clone(fitted)
    assert copy.model is model and copy.power == 3.0
    assert copy.reducer is not fitted.reducer and copy.get_params()["reducer__n_components"] == 2
    check_is_fitted(fitted)
    with pytest.raises(NotFittedError):
        check_is_fitted(copy)


def test_new_parameters_undo_the_fit_and_leave_the_users_part_alone():
    reducer = PCA(2)
    fitted = Mean(reducer=reducer).fit([1, 2])
    assert fitted.set_params().is_fitted
    assert fitted.set_params(power=2.0, reducer__n_components=5) is fitted
    assert (fitted.power, fitted.reducer.n_components, reducer.n_components) == (2.0, 5, 2)
    assert not fitted.is_fitted


@pytest.mark.parametrize(
    ("change", "message"),
    [({"power": -1}, "above 0"), ({"powr": 2}, "power"), ({"power__x": 1}, "Set power itself")],
)
def test_a_refused_change_changes_nothing(change, message):
    fitted = Mean().fit([1, 2])
    with pytest.raises(ValueError, match=message):
        fitted.set_params(reducer=PCA(1), **change)
    assert (fitted.reducer, fitted.power, fitted.mean_) == (None, 1.0, 1.5)


def test_the_repr_shows_what_differs_from_the_defaults():
    assert repr(Mean()) == "Mean()"
    assert repr(Mean(len, PCA(2))) == "Mean(model=len, reducer=PCA(n_components=2))"


def test_a_table_shows_both_ends_of_many_rows_and_keeps_text_as_text():
    table = pd.DataFrame({"<i>": ["<b>"] * 1000, "score": 1 / 3})
    page, text = as_html(table, ["<script>"]), as_text(table, ["a note"])
    assert not any(tag in page for tag in ("<i>", "<b>", "<script>"))
    assert "0.3333<" in page and "999" in text and text.endswith("a note")
    assert len(text.splitlines()) < 20
