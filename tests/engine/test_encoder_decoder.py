"""T5, BART and Whisper, on the folders that scripts/golden/encoder_decoder.py wrote with transformers and PEFT."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.flax import load_file, save_file

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, check_model, load_model, token_logprobs
from specjax.engine.setup.kernel_plan import _choices
from specjax.errors import CheckpointError, ConfigError, DrafterError, RequestError
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.encoder_decoder import text_piece
from specjax.model.encoders.encoder import Piece
from specjax.model.loading.conversion import convert
from specjax.model.saving import save_model
from tests.decode.reference import logits_of
from tests.engine.checks import no_compiling
from tests.engine.test_media import assert_nothing_is_held
from tests.tiny_models import blurred

GOLDEN = Path(__file__).parents[1] / "golden"
FOLDERS = {folder.name: folder for folder in sorted((GOLDEN / "seq2seq").iterdir())}
SMALL = {"dtype": "float32", "max_num_seqs": 2, "adaptive": False, "max_model_len": 256}
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
SAMPLED = SamplingParams(seed=0, max_tokens=80, ignore_eos=True)
CHIRP = (0.1 * np.sin(np.arange(24_000) ** 2 / 30_000)).astype(np.float32), 16_000
DRAFTERS = {
    "model": lambda target: DrafterConfig(blurred(target, 0.02), depth=3, top_k=2),
    "quantized self": lambda target: DrafterConfig("self", quantization="int8"),
    "sparse": lambda target: DrafterConfig("self", budget=256),
    "snapkv": lambda target: DrafterConfig("self", budget=64, selection="snapkv"),
    "eagle3 and suffix": lambda target: DrafterConfig(random_eagle(target.config, "float32"), depth=2, lookup="suffix"),
    "medusa": lambda target: random_medusa(target.config, "float32"),
}


def golden(name):
    return np.load(FOLDERS[name] / "expected.npz")


def prompt_of(name, decoder=None):
    if name == "whisper":
        ids = golden(name)["output"][:4].tolist() if decoder is None else decoder
        return {"prompt_token_ids": ids, "multi_modal_data": {"audio": CHIRP}}
    return {"encoder_prompt": golden(name)["source"][0].tolist(), "decoder_prompt": decoder}


def last_logits(model, name):
    expected = golden(name)
    source = expected["source"][0]
    piece = Piece({"mel": source}, 100) if name == "whisper" else text_piece(source)
    return logits_of(model.with_source(piece), expected["tokens"])[:, -12:]


def assert_golden_logits(model, name):
    np.testing.assert_allclose(last_logits(model, name), golden(name)["logits"], atol=5e-5, rtol=0)


def quick(*names):
    return [pytest.param(name, marks=[] if name in names else pytest.mark.slow) for name in FOLDERS]


@pytest.fixture(scope="module")
def llm():
    return LLM(FOLDERS["flan-t5"], **SMALL)


@pytest.mark.parametrize("name", FOLDERS)
def test_logits_match_transformers(name):
    assert_golden_logits(load_model(FOLDERS[name], "float32"), name)


@pytest.mark.parametrize("name", quick("flan-t5", "whisper"))
def test_greedy_ids_match_transformers(name):
    expected = golden(name)["output"].tolist()
    params = dataclasses.replace(GREEDY, max_tokens=len(expected) - {"bart": 2, "whisper": 4}.get(name, 1))
    [result] = LLM(FOLDERS[name], **SMALL).generate(prompt_of(name), params)
    assert result.prompt_token_ids + result.token_ids == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_check_model(name):
    report = check_model(FOLDERS[name], source=golden(name)["source"])
    assert {"chunked prefill", "plain steps", "trees", "cached prefix", "same bits"} <= report.errors.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [*(("flan-t5", kind) for kind in DRAFTERS), ("whisper", "model")])
def test_every_drafter_keeps_the_text(name, kind):
    [plain] = LLM(FOLDERS[name], **SMALL).generate(prompt_of(name), SAMPLED)
    llm = LLM(FOLDERS[name], DRAFTERS[kind](load_model(FOLDERS[name], "float32")), **SMALL)
    [result] = llm.generate(prompt_of(name), SAMPLED)
    assert result.token_ids == plain.token_ids and result.stats.drafted
    assert result.stats.accepted > 40 or kind not in ("model", "quantized self", "sparse")
    assert_nothing_is_held(llm)


@pytest.mark.slow
def test_a_lookup_drafts_from_the_source():
    def counting(logits, seen):
        return logits.at[seen.tokens[seen.length - 1] + 1].add(1000)

    llm = LLM(FOLDERS["flan-t5"], "ngram", logits_processors=[counting], **SMALL)
    sources = list(range(100, 160)), list(range(200, 260))
    copied, new = llm.generate([{"encoder_prompt": each, "decoder_prompt": [110]} for each in sources], GREEDY)
    assert copied.token_ids == new.token_ids == list(range(111, 151))
    assert copied.stats.accepted > 25 and new.stats.accepted == 0


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "t5")) for name in FOLDERS])
def test_an_adapter_of_every_layer_matches_peft_beside_a_row_without_it(name):
    llm = LLM(FOLDERS[name], max_loras=1, max_lora_rank=2, **SMALL)
    llm.load_lora("all", FOLDERS[name] / "lora")
    prompt = prompt_of(name, golden(name)["tokens"][0].tolist())
    params = dataclasses.replace(GREEDY, max_tokens=1, return_generation_logits=True)
    [alone] = llm.generate([prompt], params)
    plain, adapted = llm.generate([prompt] * 2, [params, dataclasses.replace(params, lora="all")])
    np.testing.assert_allclose(adapted.generation_logits[0], golden(name)["lora_logits"], atol=1e-4)
    np.testing.assert_allclose(plain.generation_logits, alone.generation_logits, atol=1e-5)


@pytest.mark.parametrize("name", ["flan-t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_beams_match_transformers(name):
    llm = LLM(FOLDERS[name], **SMALL | {"max_num_seqs": 4})
    start = len(llm._sources.start)
    params = BeamSearchParams(beam_width=3, n=3, max_tokens=9 - start, ignore_eos=True)
    [beams] = llm.beam_search(prompt_of(name), params)
    assert [beam.token_ids for beam in beams] == golden(name)["beams"][:, start:].tolist()
    assert_nothing_is_held(llm)


@pytest.mark.slow
def test_sources_of_several_lengths_share_a_batch_and_a_small_cache_but_no_pages(llm):
    random = np.random.default_rng(0)
    opening = random.integers(3, 288, size=70).tolist()
    sources = [random.integers(3, 288, size=size).tolist() for size in (1, 64, 64, 200, 65)]
    prompts = [{"encoder_prompt": source, "decoder_prompt": opening} for source in sources]
    alone = [llm.generate(prompt, SAMPLED)[0] for prompt in prompts]
    assert not any(result.cached_tokens for result in alone) and llm.generate(prompts[1], SAMPLED)[0].cached_tokens
    assert len({tuple(result.token_ids) for result in alone}) == len(alone)
    small = LLM(FOLDERS["flan-t5"], **SMALL, kv_cache_tokens=320, encoder_cache_tokens=256)
    assert [result.token_ids for result in small.generate(prompts, SAMPLED)] == [each.token_ids for each in alone]
    assert small.metrics().preemptions
    assert_nothing_is_held(small)


def test_a_text_goes_to_the_encoder_and_streams(llm):
    [result] = llm.generate("Hello", dataclasses.replace(SAMPLED, logprobs=0))
    assert result.prompt_token_ids == [0] and llm.is_encoder_decoder
    assert "".join(delta.text for delta in llm.stream(llm.tokenizer.encode("Hello"), SAMPLED)) == result.text
    model = load_model(FOLDERS["flan-t5"], "float32").with_source(text_piece(llm.tokenizer.encode("Hello")))
    expected = token_logprobs(model, np.array([[0, *result.token_ids]]))[0]
    np.testing.assert_allclose([each.logprob for each in result.logprobs], expected, atol=1e-4)


@pytest.mark.slow
def test_new_weights_reach_the_encoder_and_nothing_compiles_after_warm_up():
    llm = LLM(FOLDERS["whisper"], **SMALL)
    llm.warm_up()
    tensors = load_file(FOLDERS["whisper"] / "model.safetensors")
    with no_compiling():
        [before] = llm.generate(prompt_of("whisper"), SAMPLED)
    llm.update_weights(tensors | {"model.encoder.conv1.weight": -tensors["model.encoder.conv1.weight"]})
    assert llm.generate(prompt_of("whisper"), SAMPLED)[0].token_ids != before.token_ids
    llm.update_weights(tensors)
    assert llm.generate(prompt_of("whisper"), SAMPLED)[0].token_ids == before.token_ids


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_it_converts_saves_and_quantizes(name, tmp_path):
    assert_golden_logits(load_model(convert(FOLDERS[name], tmp_path / "converted"), "float32"), name)
    assert_golden_logits(load_model(save_model(load_model(FOLDERS[name]), tmp_path / "saved"), "float32"), name)
    quantized = load_model(convert(FOLDERS[name], tmp_path / "int8", quantization="int8"), "float32")
    assert np.corrcoef(last_logits(quantized, name).ravel(), golden(name)["logits"].ravel())[0, 1] > 0.99


def test_barts_older_layout_loads_and_a_bias_on_its_logits_is_refused(tmp_path):
    folder = shutil.copytree(FOLDERS["bart"], tmp_path / "bart")
    tensors = load_file(folder / "model.safetensors")
    bias = tensors.pop("final_logits_bias")
    save_file({name.removeprefix("model."): each for name, each in tensors.items()}, folder / "model.safetensors")
    assert_golden_logits(load_model(folder, "float32"), "bart")
    save_file(tensors | {"final_logits_bias": bias + 1}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="final_logits_bias must be zero"):
        load_model(folder)


def test_t5_reads_past_its_training_length_when_asked_and_says_which_kernel_attends():
    assert LLM(FOLDERS["t5"]).max_model_len == 512
    assert LLM(FOLDERS["t5"], max_model_len=600).max_model_len == 600
    assert "bias" in dict(_choices(load_model(FOLDERS["t5"]), "mosaic"))["attention, heads of 6"].reason


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ([5] * 257, {}, "the context holds 256"),
        ([288], {}, "outside the vocabulary"),
        ({"encoder_prompt": "a", "decoder_prompt": [5] * 256}, {}, "the context holds 256"),
        ({"encoder_prompt": "a", "prompt": "b"}, {}, "only 'decoder_prompt'"),
        ({"prompt": "a", "multi_modal_data": {"audio": CHIRP}}, {}, "only text"),
        ("a", {"prompt_logprobs": 0}, "no logprobs"),
    ],
)
def test_a_bad_prompt_is_refused(llm, prompt, params, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate([prompt], SamplingParams(**params))


def test_what_does_not_fit_is_refused(llm, tmp_path):
    t5, whisper = (load_model(FOLDERS[name]) for name in ("t5", "whisper"))
    with pytest.raises(DrafterError, match="reads 8 mel bins, and the target's reads text"):
        LLM(t5, whisper)
    with pytest.raises(DrafterError, match="can draft only for a model that has one"):
        LLM(GOLDEN / "families/llama", t5)
    with pytest.raises(ConfigError, match="no sliding window"):
        LLM(t5, sliding_window=8)
    with pytest.raises(ConfigError, match="may have 100 tokens"):
        LLM(whisper, encoder_cache_tokens=64)
    with pytest.raises(ConfigError, match="needs its encoder's input"):
        token_logprobs(t5, np.array([[1, 2]]))
    with pytest.raises(RequestError, match="Only a Whisper model"):
        llm.transcribe(CHIRP)
    folder = shutil.copytree(FOLDERS["t5"], tmp_path / "t5")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"decoder_start_token_id": 288}))
    with pytest.raises(CheckpointError, match="decoder_start_token_id must be a token id below 288"):
        load_model(folder)
