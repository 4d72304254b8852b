import re

import numpy as np
import pytest
import tokenizers

from specjax.errors import RequestError
from specjax.grammar import automaton as automaton_module
from specjax.grammar import limits
from specjax.grammar.automaton import FORCED
from tests.grammar_walks import compile_with, walks
from tests.tiny_tokenizers import BOS, EOS, UNK, byte_level, metaspace

SIZE, PADDED, OTHER_EOS = 400, 410, 399


@pytest.fixture(scope="module", params=[byte_level, metaspace])
def tokenizer(request):
    tokenizer = request.param(SIZE).backend_tokenizer
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def compiled(value, tokenizer, kind="regex"):
    return compile_with(tokenizer, PADDED, [EOS, OTHER_EOS])(kind, value)


def allowed(automaton, tokens=()):
    return set(np.flatnonzero(automaton.allowed(automaton.after(tokens))).tolist())


def forced(automaton, tokens):
    return automaton.states[automaton.after(tokens).state, FORCED]


def forced_text(automaton, tokenizer):
    ids = []
    while (token := forced(automaton, ids)) not in (-1, EOS):
        ids.append(token)
    return tokenizer.decode(ids), ids, token


@pytest.mark.parametrize("pattern", [" ?[a-c]+( [a-z]{2})* é😀", "[^\ufffd]{3}", "▁ <0x41>"])
def test_the_decoded_text_matches(tokenizer, pattern):
    for text in walks(compiled(pattern, tokenizer), tokenizer, 30):
        assert re.fullmatch(pattern, text), text


def test_every_spelling_of_a_text_is_allowed(tokenizer):
    automaton = compiled("ab", tokenizer)
    a, b, ab = map(tokenizer.token_to_id, ["a", "b", "ab"])
    assert automaton.after([a, b]) == automaton.after([ab]) == automaton.after([b], automaton.after([a])) is not None
    assert automaton.after([b, a, b]) is None


def test_only_tokens_with_text_are_allowed(tokenizer):
    automaton = compiled("(?s).+", tokenizer)
    assert not allowed(automaton) & {UNK, BOS, EOS, OTHER_EOS, *range(SIZE + 1, PADDED)}
    think = tokenizer.token_to_id("<think>")
    assert think in allowed(automaton)
    assert think in allowed(compiled("<think>a", tokenizer))
    assert think not in allowed(compiled("<thin", tokenizer))


def test_eos_is_allowed_where_the_text_is_complete_and_ends_it(tokenizer):
    automaton = compiled("a{2,3}", tokenizer)
    a = tokenizer.token_to_id("a")
    assert [{EOS, OTHER_EOS} <= allowed(automaton, [a] * count) for count in range(4)] == [False, False, True, True]
    ended = [a, a, OTHER_EOS]
    assert allowed(automaton, ended) == {EOS, OTHER_EOS}
    assert automaton.after([*ended, EOS]) == automaton.after(ended)
    assert [forced(automaton, tokens) for tokens in ([a] * 2, [a] * 3, ended)] == [-1, EOS, EOS]


def test_determined_text_is_forced_in_the_models_own_tokens(tokenizer):
    text, ids, last = forced_text(compiled("ab ac😀[xy]", tokenizer), tokenizer)
    assert (text, last) == ("ab ac😀", -1)
    assert [tokenizer.id_to_token(token)[-2:].strip("Ġ▁") for token in ids[:3]] == ["ab", "a", "c"]


def test_json_is_forced_through_its_whitespace(tokenizer):
    schema = {"properties": {"a": {"const": 1}, "b": {"type": "null"}}, "required": ["a", "b"]}
    text, _, last = forced_text(compiled(schema, tokenizer, "json_schema"), tokenizer)
    assert (text, last) == ('{"a": 1, "b": null}', EOS)


def test_no_way_leads_to_a_byte_that_the_vocabulary_lacks():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 3}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    assert allowed(compiled("aaz|bc", tokenizer)) == {1}
    with pytest.raises(RequestError, match="cannot spell"):
        compiled("az", tokenizer)


def test_no_way_leads_to_a_byte_that_only_a_longer_token_has():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 3, "cz": 4}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    automaton = compiled("aaz|bcz", tokenizer)
    assert (allowed(automaton), allowed(automaton, [1])) == ({1}, {4})


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(automaton_module, "MAX_CELLS", 500), (limits, "MAX_STEPS", 5000)]
)
def test_too_much_is_refused(tokenizer, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    compiled("a{3}", tokenizer)
    with pytest.raises(RequestError, match=f"too large.*more than {value:,}"):
        compiled("a{900}", tokenizer)


def test_a_token_does_what_its_bytes_do_one_by_one():
    """Whatever they push, pop and count, within the limits of one token."""
    tokenizer = byte_level(260).backend_tokenizer
    random = np.random.default_rng(0)
    added = {"".join(random.choice(list('[[]]{}"",:a1'), random.integers(2, 7))) for _ in range(3000)}
    single = {character: tokenizer.token_to_id(character) for character in '[]{}",:a1'}
    tokenizer.add_tokens(sorted(added))
    text = {"type": "string", "minLength": 1, "maxLength": 5}
    array = {"type": "array", "items": {"$ref": "#"}, "minItems": 2, "maxItems": 3}
    schema = {"anyOf": [text, array, {"type": "object"}, {"const": 1}]}
    automaton = compile_with(tokenizer, tokenizer.get_vocab_size())("json_schema", schema)

    acted = 0
    for prefix in ["", "[", '["a', '["aaaa', "[1,1,1", '[[1,"a', "[1,[1,[1,1", '{"a":[[[[1', '[1,{"a":{"a":"', '[{"']:
        start = automaton.after(single[character] for character in prefix)
        for token in added:
            way = [automaton.after([single[each] for each in token[:end]], start) for end in range(len(token) + 1)]
            if way[-1]:
                depths = np.array([len(position.frames) for position in way])
                pushes = (depths - np.minimum.accumulate(depths)).max()
                if pushes > limits.MAX_PUSHES or depths[0] - depths.min() > limits.MAX_POPS:
                    way[-1] = None
            assert automaton.after([tokenizer.token_to_id(token)], start) == way[-1], (prefix, token)
            acted += bool(way[-1] and way[-1].frames != start.frames)
    assert acted > 500
