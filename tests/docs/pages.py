"""The pages of the manual, and the examples in them."""

import dataclasses
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = sorted((ROOT / "examples").glob("*.py"))

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Z_]+)=(.*)")


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str


def blocks(page):
    return [Block(language or "sh", text) for language, text in _FENCED.findall(page.read_text())]


def prose(page):
    return _FENCED.sub("", page.read_text())


def commands(text):
    """The words of each command in a shell block, with its variables put in, and less any environment before it."""
    variables = {}
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"\$([A-Z_]+)", lambda name: variables[name[1]], line), comments=True)
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]] = assignment[2]
            del words[0]
        if words:
            yield words


def page_id(page):
    return page.parent.name if page.name == "README.md" and page.parent != ROOT else page.stem
