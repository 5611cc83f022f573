"""Monitizer's two INI formats, and the Python files that they may name."""

import ast
import configparser
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uncertainty_suite.compat.names import NAMED_OBJECTIVES, SEARCHES
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.registry import lookup, plain_name, spelling

_OBJECTIVE = "Optimization.Objective"
_SPECIFICATION = f"{_OBJECTIVE}.Specification"
_OPTIMIZER = "Optimization.Optimizer"
_OPTIMIZATION_KEYS = {
    "Optimization": ["output_plots"],
    _OBJECTIVE: ["type", "function", "file"],
    _SPECIFICATION: ["ood_classes", "tnr_minimum"],
    _OPTIMIZER: ["type"],
    **{f"{_OPTIMIZER}.{name.capitalize()}": [*keys] for name, (_, keys) in SEARCHES.items()},
    "Multi-Objective": ["num_splits"],
}
_MONITOR_KEYS = {
    "Monitor": ["location", "name"],
    "Monitor.Parameter": [],
    "Monitor.Parameter.Optimization": ["parameters", "parameter_bounds"],
    "Monitor.Parameter.Default": ["parameter_values"],
}
_QUOTES = str.maketrans("“”„‘’", '"""\'\'')


def load_class(file: PathLike, *names: str) -> Any:
    """Run a user's Python file, and return the first of `names` that it defines."""
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"Expected a Python file at {file}, but there is no such file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    own = {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == spec.name
    }
    found = [own[name] for name in names if name in own] or [
        getattr(module, name) for name in names if hasattr(module, name)
    ]
    if not found:
        raise ValueError(f"Expected {file} to define {names[0]}, but it defines {list(own)}.")
    return found[0]


def parse_literal(text: str, kind: type, what: str) -> Any:
    """Read a JSON object or list, in which single quotes are allowed too."""
    text = text.translate(_QUOTES).strip()
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
        if isinstance(value, kind):
            return value
    example = '{"temperature": 2}' if kind is dict else '["temperature"]'
    raise ValueError(f"Expected {what} as JSON, such as {example}, got {text!r}.")


class _Ini:
    """An INI file whose sections and keys are found whatever their case, spaces and dashes."""

    def __init__(self, path: PathLike, layout: dict[str, list[str]]) -> None:
        self.path, self._layout = Path(path), layout
        options: dict[str, Any] = {"interpolation": None, "default_section": ""}
        typed = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), **options)
        self.parser = configparser.ConfigParser(**options)
        try:
            typed.read_string(self.path.read_text(encoding="utf-8-sig"), str(path))
            for title in typed.sections():
                section = _spelt(title, layout)
                self.parser.add_section(section)
                for key, value in typed.items(title):
                    self.parser[section][_spelt(key, layout.get(section, ()))] = value
        except (configparser.Error, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is not an INI file in UTF-8: {error}") from error

    def refuse_unknown(self, open_section: str = "") -> None:
        """A misspelt name would otherwise leave a default in force, unseen."""
        for section in self.parser.sections():
            keys = lookup(section, self._layout, f"section in {self.path}:")
            for key in self.parser[section] if section != open_section else ():
                spelling(key, keys, f"key in [{section}] of {self.path}:")

    def text(self, section: str, key: str, required: bool = False) -> str:
        value = self.parser.get(section, key, fallback="").translate(_QUOTES).strip()
        if required and not value:
            raise ValueError(f"Expected `{key} = ...` under [{section}] in {self.path}.")
        return value.strip("\"'")

    def number(self, section: str, key: str, convert: Callable[[str], Any]) -> Any:
        text = self.text(section, key)
        try:
            return convert(text) if text else None
        except ValueError:
            wanted = "a whole number, such as 10" if convert is int else "a number, such as 0.5"
            raise ValueError(f"Expected {key} in {self.path} to be {wanted}, got {text}.") from None

    def literal(self, section: str, key: str, kind: type) -> Any:
        text = self.text(section, key)
        return parse_literal(text, kind, f"{key} in {self.path}") if text else None

    def file(self, name: str) -> Path:
        """A path from the working folder, as in Monitizer, or else from this file's folder."""
        return Path(name) if Path(name).exists() else self.path.parent / name


def _spelt(name: str, known: Any) -> str:
    return {plain_name(each): each for each in known}.get(plain_name(name), name)


class OptimizationConfig:
    """An optimisation INI. A user's objective is built as `UserObjective(config)`, if it takes one.

    Attributes:
        additional_objective_info: The section `[Optimization.Objective.Specification]`.
        search, search_settings: The name of a search's class in `tuning`, and its arguments.
    """

    def __init__(self, path: PathLike) -> None:
        ini = _Ini(path, _OPTIMIZATION_KEYS)
        self._config = ini.parser  # objectives written for Monitizer read it by this name
        file = ini.text(_OBJECTIVE, "file")
        self.file = ini.file(file) if file else None
        if not file:
            ini.refuse_unknown(open_section=_SPECIFICATION)
        self.function = ini.text(_OBJECTIVE, "function", required=not file)
        kinds = {"single-objective": False, "multi-objective": True}
        kind = _spelt(ini.text(_OBJECTIVE, "type", required=True), kinds)
        self.multi_objective = lookup(kind, kinds, "type of objective")
        num_splits = ini.number("Multi-Objective", "num_splits", int)
        self.num_splits = 4 if num_splits is None else num_splits
        self.output_plots = ini.parser.has_option("Optimization", "output_plots") and (
            ini.parser.BOOLEAN_STATES.get(ini.text("Optimization", "output_plots").lower(), True)
        )

        if not ini.parser.has_section(_SPECIFICATION):
            ini.parser.add_section(_SPECIFICATION)
        self.additional_objective_info = ini.parser[_SPECIFICATION]
        listed = ini.text(_SPECIFICATION, "ood_classes").replace("\n", ",").split(",")
        self.ood_classes = [name for text in listed if (name := text.strip("\"' \t"))]
        self.tnr_minimum = ini.number(_SPECIFICATION, "tnr_minimum", lambda t: float(t.rstrip("%")))

        name = _spelt(ini.text(_OPTIMIZER, "type", required=True), SEARCHES)
        self.search, keys = lookup(name, SEARCHES, "type of optimizer")
        section = f"{_OPTIMIZER}.{name.capitalize()}"
        given = {key: ini.number(section, key, convert) for key, convert in keys.items()}
        self.search_settings = {key: value for key, value in given.items() if value is not None}

    def user_objective(self) -> Any:
        """The objective in the user's Python file, or None if there is no such file."""
        found = self.file and load_class(self.file, "UserObjective", self.function)
        if not isinstance(found, type):
            return found
        return found(self) if inspect.signature(found).parameters else found()

    def classes_of(self, data: Any) -> list[str]:
        """The OOD classes that the named `function` gets, for this data set."""
        classes = lookup(self.function, NAMED_OBJECTIVES, "objective function").classes
        if self.multi_objective and classes == "first":
            raise ValueError(
                f"{self.function} is a single objective. Set type = single-objective, or use "
                "OptimalForOODClasses or OptimalForOODClassesSubjectToFNR."
            )
        return data.get_generated_ood_names() if classes == "generated" else self.ood_classes


@dataclass(frozen=True)
class MonitorConfig:
    """A monitor INI.

    Attributes:
        template: A built-in monitor's name, or a user's class.
        searched: The parameters to optimise, each with its bounds as written, or None; None
            if not stated.
        values: The values of the others.
    """

    template: Any
    searched: dict[str, Any] | None
    values: dict[str, Any]

    @classmethod
    def read(cls, path: PathLike) -> "MonitorConfig":
        ini = _Ini(path, _MONITOR_KEYS)
        ini.refuse_unknown()
        location = ini.text("Monitor", "location")
        if plain_name(location) in ("", "monitizer", "uncertaintysuite"):
            template = ini.text("Monitor", "name", required=True)
        else:
            template = load_class(ini.file(location), ini.text("Monitor", "name"), "Monitor")
        names = ini.literal("Monitor.Parameter.Optimization", "parameters", list)
        ranges = ini.literal("Monitor.Parameter.Optimization", "parameter_bounds", dict) or {}
        searched = dict.fromkeys(names or ()) | ranges
        values = ini.literal("Monitor.Parameter.Default", "parameter_values", dict) or {}
        return cls(template, searched if names is not None or ranges else None, values)
