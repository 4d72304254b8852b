"""Adapters and prompt vectors through the server, on a model that is split, quantized and windowed."""

import base64
import io
import json

import numpy as np
import openai
import pytest

from specjax import LLM, SamplingParams, load_model
from specjax.serve.errors import ApiError
from specjax.serve.openai.vectors import read_vectors
from tests.serve.rig import MODEL, running_server, write_checkpoint
from tests.tiny_loras import write_lora


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def test_vectors_are_read_as_numpy_wrote_them_and_damage_is_one_error():
    random = np.random.default_rng(0)
    matrix = random.standard_normal((3, 4))
    for array in (matrix, matrix.T, matrix.astype(">f2")):
        assert np.array_equal(read_vectors(base64.b64encode(npy(array)).decode()), array)
    whole = npy(matrix)
    for data in (b"", whole[:-1], whole.replace(b"(3, 4)", b"(9, 4)"), npy(matrix[0]), npy(np.array([[None]]))):
        with pytest.raises(ApiError, match="prompt_embeds must be"):
            read_vectors(base64.b64encode(data).decode())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_server_gives_what_one_device_gives_without_a_drafter(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "same")
    for seed, name in enumerate("ab"):
        write_lora(tmp_path / name, load_model(model), seed)
    shared = {
        "quantization": "int8",
        "sliding_window": 9,
        "attention_sinks": 2,
        "max_loras": 2,
        "max_prompt_vectors": 8,
    }
    llm, vectors = LLM(model, max_num_seqs=1, **shared), np.random.default_rng(0).standard_normal((3, 32))
    for name in "ab":
        llm.load_lora(name, tmp_path / name)

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
    options += ["--tensor-parallel-size=2", f"--lora=a={tmp_path / 'a'}", "--allow-lora-updates"]
    with running_server(tmp_path, *options) as server:

        def agrees(name, before=()):
            extra = {
                "return_token_ids": True,
                "prompt_embeds": base64.b64encode(npy(*before)).decode() if before else None,
            }
            reply = server.client.completions.create(model=name, prompt=[5, 6], seed=1, extra_body=extra)
            [expected] = llm.generate([[*before, 5, 6]], SamplingParams(seed=1, lora=None if name == MODEL else name))
            assert (reply.model, reply.usage.prompt_tokens) == (name, len(expected.prompt_token_ids))
            assert reply.choices[0].token_ids == expected.token_ids
            return tuple(expected.token_ids)

        def post(verb, **body):
            return server.fetch(f"/v1/{verb}_lora_adapter", json.dumps(body).encode())[0]

        assert post("load", lora_name="b", lora_path=str(tmp_path / "b")) == 200
        assert [card.id for card in server.client.models.list()] == [MODEL, "a", "b"]
        assert len({agrees(MODEL), agrees("a"), agrees("b"), agrees("a", [vectors])}) == 4
        assert [post("unload", lora_name="a"), post("unload", lora_name="a")] == [200, 404]
        assert post("load", lora_name="c", lora_path=str(tmp_path / "same")) == 400
        with pytest.raises(openai.NotFoundError):
            agrees("a")
