"""What users' code and scripts rely on stays as tests/golden/surface.txt has it."""

import re

import pytest

import specjax
from tests import surface
from tests.docs.pages import PAGES, PROGRAMS


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_public_is_removed_or_changed(current):
    if gone := sorted(surface.saved() - current):
        lines = [*(f"- {line}" for line in gone), *(f"+ {line}" for line in sorted(current - surface.saved()))]
        advice = f"This breaks users. If that is meant, delete the lines marked - from {surface.SNAPSHOT.name}:"
        pytest.fail("\n".join([advice, *lines]), pytrace=False)


def test_everything_public_is_in_the_snapshot(current):
    if new := sorted(current - surface.saved()):
        pytest.fail("\n".join(["Run `python -m tests.surface` to add:", *new]), pytrace=False)


def test_the_docs_describe_every_exported_name():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert {*dir(specjax), *specjax.decode.__all__, *specjax.model.__all__} - words == set()


def test_the_snapshot_has_no_name_that_the_user_docs_lack():
    """A command's help shows its flags, so those are not looked for. A flag stands for the setting of its name."""
    pages = [page for page in PAGES if page.parent.name in ("guide", "reference")]
    text = " ".join(page.read_text() for page in [*pages, *PROGRAMS])
    flags = [flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", text)]
    words = {*re.findall(r"\w+", text), *flags, "__call__"}
    lines = [line for line in surface.saved() if line.startswith("specjax")]
    members = {name for line in lines for name in re.findall(r"\.([A-Za-z_]\w*)", line.partition("=")[0])}
    options = {name for line in lines for name in re.findall(r" (\w+)=", line)}
    assert (members | options) - words == set()


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, new=3: None, False),
        (lambda a, b=1, new=3, *, c=2: None, False),
        (lambda a, new=3, b=1, *, c=2: None, True),
        (lambda a, b=1, *, new, c=2: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda renamed, b=1, *, c=2: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_a_line_goes_when_an_old_call_would_break(changed, breaks):
    before = set(surface.signature("f", lambda a, b=1, *, c=2: None))
    assert bool(before - set(surface.signature("f", changed))) == breaks
