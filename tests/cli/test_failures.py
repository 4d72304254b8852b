"""Each thing that can go wrong gives one line and a status that is not 0. The hub's failures are in test_hub.py."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

from specjax.cli import failures

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
COMMANDS = """
import hashlib, signal, threading, types
from specjax.cli import app, failures, main

@app.command()
def say():
    print("wörds")

@app.command()
def start():
    import jax
    jax.devices()

@app.command()
def compile():
    from specjax.engine.scheduler.worker import Worker
    def forever():
        print("compiling", flush=True)
        threading.Event().wait()
    Worker(types.SimpleNamespace(idle=True, cancel=None)).post(forever).result()

@app.command()
def write():
    with failures.undisturbed():
        print("half", end="", flush=True)
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        print(" and half")
    print("too much")

@app.command()
def clean():
    try:
        print("working", flush=True)
        threading.Event().wait()
    finally:
        print("cleaned")

@app.command()
def leak():
    import logging, warnings
    from specjax.errors import RequestError
    logging.getLogger("any").warning("%s", "\\x1b[2J")
    warnings.warn("\\x1b[2J")
    raise RequestError("\\x1b[2J")

@app.command()
def deaf():
    with failures.interruptible(lambda: print("last step")):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            threading.Event().wait()

@app.command()
def native():
    with failures.interruptible():
        print("compiling", flush=True)
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # like XLA, it is deaf to signals and lets threads run

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main()
"""


def start(command, stdout=subprocess.PIPE, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"} | variables
    line = [sys.executable, "-c", COMMANDS, command]
    return subprocess.Popen(line, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env)


def ending(process):
    try:
        [line] = process.communicate(timeout=120)[1].splitlines()
    finally:
        process.kill()
    return process.returncode, line


def assert_one_line(outcome, cause):
    code, out, err = outcome
    assert code.startswith("error: ") and cause in code and "\n" not in code
    assert out == "" and all(line.startswith(("Loading", "Drafter: ", "Compiling")) for line in err.splitlines())


def with_settings(**settings):
    return lambda data: json.dumps(json.loads(data) | settings).encode()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-9], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: LFS_POINTER, "model.safetensors is a Git LFS pointer"),
        ("model.safetensors", lambda data: b"GGUF" + data, "GGUF format"),
        ("model.safetensors", None, "has no weights"),
        ("tokenizer.json", lambda data: LFS_POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer_config.json", lambda data: b'{\n"a": 1,\n,}', "tokenizer_config.json is not valid JSON"),
        ("config.json", lambda data: b'{\n"a": "caf\xe9"}', "config.json, line 2: this is not UTF-8"),
        ("config.json", with_settings(model_type="gpt2"), "model_type 'gpt2' in config.json is not supported"),
        ("config.json", with_settings(model_type="new"), "model_type 'new' in config.json is not supported"),
        ("config.json", with_settings(architectures=["LlamaForTokenClassification"]), "is not supported"),
        ("config.json", with_settings(hidden_size="big"), "hidden_size"),
        ("chat_template.jinja", None, "no chat template. Give it plain text, with --raw"),
    ],
)
def test_a_bad_checkpoint(run, folder, tmp_path, name, damage, cause):
    path = shutil.copytree(folder, tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_one_line(run("hi", model=path.parent), cause)


@pytest.mark.parametrize(
    "where", ["specjax.engine.setup.loaded_model.LoadedModel.load", "specjax.engine.scheduler.scheduler.Scheduler.step"]
)
def test_running_out_of_memory_in_either_thread(run, monkeypatch, where):
    monkeypatch.setattr(where, lambda *_, **__: jnp.empty(2**50, jnp.int8).block_until_ready())
    outcome = run("hi", "--json")
    assert_one_line(outcome, "error: Out of memory (RESOURCE_EXHAUSTED")
    assert "--quantization" in outcome[0]


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (OSError(28, "No space left on device", "plot.png"), "error: plot.png: No space left on device"),
        (ImportError("cannot import name 'x'", name="jax"), "error: A library cannot be imported .*specjax doctor"),
        (ValueError("RESOURCE_EXHAUSTED: Failed writing:\n No space left on device"), "error: The disk is full"),
    ],
)
def test_a_library_that_is_broken_or_meets_a_full_disk(error, line):
    with pytest.raises(SystemExit, match=f"^{line}[^\n]*$"), failures.reported():
        raise error


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr("specjax.engine.setup.loaded_model.LoadedModel.load", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("hi")


@pytest.mark.parametrize("command", ["compile", "native"])
def test_ctrl_c_waits_for_neither_the_engines_thread_nor_native_code(command):
    with start(command) as process:
        assert process.stdout.readline() == "compiling\n"
        process.send_signal(signal.SIGINT)
        assert ending(process) == (130, "error: Interrupted")


def test_sigterm_has_a_deadline_too():
    with start("deaf") as process:
        assert process.communicate(timeout=120) == ("last step\n", "error: Terminated\n")
        assert process.returncode == 143


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGTERM, "Terminated"), (signal.SIGHUP, "Hung up")])
def test_other_signals_unwind_as_ctrl_c_does(number, cause):
    with start("clean") as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(number)
        assert process.communicate(timeout=120) == ("cleaned\n", f"error: {cause}\n")
        assert process.returncode == 128 + number


def test_a_signal_waits_for_the_end_of_a_line():
    assert start("write").communicate(timeout=120) == ("half and half\n", "error: Terminated\n")


def test_escape_codes_are_spelled_out_in_logs_warnings_and_errors():
    _, err = start("leak").communicate(timeout=120)
    assert "\x1b" not in err and err.count(r"\x1b[2J") == 3


def test_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert ending(start("say", pipe)) == (141, "error: The pipe was closed before all of the output was written")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk():
    with Path("/dev/full").open("w") as full:
        assert ending(start("say", full)) == (1, "error: Cannot write the output: No space left on device")


def test_an_ascii_locale_is_no_failure():
    assert start("say", PYTHONIOENCODING="ascii").communicate() == ("wörds\n", "")


def test_a_jax_that_cannot_start():
    status, line = ending(start("start", JAX_PLATFORMS="abacus"))
    assert status == 1 and "abacus" in line and line.endswith("run `specjax doctor`")
