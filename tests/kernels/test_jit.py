import shutil
from pathlib import Path

import numba
import pytest
from gymnasium import spaces

import maskrl
from tests.kernels.scripts import run
from tests.toys import Fixed, box


def test_a_change_to_a_called_kernel_reaches_its_callers(tmp_path):
    own = shutil.copytree(
        Path(maskrl.__file__).parent,
        tmp_path / "maskrl",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    header = "from maskrl.kernels.jit import kernel\n"
    outer = "from maskrl.kernels.called import one\n@kernel\ndef two(): return 2 * one()"
    (own / "kernels/caller.py").write_text(header + outer)
    for value in (1, 50):
        (own / "kernels/called.py").write_text(f"{header}@kernel\ndef one(): return {value}")
        script = "from maskrl.kernels.caller import two; print(two())"
        assert run(script, PYTHONPATH=str(tmp_path)) == str(2 * value)


def test_only_a_change_to_a_kernel_recompiles(tmp_path):
    package = shutil.copytree(
        Path(maskrl.__file__).parent,
        tmp_path / "maskrl",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    script = """
import numpy as np
from maskrl.kernels.adam import norm
norm(np.ones(3, np.float32))
print("cached" if norm.stats.cache_hits else "compiled")
"""

    def after_editing(files):
        for file in files:
            file.write_text(file.read_text(encoding="utf-8") + "# An edit.\n", encoding="utf-8")
        return run(script, PYTHONPATH=str(tmp_path))

    others = [file for file in package.rglob("*.py") if file.parent.name != "kernels"]
    assert after_editing([]) == "compiled"
    assert after_editing(others) == "cached"
    assert after_editing([package / "kernels" / "gemm.py"]) == "compiled"


def test_training_with_compilation_switched_off():
    script = "import maskrl; print(maskrl.PPO('CartPole-v1', rollout_steps=2).learn(1).steps)"
    assert run(script, NUMBA_DISABLE_JIT="1").endswith("32")


@pytest.mark.parametrize(
    ("breakage", "words"),
    [
        ("sys.modules['numba'] = None", "Numba does not work here"),
        ("import llvmlite.ir; llvmlite.ir.IRBuilder.shuffle_vector = None", "with this Numba"),
    ],
    ids=["no Numba", "another LLVM"],
)
def test_pytorch_takes_over_if_kernels_cannot_be_compiled(breakage, words, tmp_path):
    script = f"""
import sys, warnings
{breakage}
import maskrl
with warnings.catch_warnings(record=True) as heard:
    ppo = maskrl.PPO("CartPole-v1", rollout_steps=2).learn(1)
    ppo.policy.act([0, 0, 0, 0])
print(ppo.steps, [str(warning.message) for warning in heard])
"""
    last_line = run(script, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()[-1]
    assert last_line.startswith("32 ") and last_line.count(words) == 1


def test_an_environment_may_compile_code_of_its_own():
    @numba.experimental.jitclass([("count", numba.int64)])
    class Tally:
        def __init__(self):
            self.count = 1

    class Counting(Fixed):
        def step(self, action):
            self.count = Tally().count
            return super().step(action)

    env = Counting(box(1), spaces.Discrete(2))
    maskrl.PPO(env, rollout_steps=4).learn(1)
    assert env.count == 1
