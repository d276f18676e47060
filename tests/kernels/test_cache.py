"""A fault in the kernels' cache costs time only."""

import importlib.util
import sys

import pytest

from maskrl.kernels import cache
from tests.disks import full_disk, needs_file_limits


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Import and call a kernel as a new process would. Gives its result, and if it was cached."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "module.py"
    source.write_text(
        "from maskrl.kernels.jit import kernel\n@kernel\ndef scale(x): return FACTOR * x"
    )

    def run(factor=2, argument=1.0, factor_at_start=None):
        """Another `factor` stands for an edit to a kernel that this one calls."""
        monkeypatch.setattr(cache, "_SOURCES", [factor_at_start or factor])
        monkeypatch.setattr(cache, "_checksums", lambda: [factor])
        spec = importlib.util.spec_from_file_location("module", source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "module", module)
        module.FACTOR = factor
        spec.loader.exec_module(module)
        return module.scale(argument), bool(module.scale.stats.cache_hits)

    return run


def flip_a_byte(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[: len(x) // 2], flip_a_byte])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_replaced(pattern, damage, run_kernel, tmp_path):
    assert [run_kernel(), run_kernel()] == [(2, False), (2, True)]
    (file,) = (tmp_path / "cache").rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    assert run_kernel()[0] == 2
    assert run_kernel() == (2, True)


@needs_file_limits
def test_old_code_does_not_run_after_a_save_that_failed(run_kernel, tmp_path):
    run_kernel(factor=2)
    (index,) = (tmp_path / "cache").rglob("*.nbi")
    old_index = index.read_bytes()
    with full_disk(len(old_index) + 100):  # There is room for the new index, but not for its code.
        assert run_kernel(factor=3) == (3, False)
    assert index.read_bytes() != old_index
    assert [run_kernel(factor=3), run_kernel(factor=3)] == [(3, False), (3, True)]


def test_an_edit_between_two_imports_is_not_cached_as_the_original(run_kernel):
    assert run_kernel(factor=3, factor_at_start=2) == (3, False)
    assert run_kernel(factor=2) == (2, False)


def test_code_for_other_types_does_not_run(run_kernel, tmp_path):
    """Two processes that compile at once may give their files the same number."""
    run_kernel(argument=1.5)
    run_kernel(argument=1)
    for_floats, for_integers = sorted((tmp_path / "cache").rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert run_kernel(argument=1.25) == (2.5, False)
