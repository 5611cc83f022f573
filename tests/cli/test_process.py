"""The command in a process of its own, where it hides the back end's logs and nothing else."""

import os
import re
import subprocess
import sys

import pytest

LOG = "I0000 00:00:1799084099.461310   10276 port.cc:153] oneDNN custom operations are on."
WRITES_EVERYWHERE = f"""
import logging, os, subprocess, sys, warnings
from uncertainty_suite.cli.quiet import quiet_back_end

before = dict(os.environ), sys.stderr, os.fstat(2).st_ino
with quiet_back_end():
    print(os.environ["TF_CPP_MIN_LOG_LEVEL"], flush=True)
    os.write(2, b"{LOG}\\n")
    subprocess.run([sys.executable, "-c", "import sys; print('{LOG}', file=sys.stderr)"])
    os.write(2, b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\\n")
    logging.getLogger("tensorflow").warning("retracing")
    logging.getLogger("tensorflow").error("a real error")
    warnings.warn("a real warning")
    os.write(2, b"the last words\\n")
    if sys.argv[1:]:
        os._exit(0)
assert before == (dict(os.environ), sys.stderr, os.fstat(2).st_ino)
assert logging.getLogger("tensorflow").level == logging.NOTSET
"""


def run(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"} | variables
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("crashes", [[], ["crash"]])
def test_only_the_logs_are_hidden_and_all_is_put_back(crashes):
    shown = run("-c", WRITES_EVERYWHERE, *crashes).stderr
    assert not any(text in shown for text in ("oneDNN", "XNNPACK", "retracing"))
    assert all(text in shown for text in ("a real error", "a real warning", "the last words"))


def test_a_user_who_asks_for_the_logs_gets_them():
    done = run("-c", WRITES_EVERYWHERE, TF_CPP_MIN_LOG_LEVEL="0")
    assert done.stdout == "0\n" and done.stderr.count(LOG) == 2 and "retracing" in done.stderr


def test_the_demo_is_quiet_and_its_doubtful_digits_are_the_wrong_ones(tmp_path):
    """With oneDNN on, as most processors have it, TensorFlow logs a line that no level hides."""
    done = run("-m", "uncertainty_suite", "demo", "-o", tmp_path, TF_ENABLE_ONEDNN_OPTS="1")
    assert [line for line in done.stderr.splitlines() if "━" not in line] == []  # but for bars
    errors = [int(count) for count in re.findall(r"fifth \d: +(\d+) wrong", done.stdout)]
    assert errors[0] == 0 and errors[-1] > sum(errors[:-1])
    assert "faded: yes" in done.stdout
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
