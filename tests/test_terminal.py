import json
import logging
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import terminal

TEXTS = st.text(st.characters(max_codepoint=0xA0) | st.characters(codec="utf-8"))
RETITLE = "a\x1b]0;title\x07b"
SPELLED = r"a\x1b]0;title\x07b"


@settings(derandomize=True, deadline=None)
@given(TEXTS)
def test_only_tabs_and_line_ends_are_left_to_the_terminal(text):
    shown = terminal.printable(text).replace("\r\n", "\n")
    assert {each for each in shown if unicodedata.category(each) == "Cc"} <= {"\t", "\n"}
    assert json.loads(terminal.printable(json.dumps(text, ensure_ascii=False))) == text


def test_ordinary_text_is_untouched():
    text = "naïve\t[bold]日本語[/] 👩‍👩‍👧 \\x1b\r\nسَيف\n"
    assert terminal.printable(text) == text


@pytest.mark.parametrize(("is_terminal", "result"), [(True, SPELLED), (False, RETITLE)])
def test_a_result_is_exact_unless_it_goes_to_a_terminal(capsys, monkeypatch, is_terminal, result):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    terminal.show(RETITLE)
    terminal.say(RETITLE)
    assert capsys.readouterr() == (f"{result}\n", f"{SPELLED}\n")


def test_a_log_line_and_its_traceback_are_printable():
    error = ValueError(RETITLE)
    record = terminal.PrintableRecord("any", logging.ERROR, "", 0, "%s failed", (RETITLE,), (ValueError, error, None))
    assert logging.Formatter().format(record) == f"{SPELLED} failed\nValueError: {SPELLED}"
