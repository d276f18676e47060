"""The manual builds as a site, with no dead link and nothing from another host."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
REMOTE_RESOURCE = re.compile(r"""(<link[^>]* href=|\bsrc=|url\(|@import )["']?(https?:)?//""")


def test_the_strict_build_gives_a_whole_site(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    texts = {
        path.relative_to(tmp_path).as_posix(): path.read_text(encoding="utf-8")
        for path in tmp_path.rglob("*")
        if path.suffix in (".html", ".css")
    }

    assert not [name for name, text in texts.items() if REMOTE_RESOURCE.search(text)]
    assert 'href="repository/examples/servers.py.html"' in texts["tutorial.html"]
    assert "next_job" in texts["repository/examples/servers.py.html"]
    for name in ("Policy.act", "BC.learn", "PPO.resume", "rules.NoRepeat"):  # Two are inherited.
        assert f'id="maskrl.{name}"' in texts["reference.html"]
