import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest
import tokenizers

from specjax.errors import RequestError
from specjax.grammar import GrammarCompiler, worker
from specjax.grammar import compiler as compiler_module
from specjax.grammar.automaton import FORCED
from tests.grammar_walks import accepts, walks
from tests.tiny_tokenizers import EOS

EXPLODES = "[ab]*a[ab]{40}"


def test_a_choice_allows_just_its_options(compiler, tokenizer):
    options = ["yes", "yes, a.*", "", "naïve\n"]
    assert set(walks(compiler.grammar("choice", options), tokenizer, 60)) == set(options)


@pytest.mark.parametrize("options", [[], "ab", ["a", 1], None])
def test_a_choice_must_be_a_list_of_strings(compiler, options):
    with pytest.raises(RequestError, match="choice must be"):
        compiler.grammar("choice", options)


def test_a_model_with_no_eos_is_refused(tokenizer):
    with pytest.raises(RequestError, match="EOS"):
        GrammarCompiler(tokenizer, 400, []).grammar("regex", "a")


def test_each_scope_pays_for_its_own_compiling_and_all_share_the_result(compiler, monkeypatch):
    calls, compile_ = [], worker.CompilerProcess.compile
    monkeypatch.setattr(worker.CompilerProcess, "compile", lambda *arguments: calls.append(1) or compile_(*arguments))
    first, again, other = (compiler.grammar("regex", "scoped", scope) for scope in "aab")
    assert len(calls) == 2 and first is again is other


def test_one_grammar_is_one_object(compiler):
    assert compiler.grammar("json_schema", {"type": "null"}) is compiler.grammar("json_schema", '{ "type":"null" }')
    assert compiler.grammar("json_schema", '{"const": 1}') is not compiler.grammar("regex", '{"const": 1}')


def test_threads_get_their_own_grammars(compiler, tokenizer):
    words = [f"word{index % 4}" for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        automata = list(pool.map(lambda word: compiler.grammar("regex", word), words))
    assert len(set(automata)) == 4
    assert all(accepts(automaton, tokenizer, word) for automaton, word in zip(automata, words, strict=True))


@pytest.mark.parametrize("limit", ["CACHE_ENTRIES", "CACHE_BYTES"])
def test_the_least_recently_used_grammar_goes_first(compiler, monkeypatch, limit):
    first, second = compiler.grammar("regex", "a"), compiler.grammar("regex", "b")
    monkeypatch.setattr(compiler_module, limit, 2 if limit == "CACHE_ENTRIES" else 2 * first.nbytes)
    assert compiler.grammar("regex", "a") is first
    compiler.grammar("regex", limit[-2])
    assert compiler.grammar("regex", "a") is first
    assert compiler.grammar("regex", "b") is not second


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory")
def test_a_regex_that_takes_all_memory_is_refused_and_the_next_one_compiles(tokenizer, monkeypatch):
    monkeypatch.setattr(worker, "MEMORY_BYTES", 2**24)
    compiler = GrammarCompiler(tokenizer, 400, [EOS])
    with pytest.raises(RequestError, match=r"too large.*more than 16 MiB"):
        compiler.grammar("regex", EXPLODES)
    assert accepts(compiler.grammar("regex", "ab"), tokenizer, "ab")


def test_the_child_is_lazy_reused_replaced_and_ended(tokenizer):
    before = set(psutil.Process().children())

    def children():
        return set(psutil.Process().children()) - before

    compiler = GrammarCompiler(tokenizer, 400, [EOS])
    assert not children()
    compiler.grammar("regex", "a")
    [child] = children()
    compiler.grammar("regex", "b")
    assert children() == {child}
    assert child.nice() == 19
    child.kill()
    child.wait(60)
    assert accepts(compiler.grammar("regex", "c"), tokenizer, "c")
    del compiler
    gc.collect()
    assert not children()


def test_the_child_ends_with_a_parent_that_is_killed(tokenizer):
    script = """
import os, signal, sys, tokenizers
from specjax.grammar import GrammarCompiler
compiler = GrammarCompiler(tokenizers.Tokenizer.from_str(input()), 400, [2])
compiler.grammar("regex", "a")
print(sorted({"jax", "regex"} & sys.modules.keys()), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # The child inherits stderr, so this returns only when the child has gone too.
    run = subprocess.run(
        [sys.executable, "-c", script], input=tokenizer.to_str(), capture_output=True, text=True, timeout=120
    )
    assert (run.stdout, run.stderr) == ("[]\n", "")


@pytest.mark.hub
def test_a_real_vocabulary():
    tokenizer = tokenizers.Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    properties = {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "minimum": 0}}
    schema = {"type": "object", "properties": properties, "required": ["name", "age"]}
    automaton = GrammarCompiler(tokenizer, 49152, [EOS]).grammar("json_schema", schema)
    for text in walks(automaton, tokenizer, 10):
        jsonschema.validate(json.loads(text), schema)
    ids = tokenizer.encode('{"name": "Zoë 😀", "age": 36}').ids
    assert automaton.after([*ids, EOS])
    assert [automaton.states[automaton.after(ids[:count]).state, FORCED] for count in range(4)] == ids[:4]


def test_a_schema_that_is_narrowed_says_so_once(compiler, caplog):
    for _ in range(2):
        compiler.grammar("json_schema", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    assert ["at most one item" in message for message in caplog.messages] == [True]
