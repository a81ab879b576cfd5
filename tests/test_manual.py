"""The manual's Python examples run, each page from top to bottom."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize("page", ["python.md", "streaming.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    text, names = (DOCS / page).read_text(encoding="utf-8"), {}
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert examples
    monkeypatch.chdir(tmp_path)
    for example in examples:
        blank_lines = "\n" * text.count(
            "\n", 0, example.start(1)
        )  # so that a traceback names the page's line
        exec(compile(blank_lines + example[1], str(DOCS / page), "exec"), names)
