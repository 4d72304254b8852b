"""Grammars of every kind, compiled to pushdown automata over a model's tokens.

A grammar becomes an expression over bytes (`translate.py`), that one a deterministic machine, and the machine an
automaton over tokens (`build/`). All of `pipeline.py` runs in a child process (`worker.py`).
"""

from specjax.grammar.automaton import Automaton
from specjax.grammar.compiler import GrammarCompiler
from specjax.grammar.formats import PrefixError, SchemaError, as_format, format_text
from specjax.grammar.job import Job, Thoughts

__all__ = ["Automaton", "GrammarCompiler", "Job", "PrefixError", "SchemaError", "Thoughts", "as_format", "format_text"]
