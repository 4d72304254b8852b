"""Against Lark's own Earley parser."""

import random
from itertools import product

import lark
import pytest

from specjax.errors import RequestError
from specjax.grammar.context_free.common import COMMON
from tests.grammar_walks import accepts, walks

GRAMMARS = {
    "brackets": ('start: ("(" start ")" | "[" start "]")*', "()[]", "(" * 200 + "[]" + ")" * 200),
    "counted": ('start: "a" start "b" | "c"', "abc", "a" * 100 + "c" + "b" * 100),
    "operators": (
        'start: e\ne: e "+" e | e "!" | "-" e | "(" e ")" | "(" e "," e ")" | "1"',
        "1+!-(),",
        "(-" * 40 + "1+1" + ",1)!" * 40,
    ),
    "precedence": (
        """
        ?start: sum  // a comment
        ?sum: product
            | sum "+" product -> add
        ?product: atom | product "*" atom
        atom.2: NUMBER | "(" sum ")"
        %import common.INT -> NUMBER
        %import common (WS_INLINE)
        %ignore WS_INLINE
        """,
        "1+*() ",
        "( 1 + " * 50 + "23" + ") * 4" * 50,
    ),
    "indirect": ('start: a "x" | "y"\na: start "z" | "w"', "xyzw", "y" + "zx" * 300),
    "lists": (
        'start: "[" [items] "]"\nitems: (items ",")? item\nitem: start | "1"~1..2',
        "[],1",
        "[1," * 60 + "1" + "]" * 60,
    ),
    "keywords": (
        'start: "if " start " then " start " else " start | "x"i',
        ["if ", " then ", " else ", "X"],
        "if x then " * 30 + "x" + " else x" * 30,
    ),
    "terminals": ('start: A+ /c+/i\nA: "a".."b" _B?\n_B: "\\x21"', "ab!cC", "a!bC"),
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_a_grammar_agrees_with_lark(compiled, tokenizer, name):
    grammar, pieces, deep = GRAMMARS[name]
    automaton = compiled("grammar", grammar)
    parser = lark.Lark(grammar, lexer="dynamic_complete", ambiguity="forest")

    def parses(text):
        try:
            parser.parse(text)
        except lark.LarkError:
            return False
        return True

    assert accepts(automaton, tokenizer, deep)
    assert all(map(parses, walks(automaton, tokenizer, 3)))
    texts = ["".join(each) for count in range(6) for each in product(pieces, repeat=count)]
    allowed = [text for text in texts if accepts(automaton, tokenizer, text)]
    assert all(map(parses, allowed[:200]))
    assert not any(parses(text) for text in set(random.Random(0).sample(texts, 300)).difference(allowed))


def test_gbnf_is_read(compiled, tokenizer):
    grammar = r"""
    # Lists of words
    root ::= "[" ws ( list-item ("," ws list-item){0,2} )? "]"
    list-item ::= root |
        [a-c\-]+ | "\"" [^"\n]* "\"" | "#" .
    ws ::= | " "
    """
    automaton = compiled("grammar", grammar)
    assert all(accepts(automaton, tokenizer, text) for text in ("[]", '[ a-, "é",[[#\n]]]', "[" * 99 + "]" * 99))
    assert not any(accepts(automaton, tokenizer, text) for text in ("[a,a,a,a]", "[d]", '["\n"]', "[[]"))


SQL = """
start: select
select: "SELECT"i columns "FROM"i source ["WHERE"i e]
columns: "*" | e ("," e)*
source: CNAME | "(" select ")" CNAME
e: e ("AND"i | "<" | "+") e | "NOT"i e | e "IN"i "(" select ")" | "(" e ")" | CNAME "(" columns ")" | CNAME | INT
%import common (CNAME, INT, WS)
%ignore WS
"""


def test_words_do_not_touch_where_space_is_ignored(compiled, tokenizer):
    automaton = compiled("grammar", SQL)
    nested = "select max(a),1 from t where x<2 and y in (" * 20 + "SELECT*FROM u" + ")" * 20
    assert accepts(automaton, tokenizer, nested) and not automaton.warnings
    assert not any(accepts(automaton, tokenizer, text) for text in ("SELECT aFROM b", "SELECTa FROM b"))
    parser = lark.Lark(SQL, ambiguity="forest")
    assert all(parser.parse(text) for text in walks(automaton, tokenizer, 5))


def test_a_rule_is_closed_by_its_bracket_and_not_by_the_space_before_that(compiled, tokenizer):
    automaton = compiled("grammar", 'root ::= "1" ("+" root)? | "(" ws root ws ")"\nws ::= " "+')
    assert accepts(automaton, tokenizer, "( " * 50 + "1" + "  )" * 50) and not automaton.warnings


@pytest.mark.parametrize("grammar", ['start: "a" start "a" | "b" start "b" | "b"', 'start: "a" start "b"? | "b"'])
def test_nesting_that_a_stack_cannot_follow_is_cut_off_with_a_warning(compiled, tokenizer, grammar):
    automaton = compiled("grammar", grammar)
    assert automaton.warnings == ("'start' nests at most 3 deep where no bracket or keyword shows that it is over",)
    texts = set(walks(automaton, tokenizer, 60))
    assert max(map(len, texts)) == 7 and all(map(lark.Lark(grammar).parse, texts))


def test_a_schema_can_stand_in_a_grammar(compiled, tokenizer):
    automaton = compiled("grammar", 'start: "<" start ">" | %json {"type": "array", "maxItems": 2}')
    assert accepts(automaton, tokenizer, "<<[1, [{}]]>>") and not accepts(automaton, tokenizer, "<[1, 2, 3]>")


@pytest.mark.parametrize("name", COMMON)
def test_the_common_terminals_are_larks(compiled, tokenizer, name):
    grammar = f"start: {name}\n%import common.{name}"
    parser = lark.Lark(grammar, parser="lalr")
    for text in walks(compiled("grammar", grammar), tokenizer, 8):
        assert parser.parse(text).children == [text]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: (start?)* "a"', "start can begin with itself in a roundabout way"),
        ('start: "a" start', "No text fits"),
        ("start: other", "no rule 'other'"),
        ('top ::= "a"', "no rule 'root'"),
        ('start: "a"\nstart: "b"', "line 2.*defined again"),
        ('start: ("a"', "valid Lark.*a \\) should come"),
        ('root ::= "a"{3,1}', "valid GBNF.*not a range"),
        ("%import .secrets.KEY\nstart: KEY", "only the terminals of `common`"),
        ("%declare A", "not known"),
        ("start: %json {", "JSON schema should follow"),
        ("start: " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_names_its_cause(compiled, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        compiled("grammar", grammar)
