import pytest
import typer

import specjax
from specjax.cli import app, main


def commands(command, words=()):
    yield pytest.param(words, command, id=" ".join(words) or "specjax")
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, word))


def output(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("words", "command"), list(commands(typer.main.get_command(app))))
def test_help_cuts_nothing_at_80_columns(words, command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = output(capsys, *words, "--help")
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")}
    assert flags <= set(text.replace(",", " ").split())
    assert not [line for line in text.splitlines()[1:] if "…" in line or line.endswith("...") or len(line) > 80]


def test_version(capsys):
    assert output(capsys, "--version") == f"specjax {specjax.__version__}\n"
