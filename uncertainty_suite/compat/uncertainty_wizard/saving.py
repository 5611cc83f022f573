"""Keeps this package's classes out of saved files, so that any loader of ours opens them."""

from typing import TypeVar

import keras

Class = TypeVar("Class", bound=type)


def saved_as_its_base(subclass: Class) -> Class:
    """Have Keras write the name of the last base class for `subclass`, and load that base."""
    base = subclass.__bases__[-1]
    package, _, name = keras.saving.get_registered_name(base).partition(">")
    register = keras.saving.register_keras_serializable(package, name)
    register(subclass)
    register(base)  # both now have the name, which leads to the class that was registered last
    return subclass
