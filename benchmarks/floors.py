"""Run the manual's code and a part of the tests with each dependency at its lowest allowed version.

    python benchmarks/floors.py          the core, and all extras for users but onnx
    python benchmarks/floors.py onnx     the core and the onnx extra, which needs a later PyTorch

Use Python 3.11, for which the oldest releases have wheels. Further arguments go to pytest. On
Linux, set PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu to save gigabytes, or use a
Python that has that PyTorch already, such as one from conda-forge.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ["minari", "pettingzoo", "ray", "report", "tensorboard", "video"]
FOR_TESTS = ["pandas", "pettingzoo[classic]", "psutil", "pytest", "scipy"]
TESTS = [
    "tests/test_manual.py::test_the_code_on_a_page_runs_and_its_policy_plays",
    "tests/test_stored.py",
    "tests/cli",
    "tests/data/test_fixtures.py",
    "tests/data/test_reading.py",
    "tests/data/test_rllib_packed.py",
    "tests/diagnostics",
    "tests/engine",
    "tests/envs/test_make.py",
    "tests/envs/test_vector.py",
    "tests/evaluation",
    "tests/networks/test_anchoring.py",
    "tests/networks/test_torch_defaults.py",
    "tests/policy",
    "tests/report",
    "tests/training/test_data_parallel.py",
    "tests/workers/test_parallel_collector.py",
    "tests/workers/test_ray_backend.py::test_training_survives_a_killed_actor_and_a_lost_node",
]
LEFT_OUT = ["export.md", "migrating.md", "older_habits", "reused_in_place_are_copied"]
"""Parts of the names of tests that need onnx, a peer, the gallery or a later Gymnasium."""
ONNX_TESTS = ["tests/interop/onnx"]


def pins(extras: list[str]) -> list[str]:
    """Return the requirements with `==` for `>=`. An extra's floor replaces the core's."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = list(project["dependencies"])
    for extra in extras:
        requirements += project["optional-dependencies"][extra]

    by_name = {}
    for requirement in requirements:
        name, _, floor = requirement.partition(">=")
        # Three numbers and a wildcard also match a build such as 2.4.0.post101.
        version = ".".join([*re.findall(r"\d+", floor), "0", "0"][:3])
        by_name[name] = f"{name}=={version}.*" if floor else name
    return list(by_name.values())


def main() -> None:
    arguments = sys.argv[1:]
    extras, tests = EXTRAS, TESTS
    if arguments[:1] == ["onnx"]:
        extras, tests = ["onnx", "pettingzoo"], ONNX_TESTS
        del arguments[0]

    with tempfile.TemporaryDirectory(prefix="maskrl-floors-") as folder:
        venv.create(folder, system_site_packages=True, with_pip=True, symlinks=os.name != "nt")
        python = Path(folder, "Scripts" if os.name == "nt" else "bin", "python")
        print("Installing", *pins(extras), flush=True)
        install = [python, "-m", "pip", "install", "-qq", "--only-binary=numpy,torch"]
        subprocess.run([*install, *pins(extras), *FOR_TESTS, ROOT], check=True)
        pytest = [python, "-m", "pytest", "-q", "-k", f"not ({' or '.join(LEFT_OUT)})"]
        sys.exit(subprocess.call([*pytest, *tests, *arguments], cwd=ROOT))


if __name__ == "__main__":
    main()
