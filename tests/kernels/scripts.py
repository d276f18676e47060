import os
import subprocess
import sys


def run(script, **variables):
    """Run Python in a new process with these environment variables. Returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
