"""What an editor shows of each public name: a real signature, real types and a full docstring."""

import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

import keras
import pytest

REFERENCE = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
KERAS_BASES = (keras.Layer, keras.Model, keras.Loss, keras.callbacks.Callback)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("uncertainty_suite")


def defined_in(module):
    own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
    return [name for name in own if not name.startswith("_")]


def listed_in_the_reference():
    for path in re.findall(r"^::: uncertainty_suite\.(\S+)", REFERENCE, re.MULTILINE):
        found = pkgutil.resolve_name(f"uncertainty_suite.{path}")
        if inspect.ismodule(found):
            names = getattr(found, "__all__", None) or defined_in(found)
            yield from ((f"{path}.{each}", getattr(found, each)) for each in names)
        else:
            yield path, found


def public_callables():
    """Each function, class and method once, with the docstrings that may describe its arguments."""
    found = {}
    for path, thing in listed_in_the_reference():
        if not callable(thing) or not is_ours(thing):
            continue
        if not inspect.isclass(thing):
            found.setdefault(thing, (path, thing, inspect.getdoc(thing) or ""))
            continue
        ours = [base for base in thing.__mro__ if is_ours(base)]
        if not issubclass(thing, BaseException) and not hasattr(thing, "__members__"):
            found.setdefault(thing, (path, thing, "\n".join(base.__doc__ or "" for base in ours)))
        for base in ours:
            for name, member in vars(base).items():
                function = getattr(member, "__func__", member)
                is_keras_hook = any(issubclass(thing, k) and hasattr(k, name) for k in KERAS_BASES)
                if inspect.isfunction(function) and not name.startswith("_") and not is_keras_hook:
                    method = getattr(thing, name)
                    home = base.__module__.split(".")[1]
                    entry = f"{home}.{base.__name__}.{name}", method, inspect.getdoc(method) or ""
                    found.setdefault(getattr(method, "__func__", method), entry)
    return [pytest.param(thing, text, id=path) for path, thing, text in found.values()]


@pytest.mark.parametrize(("thing", "text"), public_callables())
def test_an_editor_shows_all_about_it(thing, text):
    signature = inspect.signature(thing)
    arguments = [a for name, a in signature.parameters.items() if name not in ("self", "cls")]
    faults = [] if text.strip() else ["no docstring"]
    if any(a.name == "args" and a.kind is a.VAR_POSITIONAL for a in arguments):
        faults.append("*args hides the signature")
    if unnamed := [a.name for a in arguments if not describes(text, a.name)]:
        faults.append(f"no entry for {unnamed}")
    if not inspect.isclass(thing):
        result = signature.return_annotation
        if result in (Any, "Any", signature.empty):
            faults.append("the result has no real type")
        if arguments and result not in (None, "None") and not re.search("Returns:|Yields:", text):
            faults.append("no Returns")
        if re.search(r"^\s+raise \w", inspect.getsource(thing), re.MULTILINE):
            faults += [] if "Raises:" in text else ["no Raises"]
    assert not faults


def describes(text, name):
    """Whether an entry such as `x, y: ...` names it. Names with one meaning share an entry."""
    return re.search(rf"^\s+(?:\**\w+,\s+)*\**{name}(?:,\s+\**\w+)*:", text, re.MULTILINE)
