"""MkDocs hooks that keep links to the repository's files alive on the site.

A page links to `../examples/tour.py`, which works in a clone but lies outside `docs/`. Each file
that is linked this way becomes a page under `repository/`, and the link is pointed there.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)\)")
_LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", ".md": "markdown"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each linked file. A missing one gets none, which fails the strict build."""
    root = Path(config.docs_dir).parent
    pages = files.documentation_pages()
    names = {name for page in pages for name in _LINK_OUT_OF_DOCS.findall(page.content_string)}
    for name in sorted(names):
        if (root / name).is_file():
            content = _listing(name, root / name)
            files.append(File.generated(config, f"repository/{name}.md", content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point a page's links at those listings. The listings themselves stay as they are."""
    if page.file.generated_by:
        return markdown
    return _LINK_OUT_OF_DOCS.sub(r"](repository/\1.md)", markdown)


def _listing(name: str, path: Path) -> str:
    language = _LANGUAGES.get(path.suffix, "text")
    text = path.read_text(encoding="utf-8").rstrip()
    front_matter = f"---\ntitle: {name}\n---"
    return f"{front_matter}\n\n# `{name}`\n\n````{language}\n{text}\n````\n"
