"""Regularizers and constraints that see one member at a time."""

from typing import Any

from keras import constraints, ops, regularizers

_ELEMENTWISE = (regularizers.L1, regularizers.L2, regularizers.L1L2, constraints.NonNeg)


def ties_values(rule: Any) -> bool:
    """Whether a regularizer or constraint may make one value depend on another, as a norm does."""
    return rule is not None and type(rule) not in _ELEMENTWISE


class MemberRegularizer(regularizers.Regularizer):
    """The sum of a penalty on each member's block of a weight's last axis."""

    def __init__(self, rule: Any, members: int) -> None:
        self.rule, self.members = rule, members

    def __call__(self, weight: Any) -> Any:
        return sum(map(self.rule, ops.split(weight, self.members, -1)))


class MemberConstraint(constraints.Constraint):
    """A constraint on each member's block of a weight's last axis."""

    def __init__(self, rule: Any, members: int) -> None:
        self.rule, self.members = rule, members

    def __call__(self, weight: Any) -> Any:
        return ops.concatenate(list(map(self.rule, ops.split(weight, self.members, -1))), -1)
