"""The oldest Keras that we run on, checked against the one in memory."""

import re
import sys

OLDEST = (3, 14)


def check_imported_keras() -> None:
    """Raise if the Keras that has been imported is too old. This never imports it.

    pip checks only what is installed, and a notebook keeps the Keras from before an upgrade.
    """
    version = getattr(sys.modules.get("keras"), "__version__", None)
    if version is not None and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        needed = ".".join(map(str, OLDEST))
        raise ImportError(
            f"uncertainty_suite needs Keras {needed} or later, but Keras {version} is imported. "
            f'Run pip install --upgrade "keras>={needed}" if you have not, and then restart the '
            "runtime (the notebook's kernel, or Python), which keeps the old Keras until then."
        )
