"""`uncertainty-suite benchmark`: compare monitors on a model, and write the results."""

import logging
import os
import re
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from uncertainty_suite import benchmark, metrics, monitors, plots, tuning
from uncertainty_suite.benchmark.exports import prefix_for, write_csv
from uncertainty_suite.benchmark.monitor_set import MonitorSet
from uncertainty_suite.cli.arguments.shared import name_and_file
from uncertainty_suite.cli.opening import open_model
from uncertainty_suite.compat.configs import (
    MonitorConfig,
    OptimizationConfig,
    load_class,
    parse_literal,
)
from uncertainty_suite.compat.names import FOREIGN_CLASSES
from uncertainty_suite.core.files import check_writable
from uncertainty_suite.core.registry import Registry, lookup, plain_name
from uncertainty_suite.data.datasets import Dataset
from uncertainty_suite.data.files import DOWNLOADS, store
from uncertainty_suite.data.loading import load_dataset
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.tuning import named_objective
from uncertainty_suite.tuning.inputs import AssumedScaling, image_shape

_DATA_FLAGS = ("ood", "held_out", "pixel_range", "image_shape", "tabular", "max_rows")
_ENDINGS = r"(-id|-ood|-auroc|-collective)?\.(csv|tex)|(-.+-plot|-tuning)?\.png|\.html|-monitor\.h5"
_SEARCHES = Registry[Any](
    "search",
    {k.__name__: k for k in (tuning.RandomSearch, tuning.GridSearch, tuning.GradientSearch)},
)


def run(args: Namespace) -> int:
    """Run the command."""
    only_downloads = args.setup and not args.neural_network
    if not only_downloads and not (args.neural_network and args.dataset):
        raise ValueError("Expected a model and its data: -nn MODEL.keras -d DATA.")
    with _logging(args.log):
        if args.setup:
            _download(args.setup, args.data_folder)
        if args.neural_network:
            _benchmark(args)
    return 0


@contextmanager
def _logging(file: str | None) -> Iterator[None]:
    if file is None:
        yield
        return
    log = logging.getLogger("uncertainty_suite")
    handler = logging.FileHandler(file or f"log_{int(time.time())}.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    except Exception:
        log.debug("Failed", exc_info=True)
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
        handler.close()


def _download(names: list[str], data_folder: str) -> None:
    """Download these sets, and those of their OOD classes that Keras has."""
    table = {name: [name] for name in DOWNLOADS} | {"all": list(DOWNLOADS)}
    wanted = [each for name in names for each in lookup(plain_name(name), table, "download")]
    foreign = [plain_name(c.split("/")[1]) for n in wanted for c in FOREIGN_CLASSES.get(n, ())]
    for name in dict.fromkeys(wanted + foreign):
        if name in DOWNLOADS:
            print(f"{name}: {', '.join(map(str, store(name, data_folder)))}")


def _benchmark(args: Namespace) -> None:
    """Check all that can be checked quickly, run the benchmark, and write its files."""
    config = args.optimization_objective and OptimizationConfig(args.optimization_objective)
    search = config and search_of(config)
    templates, fixed, searched = _read_monitors(args, tuned=bool(config or args.optimize))
    prefix = _prefix(args.output)
    _check_results_writable(prefix, [file for _, file in map(_name_and_source, args.ood or ())])
    model = open_model(args.neural_network)
    data = _open_data(args, model)
    with warnings.catch_warnings(action="ignore", category=AssumedScaling):  # it is printed
        study = tuning.Study(
            model, data, from_logits=args.from_logits, handles_nan=args.handles_nan
        )
    sampled = _sampled_model(args, model)
    from_logits = args.from_logits if args.ensemble else study.from_logits
    sampling = {
        "seed": args.seed,
        "from_logits": from_logits or None,
        "handles_nan": args.handles_nan,
    }
    for name in args.quantifiers or ():
        templates.append(monitors.QuantifierMonitor(sampled, name, **sampling))

    options: dict[str, Any] = {"false_alarm_rate": args.false_alarm_rate, "seed": args.seed}
    if config:
        options |= {"objective": objective_of(config, study.data), "search": search}
        if config.multi_objective:
            compared = MonitorSet(model, templates, fixed, searched)
            options["num_splits"] = config.num_splits
            _trade_off(compared, study, prefix, args.output_latex, options)
            return
    elif args.optimize:
        options["search"] = tuning.RandomSearch()
    classes = _choose_classes(args, study.ood_names)
    results = benchmark.run(
        model, study, templates, ood_classes=classes, fixed=fixed, parameters=searched, **options
    )
    _print(results)

    criteria = args.evaluation_criteria
    files = results.write_files(
        prefix,
        latex=args.output_latex,
        intervals=args.confidence_intervals,
        rates=set(criteria) != {"auroc"},
    )
    for name, history in results.histories.items() if config and config.output_plots else ():
        files.append(Path(f"{prefix_for(prefix, name, len(results.monitors) > 1)}-tuning.png"))
        plots.tuning_history(history, path=files[-1])
    sections, test = [], study.split("test")
    if args.quantifiers and test.y is not None:
        sections = [metrics.judge(test.x, test.y, args.quantifiers, model=sampled, **sampling)]
    report = results.write_html(f"{prefix}.html", sections)
    results.monitor.save(f"{prefix}-monitor.h5")
    print(f"\nReport: {report}\nMonitor: {prefix}-monitor.h5")
    print(f"Tables and plots: {len(files)} files in {prefix.parent}{os.sep}")


def _prefix(output: str) -> Path:
    """What the name of each result starts with. Its folder is made if it is missing."""
    prefix = Path(output).expanduser()
    if output.endswith(("/", os.sep)) or prefix.name in ("", ".."):
        prefix /= "results"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    return prefix


def _check_results_writable(prefix: Path, ood_sources: list[str]) -> None:
    """Refuse a bad prefix before the long run, though the results' names are not all known yet.

    An `--ood` file is told by its name, whether or not it is there, so that the message can ask
    for another prefix. Any other file that may be replaced goes through the usual check.
    """
    written = re.compile(rf"(.+_)?{re.escape(prefix.name)}({_ENDINGS})")
    for source in ood_sources:
        path = Path(source).expanduser().resolve()
        if path.parent == prefix.parent.resolve() and written.fullmatch(path.name):
            raise ValueError(
                f"The results would overwrite {source}. Choose another prefix with -o."
            )
    for path in prefix.parent.iterdir():
        if written.fullmatch(path.name):
            check_writable(path)


def _read_monitors(args: Namespace, tuned: bool) -> tuple[list[Any], dict[str, Any], Any]:
    """The monitors to build, the values to hold fixed, and the parameters to search."""
    fixed = parse_literal(args.parameters, dict, "--parameters") if args.parameters else {}
    if args.monitor_template:
        return [n for names in args.monitor_template for n in names.split(",") if n], fixed, None
    if args.monitor_by_user:
        return [load_class(args.monitor_by_user, args.monitor_by_user_name)], fixed, None
    if not args.monitor_config:
        return ["all"], fixed, None
    config = MonitorConfig.read(args.monitor_config)
    searched = searched_of(config) if tuned else None
    values = {name: value for name, value in config.values.items() if name not in (searched or ())}
    return [config.template], values | fixed, searched


def objective_of(config: OptimizationConfig, data: Any) -> Any:
    """The objective that an optimisation INI describes, for this data set."""
    if config.file is not None:
        return config.user_objective()
    return named_objective(config.function, config.classes_of(data), config.tnr_minimum)


def search_of(config: OptimizationConfig) -> Any:
    """The search that an optimisation INI describes."""
    return _SEARCHES.find(config.search)(**config.search_settings)


def searched_of(config: MonitorConfig) -> dict[str, Any] | None:
    """The parameters that a monitor INI has searched, each with its bounds or None."""
    listed = config.searched
    return listed and {n: None if v is None else _bounds(n, v) for n, v in listed.items()}


def _bounds(name: str, values: Any) -> Any:
    """Two numbers are a range, of integers if both are. Any other list is a choice."""
    if not isinstance(values, list | tuple):
        raise ValueError(f"Expected the bounds of {name} as [low, high], got {values!r}.")
    if len(values) == 2 and all(isinstance(value, int | float) for value in values):
        whole = all(isinstance(value, int) for value in values)
        return (tuning.IntegerBounds if whole else tuning.FloatBounds)(*values)
    return tuning.UniqueList(values)


def _open_data(args: Namespace, model: Any) -> Dataset:
    options = {flag: getattr(args, flag) for flag in _DATA_FLAGS if getattr(args, flag) is not None}
    file, colon, name = args.dataset.rpartition(":")
    if (colon and file.endswith(".py")) or args.dataset.endswith(".py"):
        if not file.endswith(".py") or not name:
            raise ValueError(f"Name the data set's class: -d {args.dataset.rstrip(':')}:MyData.")
        if options:
            flag = next(iter(options)).replace("_", "-")
            raise ValueError(f"--{flag} is for files and named sets. Set it in the class {name}.")
        data = load_class(file, name)()
        if not hasattr(data, "get_ID_train"):
            raise TypeError(f"Expected {name} to have get_ID_train() and get_ID_test().")
        data = load_dataset(data)
        if data.seed == Dataset.seed:
            data.seed = args.seed
        return data
    options["ood"] = dict(map(_name_and_source, args.ood or ()))
    if len(options["ood"]) < len(args.ood or ()):
        raise ValueError("Two --ood sets have the same name. Name them: --ood NAME=DATA.")
    options["held_out"] = [label for text in args.held_out or () for label in _labels(text)]
    return load_dataset(
        args.dataset, args.data_folder, read_as=image_shape(model), seed=args.seed, **options
    )


def _name_and_source(text: str) -> tuple[str, str]:
    return name_and_file(text, default_name=Path(text).stem)


def _labels(text: str) -> list[int | str]:
    return [int(word) if word.lstrip("-").isdigit() else word for word in text.split(",") if word]


def _sampled_model(args: Namespace, model: Any) -> Any:
    """The model that gives the samples for `-q`."""
    if args.ensemble and not args.quantifiers:
        raise ValueError("--ensemble needs quantifiers, such as -q mutual_information.")
    if args.ensemble:
        return open_model(args.ensemble)
    return as_predictor(model, sampled=True) if args.quantifiers else model


def _choose_classes(args: Namespace, names: list[str]) -> list[str]:
    """Those of the OOD classes that `-ed` and `-ec` ask for."""
    if args.evaluation_datasets:
        wanted = {text: plain_name(text) for t in args.evaluation_datasets for text in t.split(",")}
        wanted = {text: part for text, part in wanted.items() if part}
        for text, part in wanted.items():
            if not any(part in plain_name(name) for name in names):
                raise ValueError(f"No OOD class has {text!r} in its name: {', '.join(names)}.")
        names = [name for name in names if any(p in plain_name(name) for p in wanted.values())]
    criteria = set(args.evaluation_criteria)
    return names[:3] if "full" not in criteria and criteria & {"short", "test"} else names


def _trade_off(
    compared: MonitorSet, study: tuning.Study, prefix: Path, latex: bool, options: dict[str, Any]
) -> None:
    """For several objectives: print and write each monitor's Pareto front."""
    study.watch(compared.monitors.values(), every_layer=compared.searches_layers)
    several = len(compared.monitors) > 1
    print(f"Inputs: {study.data.describe_inputs()}")
    for name, monitor in list(compared.monitors.items()):
        with compared.skipping(name):
            table = tuning.pareto(monitor, study, **compared.settings(name), **options)
            own = prefix_for(prefix, name, several)
            files = write_csv(table, own, latex)
            if table.filter(regex="^result-(?!id$)").shape[1] > 1:
                files.append(Path(f"{own}.png"))
                plots.pareto_front(table, path=files[-1])
            print(f"{name}\n{_text(table, '{:.4g}')}\nWrote {', '.join(map(str, files))}\n")
    for name, reason in compared.skipped.items():
        print(f"Skipped {name}: {reason}")


def _print(results: benchmark.Results) -> None:
    for key, value in results.setup.items():
        print(f"{key}: {value}")
    for name, reason in results.skipped.items():
        print(f"Skipped {name}: {reason}")
    print("\nOn test data, with OOD as the positive class:")
    if len(results.monitors) > 1:
        print(_text(results.ranking.reset_index()), end=f"\n\n{results.recommended} by class:\n")
    rows = results.table[results.table["monitor"] == results.recommended]
    print(_text(rows[["data", "AUROC", "AUPR", "FPR95", "TPR", "TNR"]]))
    values = ", ".join(
        f"{name}={value:.9g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in results.monitor.get_parameters().items()
        if value is not None
    )
    verdict = "Recommended (best on validation data)" if len(results.monitors) > 1 else "Monitor"
    print(f"\n{verdict}: {results.recommended}, with {values}")
    if len(missed := results.missed()):
        print(f"Warning: It mostly misses these harmful classes: {', '.join(missed['data'])}.")
    for warning in results.warnings:
        print(f"Warning: {warning}")


def _text(table: pd.DataFrame, number: str = "{:.3f}") -> str:
    return table.to_string(index=False, float_format=number.format)
