"""Print pyproject.toml's requirements for running and testing, each pinned to its lowest stated version."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]

for requirement in project["dependencies"] + project["optional-dependencies"]["test"]:
    print(requirement.replace(">=", "==", 1))
