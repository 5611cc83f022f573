"""Open the model that a command line names."""

from typing import Any

from uncertainty_suite.core.files import PathLike


class MissingCode(ValueError):
    """A saved model needs a class or function of its author's."""


def open_model(path: PathLike, compile: bool = True) -> Any:
    """`models.load_model`, with one line in place of Keras's dump of what it cannot build."""
    from uncertainty_suite.models import load_model

    try:
        return load_model(path, compile=compile)
    except TypeError as error:
        cause = str(error).rpartition("Exception encountered: ")[2].partition(". ")[0]
        raise MissingCode(
            f"{path} needs code that this command does not have ({cause[:200]}). "
            "Load it in Python, with us.models.load_model(path, custom_objects)."
        ) from error


def open_to_predict(path: PathLike) -> Any:
    """`open_model`, which can do without the code of a custom loss or metric."""
    try:
        return open_model(path)
    except MissingCode:
        return open_model(path, compile=False)
