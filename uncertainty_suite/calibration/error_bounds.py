"""The highest threshold on a score under which the error can be shown to be low.

Candidate thresholds are tested from the strictest to the loosest (Learn then Test; Angelopoulos et
al., 2021, arXiv:2110.01052). The risk of a false pass is divided among them. A candidate that
passes hands its part on to the next, which still bounds the chance of any false pass by the whole
risk (the fallback procedure; Wiens, 2003).

The first candidate gets a third of the risk. So does the last, which accepts everything: if errors
barely follow the score, it has the most evidence but inherits nothing. The others share the rest.
"""

import math

import numpy as np

_CANDIDATES, _CANDIDATES_FOR_MAPS = 1000, 100
# The test by betting averages the wealth of five gamblers, who stake these shares of it.
_STAKES = 0.99 / 2.0 ** np.arange(5)
_STAKE_WEIGHTS = np.array([8, 4, 2, 1, 1]) / 16


def least_inputs_for_error(max_error: float, risk: float) -> int:
    """The fewest inputs that can pass the test, which they do if none of them is wrong."""
    return math.ceil(math.log(risk) / math.log1p(-max_error)) + 1


def threshold_for_error(
    scores: np.ndarray,
    wrong: np.ndarray,
    max_error: float,
    risk: float,
    inputs: np.ndarray | None = None,
) -> float:
    """The highest threshold that passes an exact test of "the error exceeds `max_error`".

    Args:
        scores, wrong: For each decision, its score and whether it is wrong.
        max_error: The error to stay under.
        risk: The chance that is allowed for the error to exceed it after all.
        inputs: The input of each decision, if one has several. The error is then the mean, over
            the inputs with an accepted decision, of the share of those that are wrong.
    """
    from scipy.special import bdtr

    total, ordered = len(scores), np.sort(scores)
    # `first` is how many decisions the strictest candidate accepts.
    least, first = (least_inputs_for_error(max_error, each) for each in (risk, risk / 3))
    promise = f"an error of at most {max_error:g} with confidence {1 - risk:g}"
    count, candidates = total, _CANDIDATES
    if inputs is not None:  # start where so many inputs take part that a few errors can pass
        surest = np.full(inputs.max() + 1, np.inf)
        np.minimum.at(surest, inputs, scores)
        count, candidates = len(np.unique(inputs)), _CANDIDATES_FOR_MAPS
        first = 1 + int(ordered.searchsorted(np.sort(surest)[min(3 * first, count) - 1]))
    if count < least:
        raise ValueError(
            f"Showing {promise} takes at least {least} validation inputs, got {count}. "
            "Add data, raise max_error, or lower confidence."
        )
    ranks = np.unique(np.linspace(min(first, total), total, candidates).round().astype(int))
    risk_so_far = (
        risk / 3 * np.interp(np.log(ranks), np.log([first, max(total, first + 1)]), [1, 2])
    )
    risk_so_far[-1] = risk
    thresholds = ordered[ranks - 1]
    accepted = ordered.searchsorted(thresholds, side="right")
    errors = np.sort(scores[wrong]).searchsorted(thresholds, side="right")
    if inputs is None:
        trials = accepted - 1  # the input that sets a threshold is no evidence for it
        p_values = bdtr(np.minimum(errors, trials), trials, max_error)
    else:
        p_values = _p_values_by_input(thresholds.searchsorted(scores), wrong, inputs, max_error)
        p_values = p_values[thresholds.searchsorted(thresholds)]  # ties repeat a threshold

    best, level = None, 0.0
    own_risks = np.diff(risk_so_far, prepend=0)
    for threshold, p_value, own_risk in zip(thresholds, p_values, own_risks, strict=True):
        level += own_risk
        if p_value <= level:
            best = threshold
        else:
            level = 0.0
    if best is None:
        nearest = np.lexsort((errors / accepted, p_values))[0]
        what = "inputs" if inputs is None else f"decisions in {count} inputs"
        raise ValueError(
            f"No threshold can promise {promise}. The closest accepts {accepted[nearest]} of "
            f"{total} {what}, of which {errors[nearest]} are wrong. Raise max_error, add data, or "
            "try another quantifier; and check that higher scores mean less sure."
        )
    return best


def _p_values_by_input(
    steps: np.ndarray, wrong: np.ndarray, inputs: np.ndarray, max_error: float
) -> np.ndarray:
    """A test by betting for each candidate, with each input's error as one observation.

    If the mean error is at least `max_error`, a stake on each input's being lower multiplies the
    wealth by at most 1 on average. So 1 / wealth is a p-value, however an input's decisions depend
    on each other (Waudby-Smith and Ramdas, 2024).

    Args:
        steps: For each decision, the first candidate that accepts it.
    """
    from scipy.special import logsumexp

    counts, p_values = np.zeros((2, inputs.max() + 1)), []
    for added in np.split(steps.argsort(), np.bincount(steps).cumsum()[:-1]):
        counts += [np.bincount(inputs[added], w, counts.shape[1]) for w in (None, wrong[added])]
        accepted, errors = counts[:, counts[0] > 0]
        gains = np.outer(_STAKES / (1 - max_error), max_error - errors / accepted)
        log_wealth = logsumexp(np.log1p(gains).sum(axis=1), b=_STAKE_WEIGHTS)
        p_values.append(math.exp(-max(log_wealth, 0)))
    return np.array(p_values)
