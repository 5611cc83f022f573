"""What can be compared in texts that never repeat: their lengths and their characters."""

import string

import numpy as np

from uncertainty_suite.core.trees import row_slices

_CLASSES = {
    "digits": string.digits,
    "capitals": string.ascii_uppercase,
    "vowels": "aeiouAEIOU",
    "spaces": string.whitespace,
    "punctuation": string.punctuation,
    "non-ASCII": "\x80",
}
MEASURES = ("length", *_CLASSES)
_IS_MEMBER = np.array([[chr(code) in each for code in range(129)] for each in _CLASSES.values()])
_TEXTS_AT_ONCE = 4096


def text_measures(texts: np.ndarray) -> np.ndarray:
    """For each string, the `MEASURES`: its length, and the share of each class of characters.

    >>> text_measures(np.array(["Hi 5"], object)).tolist()
    [[4.0, 0.25, 0.25, 0.25, 0.25, 0.0, 0.0]]
    """
    measures = np.zeros((len(texts), len(MEASURES)))
    for rows in row_slices(len(texts), _TEXTS_AT_ONCE):
        lengths = np.fromiter(map(len, texts[rows]), int)
        joined = "".join(texts[rows]).encode("utf-32-le", "surrogatepass")
        codes = np.minimum(np.frombuffer(joined, "<u4"), 128)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        counts = np.bincount(129 * owners + codes, minlength=129 * len(lengths)).reshape(-1, 129)
        measures[rows, 0] = lengths
        measures[rows, 1:] = counts.astype(float) @ _IS_MEMBER.T / np.maximum(lengths, 1)[:, None]
    return measures
