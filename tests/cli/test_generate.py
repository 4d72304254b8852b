import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from safetensors.numpy import save_file

from specjax.cli import main
from specjax.engine.prompt_files import Question, read_prompts
from specjax.errors import RequestError
from specjax.model.checkpoint import open_checkpoint
from tests.tiny_tokenizers import byte_level

SOURCE = min(path.parent for path in (Path(__file__).parents[1] / "golden" / "llama").glob("*/model.safetensors"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A golden checkpoint, with its vocabulary repeated until a tokenizer fits."""
    folder, checkpoint = tmp_path_factory.mktemp("my modèl"), open_checkpoint(SOURCE)
    size = checkpoint.config["vocab_size"]
    rows = [row % size for row in range(320)]
    tensors = {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    tensors |= {name: tensors[name][rows] for name in tensors if "embed_tokens" in name or "lm_head" in name}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"vocab_size": 320}))
    byte_level().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(folder, capsys):
    def run(*arguments):
        threshold = jax.config.jax_persistent_cache_min_compile_time_secs
        with pytest.raises(SystemExit) as exit:
            main(["generate", folder, "--max-tokens", "9", "--seed", "3", *arguments])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)
        return exit.value.code, *capsys.readouterr()

    return run


def test_text_and_json_agree_and_only_raw_skips_the_template(run):
    code, out, err = run("hi", "--json")
    result = json.loads(out)
    assert code == 0 and "tokens a round; xla back end; seed 3" in err
    assert result.keys() >= {"text", "token_ids", "prompt_token_ids", "finish_reason", "logprobs", "stats"}
    assert byte_level().decode(result["prompt_token_ids"]) == "<s>user: hi</s>assistant:"
    assert run("hi")[1] == result["text"] + "\n"
    assert byte_level().decode(json.loads(run("hi", "--json", "--raw")[1])["prompt_token_ids"]) == "<s>hi"


def test_a_file_of_prompts_with_a_drafter_of_ones_own(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("hi\nyo\n")
    _, out, _ = run("--prompts", str(tmp_path / "prompts.txt"), "--drafter", "examples.bigram_drafter:create", "--json")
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
        (["hi " * 9000], "the context holds"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, message):
    code, out, _ = run(*arguments)
    assert code.startswith("error: ") and message in code and "\n" not in code
    assert out == ""


def test_help_does_not_import_jax_and_commands_turn_on_the_compile_cache(tmp_path):
    script = (
        "import sys, specjax.cli; assert 'jax' not in sys.modules; specjax.cli.common.keep_compiled_programs();"
        "import jax; jax.jit(abs)(1)"
    )
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", script], env=env | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert any((tmp_path / "specjax" / "jax").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "é\u2028b\r\n\r\nc"),
        ("a.JSON", '["é\u2028b", {"prompt": "c"}]'),
        ("a.jsonl", '{"turns": ["é\u2028b"]}\r\n\r\n"c"\r\n'),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == [Question(("é\u2028b",)), Question(("c",))]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'"a"\n\n{"prompt": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'"a"\n{"text": "b"}', "line 2: expected"),
        ("a.txt", b"a\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", b"\n \n", "no prompts"),
        ("a.csv", b"prompt\na", "is a table"),
    ],
)
def test_a_bad_prompt_file_names_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_prompts(tmp_path / name)
