"""The real hub client against a stand-in for the hub. The client reads its settings on import, hence a subprocess."""

import collections
import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import CheckpointError
from tests.conftest import GOLDEN

COMMIT = "a" * 40
OLD_COMMIT = "1" * 40
OPEN_EACH = """
import json, sys
from specjax import LLM, DrafterConfig, load_model
from specjax.errors import SpecjaxError
from specjax.checkpoint import hub
from specjax.checkpoint.folder import open_checkpoint
from specjax.model.loading.conversion import convert
from specjax.model.adapters.lora_loader import read_lora

def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())

def adapter(source, revision):
    return len(read_lora(source, load_model(sys.argv[1]), 8, revision))

ACTIONS = {
    "open": lambda source, revision: listing(open_checkpoint(source, revision=revision).folder),
    "tokenizer": lambda source, revision: listing(hub.fetch_tokenizer(source, revision)),
    "load": lambda source, revision: load_model(source, revision=revision).config.tie_embeddings,
    "convert": lambda source, revision: listing(convert(source, sys.argv[2], revision=revision)),
    "llm": lambda source, revision: LLM(source, revision=revision),
    "draft": lambda source, revision: LLM("some/untouched", DrafterConfig(source, revision=revision)),
    "adapter": adapter,
}

def outcome(request):
    action, _, rest = request.partition(" ")
    source, _, revision = rest.partition("@")
    try:
        return ACTIONS[action](source, revision or None)
    except SpecjaxError as error:
        return str(error)

for line in sys.stdin:
    print(json.dumps({request: outcome(request) for request in json.loads(line)}), flush=True)
"""


@contextlib.contextmanager
def serve(repos, fetched):
    """The files of "owner/name@old" are those of that repository's tag `old`, and of its `OLD_COMMIT`."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            is_listing = self.path.startswith("/api/models")
            owner, name, *rest = unquote(self.path).removeprefix("/api/models").strip("/").split("/")
            revision, file = (rest[1], "/".join(rest[2:])) if rest else ("main", "")
            self.commit = {"main": COMMIT, "old": OLD_COMMIT}.get(revision, revision)
            repo = f"{owner}/{name}"
            files = repos.get({COMMIT: repo, OLD_COMMIT: f"{repo}@old"}.get(self.commit))
            if repo not in repos:
                self.reply(404, error="RepoNotFound")
            elif files is None:
                self.reply(404, error="RevisionNotFound")
            elif is_listing:
                siblings = [{"rfilename": file} for file in files]
                self.reply(200, json.dumps({"id": repo, "sha": self.commit, "siblings": siblings}).encode())
            elif name == "gated":
                self.reply(401, error="GatedRepo")
            elif file in files:
                fetched[repo].add(file)
                self.reply(200, files[file])
            else:
                self.reply(404, error="EntryNotFound")

        do_HEAD = do_GET

        def reply(self, status, body=b"", error=None):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", self.commit)
            if error:
                self.send_header("X-Error-Code", error)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def start_client(endpoint, home):
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "no_proxy": "127.0.0.1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", OPEN_EACH, GOLDEN / "llama" / "qwen2", home / "converted"]
    return subprocess.Popen(command, env=env, text=True, **pipes)


def open_each(sources, client):
    print(json.dumps(list(sources)), file=client.stdin, flush=True)
    return json.loads(client.stdout.readline())


def files(case, **settings):
    """A golden folder's files, with other settings."""
    found = {path.name: path.read_bytes() for path in (GOLDEN / case).iterdir()}
    name = "config.json" if "config.json" in found else "adapter_config.json"
    return found | {name: json.dumps(json.loads(found[name]) | settings).encode()}


def without(found, name):
    return {key: value for key, value in found.items() if key != name}


TEMPLATES = {"chat_template.jinja": b"hi", "additional_chat_templates/tool_use.jinja": b"tools"}
UNWANTED = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx"], b"x")
W4A8 = {"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'}
REPOS = {
    "some/sharded": files("llama/sharded-biases") | UNWANTED | TEMPLATES | {"tokenizer.json": b"{}"},
    "some/pickled": files("llama/bin-tied"),
    "some/moved": files("llama/plain"),
    "some/moved@old": files("llama/tied-llama3"),
    "some/gated": files("llama/plain"),
    "some/gguf": {"model.Q4_K_M.gguf": b"GGUF"},
    "some/holed": without(files("llama/sharded-biases"), "model-00002-of-00003.safetensors"),
    "some/words": files("llama/plain") | TEMPLATES | {"tokenizer.json": b"{}", "tokenization.py": b"x"},
    "some/no-words": files("llama/plain"),
    "some/adapter": files("lora/all-linear", use_dora=True),
    "some/adapter@old": files("lora/all-linear") | {"adapter_model.bin": b"x"},
    # No weights of those below may be fetched.
    "some/untouched": files("eagle/target"),
    "some/experts": files("llama/plain", model_type="jamba", num_hidden_layers=32),
    "some/classifier": files("llama/plain", architectures=["LlamaForSequenceClassification"], num_hidden_layers=32),
    "some/w4a8": files("llama/plain") | W4A8,
    "some/head": files("eagle/original"),
    "some/head@old": files("eagle/original", rope_scaling={"rope_type": "dynamic"}),
    "some/wider-head": files("eagle/original", hidden_size=32),
    "some/other-words": files("llama/plain", vocab_size=5000, num_hidden_layers=32),
    "some/domino": files("dflash/z-lab", architectures=["DominoDraftModel"]),
    "some/peagle": files("eagle/speculators", speculators_model_type="peagle"),
    "some/astra": files("lora/all-linear", init_lora_weights="astra"),
    "some/high-rank": files("lora/all-linear", r=64),
}
SHARDED = [
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    *(f"model-0000{shard}-of-00003.safetensors" for shard in (1, 2, 3)),
    "model.safetensors.index.json",
    "tokenizer.json",
]
SUCCESSES = {
    "open some/pickled": ["config.json", "pytorch_model.bin"],
    "open some/sharded": SHARDED,
    "tokenizer some/words": [*sorted(TEMPLATES), "config.json", "tokenizer.json"],
    "load some/moved": False,
    "load some/moved@old": True,
    f"load some/moved@{OLD_COMMIT}": True,
    "adapter some/adapter@old": 14,
}
EARLY_REFUSALS = {
    **{f"{action} some/experts": "model_type 'jamba'" for action in ("load", "llm", "convert", "draft")},
    **{f"{action} some/classifier": "LlamaForSequenceClassification" for action in ("load", "convert", "draft")},
    **{f"{action} some/w4a8": "quant_algo 'W4A8_AWQ'" for action in ("load", "convert")},
    **{f"{action} some/domino": "is a Domino drafter" for action in ("draft", "convert")},
    "llm some/head": "is a drafter (EAGLE)",
    "draft some/head@old": "dynamic",
    "draft some/wider-head": "hidden size of 32, and this one has 16",
    "draft some/other-words": "a vocabulary of 5000 tokens",
    "draft some/peagle": "P-EAGLE head needs a mask_token_id",
    "adapter some/astra": "'astra'",
    "adapter some/high-rank": "has the rank 64",
}
FAILURES = [
    ("online", "open some/typo", "check the spelling"),
    ("online", "open some/typo@v2", "some/typo at v2 is neither"),
    ("online", "tokenizer some/typo", "check the spelling"),
    ("online", "adapter some/typo", "check the spelling"),
    ("online", "draft some/typo", "check the spelling"),
    ("online", "tokenizer some/no-words", "holds no tokenizer"),
    ("online", "open not an id", "neither a folder nor a hub id"),
    ("online", "open some/gated", "is gated"),
    ("online", "open some/gguf", "GGUF format"),
    ("online", "open some/holed", "model-00002-of-00003.safetensors"),
    ("online", "llm some/moved@typo", "has no commit, tag or branch 'typo'"),
    ("online", "convert some/moved@typo", "has no commit, tag or branch 'typo'"),
    ("online", "adapter some/adapter", "use_dora"),
    ("offline", "open some/holed", "model-00002-of-00003.safetensors is missing"),
    ("offline", "open some/gated", "check the network"),
    ("offline", "open some/pickled@old", "cannot download some/pickled at old"),
    ("offline", "open llama3", "neither a folder nor a hub id"),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    fetched = collections.defaultdict(set)
    online = [request for network, request, _ in FAILURES if network == "online"]
    offline = [request for network, request, _ in FAILURES if network == "offline"]
    with contextlib.ExitStack() as network:
        endpoint = network.enter_context(serve(REPOS, fetched))
        with start_client(endpoint, tmp_path_factory.mktemp("hub")) as client:
            found = open_each([*SUCCESSES, *EARLY_REFUSALS, *online], client)
            network.close()
            return {"online": found, "offline": open_each([*SUCCESSES, *offline], client), "fetched": fetched}


@pytest.mark.parametrize("network", ["online", "offline"])
def test_only_the_needed_files_of_the_revision_are_fetched_and_they_serve_offline(outcomes, network):
    assert {request: outcomes[network][request] for request in SUCCESSES} == SUCCESSES
    assert outcomes["fetched"]["some/adapter"] == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize(("call", "cause"), EARLY_REFUSALS.items())
def test_what_the_settings_rule_out_is_refused_before_any_weights_are_fetched(outcomes, call, cause):
    assert cause in outcomes["online"][call]
    for repo in (call.split()[1].partition("@")[0], "some/untouched"):
        assert {Path(name).suffix for name in outcomes["fetched"][repo]} == {".json"}


@pytest.mark.parametrize(("network", "call", "cause"), FAILURES)
def test_a_failure_is_one_line_with_its_cause(outcomes, network, call, cause):
    assert cause in outcomes[network][call]
    assert "\n" not in outcomes[network][call]


def test_a_full_disk_is_not_blamed_on_the_network(monkeypatch):
    def download(*_, **__):
        raise OSError(28, "No space left on device")

    siblings = [types.SimpleNamespace(rfilename=name) for name in ("config.json", "model.safetensors")]
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: types.SimpleNamespace(siblings=siblings))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(CheckpointError, match="No space left on device; set HF_HOME"):
        open_checkpoint("some/model")
