"""Objects of which each model has one, shared by all who ask."""

from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary


class PerModel:
    """Keeps what was compiled for a model, without touching the model or keeping it alive.

    It refers to itself. So one that nobody holds lasts until the garbage is next collected, as a
    Keras model does, and one-off calls in a loop do not each compile again.
    """

    _shared: ClassVar[WeakValueDictionary[tuple[type, int], Any]] = WeakValueDictionary()

    def __init__(self, model: Any) -> None:
        self.model = model
        self._itself = self

    @classmethod
    def of(cls, model: Any) -> Self:
        """The one that belongs to this model."""
        key = cls, id(model)
        return cls._shared.get(key) or cls._shared.setdefault(key, cls(model))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).of, (self.model,)
