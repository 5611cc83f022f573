"""The flags of `uncertainty-suite quantify`."""

from pathlib import Path

from uncertainty_suite.cli.arguments import shared


def add_command(commands: shared.Commands) -> None:
    parser = commands.add_parser(
        "quantify",
        help="predict, and score how uncertain each prediction is",
        description="Write a prediction and a score of its uncertainty for each row of DATA. "
        "The data go to the model as they are, so scale them as you did for training.",
        epilog="Example: uncertainty-suite quantify model.keras new.csv -q max_softmax -o out.csv",
    )
    parser.set_defaults(run=("quantify", "run"))
    add = parser.add_argument
    shared.add_model(add)
    add(
        "data",
        nargs="+",
        metavar="DATA",
        help=f"{shared.DATA_FILE}; for a model with several inputs, NAME=FILE for each",
    )
    add(
        "-q",
        "--quantifier",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the scores to compute, such as max_softmax for any classifier, mutual_information "
        "for one with dropout, or std for a regressor (default: var_ratio, which needs dropout or "
        "an ensemble)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .csv, .tsv or .npz file (default: print CSV)",
    )
    add(
        "-n",
        "--num-samples",
        type=int,
        default=64,
        metavar="N",
        help="how often each row is predicted with dropout on (default: %(default)s)",
    )
    add("--seed", type=int, metavar="N", help="makes the samples repeatable")
    shared.add_batch_size(add)
    shared.add_drop(add)
    shared.add_columns(add, "--columns", "the columns that the model takes, in its order")
    shared.add_keep(add)
    add(
        "--as-confidence",
        action=shared.YES_OR_NO,
        help="turn all scores so that higher is more sure, or with --no- less sure (default: "
        "each keeps its own direction)",
    )
    shared.add_multi_label(add)
    shared.add_model_flags(add)
    shared.add_table_flags(parser)
