"""Say what was skipped or assumed in reading a file."""

import warnings


class FileNote(UserWarning):
    """Part of a file was left out, or its meaning was assumed. Commands print it as one line."""


def note(text: str) -> None:
    """Issue a `FileNote` with this text."""
    warnings.warn(text, FileNote, stacklevel=3)
