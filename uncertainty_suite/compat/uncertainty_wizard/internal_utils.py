"""The category of warnings that scripts for uncertainty-wizard filter."""


class UncertaintyWizardWarning(UserWarning):
    """A setting that uncertainty-wizard heeds has no effect here."""
