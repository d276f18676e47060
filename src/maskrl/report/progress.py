"""A live bar on a terminal, and plain lines anywhere else."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from maskrl.errors import say
from maskrl.kernels.jit import watching_compilation
from maskrl.report.metrics import Metrics

LINE_EVERY = 5.0
"""Seconds between plain lines."""


class ProgressDisplay:
    """Shows one call of `learn`, from `first` steps to `last`. This base shows nothing."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last, self._steps = first, last, first
        self._started = time.monotonic()
        self._latest: Metrics = {}
        self.seconds_compiling: Callable[[], float] = lambda: 0.0
        """They would spoil the speed and the time left."""

    def tell(self, line: str) -> None:
        pass

    def advance(self, steps: int) -> None:
        """Within a rollout."""
        self._steps = steps

    def update(self, row: Metrics) -> None:
        self._steps = int(row["steps"])
        self._latest |= row

    def close(self) -> None:
        pass

    def _summary(self) -> str:
        seconds = time.monotonic() - self._started - self.seconds_compiling()
        speed = (self._steps - self._first) / max(seconds, 1e-9)
        latest, parts = self._latest, []
        if "epochs" in latest:
            losses = [
                ("loss", "policy_loss"),
                ("held-out log-likelihood", "validation/log_likelihood"),
            ]
            parts.append(f"epoch {latest['epochs']}")
            parts += [f"{label} {latest[name]:.4g}" for label, name in losses if name in latest]
        if "eval/wins" in latest:  # The return of both sides together says nothing.
            shares = (f"{x} {latest[f'eval/{x}']:.0%}" for x in ("wins", "draws", "losses"))
            parts += [f"payoff {latest['eval/return']:+.3g}", " ".join(shares)]
        else:
            labels = [("return", "return"), ("eval", "eval/return")]
            parts += [f"{label} {latest[name]:.4g}" for label, name in labels if name in latest]
        if speed:
            left = timedelta(seconds=math.ceil(max(self._last - self._steps, 0) / speed))
            parts += [f"{speed:,.0f} steps/s", f"{left} left"]
        if "legal_share" in latest:
            parts.append(f"{100 * latest['legal_share']:.3g}% legal")
        return "  ".join(parts)


class _Lines(ProgressDisplay):
    def __init__(self, first: int, last: int) -> None:
        super().__init__(first, last)
        self._printed_at, self._unprinted = -math.inf, False

    def tell(self, line: str) -> None:
        say(line)

    def update(self, row: Metrics) -> None:
        super().update(row)
        self._unprinted = True
        if time.monotonic() - self._printed_at >= LINE_EVERY:
            self.close()

    def close(self) -> None:
        if self._unprinted:
            steps = int(self._latest["steps"])
            print(f"steps {steps:,}/{self._last:,}  {self._summary()}", flush=True)
        self._printed_at, self._unprinted = time.monotonic(), False


class _Bar(ProgressDisplay):
    def __init__(self, first: int, last: int, console: Console) -> None:
        super().__init__(first, last)
        columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}")
        # No thread of its own and no redirection, so a breakpoint in an environment still works.
        self._bar = Progress(
            *columns,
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
        if time.monotonic() - self._drawn_at >= 0.2:
            self._draw()

    def update(self, row: Metrics) -> None:
        super().update(row)
        self.advance(self._steps)

    def close(self) -> None:
        self._draw()
        self._bar.stop()

    def _draw(self) -> None:
        done = self._steps - self._first
        self._bar.update(self._task, completed=done, description=self._summary(), refresh=True)
        self._drawn_at = time.monotonic()


@contextmanager
def progress_display(progress: bool, first: int, last: int) -> Iterator[ProgressDisplay]:
    if not progress:
        yield ProgressDisplay(first, last)
        return
    console = Console()
    live = console.is_interactive and console.file.isatty()
    display = _Bar(first, last, console) if live else _Lines(first, last)
    announce = partial(display.tell, "compiling the inner loops, which are then cached.")
    with closing(display), watching_compilation(announce) as clock:
        display.seconds_compiling = clock
        yield display
