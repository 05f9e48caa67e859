"""The progress bar, which is drawn on stderr, and only if that is a terminal."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from placer.report.text import counted, format_ms, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from placer.search.driver import Progress

REDRAWS_PER_S = 5
BAR_WIDTH = 16


@contextmanager
def progress_bar(waiting: str) -> Iterator["Callable[[Progress], None] | None"]:
    """A callback for `place`. It only keeps the newest report, which a timer draws, so calls cost nothing."""
    if not sys.stderr.isatty():
        yield None
        return
    newest: deque[Progress] = deque(maxlen=1)
    with _compilations() as events:

        def line(width: int) -> "RenderableType":
            ended = sum(it.is_end for _, it in events[:])
            if len(events) > 2 * ended:
                return _line(None, f"Compiling, which later runs skip: {counted(ended, 'function')}", width)
            return _line(newest[0] if newest else None, waiting, width)

        with _drawing(line):
            yield newest.append


@contextmanager
def _compilations() -> Iterator[list[tuple[float, Any]]]:
    """A growing list of the starts and ends of numba's compilations, if the command has loaded it."""
    if "numba" not in sys.modules:
        yield []
        return
    from numba.core import event

    with event.install_recorder("numba:compile") as recorder:
        yield recorder.buffer


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """A function that says what is being waited for."""
    newest = deque(["Starting"], maxlen=1)
    with _drawing(lambda width: _line(None, newest[0], width)) if sys.stderr.isatty() else nullcontext():
        yield newest.append


def _drawing(line: "Callable[[int], RenderableType]") -> AbstractContextManager[object]:
    """`line` takes the terminal's width."""
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True)
    return Live(
        console=console,
        get_renderable=lambda: line(console.width),
        refresh_per_second=REDRAWS_PER_S,
        transient=True,
        redirect_stdout=False,
    )


def _line(progress: "Progress | None", waiting: str, width: int) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    if progress is None:
        bar, text = ProgressBar(total=None, width=BAR_WIDTH), waiting
    else:
        best = "nothing fits yet" if progress.best_ms is None else f"best {format_ms(progress.best_ms)}"
        bar = ProgressBar(total=1, completed=progress.fraction, width=BAR_WIDTH)
        text = f"{progress.fraction:4.0%}  {best}, {counted(progress.evals, 'evaluation')}, {progress.stage}"
        text += "" if progress.best_ms is None else " (Ctrl-C keeps it)"
    line = Table.grid(padding=(0, 1))
    line.add_column(width=BAR_WIDTH)
    # The terminal echoes ^C at the end, and a line that wrapped would not be erased.
    text = printable(text)[: max(width - BAR_WIDTH - 4, 0)]
    line.add_row(bar, Text(text, no_wrap=True, overflow="crop"))
    return line
