import random
import re
from itertools import product

import pytest

from specjax.errors import RequestError
from specjax.grammar.limits import Budget
from specjax.grammar.regular import ecma, patterns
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
    r"(?!a+\Z)(?=.*1)[ab1]+",
    r"(?:a(?=b)|b|^1)+",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_agrees_with_python(compiled, tokenizer, pattern):
    automaton = compiled("regex", pattern)
    for text in walks(automaton, tokenizer, 20):
        assert re.fullmatch(pattern, text), text
    for text in ("".join(letters) for count in range(4) for letters in product("abB1 \n&€😀", repeat=count)):
        assert accepts(automaton, tokenizer, text) == bool(re.fullmatch(pattern, text)), text


def language(pattern, **options):
    return patterns.language_of(patterns.parse(pattern, Budget()), Budget(), **options)


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "[ab]", "[^a]", "", "a", "b", "^", "$"])
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "{}(?:{}){{1,2}}", "(?={}){}", "(?!{}){}"]
    return rng.choice(forms).format(random_regex(rng, depth - 1), random_regex(rng, depth - 1))


def test_random_regexes_have_the_language_that_python_gives_them():
    rng = random.Random(0)
    texts = ["".join(letters) for count in range(5) for letters in product("abc", repeat=count)]
    for pattern in (random_regex(rng, 3) for _ in range(300)):
        for anywhere, matches in ((False, re.fullmatch), (True, re.search)):
            found = language(pattern, anywhere=anywhere)
            assert [text in found for text in texts] == [bool(matches(pattern, text)) for text in texts], pattern


def test_the_automaton_of_a_language_is_minimal():
    assert len(language("a(?:xy)*z|b(?:xy)*z|cx(?:yx)*yz|cz").edges) == 4


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (r"^\p{Lu}[\p{L}\d]\P{L}$", ["Éß1", "A1 "], ["éß1", "Aaa"]),
        (r"^\p{Script=Greek}$", ["λ"], ["l"]),
        (r"^(?<year>\d{2})\/\u{1F600}\ud83d\ude00\cJ$", ["12/😀😀\n"], ["12/😀\n"]),
        (r"^[\w-.]+[^][]?$", ["a-.\n"], [",,", "a"]),
        ("^a{,2}.$", ["a{,2}b"], ["aab", "a{,2}\r", "a{,2}\u2028"]),
        (r"^[[a&&|~]\e\-$", ["[e-", "&e-"], ["be-"]),
    ],
)
def test_a_schemas_pattern_is_read_as_ecma_262_has_it(pattern, matching, others):
    found = language(ecma.as_python(pattern), anywhere=True)
    assert all(text in found for text in matching) and not any(text in found for text in others)


def test_a_shorthand_class_keeps_to_what_dialects_agree_on(compiled, tokenizer):
    for pattern, character in [(r"\d", "٣"), (r"\D", "٣"), (r"\w", "é"), (r"[^\w]", "é")]:
        assert not accepts(compiled("regex", pattern), tokenizer, character)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?<=a)b", "lookbehind"),
        (r"(a)\1", "backreference"),
        ("(a)?(?(1)b)", "conditional"),
        ("(?>a)", "atomic"),
        ("a*+", "possessive"),
        (r"a\b", "word boundary"),
        ("a^b", "No text fits"),
        (r"[^\s\S]", "No text fits"),
        ("\ud800", "No text fits"),
        ("(a", "not valid: missing \\)"),
        ("(" * 2000 + ")" * 2000, "nested too deeply"),
        ("a" * 500_001, "more than 500,000 characters"),
        (3, "must be a string"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refusal_names_its_cause(compiled, pattern, cause):
    with pytest.raises(RequestError, match=cause):
        compiled("regex", pattern)
