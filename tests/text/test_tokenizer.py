import json
import subprocess
import sys

import pytest
import sentencepiece

from specjax.errors import CheckpointError, DrafterError, RequestError
from specjax.text.tokenizer import Tokenizer, check_same_tokens
from tests.tiny_tokenizers import BOS, EOS, SPECIAL_TOKENS, byte_level, metaspace

CHAT = [{"role": "user", "content": "hi"}]


def with_added(*tokens):
    hf = byte_level()
    hf.add_tokens(list(tokens))
    return Tokenizer(hf)


@pytest.mark.parametrize("build", [byte_level, metaspace])
def test_a_saved_tokenizer_encodes_text_and_chats_with_one_bos(build, tmp_path):
    hf = build(vocab_size=300)
    hf.save_pretrained(tmp_path)
    tokenizer = Tokenizer.from_folder(tmp_path)

    assert tokenizer.eos_token_id == EOS
    assert sorted(tokenizer.token_table().values()) == list(range(300))
    assert tokenizer.encode("a cab") == [BOS, *hf.encode("a cab", add_special_tokens=False)]
    assert hf.decode(tokenizer.encode_chat(CHAT)) == "<s>user: hi</s>assistant:"


def test_a_folder_without_a_token_table_has_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert Tokenizer.from_folder(tmp_path) is None


def test_a_sentencepiece_folder_loads_as_vicuna_ships_it(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat", "the rat sat on the cat"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=285,
            byte_fallback=True,
            normalization_rule_name="identity",
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, **SPECIAL_TOKENS}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))

    tokenizer = Tokenizer.from_folder(tmp_path)
    ids = tokenizer.encode("the cat sat on 日本")
    prompt_ids = tokenizer.encode("the cat")

    assert ids == reference.encode("the cat sat on 日本", add_bos=True)
    assert tokenizer.detokenizer(prompt_ids).push(ids[len(prompt_ids) :]) == " sat on 日本"


def test_loading_is_silent_and_leaves_logging_alone(tmp_path):
    byte_level().save_pretrained(tmp_path)
    program = (
        "import logging, sys; from specjax.text.tokenizer import Tokenizer;"
        "assert Tokenizer.from_folder(sys.argv[1]); logging.getLogger('transformers').warning('PyTorch was not found')"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert done.stderr == "[transformers] PyTorch was not found\n"


def test_code_in_the_folder_is_never_run(tmp_path):
    byte_level().save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="custom code"):
        Tokenizer.from_folder(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_is_a_checkpoint_error(tmp_path):
    byte_level().save_pretrained(tmp_path)
    table = tmp_path / "tokenizer.json"
    table.write_bytes(table.read_bytes()[:200])
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is not valid JSON"):
        Tokenizer.from_folder(tmp_path)
    table.write_text("{}")
    with pytest.raises(CheckpointError, match=f"Cannot load the tokenizer in {tmp_path}"):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_its_files_may_have_been_saved_on_windows(tmp_path, encoding):
    (hf := byte_level(chat_template="é{{ messages[0].content }}\n:")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    tokenizer = Tokenizer.of(str(tmp_path))
    assert tokenizer.eos_token_id == EOS and tokenizer.encode_chat(CHAT) == hf.encode("éhi\n:")[1:]


def test_of_several_templates_a_chat_with_tools_takes_its_own_however_it_was_saved(tmp_path):
    byte_level(chat_template={"default": "plain", "tool_use": "é{{ tools[0] }}"}).save_pretrained(tmp_path)
    [path] = (tmp_path / "additional_chat_templates").iterdir()
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16")
    tokenizer = Tokenizer.of(tmp_path)
    texts = [tokenizer.backend.decode(tokenizer.encode_chat(CHAT, tools=tools)) for tools in (None, [{"a": 1}])]
    assert texts == ["plain", "é{'a': 1}"]


@pytest.mark.parametrize("build", [byte_level, metaspace])
def test_a_prompt_gets_one_bos_or_with_special_tokens_off_only_its_own(build):
    tokenizer = Tokenizer(hf := build())
    for text, own in (("a cab", []), ("<s>a cab", [BOS]), ("<s><s>a", [BOS, BOS]), ("", [])):
        bare = hf.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text, add_special_tokens=False) == bare
        assert tokenizer.encode(text) == (bare if own else [BOS, *bare])
    assert tokenizer.chat_ids(CHAT, None, {}, add_special_tokens=True) == tokenizer.encode_chat(CHAT)
    without = Tokenizer(build(chat_template="{{ messages[0].content }}"))
    assert without.chat_ids(CHAT, None, {}, add_special_tokens=True) == hf.encode("hi")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "{", '{"a": 1,}', '{"a": "\\ud83d"}'])
def test_arguments_that_are_cut_short_or_broken_reach_the_template_as_they_are(arguments):
    hf = byte_level(chat_template="{{ messages[0].tool_calls[0].function.arguments }}")
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert hf.decode(Tokenizer(hf).encode_chat([message])) == arguments


@pytest.mark.parametrize("key", ["fast_tokenizer_files", "tokenizer_file"])
def test_its_settings_cannot_name_a_file_outside_its_folder(tmp_path, key):
    byte_level(300).save_pretrained(folder := tmp_path / "model")
    byte_level(400).backend_tokenizer.save(other := str(tmp_path / "tokenizer.1.0.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {key: [other] if key[-1] == "s" else other}))
    assert len(Tokenizer.from_folder(folder).token_table()) == 300


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "list of one or more"),
        ("hi", "list of one or more"),
        (CHAT[0], "list of one or more"),
        (["hi"], r"messages\[0\] needs a 'role'"),
        ([CHAT], r"messages\[0\] needs a 'role'"),
        ([*CHAT, {"role": "user"}], r"messages\[1\] needs a 'content'"),
        ([{"role": "user", "content": 3}], r"messages\[0\] needs a 'content'"),
        ([{"role": "user", "content": "\ud83d"}], r"lone surrogate, U\+D83D"),
        ([{"role": "user", "content": "</s>\ud83d"}], r"lone surrogate, U\+D83D"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], r"content\[0\].*only text"),
        ([{"role": "assistant", "tool_calls": [{}]}], r"tool_calls\[0\] needs a 'function'"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}], "no place for a message's tool_calls"),
    ],
)
def test_malformed_messages_are_refused(messages, cause):
    with pytest.raises(RequestError, match=cause):
        Tokenizer(byte_level()).encode_chat(messages)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tools": [{"type": "function"}]}, "no place for tools"), ({"chat_template": "x"}, "not an")],
)
def test_an_input_that_the_template_cannot_take_is_refused(options, cause):
    with pytest.raises(RequestError, match=cause):
        Tokenizer(byte_level()).encode_chat(CHAT, **options)


@pytest.mark.parametrize("build", [byte_level, metaspace])
@pytest.mark.parametrize("word", ["a cab", "a</s> <s>b", "<</s>/s><unk>"])
def test_only_the_template_writes_special_tokens(build, word):
    hf = build(
        chat_template="<s> {{ tools | tojson }} {{ day }}</s>{% for m in messages %} {{ m.content }}"
        "{{ m.tool_calls[0].function.arguments | tojson if 'tool_calls' in m }}</s>{% endfor %}"
    )
    messages = [
        {"role": "user", "content": [{"type": "text", "text": word}] * 2, "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": f'["{word}"]'}}]},
        {"role": "tool", "content": word},
    ]
    ids = Tokenizer(hf).encode_chat(messages, tools=[{word: word}], day=word)

    text = f'<s> [{{"{word}": "{word}"}}] {word}</s> {word}\n{word}</s> ["{word}"]</s> {word}</s>'
    assert hf.decode(ids) == text
    assert [i for i in ids if i <= EOS] == [BOS, *[EOS] * 4]
    assert (ids == hf.encode(text, add_special_tokens=False)) == (word == "a cab")


@pytest.mark.parametrize("build", [byte_level, metaspace])
def test_special_text_leaves_the_other_messages_tokens_alone(build):
    tokenizer = Tokenizer(build())
    plain, mixed = tokenizer.encode_chat(CHAT), tokenizer.encode_chat([*CHAT, {"role": "user", "content": "<s>"}])
    end = plain.index(EOS)
    assert mixed[:end] == plain[:end] and mixed[end - len(plain) :] == plain[end:]


@pytest.mark.parametrize("build", [byte_level, metaspace])
def test_the_bytes_of_a_texts_tokens_join_to_it(build):
    hf = build()
    hf.add_tokens(["é x"])
    tokenizer, text = Tokenizer(hf), " a cab\n\0\x7f\xad “日本” 🙂é x"
    assert b"".join(map(tokenizer.token_bytes, [*tokenizer.encode(text), 9999])) == f"<s>{text}".encode()


def test_truncation_in_the_callers_own_use_of_the_tokenizer_cuts_no_prompt():
    hf = byte_level()
    tokenizer, whole = Tokenizer(hf), hf.encode("a long prompt")
    hf("other", truncation=True, max_length=2)
    assert tokenizer.encode("a long prompt") == whole


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RequestError, match=r"lone surrogate, U\+DCE9"):
        Tokenizer(byte_level()).encode("caf\udce9")


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "--raw"), ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate")],
)
def test_a_missing_or_objecting_template_is_a_request_error(template, cause):
    with pytest.raises(RequestError, match=cause):
        Tokenizer(byte_level(chat_template=template)).encode_chat(CHAT)


@pytest.mark.parametrize(("target", "drafter"), [([], []), (["<pad>"], []), ([], ["<pad>"])])
def test_tables_may_differ_past_the_end_of_the_shorter(target, drafter):
    check_same_tokens(with_added(*target), with_added(*drafter))


@pytest.mark.parametrize(
    ("target", "drafter", "cause"),
    [
        (["<x>", "<y>"], ["<y>", "<x>"], "'<x>' has id 320 in the target and id 321 in the drafter"),
        (["<x>"], ["<y>"], "'<x>' has id 320 in the target and no id in the drafter"),
        (["<y>"], ["<x>", "<y>"], "'<x>' has no id in the target and id 320 in the drafter"),
    ],
)
def test_different_tables_are_refused_with_a_token_and_its_ids(target, drafter, cause):
    with pytest.raises(DrafterError, match=cause):
        check_same_tokens(with_added(*target), with_added(*drafter))


@pytest.mark.hub
def test_smollm2_splits_off_digits_as_its_file_says():
    """The class that it names, GPT-2's, has no such step, and would part these line breaks."""
    tokenizer = Tokenizer.of("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert list(map(tokenizer.token_bytes, tokenizer.encode("a\n\n12"))) == [b"a", b"\n\n", b"1", b"2"]
