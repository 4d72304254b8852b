"""A library that another happens to bring along today must still be declared."""

import ast
import re
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGE_OF = {"PIL": "pillow", "orbax": "orbax_checkpoint"}


def test_every_library_that_the_package_imports_is_a_dependency():
    imported = set()
    for file in (ROOT / "specjax").rglob("*.py"):
        if file.parts[-2:] == ("peers", "protocol.py"):  # it runs in a Python that has torch
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["audio"]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in listed}
    assert "jax" in imported and "torch" not in declared
    assert {PACKAGE_OF.get(name, name) for name in imported - sys.stdlib_module_names} - declared == {"specjax"}


def test_the_pins_are_in_range_and_the_cuda_builds_share_jaxs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {canonicalize_name(each.name): each.specifier for each in map(Requirement, project["dependencies"])}
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements" / "base.txt").read_text(), re.MULTILINE))
    assert [name for name, allowed in ranges.items() if pins[name] not in allowed] == []
    for build in ("cuda12", "cuda13"):
        assert [Requirement(line).specifier for line in project["optional-dependencies"][build]] == [ranges["jax"]]
    assert "0.11.2" in ranges["jax"] and "5.17.0" in ranges["transformers"]
