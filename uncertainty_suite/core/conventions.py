"""The choices that decide a model's scores, which are stored with whatever was fitted on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """How scores are computed. Older releases computed some of them differently.

    A threshold only fits the scores that it was set on. So each file records the conventions of
    its fit, and a loaded object goes on using those until it is fitted again.

    Attributes:
        follows_predict: Whether a model's own `predict` and `predict_step` are applied, where
            otherwise it is only called.
        finds_noise: Whether the sampled noise is that of training, where otherwise it is that of
            every dropout and noise layer.
        skips_padding: Whether padding is left out of scores, and of pooling also where only an
            input such as `padding_mask` marks it.
        asks_for_logits: Whether linear outputs that nothing declares stay undecided, where
            otherwise a monitor takes two or more of them for logits.
        shared_masks: Whether all rows get the same masks, so that a row's score is its own.
        counts_rare_categories: Whether drift tests tell rare categories apart, where otherwise they
            count as one.
    """

    follows_predict: bool = True
    finds_noise: bool = True
    skips_padding: bool = True
    asks_for_logits: bool = True
    shared_masks: bool = True
    counts_rare_categories: bool = True


CURRENT = Conventions()
VERSION_1 = Conventions(False, False, False, False, False, False)
"""Those of the files of format version 1."""
