import inspect
import io
import json
import os
import subprocess
import sys

import pytest

from specjax import LLM
from specjax.cli import main
from specjax.engine.setup.loaded_model import FoundTarget
from tests.tiny_tokenizers import byte_level


def test_text_and_json_agree_and_only_raw_skips_the_template(run):
    code, out, err = run("hi", "--json")
    result = json.loads(out)
    assert code == 0 and "tokens a round; native back end; seed 3" in err
    assert result.keys() >= {"text", "token_ids", "prompt_token_ids", "finish_reason", "logprobs", "stats"}
    assert byte_level().decode(result["prompt_token_ids"]) == "<s>user: hi</s>assistant:"
    assert run("hi")[1] == result["text"] + "\n"
    assert byte_level().decode(json.loads(run("hi", "--json", "--raw")[1])["prompt_token_ids"]) == "<s>hi"


def test_the_drafter_is_auto_unless_it_is_none_and_changes_no_text(run):
    (_, text, said), (_, plain, unsaid) = run("hi"), run("hi", "--drafter", "none")
    assert text == plain and "Drafter: suffix lookup." in said and "Drafter" not in unsaid


def test_a_file_of_prompts_with_a_drafter_of_ones_own(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("hi\nyo\n")
    drafter = "--drafter", "examples.bigram_drafter:create", "--no-adaptive"
    _, out, _ = run("--prompts", str(tmp_path / "prompts.txt"), *drafter, "--json")
    results = [json.loads(line) for line in out.splitlines()]
    assert [r["token_ids"] for r in results] == [json.loads(run(p, "--json")[1])["token_ids"] for p in ("hi", "yo")]
    assert results[0]["stats"]["drafted"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--top-p", "2"], "top_p must be"),
        (["hi", "--prompts", "x"], "not both"),
        (["--prompts", "missing.txt"], "Cannot read missing.txt"),
        ([""], "no prompt"),
        (["hi", "--drafter", "ngram,top_k=3"], "no use for top_k"),
        (["hi", "--params", '{"stop_token_ids": [320]}'], "token id 320 is outside the vocabulary"),
        (["hi", "--tokenizer", "./absent"], "no folder ./absent"),
        (["hi " * 9000], "the context holds"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, message):
    code, out, _ = run(*arguments)
    assert code.startswith("error: ") and message in code and "\n" not in code
    assert out == ""


def test_help_imports_nothing_heavy_and_commands_turn_on_the_compile_cache(tmp_path):
    script = """
import sys, specjax.cli
specjax.cli.app(["--help"], standalone_mode=False)
heavy = {"jax", "numpy", "flax", "transformers", "tokenizers", "huggingface_hub", "aiohttp", "matplotlib", "jinja2"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
specjax.cli.common.keep_compiled_programs()
import jax
jax.jit(abs)(1)
"""
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", script], env=env | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert any((tmp_path / "specjax" / "jax").iterdir())


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_each_command_hands_the_shared_options_to_the_engine(monkeypatch, folder, command):
    found = FoundTarget.of(folder, None, None)  # the server looks at the model before it loads it
    monkeypatch.setattr(FoundTarget, "of", lambda *_: found)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    monkeypatch.setattr("specjax.cli.common.keep_compiled_programs", lambda: None)
    monkeypatch.setattr("specjax.engine.llm.LLM", lambda **given: sys.exit(given))
    own = {"generate": ["hi"], "chat": [], "serve": ["--port", "0"]}[command]
    shared = ["--revision", "v1", "--drafter", "ngram,depth=3", "--no-adaptive", "--max-model-len", "99"]
    with pytest.raises(SystemExit) as exit:
        main([command, "m", *own, *shared])
    given = exit.value.code
    assert given.keys() <= inspect.signature(LLM).parameters.keys() and given["revision"] == "v1"
    assert (given["model"], given["drafter"].depth, given["adaptive"], given["max_model_len"]) == ("m", 3, False, 99)


def test_stdin_and_a_schema_file_may_come_from_windows(run, monkeypatch, tmp_path):
    (tmp_path / "schema.json").write_text('{\n"const": "é"}', encoding="utf-16", newline="\r\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("ça\r\nva\r\n".encode("utf-16"))))
    monkeypatch.setattr(LLM, "stream", lambda _, prompt, params: sys.exit((prompt, json.loads(params.json_schema))))
    assert run("--raw", "--json-schema", tmp_path / "schema.json")[0] == ("ça\nva", {"const": "é"})


def test_a_folder_for_results_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("specjax.bench.load.run_load_benchmark", lambda settings, key, out: sys.exit(out))
    with pytest.raises(SystemExit) as exit:
        main(["bench", "serve", "http://unused.invalid", "--rate=1", "--out=~/my résults"])
    assert exit.value.code == tmp_path / "my résults"


def test_a_prompt_that_fails_costs_no_other_and_a_bad_option_is_said_once(run, tmp_path):
    (file := tmp_path / "prompts.txt").write_text(f"{'hi ' * 9000}\nhi\nyo\n")
    code, out, err = run("--prompts", file, "--drafter", "examples.bigram_drafter:create", "--json")
    failed, *results = map(json.loads, out.splitlines())
    assert code == "error: 1 of the 3 prompts failed" and 'error: Prompt 1, "hi hi' in err
    assert "the context holds" in failed["error"] and [result["prompt_number"] for result in results] == [2, 3]
    assert results[0]["token_ids"] == json.loads(run("hi", "--json")[1])["token_ids"]

    code, out, err = run("--prompts", file, "--params", '{"stop_token_ids": [320]}')
    assert "token id 320 is outside the vocabulary" in code and out == "" and "error" not in err


def test_a_missing_adapter_is_refused_before_the_model_loads(run):
    code, _, err = run("hi", "--lora", "./absent")
    assert code.startswith("error: ") and "absent" in code and "Loading" not in err
