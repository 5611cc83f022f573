"""What `help` and `inspect.signature` show of a class whose parameters are declared."""

import inspect
import re
from collections.abc import Mapping
from inspect import Parameter as Argument

from uncertainty_suite.monitors.parameters import Parameter

_ARGS_SECTION = re.compile(r"^Args:\n((?: {4}.*\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}(\w+)[\w, ]*:.*\n(?: {5}.*\n)*", re.MULTILINE)


def named_arguments(cls: type) -> dict[str, Argument]:
    """The arguments after the model that the constructors of `cls` name.

    A constructor with `**options` is taken to pass them on, so those of its base count too.
    """
    return _constructor(cls)[1]


def constructor_signature(cls: type, declared: Mapping[str, Parameter]) -> inspect.Signature:
    """The constructor's signature, with the declared parameters in place of `**parameters`."""
    model, named, is_open = _constructor(cls)
    types = {k: v for base in cls.__mro__[::-1] for k, v in inspect.get_annotations(base).items()}
    spelled_out = {
        name: Argument(
            name,
            Argument.KEYWORD_ONLY,
            default=parameter.default,
            annotation=types.get(name, Argument.empty),
        )
        for name, parameter in declared.items()
        if is_open and name not in named
    }
    arguments = [model, *spelled_out.values(), *named.values()]
    return inspect.Signature(sorted(arguments, key=lambda argument: argument.kind))


def _constructor(cls: type) -> tuple[Argument, dict[str, Argument], bool]:
    """The model's argument, the other named ones, and whether further keywords are accepted."""
    model, is_open, is_outermost = Argument("model", Argument.POSITIONAL_OR_KEYWORD), True, True
    named: dict[str, Argument] = {}
    for base in cls.__mro__[:-1]:
        if not is_open or "__init__" not in vars(base):
            continue
        _, *arguments = inspect.signature(vars(base)["__init__"]).parameters.values()
        is_open = any(each.kind is Argument.VAR_KEYWORD for each in arguments)
        if arguments and arguments[0].kind <= Argument.POSITIONAL_OR_KEYWORD:
            first = arguments.pop(0)
            model = first if is_outermost else model
        for each in arguments:
            if each.kind not in (Argument.VAR_POSITIONAL, Argument.VAR_KEYWORD):
                kind = each.kind if is_outermost else Argument.KEYWORD_ONLY
                named.setdefault(each.name, each.replace(kind=kind))
        is_outermost = False
    named.pop(model.name, None)
    return model, named, is_open


def with_inherited_args(cls: type) -> str | None:
    """The docstring of `cls`, whose `Args:` then also describe the arguments of its bases."""
    if not cls.__doc__:
        return cls.__doc__
    entries: dict[str, str] = {}
    for base in cls.__mro__:
        if "__signature__" in vars(base):
            section = _ARGS_SECTION.search(inspect.cleandoc(base.__doc__ or "") + "\n")
            for entry in _ENTRY.finditer(section[1] if section else ""):
                entries.setdefault(entry[1], entry[0])
    own, merged = inspect.cleandoc(cls.__doc__) + "\n", "Args:\n" + "".join(entries.values())
    text, had_section = _ARGS_SECTION.subn(lambda _: merged, own, count=1)
    return text if had_section or not entries else f"{own}\n{merged}"
