import sys

from numba.core import event

from placer.cli.progress import progress_bar


def test_the_bar_says_when_it_waits_for_the_compiler(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("Starting"):
        for _ in range(3):
            event.start_event("numba:compile")
        event.end_event("numba:compile")
    assert "Compiling, which later runs skip: 1 function" in capsys.readouterr().err
