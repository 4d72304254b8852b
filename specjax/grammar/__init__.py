"""JSON schemas, regexes and choices, compiled to automata over a model's tokens.

A schema becomes a regex (`json_schema/`), the regex an automaton over bytes (`dfa.py`), and that one an automaton over
tokens (`lift.py`). All three steps run in a child process (`worker.py`).
"""

from specjax.grammar.automaton import MAX_CELLS, Automaton
from specjax.grammar.compiler import GrammarCompiler
from specjax.grammar.json_schema.schema import schema_regex
from specjax.grammar.patterns import escape

__all__ = ["MAX_CELLS", "Automaton", "GrammarCompiler", "escape", "schema_regex"]
