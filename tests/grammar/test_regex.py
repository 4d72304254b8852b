import random
import re
from itertools import product

import pytest

from specjax.errors import RequestError
from specjax.grammar.dfa import byte_dfa
from tests.grammar_walks import accepts, walks

PATTERNS = [
    "",
    "a|ab|",
    "(a|ab)(b|1)*?",
    "^a{2,3}$|^(b$)",
    r"\Aa?\Z",
    r"[^a\n]b?",
    r"\d+\s\w",
    r"\D\S?\W?",
    r"[\s\S]{2}",
    r"(?a)\W+",
    "a.|(?s:b.)",
    "(?i)a[^b]|ß",
    r"(?x) a \  b  # comment",
    "[a&-&b]|[€-😀]{,2}",
    "(?:){2}a{0}b",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_agrees_with_python(compiler, tokenizer, pattern):
    automaton = compiler.regex(pattern)
    for text in walks(automaton, tokenizer, 20):
        assert re.fullmatch(pattern, text), text
    for text in ("".join(letters) for count in range(4) for letters in product("abB1 \n&€😀", repeat=count)):
        assert accepts(automaton, tokenizer, text) == bool(re.fullmatch(pattern, text)), text


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "[ab]", "[^a]", ""])
    form = rng.choice(["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "{}(?:{}){{1,2}}"])
    return form.format(random_regex(rng, depth - 1), random_regex(rng, depth - 1))


def test_random_regexes_keep_their_language_when_minimised():
    rng = random.Random(0)
    texts = ["".join(letters) for count in range(6) for letters in product("abc", repeat=count)]
    for pattern in (random_regex(rng, 3) for _ in range(60)):
        dfa, states = byte_dfa(pattern), {"": 0}
        for text in texts:
            if text:
                states[text] = dfa.table[states[text[:-1]], ord(text[-1])] if states[text[:-1]] >= 0 else -1
            assert (states[text] >= 0 and dfa.accepting[states[text]]) == bool(re.fullmatch(pattern, text)), pattern


def test_the_automaton_over_bytes_is_minimal():
    assert len(byte_dfa("a(?:xy)*z|b(?:xy)*z|cx(?:yx)*yz|cz").table) == 4


def test_a_shorthand_class_keeps_to_what_dialects_agree_on(compiler, tokenizer):
    for pattern, character in [(r"\d", "٣"), (r"\D", "٣"), (r"\w", "é"), (r"[^\w]", "é")]:
        assert not accepts(compiler.regex(pattern), tokenizer, character)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a(?!b)", "lookahead"),
        ("(?<=a)b", "lookbehind"),
        (r"(a)\1", "backreference"),
        ("(a)?(?(1)b)", "conditional"),
        ("(?>a)", "atomic"),
        ("a*+", "possessive"),
        (r"a\b", "word boundary"),
        ("a^b", "anchor"),
        ("(a$)+", "anchor"),
        (r"[^\s\S]", "matches nothing"),
        ("\ud800", "surrogate"),
        ("(a", "not valid: missing \\)"),
        ("(" * 2000 + ")" * 2000, "nested too deeply"),
        ("a" * 500_001, "more than 500,000 characters"),
        (3, "must be a string"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refusal_names_its_cause(compiler, pattern, cause):
    with pytest.raises(RequestError, match=cause):
        compiler.regex(pattern)
