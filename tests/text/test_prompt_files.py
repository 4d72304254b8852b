import csv
import io
import json
import random
import tracemalloc
from pathlib import Path

import pytest

from specjax.errors import RequestError
from specjax.text import prompt_files
from specjax.text.prompt_files import Question, read_prompts, read_stream
from tests.mutations import mutate

A, B = "é\u2028b, c; d", 'say "e"'
SAME_PROMPTS = [
    ("a.txt", f"{A}\n\n \n{B}"),
    ("a.JSON", json.dumps([A, {"Prompt": B}], indent=2)),
    ("a.json", f"{json.dumps(A)}\n{json.dumps(B)}\n"),
    ("a.jsonl", f"{json.dumps({'turns': [A]})}\n\n{json.dumps({'prompt': B, 'turns': None})}\n"),
    ("a.jsonl", json.dumps([A, B], indent=2)),
    ("a.csv", f'prompt\n{A}\n\n"say ""e"""\n'),
    ("a.csv", f'Prompts\n\nid, PROMPT ,\n1, "{A}",\n,,\nid,prompt,\n2,{B},\n'),
    ("a.CSV", f'sep=;\nMy prompts, 2nd try;\n;\nPrompt;Id\n"{A}";1\n"say ""e""";2'),
    ("a.tsv", f"\tprompt\n0\t{A}\n1\t{B}\n"),
    ("a.csv", f'turns|category\n"[""{A}""]"|\n{json.dumps([B])}|all\n'),
]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
@pytest.mark.parametrize(("name", "text"), SAME_PROMPTS)
def test_files_as_people_save_them(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read_prompts(tmp_path / name) == [Question((A,)), Question((B,))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), SAME_PROMPTS)
def test_files_that_were_joined_give_the_prompts_of_each(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(f"{text}\r\n".encode(encoding) * 3)
    assert read_prompts(tmp_path / name) == [Question((A,)), Question((B,))] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,prompt\n1,a\n\ufeffMarch;\nPrompt;Category\nb;all\n"),
        ("a.csv", '"prompt"\n"a"\ufeff"prompt"\n"b"'),
        ("a.csv", "prompt\na\n\ufeffb\n\ufeff"),
        ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n"),
        ("a.csv", "Mine\n\nprompt\na\nMine\n\nprompt\nb\n"),
        ("a.csv", "b\nprompt\na\nb\n"),
        ("a.jsonl", '{"prompt": "a"}\ufeff{"prompt": "b"}'),
        ("a.json", '["a"]\ufeff\ufeff["b"]'),
        ("a.txt", "\ufeff\ufeffa\ufeff\nb"),
    ],
)
def test_other_ways_that_files_are_joined(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_prompts(tmp_path / name) == [Question(("a",)), Question(("b",))]


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '"\\"a\ufeffb"'), ("a.csv", 'prompt\n"""a\ufeffb"')])
def test_a_mark_inside_a_string_or_a_cell_is_text(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_prompts(tmp_path / name) == [Question(('"a\ufeffb',))]


@pytest.mark.parametrize(("name", "start", "line"), [("a.csv", "id,text\n", "1,ab\n"), ("a.jsonl", "", '"ab"\n')])
def test_entries_are_read_one_at_a_time(tmp_path, monkeypatch, name, start, line):
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 2**15)  # so much is set aside for a read, and never touched
    (tmp_path / name).write_text(start + line * 5000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in prompt_files.read_entries(tmp_path / name)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 8 * (tmp_path / name).stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path, delimiter):
    rng, limit = random.Random(0), csv.field_size_limit()
    words = ["prompt", "text", "é", *',;\t|"\n ']
    rows = [["a" + "".join(rng.choices(words, k=8)), f"kind {n}"] for n in range(200)] + [["a" * (limit + 1), "long"]]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Prompt", "Category"], *rows])
    assert read_prompts(tmp_path / "a.csv") == [Question((prompt,), category) for prompt, category in rows]
    assert csv.field_size_limit() == limit


def test_rows_that_look_like_a_header_are_not_taken_for_it(tmp_path):
    prompts = ["Hi", "Rank: word, text, page"]
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *prompts]))
    assert read_prompts(tmp_path / "a.csv") == [Question((prompt,)) for prompt in prompts]


def test_a_path_may_have_spaces_accents_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mes idées.txt").write_text("a")
    assert read_prompts(Path("~/mes idées.txt")) == [Question(("a",))]
    with pytest.raises(RequestError, match="Cannot read ~no-such-user"):
        read_prompts(Path("~no-such-user/a.txt"))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'"a"\n\n{"prompt": \n', "line 3: not valid JSON"),
        ("a.json", b'[\n"a"\n"b"]', "line 3: not valid JSON"),
        ("a.jsonl", b'"a"\n{"text": "b"}', "line 2: expected"),
        ("a.jsonl", b'"a"\n""', "line 2: the prompt is empty"),
        ("a.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: two of its fields"),
        pytest.param("a.jsonl", b'"a"\n' + b"[" * 10**6, "line 2: this JSON is too large", id="deep"),
        ("a.txt", b"\xef\xbb\xbfa\r\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", "Ċ\nb\n".encode("utf-16") + b"c", "line 3: this is not UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0", "as text, CSV or JSON"),
        ("a.txt", "a\nb\ufeffc".encode(), "line 2: a byte-order mark .* end the first with a line break"),
        ("a.csv", "prompt\na\ufeffTitle\nprompt\nb".encode(), "line 2: a byte-order mark"),
        ("a.csv", "prompt\na\n\ufeffid,prompt\n1,b,c".encode(), "line 4: this row has 3 cells"),
        ("a.jsonl", '"a"\n\ufeff"b"\n{'.encode(), "line 3: not valid JSON"),
        ("a.txt", b"\n \n", "no prompts"),
        ("a.csv", b"prompt\n", "no prompts"),
        ("a.csv", b"question\na", "line 1: expected a header row with one of the columns prompt"),
        ("a.csv", b"Prompt\n\nid,prompt\n1,a", "line 3: this or line 1 could be the header"),
        ("a.csv", b"Title\nprompt,Prompt\na,b", "line 2: two columns"),
        ("a.csv", b'id,prompt\n1,"a\nb"\n2,c, d', "line 4: this row has 3 cells and the header has 2"),
        ("a.csv", b"id,prompt,category\na,b", "line 2: this row has 2 cells"),
        ("a.csv", b"id,prompt\n1,a\n2,", "line 3: the prompt or text is empty"),
        ("a.csv", b'prompt\na\n"b\nc\nd', "line 3: not valid CSV"),
        ("a.csv", b"turns\n['a']", "line 2: not valid JSON"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_prompts(tmp_path / name)


def test_a_file_over_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "_read_stream", lambda *_: pytest.fail("it was read"))
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(prompt_files.MAX_FILE_BYTES + 1)
    with pytest.raises(RequestError, match="larger than the limit of 1024 MiB"):
        read_prompts(tmp_path / "a.txt")


def test_a_stream_is_read_no_further_than_the_limit(monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 4)
    assert read_stream(io.BytesIO(b"four"), "stdin") == "four"
    with pytest.raises(RequestError, match="stdin is larger"):
        read_stream(stream := io.BytesIO(b"a" * 99), "stdin")
    assert stream.tell() == 5


@pytest.mark.parametrize(("name", "text"), SAME_PROMPTS)
def test_fuzzed_files_are_read_or_refused_in_one_line(tmp_path, name, text):
    rng, path, refused, trials = random.Random(0), tmp_path / name, 0, 300
    for _ in range(trials):
        path.write_bytes(mutate(text.encode(rng.choice(["utf-8", "utf-8", "utf-16"])), rng))
        try:
            assert all(isinstance(turn, str) and turn for question in read_prompts(path) for turn in question.turns)
        except RequestError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
            refused += 1
    assert 0 < refused < trials


@pytest.mark.parametrize(("suffix", "last"), [("jsonl", "Name a prime."), ("csv", 'Say "yes"; then stop')])
def test_the_examples_in_the_docs(tmp_path, request, suffix, last):
    page = (request.config.rootpath / "docs/reference/files.md").read_text()
    (path := tmp_path / f"example.{suffix}").write_text(page.split(f"```{suffix}\n")[1].split("```")[0])
    first, *_, final = read_prompts(path)
    assert (first.turns[0], final.turns[0]) == ("Why is the sky blue?", last)
