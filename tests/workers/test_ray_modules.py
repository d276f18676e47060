import sys
from types import ModuleType

from maskrl.workers.ray_modules import user_module_paths


def test_only_source_files_and_packages_are_sent(tmp_path, monkeypatch):
    """Windows has Python's compiled modules in DLLs, beside the standard library."""
    for relative in ("DLLs/_speedy.pyd", "work/shop.py", "work/shops", "Lib/site-packages/big.py"):
        path = tmp_path / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        module = ModuleType(path.stem)
        if path.suffix:
            path.touch()
            module.__file__ = str(path)
        else:
            path.mkdir()
            module.__path__ = [str(path)]
        monkeypatch.setitem(sys.modules, path.stem, module)
    folder = tmp_path.resolve()
    sent = [path for path in user_module_paths() if path.startswith(str(folder))]
    assert sent == [str(folder / "work" / "shop.py"), str(folder / "work" / "shops")]
