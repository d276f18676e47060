"""Shows training's progress: as a live bar on a terminal, and as plain lines anywhere else."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from maskrl.errors import say
from maskrl.kernels.jit import watching_compilation
from maskrl.report.metrics import Metrics

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_REDRAWS = 0.2


class ProgressDisplay:
    """The display of one call of `learn`, from `first` steps to `last`.

    This base class keeps count and shows nothing.
    """

    def __init__(self, first: int, last: int) -> None:
        self._first_step = first
        self._last_step = last
        self._steps = first
        self._started_at = time.monotonic()
        self._latest: Metrics = {}
        """The latest value of every metric so far."""
        self.seconds_compiling: Callable[[], float] = float
        """Returns the time spent compiling kernels, which is left out of the speed."""

    def tell(self, line: str) -> None:
        """Show a line to the user, without disturbing the display."""

    def advance(self, steps: int) -> None:
        """Note the number of steps so far, between two updates."""
        self._steps = steps

    def update(self, row: Metrics) -> None:
        """Note the metrics of an update."""
        self._steps = int(row["steps"])
        self._latest |= row

    def close(self) -> None:
        """Show the final state."""

    def _summary(self) -> str:
        """Return one line with the main metrics, the speed and the time left."""
        latest = self._latest
        parts = []
        if "epochs" in latest:
            parts.append(f"epoch {latest['epochs']}")
            parts += self._labelled("policy_loss", "loss")
            parts += self._labelled("q", "mean Q")
            parts += self._labelled("validation/log_likelihood", "held-out log-likelihood")
        parts += self._labelled("eval/exploitability", "exploitability")
        if "eval/wins" in latest:  # The return of both sides together says nothing.
            shares = [f"{x} {latest[f'eval/{x}']:.0%}" for x in ("wins", "draws", "losses")]
            parts.append(f"payoff {latest['eval/return']:+.3g}")
            parts.append(" ".join(shares))
        else:
            parts += self._labelled("return", "return")
            parts += self._labelled("eval/return", "eval")
        speed = self._steps_per_second()
        if speed:
            steps_left = max(self._last_step - self._steps, 0)
            time_left = timedelta(seconds=math.ceil(steps_left / speed))
            parts += [f"{speed:,.0f} steps/s", f"{time_left} left"]
        if "legal_share" in latest:
            parts.append(f"{100 * latest['legal_share']:.3g}% legal")
        return "  ".join(parts)

    def _labelled(self, metric: str, label: str) -> list[str]:
        """Return the metric's latest value as a part of the summary, or no part if it has none."""
        return [f"{label} {self._latest[metric]:.4g}"] if metric in self._latest else []

    def _steps_per_second(self) -> float:
        seconds = time.monotonic() - self._started_at - self.seconds_compiling()
        return (self._steps - self._first_step) / max(seconds, 1e-9)


class _ProgressLines(ProgressDisplay):
    """A display for logs and pipes, which prints a plain line every few seconds."""

    def __init__(self, first: int, last: int) -> None:
        super().__init__(first, last)
        self._printed_at = -math.inf
        self._has_unprinted_update = False

    def tell(self, line: str) -> None:
        say(line)

    def update(self, row: Metrics) -> None:
        super().update(row)
        self._has_unprinted_update = True
        if time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._print()

    def close(self) -> None:
        if self._has_unprinted_update:
            self._print()

    def _print(self) -> None:
        steps = int(self._latest["steps"])
        print(f"steps {steps:,}/{self._last_step:,}  {self._summary()}", flush=True)
        self._printed_at = time.monotonic()
        self._has_unprinted_update = False


class _ProgressBar(ProgressDisplay):
    """A display for terminals, which redraws one bar in place."""

    def __init__(self, first: int, last: int, console: Console) -> None:
        super().__init__(first, last)
        cropped = Column(no_wrap=True, overflow="crop")  # Not every code page has an ellipsis.
        # No thread of its own and no redirection, so a breakpoint in an environment still works.
        self._bar = Progress(
            BarColumn(bar_width=None, table_column=Column(overflow="crop")),
            TaskProgressColumn(table_column=cropped),
            TextColumn("{task.description}", table_column=cropped),
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
            expand=True,
        )
        self._task = self._bar.add_task("starting", total=last - first)
        self._drawn_at = 0.0
        self._bar.start()
        console.show_cursor(True)

    def tell(self, line: str) -> None:
        self._bar.console.print(f"maskrl: {line}", highlight=False)

    def advance(self, steps: int) -> None:
        super().advance(steps)
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_REDRAWS:
            self._draw()

    def update(self, row: Metrics) -> None:
        super().update(row)
        self.advance(self._steps)

    def close(self) -> None:
        self._draw()
        self._bar.stop()

    def _draw(self) -> None:
        done = self._steps - self._first_step
        self._bar.update(self._task, completed=done, description=self._summary(), refresh=True)
        self._drawn_at = time.monotonic()


@contextmanager
def progress_display(progress: bool, first: int, last: int) -> Iterator[ProgressDisplay]:
    """Yield the display that suits standard output, or without `progress` a silent one."""
    if not progress:
        yield ProgressDisplay(first, last)
        return
    console = Console()
    is_terminal = console.is_interactive and console.file.isatty()
    display = _ProgressBar(first, last, console) if is_terminal else _ProgressLines(first, last)
    announce = partial(display.tell, "compiling the inner loops, which are then cached.")
    with closing(display), watching_compilation(announce) as seconds_compiling:
        display.seconds_compiling = seconds_compiling
        yield display
