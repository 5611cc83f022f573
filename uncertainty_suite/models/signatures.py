"""Decorators with which editors and `help` show the real arguments of our Keras models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def passes_on_to(keras_method: _Function) -> Callable[[Callable[..., Any]], _Function]:
    """For a method that hands its `*args, **kwargs` to Keras's: show the signature of Keras's.

    The method's own docstring, if it has one, is put before that of Keras.
    """

    def decorate(method: Callable[..., Any]) -> _Function:
        texts = (method.__doc__, inspect.getdoc(keras_method))
        functools.update_wrapper(method, keras_method, assigned=("__name__",))
        method.__doc__ = "\n\n".join(text for text in texts if text)
        return cast(_Function, method)

    return decorate


def saved_with_its_graph(constructor: _Function) -> _Function:
    """For the `__init__` of a Functional model that takes further arguments.

    Keras saves the graph of such a model only if `inspect.getfullargspec` finds its constructor to
    be `(*args, **kwargs)`. That function sees this wrapper, while `help` looks through it. The
    constructor of Keras's own Functional is wrapped in the same way.
    """

    @functools.wraps(constructor)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        constructor(*args, **kwargs)

    return cast(_Function, wrapper)
