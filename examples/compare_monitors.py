"""Compare every monitor, MC dropout and an ensemble on MNIST or CIFAR-10.

    python examples/compare_monitors.py mnist --data-folder data --model-folder models

It prints a Markdown table of AUROCs and writes the HTML report.
"""

import argparse
import tempfile

import networks

import uncertainty_suite as us

FOREIGN = {
    "mnist": {
        "UnseenObject/FashionMNIST": "fashion-mnist",
        "UnseenObject/notMNIST": "notmnist",
        "NewWorld/CIFAR10": "cifar10",
    },
    "cifar10": {"UnseenObject/Cifar100": "cifar100", "NewWorld/MNIST": "mnist"},
}
QUANTIFIERS = ("pred_entropy", "mutual_information")
MEMBERS = 3


def compare(args, scratch):
    def member(number):
        return networks.trained(args.name, args.data_folder, args.model_folder, number)

    model = member(0)
    ensemble = us.models.LazyEnsemble(MEMBERS, scratch)
    ensemble.create(lambda number: (member(number), None), num_processes=0)
    dropout = us.models.stochastic_from_keras(model)

    monitors = {name: name for name in args.monitors}
    for name in QUANTIFIERS:
        monitors[f"MC dropout, {name}"] = us.monitors.QuantifierMonitor(
            dropout, name, num_samples=32
        )
        monitors[f"ensemble, {name}"] = us.monitors.QuantifierMonitor(ensemble, name)
    data = us.data.load_dataset(
        args.name,
        args.data_folder,
        ood={label: networks.locate(name) for label, name in FOREIGN[args.name].items()},
        pixel_range=(0, 1),
        max_rows=args.max_rows,
    )
    return us.benchmark.run(model, data, monitors)


def print_table(results):
    """Print each monitor's AUROC on each OOD class, in percent, the best monitor first."""
    areas = results.table.pivot(index="monitor", columns="data", values="AUROC")
    table = areas.loc[results.ranking.index, results.table["data"].unique()]
    table = table.rename(columns=lambda name: name.rpartition("/")[2])
    table.insert(0, "Mean", results.ranking["AUROC"])
    table = table.assign(TPR=results.ranking["TPR"], FPR=1 - results.ranking["TNR"])
    print("| Monitor |", " | ".join(table), "|")
    print("|---" + "|--:" * table.shape[1] + "|")
    for name, row in table.iterrows():
        print(f"| {name} |", " | ".join(f"{100 * value:.1f}" for value in row), "|")
    print(*results.setup.values(), f"Recommended: {results.recommended}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=FOREIGN)
    networks.add_folders(parser)
    parser.add_argument("--monitors", nargs="+", default=us.monitors.names())
    parser.add_argument("--max-rows", type=int, help="the most rows to use of each split")
    parser.add_argument("--report", default="report.html")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = compare(args, scratch)
    results.write_html(args.report)
    print_table(results)
