"""A tiny checkpoint, and a real `specjax serve` process on loopback.

The sizes are those of tests/engine/conftest.py, so that the compilation cache has the programs already.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import jax
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from tests.tiny_tokenizers import EOS, byte_level

KEY, MODEL, VOCAB, CONTEXT = "sesame", "org/tiny", 320, 192
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}a:{{ '<think>\n' if enable_thinking }}{{ '<think></think>' if enable_thinking is false }}"
)
_PATIENCE = 600  # seconds; it only keeps a broken server from hanging the suite


def write_checkpoint(folder, blur=0.0):
    """Random weights. With some blur it is a drafter that is often right, but not always."""
    layer = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (32,))
    layer |= {f"self_attn.{letter}_proj": (16 if letter in "kv" else 32, 32) for letter in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCAB, 32), "model.norm": (32,), "lm_head": (VOCAB, 32)}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        value = np.ones(shape) if len(shape) == 1 else random.standard_normal(shape) * 0.25
        tensors[f"{name}.weight"] = (value * (1 + blur * random.standard_normal(shape))).astype(np.float32)
    config = {"model_type": "llama", "vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "eos_token_id": [EOS, 7]}
    config |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "rms_norm_eps": 1e-6}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4, "num_key_value_heads": 2}))
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7, "max_new_tokens": 2}')
    byte_level(chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


def until(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def environment():
    """Compile as the tests' own process does."""
    cache = jax.config.jax_compilation_cache_dir
    return (
        os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | ({"JAX_COMPILATION_CACHE_DIR": cache} if cache else {})
    )


@contextlib.contextmanager
def running_server(folder, *options):
    """Its pool is too small for four full rows."""
    target, drafter = write_checkpoint(folder / "target"), write_checkpoint(folder / "drafter", blur=0.05)
    command = [
        sys.executable,
        "-m",
        "specjax",
        "serve",
        target,
        "--drafter",
        f"{drafter},depth=3,top_k=2",
        "--no-adaptive",
    ]
    command += ["--port", "0", "--served-model-name", MODEL, "--api-key", KEY, "--max-num-seqs", "4"]
    command += ["--kv-cache-tokens", "512", *options]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stderr=log, env=environment() | {"JAX_LOG_COMPILES": "1"})
    try:
        yield Server(process, folder / "log")
    finally:
        process.kill()
        process.wait()


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log.read_text

        def address():
            assert process.poll() is None, self.log()[-3000:]
            return re.search(r"at (http://127\.0\.0\.1:(\d+))/v1\n", self.log())

        self.url, self._port = until(address).groups()
        until(lambda: "Every batch size is ready" in self.log())
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def chat(self, content="hi", *, messages=None, extra=None, **options):
        messages = messages or [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **options)

    def complete(self, prompt="hi", *, extra=None, **options):
        return self.client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **options)

    def fetch(self, path, data=None, key=KEY):
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"} if key else {})
        try:
            with urllib.request.urlopen(request, timeout=_PATIENCE) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def open(self, path, body, *, length=None):
        """A connection that has sent this much of a request, and has little room for the reply."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # keeps the sender's buffer small too
        connection.settimeout(_PATIENCE)
        connection.connect(("127.0.0.1", int(self._port)))
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
        return connection

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics", key=None)[1].decode())
        return {
            sample.name.removeprefix("specjax_") + "".join(sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    def settled(self, requests=0):
        """The metrics, once the engine has nothing to do and only this many requests are open."""

        def look():
            now = self.metrics()
            return (now["requests"], now["running"], now["waiting"]) == (requests, 0, 0) and now

        return until(look)
