import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def customers(rng):
    """Draws tables of numbers in very different units, text, booleans and categories."""

    def draw(rows, plans=(0.6, 0.3, 0.1), age=40):
        return pd.DataFrame(
            {
                "plan": rng.choice(["free", "pro", "team"], rows, p=plans),
                "income": rng.lognormal(11, 0.5, rows),
                "age": rng.normal(age, 10, rows).round().astype(int),
                "active": rng.random(rows) < 0.7,
                "size": pd.Categorical(rng.integers(3, size=rows)),
            }
        )

    return draw
