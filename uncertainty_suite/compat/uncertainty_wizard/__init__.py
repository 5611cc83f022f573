"""uncertainty-wizard 0.4.0's names, for scripts that were written for it.

    from uncertainty_suite.compat import uncertainty_wizard as uwiz

Each class here only translates names and arguments, and leaves the work to this library's own.
"""

from uncertainty_suite.compat.uncertainty_wizard import internal_utils, models, quantifiers
from uncertainty_suite.compat.uncertainty_wizard.quantifiers import ProblemType

__all__ = ["ProblemType", "internal_utils", "models", "quantifiers"]
