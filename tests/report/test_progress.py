import os
import subprocess
import sys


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
