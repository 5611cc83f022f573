"""Quantifiers of class probabilities. Ties go to the lowest class."""

from uncertainty_suite.quantifiers.arrays import (
    Array,
    argmax,
    cast_like,
    entropy,
    is_top,
    namespace,
)
from uncertainty_suite.quantifiers.base import Quantifier, register


@register
class MaxSoftmax(Quantifier):
    """Confidence: the largest probability (Hendrycks and Gimpel, 2017).

    It reads one output for each input, and predicts the likeliest class. Its name is "max_softmax".
    """

    names = ("max_softmax", "softmax", "sm")
    is_confidence = True

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp = namespace(probs)
        return argmax(probs), xp.max(probs, axis=-1)


@register
class PredictionConfidenceScore(Quantifier):
    """Confidence: the largest probability less the second largest (Zhang et al., 2020).

    It reads one output for each input, and predicts the likeliest class. Its name is "pcs".
    """

    names = ("pcs", "prediction_confidence_score")
    is_confidence = True

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp = namespace(probs)
        runner_up = xp.max(xp.where(is_top(probs), 0.0, probs), axis=-1)
        return argmax(probs), xp.max(probs, axis=-1) - runner_up


@register
class SoftmaxEntropy(Quantifier):
    """Uncertainty: the entropy `−Σ p log₂ p` of the probabilities, in bits.

    It reads one output for each input, and predicts the likeliest class. Its name is
    "softmax_entropy".
    """

    names = ("softmax_entropy", "se")

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        return argmax(probs), entropy(probs)


@register
class DeepGini(Quantifier):
    """Uncertainty `1 − Σp²`: the chance that two classes drawn from `p` differ (Feng et al., 2020).

    It reads one output for each input, and predicts the likeliest class. Its name is "deep_gini".
    """

    names = ("deep_gini",)

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp = namespace(probs)
        return argmax(probs), 1 - xp.sum(probs * probs, axis=-1)


@register
class VariationRatio(Quantifier):
    """Uncertainty: the share of samples that disagree with the vote (Gal, 2016).

    It predicts the vote, which is the class that most samples rank first. Its name is "var_ratio".
    """

    names = ("var_ratio", "variation_ratio", "vr")
    takes_samples = True

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp = namespace(probs)
        shares = _vote_shares(probs)
        return argmax(shares), 1 - xp.max(shares, axis=-1)


@register
class PredictiveEntropy(Quantifier):
    """Uncertainty: the entropy of the samples' mean probabilities, in bits (Gal, 2016).

    It is high for an ambiguous input, and also where the samples disagree. It predicts the class
    that most samples rank first. Its name is "pred_entropy".
    """

    names = ("pred_entropy", "predictive_entropy", "pe", "entropy")
    takes_samples = True
    min_samples = 1

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp = namespace(probs)
        return argmax(_vote_shares(probs)), entropy(xp.mean(probs, axis=1))


@register
class MutualInformation(Quantifier):
    """Uncertainty: the entropy of the samples' mean less the mean of their entropies (Gal, 2016).

    It is in bits, and is high only where the samples disagree, so it shows the model's own doubt.
    It predicts the class that most samples rank first. Its name is "mutual_information".
    """

    names = ("mutual_information", "mutu_info", "mi")
    takes_samples = True

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp = namespace(probs)
        vote, total = PredictiveEntropy().calculate(probs)
        return vote, xp.maximum(total - xp.mean(entropy(probs), axis=1), 0.0)


@register
class MeanSoftmax(Quantifier):
    """Confidence: the largest of the samples' mean probabilities (Lakshminarayanan et al., 2017).

    It predicts the class of that probability. Its name is "mean_softmax".
    """

    names = ("mean_softmax", "ensembling", "ms")
    takes_samples = True
    min_samples = 1
    is_confidence = True

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        return MaxSoftmax().calculate(namespace(probs).mean(probs, axis=1))


def _vote_shares(probs: Array) -> Array:
    return namespace(probs).mean(cast_like(is_top(probs), probs), axis=1)
