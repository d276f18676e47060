import os
import subprocess
import sys


def test_help_and_import_load_neither_pytorch_nor_ray():
    code = (
        "import sys, maskrl; from maskrl.cli.main import main;"
        "main(['train', '--help'], standalone_mode=False);"
        "assert not {'torch', 'ray', 'numba'} & set(sys.modules)"
    )
    assert b"--entropy-coef" in subprocess.check_output([sys.executable, "-c", code])


def test_a_letter_that_the_code_page_lacks_is_escaped(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("obs.Δt,obs.é,action,reward,done\n1,2,0,1,0\n2,3,1,1,1\n", encoding="utf-8")
    command = [sys.executable, "-m", "maskrl", "inspect", log]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "\\u0394t" in shown.decode("cp1252") and "é" in shown.decode("cp1252")
