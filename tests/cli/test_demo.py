import re

from uncertainty_suite.cli import main


def test_the_doubtful_digits_are_the_wrong_ones(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    errors = [int(count) for count in re.findall(r"fifth \d: +(\d+) wrong", printed)]
    assert errors[0] == 0 and errors[-1] > sum(errors[:-1])
    assert "faded: yes" in printed
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")
    assert "AUROC" in (tmp_path / "report.html").read_text()


def test_help_loads_nothing_heavy(run_python):
    printed = run_python("""
        import contextlib, sys
        from uncertainty_suite.cli import main
        with contextlib.suppress(SystemExit):
            main(["--help"])
        print({"keras", "pandas", "scipy", "matplotlib"} & set(sys.modules))
    """)
    assert "quantify" in printed and printed.endswith("set()\n")
