import io
import os
import subprocess
import sys

import pytest

from maskrl.report.progress import progress_display


def test_only_a_run_that_compiles_says_so(tmp_path):
    script = """
from maskrl.kernels.adam import norm
from maskrl.report.progress import progress_display
import numpy as np

with progress_display(True, 0, 1) as display:
    norm(np.ones(3, np.float32))
    print(display.seconds_compiling() > 0)
"""
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    cold, warm = (
        subprocess.run(
            [sys.executable, "-c", script], env=variables, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert "compiling" in cold.stderr and cold.stdout.strip() == "True"
    assert "compiling" not in warm.stderr and warm.stdout.strip() == "False"


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.mark.parametrize("columns", ["3", "30", "120"])
def test_the_bar_fits_a_narrow_terminal_with_an_old_code_page(columns, monkeypatch):
    terminal = Terminal(io.BytesIO(), encoding="cp437")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("COLUMNS", columns)
    monkeypatch.setenv("TERM", "xterm")
    with progress_display(True, 0, 10) as display:
        display.update({"steps": 10, "return": 1.5, "legal_share": 0.25})
    assert (b"25% legal" in terminal.buffer.getvalue()) == (columns == "120")
