import numpy as np
import pandas as pd

import uncertainty_suite as us
from uncertainty_suite import cli


def test_fit_and_predict_from_the_shell(guard, toy, tmp_path, monkeypatch, capsys):
    def run(line):
        return cli.main(["guard", *line.split()])

    monkeypatch.chdir(tmp_path)
    guard.model.save("model.keras")
    x, y = toy.draw(400, 0)
    table = pd.DataFrame(x, columns=list("abcd")).assign(kind=y)
    table[:300].to_csv("val.csv", index=False)
    np.savez("wrong.npz", x=x[300:], kind=(y[300:] + 1) % 3)
    table.loc[301, "a"] = None
    table.loc[300:, ["d", "kind", "c", "b", "a"]].to_csv("new.csv", index=False)

    fit = "fit model.keras val.csv --labels kind --monitor knn"
    assert run(f"{fit} -o guard.h5 --test wrong.npz --report report.html") == 1
    assert "broken" in capsys.readouterr().out and (tmp_path / "report.html").exists()
    assert run("predict model.keras guard.h5 new.csv -o verdicts.csv") == 0
    found = (
        pd.read_csv("verdicts.csv", index_col="row").reset_index(drop=True).fillna({"reason": ""})
    )
    expected = us.load("guard.h5", guard.model).predict(table.loc[300:, list("abcd")]).to_frame()
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-3, atol=1e-5)
    assert found.reason[1] == "invalid"
    assert run(f"{fit} -o model.keras") == run("export model.keras guard.h5 -o guard.h5") == 2
    assert cli.main(["drift", "report", "val.csv", "new.csv", "--guard", "guard.h5"]) == 2
    assert "with --model" in capsys.readouterr().err
    np.save("x.npy", x)
    assert run("fit model.keras x.npy") == 2 and "holds one array" in capsys.readouterr().err
