import numpy as np

from uncertainty_suite.monitors.surprise import fit_tail, surprise


def test_rounding_does_not_move_the_surprise_at_a_score_that_many_rows_share():
    scores = np.concatenate([np.full(300, 1.0), np.random.default_rng(0).normal(1, 1, 700)])
    below, at, above = surprise(np.array([1 - 1e-6, 1, 1 + 1e-6]), fit_tail(scores))
    assert above - below < 1e-3
    assert abs(at + np.log((scores >= 1).mean())) < 0.1
