"""Other libraries' names for things of ours."""

from typing import NamedTuple

MONITOR_ALIASES = {
    "ash": "ash_p",
    "gaussian": "gauss",
    "hopfield": "she",
    "mds_new": "mds",
    "rmd_new": "rmd",
    "scaling": "temperature",
}
"""Monitizer's names for monitors."""

PARAMETER_ALIASES = {"confidence_threshold": "threshold"}
"""Monitizer's names for the parameters of monitors."""

FOREIGN_CLASSES = {
    "mnist": (
        "NewWorld/CIFAR10",
        "NewWorld/DTD",
        "UnseenEnvironment/SVHN",
        "UnseenObject/FashionMNIST",
        "UnseenObject/KMNIST",
    ),
    "cifar10": ("NewWorld/GTSRB", "NewWorld/DTD", "UnseenObject/Cifar100"),
    "cifar100": ("NewWorld/GTSRB", "NewWorld/DTD"),
    "gtsrb": ("NewWorld/CIFAR10", "NewWorld/DTD", "NewWorld/SVHN"),
}
"""Monitizer's OOD classes for each named set. Those that the data folder has are used."""

SEARCHES: dict[str, tuple[str, dict[str, type]]] = {
    "random": ("RandomSearch", {"episodes": int}),
    "grid-search": ("GridSearch", {"grid_count": int}),
    "gradient-descent": ("GradientSearch", {"episodes": int, "learning_rate": float}),
}
"""Monitizer's optimizers: the class in `tuning` of each, and its settings."""


class NamedObjective(NamedTuple):
    """How one of Monitizer's objectives reads its specification."""

    classes: str  # "first", "listed" or "generated"
    bounded: bool


NAMED_OBJECTIVES = {
    "OptimalForOODClass": NamedObjective("first", False),
    "OptimalForOODClassSubjectToFNR": NamedObjective("first", True),
    "OptimalForAverageGeneratedOOD": NamedObjective("generated", False),
    "OptimalForOODClasses": NamedObjective("listed", False),
    "OptimalForOODClassesSubjectToFNR": NamedObjective("listed", True),
}


def parameter_name(name: str) -> str:
    """Our name for a monitor's parameter."""
    return PARAMETER_ALIASES.get(name, name)
