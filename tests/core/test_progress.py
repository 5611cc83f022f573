"""The progress bar where there is no terminal."""

import builtins

from uncertainty_suite.core.progress import progress


def test_a_notebook_gets_the_bar_as_text(monkeypatch, capsys, recwarn):
    shell = type("ZMQInteractiveShell", (), {})  # by which rich knows Jupyter
    monkeypatch.setattr(builtins, "get_ipython", shell, raising=False)
    with progress("Predicting", 7, verbose=1) as advance:
        advance(7)
    assert "7/7" in capsys.readouterr().err
    assert not recwarn
