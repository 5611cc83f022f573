"""The drift report's speed against NannyML, and its memory on ten million rows."""

import argparse
import os
import sys
from pathlib import Path

import harness
import numpy as np
import pandas as pd

CHUNK = 5000
ANSWERS = ("employed", "predicted_probability", "prediction")


def census(folder):
    table = pd.read_parquet(Path(folder) / "employment.parquet")
    return table[table["year"] == 2015], table[table["year"] > 2015]


def ours(folder):
    import uncertainty_suite as us

    reference, new = census(folder)
    columns = dict(zip(("label", "probability", "prediction"), ANSWERS, strict=True))
    return harness.warm_seconds(lambda: us.drift.report(reference, new, CHUNK, **columns))


def nannyml(folder):
    """With one test for each column, and no calls home."""
    os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
    import nannyml as nml

    reference, new = census(folder)
    features = [name for name in reference if name not in ("id", "year", *ANSWERS)]
    columns = dict(zip(("y_true", "y_pred_proba", "y_pred"), ANSWERS, strict=True))
    methods = {"continuous_methods": ["jensen_shannon"], "categorical_methods": ["jensen_shannon"]}

    def work():
        drift = nml.UnivariateDriftCalculator(features, chunk_size=CHUNK, **methods)
        drift.fit(reference).calculate(new)
        task = {"problem_type": "classification_binary", "chunk_size": CHUNK}
        nml.CBPE(metrics=["accuracy", "roc_auc"], **columns, **task).fit(reference).estimate(new)

    return harness.warm_seconds(work, repeats=1)


def stream(rows):
    import uncertainty_suite as us

    rng = np.random.default_rng(0)

    def part(size=100_000):
        table = pd.DataFrame(rng.normal(size=(size, 6)), columns=list("abcdef"))
        plan, score = (
            pd.Categorical.from_codes(rng.integers(0, 4, size), list("wxyz")),
            rng.random(size),
        )
        return table.assign(plan=plan, score=score, label=rng.random(size) < score)

    new = (part() for _ in range(int(rows) // 100_000))
    columns = {"probability": "score", "label": "label"}
    return harness.seconds(
        lambda: us.drift.report(part(), new, 100_000, **columns)
    ), harness.peak_megabytes()


if __name__ == "__main__":
    if sys.argv[1:2] in (["ours"], ["nannyml"], ["stream"]):
        harness.answer(globals()[sys.argv[1]](sys.argv[2]))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-folder", required=True)
    folder = parser.parse_args().data_folder
    peer = harness.peer_python("nannyml", ["nannyml==0.13.1", "statsmodels"])
    own, other = (
        harness.run(__file__, "ours", folder),
        harness.run(__file__, "nannyml", folder, python=peer),
    )
    print(f"Ours {own:.2f} s, NannyML {other:.2f} s: {harness.verdict(other / own, 5)}")
    sizes = [[rows, *harness.run(__file__, "stream", rows)] for rows in (10**6, 10**7)]
    harness.print_table(["Rows", "Seconds", "Peak MB"], sizes)
