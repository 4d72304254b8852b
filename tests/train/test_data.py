import csv
import dataclasses
import json
import random

import numpy as np
import pytest

from specjax.errors import ConfigError, RequestError
from specjax.text import tokenizer as tokenizer_module
from specjax.text.tokenizer import Tokenizer
from specjax.train.data.batches import Batches, commonest_tokens, hold_out
from specjax.train.data.examples import Example, read_data
from specjax.train.data.quoting import Exchange, quoting_prompts
from specjax.train.settings import Settings
from tests.tiny_tokenizers import BOS, byte_level

HF = byte_level()
TURNS = [("system", "be brief"), ("user", "one"), ("assistant", "first"), ("user", "two"), ("assistant", "second")]
OPENAI = {"messages": [{"role": role, "content": text} for role, text in TURNS]}
SHAREGPT = {
    "conversations": [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": text} for r, text in TURNS]
}


def plan(devices=1, on_cpu=True, hidden_size=64, memory=2**34, **settings):
    shape = {"memory": memory, "hidden_size": hidden_size, "vocab_size": 320, "max_positions": 192}
    return Settings(**settings).for_machine(on_cpu=on_cpu, devices=devices, **shape)


def read(tmp_path, *entries, **settings):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(entry if isinstance(entry, str) else json.dumps(entry) for entry in entries))
    return read_data(plan(data=(path,), **settings), Tokenizer(HF))


@pytest.mark.parametrize("entry", [OPENAI, SHAREGPT])
def test_only_the_assistants_tokens_are_taught(tmp_path, entry):
    [example], [] = read(tmp_path, entry)
    assert HF.decode(example.tokens) == HF.apply_chat_template(OPENAI["messages"], tokenize=False)
    assert HF.decode(example.tokens[example.taught]) == " first</s> second</s>"


@pytest.mark.parametrize("entry", ['"hi"', {"prompt": "hi"}, {"turns": ["hi", "and"]}])
def test_a_prompt_is_left_for_the_target_to_answer(tmp_path, entry):
    unanswered = {"messages": [{"role": "user", "content": "hi"}]}
    [], prompts = read(tmp_path, entry, unanswered)
    assert HF.batch_decode(list(map(list, prompts))) == ["<s>user: hi</s>assistant:"] * 2
    assert HF.decode(list(read(tmp_path, entry, raw=True)[1][0])) == "<s>hi"


def test_a_table_gives_what_json_lines_give(tmp_path):
    with (tmp_path / "data.csv").open("w", encoding="utf-16", newline="") as file:
        rows = [[json.dumps(OPENAI["messages"]), "", ""], ["", "a;\nb", ""], ["", "", "hi"]]
        csv.writer(file, delimiter=";").writerows([["My data"], ["Messages", "Text", "Prompt"], *rows])
    examples, prompts = read_data(plan(data=(tmp_path / "data.csv",)), Tokenizer(HF))
    expected, expected_prompts = read(tmp_path, OPENAI, {"text": "a;\nb"}, {"prompt": "hi"})
    assert len(examples) == 2 and prompts == expected_prompts
    np.testing.assert_equal(list(map(dataclasses.astuple, examples)), list(map(dataclasses.astuple, expected)))


def test_a_folder_of_text_is_cut_into_pieces_that_lose_nothing(tmp_path):
    (tmp_path / "a.txt").write_text(text := "some words\n" * 30)
    (tmp_path / ".hidden").write_bytes(b"\0")
    pieces, [] = read_data(plan(data=(tmp_path,), max_length=32), Tokenizer(HF))
    assert {(piece.tokens[0], len(piece.tokens)) for piece in pieces[:-1]} == {(BOS, 32)}
    assert "".join(HF.decode(piece.tokens[piece.taught]) for piece in pieces) == text


class Watched(Tokenizer):
    """Notes the size of each text that it encodes."""

    def __init__(self, monkeypatch):
        super().__init__(HF)
        self.sizes = []
        real = tokenizer_module._ids
        monkeypatch.setattr(tokenizer_module, "_ids", lambda *args: self.sizes.append(len(args[1])) or real(*args))


def turns(count, content):
    return [{"role": ("user", "assistant")[number % 2], "content": content} for number in range(count)]


@pytest.mark.parametrize(
    "entry",
    [
        lambda scale: {"text": "some words\n" * 30_000 * scale},
        lambda scale: {"prompt": "some words\n" * 30_000 * scale},
        lambda scale: {"messages": turns(1, "some words\n" * 30_000 * scale)},
        lambda scale: {"messages": [*turns(1, "hi"), turns(2, "some words\n" * 30_000 * scale)[1]]},
        lambda scale: {"messages": turns(3000 * scale, "some words" * 10)},
    ],
    ids=["text", "prompt", "question", "reply", "turns"],
)
def test_a_larger_entry_gives_the_tokenizer_no_more_at_once(tmp_path, monkeypatch, entry):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(entry(3)))
    tokenizer = Watched(monkeypatch)
    read_data(plan(data=(path,), max_length=32), tokenizer)
    assert max(tokenizer.sizes, default=0) < 0.35 * path.stat().st_size
    assert sum(tokenizer.sizes) < 1.1 * path.stat().st_size


def test_the_start_of_a_huge_conversation_is_taught_as_that_of_a_short_one(tmp_path):
    short, huge = (
        read(tmp_path, {"messages": turns(count, "words " * 4)}, max_length=100)[0][0] for count in (8, 12_000)
    )
    assert len(huge.tokens) == 100 and huge.taught.any()
    np.testing.assert_equal(dataclasses.astuple(huge), dataclasses.astuple(short))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{"text": ', "not valid JSON"),
        ({"question": "hi"}, 'expected "messages"'),
        ({"prompt": 3}, "expected a string"),
        ({"messages": []}, "a conversation must be a list"),
        ({"messages": [{"role": "user", "content": 3}]}, r"messages\[0\] needs a 'content'"),
        ({"conversations": [{"from": "robot", "value": "hi"}]}, r"messages\[0\] has the unknown role 'robot'"),
        ('{"text": "\\ud800"}', "The prompt holds a lone surrogate"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, entry, cause):
    with pytest.raises(RequestError, match=f"^[^,]*data.jsonl, line 3: {cause}"):
        read(tmp_path, OPENAI, "", entry)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kind": "eagle"}, "--kind must be eagle3, medusa, dflash or dspark"),
        ({"minutes": float("nan")}, "--minutes must be a number above 0"),
        ({"accumulate": 0}, "--accumulate must be an integer from 1"),
        ({"dtype": "float16"}, "--dtype must be"),
        ({"max_length": 193}, "only 192 positions"),
        ({"draft_vocab": 321}, "only 320 tokens"),
        ({"batch_size": 3, "devices": 2}, "2 devices cannot share"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        plan(**settings)


def test_each_example_is_held_out_or_in_exactly_one_batch():
    examples = [Example.answered([1], [length] * length) for length in range(2, 63)]
    training, held_out = hold_out(examples, seed=0)
    batches = list(Batches(training, plan(max_length=64, batch_size=4).rows))
    assert {batch.tokens.shape for batch in batches} == {(4, 16), (4, 32), (4, 48), (4, 64)}
    taught = [part.tokens[part.taught] for part in batches + held_out]
    assert len(held_out) == 2
    assert np.bincount(np.concatenate(taught))[2:].tolist() == list(range(2, 63))


def test_a_short_run_on_an_accelerator_has_the_same_batches_in_two_widths():
    examples = [Example.answered([1], [length] * length) for length in np.random.default_rng(0).integers(2, 63, 50)]
    short = plan(on_cpu=False, max_length=64, minutes=4, batch_size=4)
    few, many = (Batches(examples, each.rows) for each in (short, plan(max_length=64, batch_size=4)))
    assert set(few.widths) == {16, 64}
    for a, b in zip(few, many, strict=True):
        np.testing.assert_array_equal(a.tokens[a.taught], b.tokens[b.taught])


def test_by_default_an_accelerators_batches_have_as_many_tokens_at_any_width():
    examples = [Example.answered([1], [length] * length) for length in np.random.default_rng(0).integers(2, 63, 2000)]
    batches = list(Batches(examples, plan(on_cpu=False, hidden_size=4096, max_length=64, minutes=4).rows))
    assert {batch.tokens.shape for batch in batches} == {(256, 16), (64, 64)}
    taught = [np.concatenate([part.tokens[part.taught] for part in parts]) for parts in (batches, examples)]
    np.testing.assert_array_equal(*map(np.sort, taught))


@pytest.mark.parametrize(
    ("hidden_size", "gigabytes", "tokens"), [(576, 100, 12_288), (576, 9, 4096), (64, 100, 16_384), (4096, 100, 4096)]
)
def test_a_narrow_model_gets_larger_batches_if_there_is_room(hidden_size, gigabytes, tokens):
    assert plan(on_cpu=False, hidden_size=hidden_size, memory=gigabytes * 10**9, max_length=64).rows[64] == tokens // 64


@pytest.mark.parametrize("width", [8, 190, 700])
def test_prompts_that_quote_earlier_answers_fit_their_width(width):
    tokenizer = Tokenizer(HF)
    exchanges = [Exchange(f"Why {n}?", tokenizer.encode(f"Because {{of}} {n}. " * n)) for n in range(1, 9)]
    prompts = quoting_prompts(exchanges, 30, width, tokenizer, random.Random(0))
    assert all(len(prompt) <= width and "Because {of}" in HF.decode(prompt) for prompt in prompts)
    assert max(map(len, prompts)) > width // 2 if width > 8 else not prompts


def test_the_draft_vocabulary_counts_only_taught_tokens():
    assert commonest_tokens([Example.answered([7, 7, 7], [9, 5, 9])], size=3, vocab_size=10).tolist() == [0, 5, 9]
