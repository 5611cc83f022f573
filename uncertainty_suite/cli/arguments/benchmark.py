"""The flags of `uncertainty-suite benchmark`, which include all of Monitizer's."""

from uncertainty_suite.cli.arguments import shared


def add_command(commands: shared.Commands) -> None:
    parser = commands.add_parser(
        "benchmark",
        help="compare monitors of unfamiliar inputs on a model, and recommend one",
        description="A monitor raises an alarm on inputs that are out of distribution (OOD): "
        "unlike those that the model was trained on. This command fits monitors to a model, sets "
        "their thresholds on validation data, and compares them on normal and OOD test data. It "
        "writes a report, tables, and the monitor that it recommends.",
        epilog="Example: uncertainty-suite benchmark -nn model.keras -d data.npz",
    )
    parser.set_defaults(run=("benchmark", "run"))
    for title, add_flags in {
        "model and data": _add_data,
        "monitors (default: all)": _add_monitors,
        "tuning": _add_tuning,
        "results": _add_results,
    }.items():
        add_flags(parser.add_argument_group(title).add_argument)


def numbers(text: str) -> list[float]:
    """One number, or one for each channel with commas between."""
    return [float(number) for number in text.split(",")]


def _add_data(add: shared.AddFlag) -> None:
    add("-nn", "--neural-network", metavar="FILE", help="the model, a .keras file")
    add(
        "-d",
        "--dataset",
        metavar="DATA",
        help="the model's training and test data: an .npz or .h5 file, a folder of IDX files or "
        "images, FILE.py:Class, or a name: digits, mnist, fashion-mnist, cifar10, cifar100",
    )
    add(
        "--data-folder",
        metavar="DIR",
        default="data",
        help="where data sets are looked up by name (default: %(default)s)",
    )
    add("--setup", metavar="NAME", nargs="+", help="download these sets, or ALL, into that folder")
    add(
        "--ood",
        metavar="[NAME=]DATA",
        nargs="+",
        action="extend",
        help="OOD inputs of your own, beside the corrupted copies that are made of the data",
    )
    add("--held-out", metavar="LABEL", nargs="+", help="classes that the model was not trained on")
    add(
        "--pixel-range",
        metavar=("BLACK", "WHITE"),
        nargs=2,
        type=numbers,
        help="the pixel values that the model was trained on, such as 0 1 or 0 255",
    )
    add(
        "--image-shape",
        metavar="N",
        nargs="+",
        type=int,
        help="the height, width and channels of images that are stored as flat rows",
    )
    add("--tabular", action="store_true", default=None, help="the inputs are not images")
    add("--max-rows", metavar="N", type=int, help="use at most this many rows of each split")
    shared.add_model_flags(add)


def _add_monitors(add: shared.AddFlag) -> None:
    add(
        "-m",
        "--monitor-template",
        metavar="NAME",
        nargs="+",
        help="built-in monitors, such as auto, energy or knn; or all",
    )
    add("-mu", "--monitor-by-user", metavar="FILE", help="a Python file with a Monitor subclass")
    add(
        "-mu-name",
        "--monitor-by-user-name",
        metavar="CLASS",
        default="Monitor",
        help="the name of that subclass (default: %(default)s)",
    )
    add(
        "-mc",
        "--monitor-config",
        metavar="FILE",
        help="an INI file that describes a monitor; it is ignored beside -m or -mu",
    )
    add(
        "-p",
        "--parameters",
        metavar="JSON",
        help="""parameters of the monitors to hold fixed, such as '{"k": 10}'""",
    )
    add(
        "-q",
        "--quantifiers",
        metavar="NAME",
        nargs="+",
        help="also compare these scores of uncertainty, with the model's dropout on",
    )
    add("--ensemble", metavar="DIR", help="compute the scores of -q with this ensemble instead")


def _add_tuning(add: shared.AddFlag) -> None:
    add("-op", "--optimize", action="store_true", help="search for the monitors' best parameters")
    add(
        "-oo",
        "--optimization-objective",
        metavar="FILE",
        help="an INI file that says what to optimise, and how; it implies -op",
    )
    add(
        "--false-alarm-rate",
        metavar="RATE",
        type=float,
        default=0.05,
        help="the share of normal inputs that may raise an alarm (default: %(default)s)",
    )
    add(
        "-s",
        "--seed",
        type=int,
        default=42,
        metavar="N",
        help="decides the splits, the noise and the search (default: %(default)s)",
    )


def _add_results(add: shared.AddFlag) -> None:
    add(
        "-o",
        "--output",
        metavar="PREFIX",
        default="results",
        help="write PREFIX.html, PREFIX-monitor.h5, and tables and plots (default: %(default)s)",
    )
    add(
        "-ec",
        "--evaluation-criteria",
        nargs="+",
        type=str.lower,
        default=["full"],
        choices=["full", "auroc", "short", "test"],
        help="full (the default) measures everything; auroc writes only the tables of AUROC; "
        "short and test use only the first three OOD classes",
    )
    add(
        "-ed",
        "--evaluation-datasets",
        metavar="TEXT",
        nargs="+",
        help="use only the OOD classes that have one of these texts in their name",
    )
    add(
        "-c",
        "--confidence-intervals",
        action="store_true",
        help="add confidence intervals to the tables",
    )
    add("-l", "--output-latex", action="store_true", help="write LaTeX beside each table")
    add("--log", metavar="FILE", nargs="?", const="", help="write a debug log")
    add("-e", "--evaluate", action="store_true", help="has no effect; it is a flag of Monitizer's")
