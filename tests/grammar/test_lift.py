import re

import numpy as np
import pytest
import tokenizers

from specjax.errors import RequestError
from specjax.grammar import lift, schema_regex
from specjax.grammar.dfa import byte_dfa
from specjax.grammar.vocabulary import Vocabulary
from tests.grammar_walks import walks
from tests.tiny_tokenizers import BOS, EOS, UNK, byte_level, metaspace

SIZE, PADDED, OTHER_EOS = 400, 410, 399


@pytest.fixture(scope="module", params=[byte_level, metaspace])
def tokenizer(request):
    tokenizer = request.param(SIZE).backend_tokenizer
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def compiled(pattern, tokenizer):
    return lift.lift(byte_dfa(pattern), Vocabulary(tokenizer, PADDED, [EOS, OTHER_EOS]))


def allowed(automaton, state):
    return set(np.flatnonzero(automaton.table[state, automaton.classes] >= 0).tolist())


def forced_text(automaton, tokenizer):
    ids = []
    while (token := automaton.forced[automaton.state_after(ids)]) not in (-1, EOS):
        ids.append(token)
    return tokenizer.decode(ids), ids, token


@pytest.mark.parametrize("pattern", [" ?[a-c]+( [a-z]{2})* é😀", "[^\ufffd]{3}", "▁ <0x41>"])
def test_the_decoded_text_matches(tokenizer, pattern):
    for text in walks(compiled(pattern, tokenizer), tokenizer, 30):
        assert re.fullmatch(pattern, text), text


def test_every_spelling_of_a_text_is_allowed(tokenizer):
    automaton = compiled("ab", tokenizer)
    a, b, ab = map(tokenizer.token_to_id, ["a", "b", "ab"])
    assert (
        automaton.state_after([a, b])
        == automaton.state_after([ab])
        == automaton.state_after([b], automaton.state_after([a]))
        > 0
    )
    assert automaton.state_after([b, a, b]) == -1


def test_only_tokens_with_text_are_allowed(tokenizer):
    automaton = compiled("(?s).+", tokenizer)
    assert not allowed(automaton, 0) & {UNK, BOS, EOS, OTHER_EOS, *range(SIZE + 1, PADDED)}
    think = tokenizer.token_to_id("<think>")
    assert think in allowed(automaton, 0)
    assert think in allowed(compiled("<think>a", tokenizer), 0)
    assert think not in allowed(compiled("<thin", tokenizer), 0)


def test_eos_is_allowed_where_the_text_is_complete_and_ends_it(tokenizer):
    automaton = compiled("a{2,3}", tokenizer)
    a = tokenizer.token_to_id("a")
    states = [automaton.state_after([a] * count) for count in range(4)]
    assert [{EOS, OTHER_EOS} <= allowed(automaton, state) for state in states] == [False, False, True, True]
    end = automaton.state_after([a, a, OTHER_EOS])
    assert allowed(automaton, end) == {EOS, OTHER_EOS}
    assert automaton.state_after([EOS], end) == end
    assert automaton.forced[[*states[2:], end]].tolist() == [-1, EOS, EOS]


def test_determined_text_is_forced_in_the_models_own_tokens(tokenizer):
    text, ids, last = forced_text(compiled("ab ac😀[xy]", tokenizer), tokenizer)
    assert (text, last) == ("ab ac😀", -1)
    assert [tokenizer.id_to_token(token)[-2:].strip("Ġ▁") for token in ids[:3]] == ["ab", "a", "c"]


def test_json_is_forced_through_its_whitespace(tokenizer):
    schema = {"properties": {"a": {"const": 1}, "b": {"type": "null"}}, "required": ["a", "b"]}
    text, _, last = forced_text(compiled(schema_regex(schema), tokenizer), tokenizer)
    assert (text, last) == ('{"a": 1, "b": null}', EOS)


def test_no_way_leads_to_a_byte_that_the_vocabulary_lacks():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 3}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    assert allowed(compiled("aaz|bc", tokenizer), 0) == {1}
    with pytest.raises(RequestError, match="cannot spell"):
        compiled("az", tokenizer)


@pytest.mark.parametrize("limit", ["MAX_CELLS", "_MAX_WALK_CELLS"])
def test_too_many_cells_are_refused(tokenizer, monkeypatch, limit):
    monkeypatch.setattr(lift, limit, 100)
    compiled("a{3}", tokenizer)
    with pytest.raises(RequestError, match=r"too large.*cells"):
        compiled("a{90}", tokenizer)
