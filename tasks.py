"""Run the project from a fresh clone with nothing but Python 3.11 or later.

    python tasks.py taxi            train Taxi, save, reload and print the score
    python tasks.py test [ARGS]     ruff, mypy, import-linter and pytest; ARGS go to pytest
    python tasks.py docs [ARGS]     build the manual as a site, in site/; ARGS go to mkdocs build
    python tasks.py bench [ARGS]    time maskrl beside sb3-contrib and RLlib

Each installs what it needs into .venv, at the versions in constraints.txt.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")


def run(program: str, *arguments: str) -> None:
    code = subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT)
    if code:
        sys.exit(code)


def install(extra: str = "") -> None:
    """Does nothing if this extra was installed from the same files and folder before."""
    files = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    digest = hashlib.sha256(b"".join([bytes(ROOT), *files])).hexdigest()[:16]
    stamp = VENV / f"installed-{extra or 'core'}-{digest}"
    if stamp.exists():
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    project = f".[{extra}]" if extra else "."
    run("python", "-m", "pip", "install", "-qq", "-c", "constraints.txt", "-e", project)
    stamp.touch()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("maskrl needs Python 3.11 or later.")
    task, arguments = sys.argv[1:2], sys.argv[2:]
    if task == ["taxi"]:
        install()
        run("python", "examples/taxi.py", *arguments)
    elif task == ["test"]:
        install("test")
        run("ruff", "check")
        run("ruff", "format", "--check")
        run("mypy")
        run("lint-imports")
        # The tests start many processes, which may not be allowed to cache bytecode themselves.
        run("python", "-m", "compileall", "-q", "src", "examples", "benchmarks")
        run("python", "-m", "pytest", "-q", "-n", "2", "--dist", "loadgroup", *arguments)
    elif task == ["docs"]:
        install("docs")
        run("mkdocs", "build", "--strict", *arguments)
    elif task == ["bench"]:
        install("bench,jax")
        run("python", "-m", "benchmarks.speed", *arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
