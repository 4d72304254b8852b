"""`generate` and `chat` over a stand-in for the engine, whose prompts say what is to happen to them."""

import dataclasses
import io
import json
import os
import signal
import sys

import pytest

from specjax import Delta, GenerationError, RequestError, Result, Stats
from specjax.cli import main
from specjax.cli.batch import answer_in_order

CLEAR = "\x1b[2J"


def result(text, index=0):
    fields = dict.fromkeys(field.name for field in dataclasses.fields(Result))
    fields |= {"token_ids": [1], "prompt_token_ids": [1], "stats": Stats(), "fidelity": "same text"}
    return Result(**fields | {"text": text, "index": index})


class Job:
    """A prompt that fails or never ends does so in its first sample."""

    def __init__(self, prompt, n=1):
        if prompt.startswith("long"):
            raise RequestError("It is too long")
        self.prompt = prompt
        self.samples = [result(prompt.upper(), index) for index in range(n)]

    def results(self):
        if self.prompt == "nan":
            raise GenerationError("The logits were NaN")
        if self.prompt.startswith("SIG"):
            signal.raise_signal(getattr(signal, self.prompt))
        return self.samples

    def finished(self):
        return self.samples[self.prompt == "nan" or self.prompt.startswith("SIG") :]

    def cancel(self):
        pass


class LLM:
    is_encoder_decoder = False

    class tokenizer:
        def detokenizer(prompt):
            return None

    def apply_chat_template(self, messages):
        return messages[-1]["content"]

    def submit(self, prompt, params, group):
        return Job(prompt, params.n)

    def generate(self, prompts, params):
        pass

    def stream(self, prompt, params):
        yield Delta(index=0, text=prompt, token_ids=[1], drafted=[False], logprobs=None, result=None)
        Job(prompt).results()
        yield Delta(index=0, text="", token_ids=[], drafted=[], logprobs=None, result=result(prompt))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("specjax.cli.engine.Engine.load", lambda *_, **__: LLM())
    monkeypatch.setattr(os, "_exit", sys.exit)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(name, lines, *options):
        (tmp_path / "prompts.txt").write_text("\n".join(lines))
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        source = ["--prompts", str(tmp_path / "prompts.txt")] if name == "generate" else []
        with pytest.raises(SystemExit) as exit:
            main([name, "model", *source, *options])
        return exit.value.code, *capsys.readouterr()

    yield run
    signal.signal(signal.SIGINT, before)


def test_answers_go_out_in_order_while_few_prompts_are_held():
    submitted = []
    written = []

    def submit(prompt):
        submitted.append(prompt)
        assert len(submitted) - len(written) <= 4
        return Job(prompt)

    answer_in_order(map(str, range(1, 100)), submit, written.append, window=4)
    assert [(each.number, each.results[0].text) for each in written] == [(n, str(n)) for n in range(1, 100)]


def test_a_failure_is_one_line_and_the_rest_go_on(command):
    code, out, err = command("generate", ["long " * 99, "a", "nan", "b"])
    refused, failed, summary = err.splitlines()
    assert (code, out) == ("error: 2 of the 4 prompts failed", "A\n\nB\n") and summary.startswith("2 tokens at")
    assert refused.startswith('error: Prompt 1, "long long') and refused.endswith('...": It is too long')
    assert failed == 'error: Prompt 3, "nan": The logits were NaN'


def test_json_has_a_line_for_every_sample(command):
    _, out, _ = command("generate", ["nan", "long", "a"], "--json", "--params", '{"n": 2}')
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["prompt_number"], line["index"]) for line in lines] == [(n, i) for n in (1, 2, 3) for i in (0, 1)]
    outcomes = [line.get("error") or line["text"] for line in lines]
    assert outcomes == ["The logits were NaN", "NAN", "It is too long", "It is too long", "A", "A"]


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_loses_nothing_that_has_finished(command, monkeypatch, name, status):
    monkeypatch.setattr("specjax.engine.setup.capacity.most_rows", lambda _: 1)
    code, out, err = command("generate", ["a", name, *"b" * 98], "--json")
    assert code == status and [json.loads(line)["prompt_number"] for line in out.splitlines()] == [1, *range(3, 18)]
    assert err == "These prompts were not finished: 2, 18-100\n"


@pytest.mark.parametrize(("name", "lines"), [("generate", [CLEAR]), ("generate", [CLEAR] * 2), ("chat", [CLEAR])])
@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"\x1b[2J"), (False, CLEAR)])
def test_a_model_cannot_drive_the_terminal(command, monkeypatch, name, lines, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert command(name, lines)[1].split() == [shown] * len(lines)


def test_a_failed_prompt_cannot_either(command):
    assert r'"long\x1b[2J"' in command("generate", ["a", f"long{CLEAR}"])[2]


def test_chat_outlives_a_failure_and_ctrl_c_but_not_sigterm(command):
    code, out, err = command("chat", ["nan", "SIGINT", "a", "SIGTERM", "unread"])
    assert (code, out) == (143, "nan\nSIGINT\na\nSIGTERM") and err.count("error: The logits were NaN") == 1
