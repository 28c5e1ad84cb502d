"""Prints each dependency at the lowest version that pyproject.toml allows, then the test tools."""

import re
import tomllib
from pathlib import Path


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
needed = {name_of(requirement): requirement for requirement in project["dependencies"]}
for name, requirement in needed.items():
    (floor,) = re.findall(r">=([\w.]+)", requirement)
    print(f"{name}=={floor}")
for requirement in project["optional-dependencies"]["dev"]:
    if name_of(requirement) not in needed:
        print(requirement)
