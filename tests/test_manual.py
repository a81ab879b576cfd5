"""The manual's examples run, each page from top to bottom, and the commands in messages are right."""

import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from madr_stream.errors import extra

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize("page", ["python.md", "tables.md", "targets.md", "streaming.md"])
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


def test_the_way_from_a_table_to_sql(cli):
    """On made-up flights, with the columns that the page names."""
    random, text = np.random.default_rng(0), (DOCS / "table-to-sql.md").read_text(encoding="utf-8")
    for name, start, carriers in (("flights", "2013-01-01", "UA AA"), ("january", "2014-01-01", "UA AA ZZ")):
        hours = pd.to_timedelta(random.integers(700, size=600), "h")
        frame = pd.DataFrame({"time_hour": pd.Timestamp(start, tz="UTC") + hours, "flight": range(600)})
        frame = frame.assign(carrier=random.choice(carriers.split(), 600), distance=random.gamma(4, 250, 600))
        frame["air_time"] = (frame.distance / 8 + 9 * (frame.carrier == "AA") + random.normal(size=600)).mask(
            frame.flight % 50 == 0
        )
        frame.to_csv(f"{name}.csv", index=False)
    names = {}
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", "").splitlines() * (language == "sh"):
            cli(*shlex.split(line)[1:])
    assert len(names["scores"]) == 600
    np.testing.assert_allclose(names["scores"], pd.read_parquet("scores.parquet").astype(float), 1e-9)


@pytest.mark.parametrize("name", ["tables", "filters", "zarr", "remote", "plot", "cluster"])
def test_the_command_in_a_message_installs_the_whole_extra(name):
    project = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]
    packages = [requirement.partition(">")[0] for requirement in project["optional-dependencies"][name]]
    assert shlex.split(extra(name).partition(": ")[2]) == ["pip", "install", *packages]
    assert set(project["optional-dependencies"][name]) <= set(project["optional-dependencies"]["test"])
