"""A `save` that cannot destroy the file that it replaces."""

from typing import Any

from uncertainty_suite.core.files import atomic_write


class SavesAtomically:
    """For Keras models, whose own `save` leaves an empty file if it fails half way."""

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """As in Keras. A local file is replaced only once the new one is whole."""
        save = super().save  # type: ignore[misc]
        name = str(filepath)
        if (
            overwrite
            and zipped is not False
            and name.endswith((".keras", ".h5"))
            and "://" not in name
        ):
            with atomic_write(name) as partial:
                save(partial, **kwargs)
        else:
            save(filepath, overwrite=overwrite, zipped=zipped, **kwargs)
