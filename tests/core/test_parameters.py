from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from uncertainty_suite.calibration import Abstainer, ConformalClassifier
from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.drift import GaussianKernel, PerformanceEstimator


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


def test_a_part_keeps_its_fit_if_it_is_given_the_parameters_that_it_has():
    outer = Mean(model := Mean(reducer=PCA(2)).fit([1, 2]))
    assert outer.set_params(**outer.get_params()).model is model
    assert not outer.set_params(model__power=2.0).model.is_fitted


def test_the_fields_of_a_kernel_are_parameters():
    outer = Mean(reducer=GaussianKernel(1.0)).set_params(reducer__lengthscale=2.0)
    assert (outer.reducer, outer.get_params()["reducer__lengthscale"]) == (GaussianKernel(2.0), 2)
    with pytest.raises(ValueError, match="Did you mean 'lengthscale'"):
        outer.set_params(reducer__lenghtscale=3.0)


@pytest.mark.parametrize(
    ("unfitted", "name", "use"),
    [
        (ConformalClassifier(0.3), "alpha", "predict"),
        (Abstainer("pcs", coverage=0.3), "coverage", "accept"),
        (PerformanceEstimator(threshold=0.3), "threshold", "estimate"),
    ],
)
def test_a_setting_that_is_assigned_after_the_fit_is_refused(unfitted, name, use, tmp_path):
    probs = np.random.default_rng(0).dirichlet([1, 1], 100)
    unfitted.fit(probs, probs.argmax(axis=1)).save(tmp_path / "fitted.h5")
    for fitted in (unfitted, type(unfitted).load(tmp_path / "fitted.h5")):
        setattr(fitted, name, 0.4)
        with pytest.raises(ValueError, match=rf"fitted with {name}=0\.3"):
            getattr(fitted, use)(probs)
        getattr(fitted.fit(probs, probs.argmax(axis=1)), use)(probs)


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
