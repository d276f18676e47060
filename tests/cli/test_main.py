import subprocess
import sys


def test_help_and_import_load_neither_pytorch_nor_ray():
    code = (
        "import sys, maskrl; from maskrl.cli.main import main;"
        "main(['train', '--help'], standalone_mode=False);"
        "assert not {'torch', 'ray', 'numba'} & set(sys.modules)"
    )
    assert b"--entropy-coef" in subprocess.check_output([sys.executable, "-c", code])
