"""Rewrites the manual's generated tables from the code: `python scripts/generate_docs.py`.

A table stands between `<!-- begin generated: NAME -->` and `<!-- end generated: NAME -->`.
tests/e2e/test_docs.py fails while one is stale.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path

from llama_serve.config.file import SERVER_WIDE
from llama_serve.config.llama_cpp_flags import RENAMED
from llama_serve.config.settings import TOPICS, Settings, describe_flags
from llama_serve.models.registry import FAMILIES

DOCS = Path(__file__).parents[1] / "docs"


def flag_tables() -> Iterator[str]:
    """A table for each topic of --help."""
    defaults = Settings()
    for name, text in describe_flags().items():
        if name in TOPICS:
            yield from ("", f"### {TOPICS[name]}", "")
            yield from _header("Flag", "Meaning", "Default", "Scope")
        meaning, _, described_default = text.partition(" Default: ")
        default = getattr(defaults, name) or described_default.removesuffix(".")
        spellings = _code(f"--{name}", *RENAMED.get(name, "").split())
        yield _row(spellings, meaning, str(default), "server" if name in SERVER_WIDE else "model")


def family_table() -> Iterator[str]:
    """A row for each family, described by the first line of its module's docstring."""
    yield from ("", *_header("Models", "`model_type`", "GGUF architecture"))
    for family in FAMILIES:
        summary = (inspect.getmodule(family.block).__doc__ or "").partition("\n")[0]
        architecture = _code(family.gguf.architecture) if family.gguf else ""
        yield _row(summary, _code(*family.model_types, *family.wrappers), architecture)


TABLES = {
    DOCS / "configuration.md": ("flags", flag_tables),
    DOCS / "models.md": ("families", family_table),
}


def regenerate(page: Path) -> str:
    """The page's text, with its table up to date."""
    name, make_lines = TABLES[page]
    begin, end = f"<!-- begin generated: {name} -->", f"<!-- end generated: {name} -->"
    text = page.read_text(encoding="utf-8")
    before, after = text[: text.index(begin)], text[text.index(end) :]
    return "\n".join([before + begin, *make_lines(), "", after])


def _header(*titles: str) -> tuple[str, str]:
    return _row(*titles), "|---" * len(titles) + "|"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _code(*words: str) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    for page in TABLES:
        page.write_text(regenerate(page), encoding="utf-8")
