"""Images and audio in a prompt, on the folders that scripts/golden/media.py wrote with transformers."""

import base64
import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from safetensors.flax import load_file, save_file

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, check_model, load_model, save_model
from specjax.engine.executor.runner import Runner
from specjax.errors import ConfigError, RequestError
from specjax.model.draft.dflash import random_dflash
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.loading.conversion import convert
from tests.engine.checks import assert_pool_is_whole, no_compiling

FOLDERS = {folder.name: folder for folder in sorted((Path(__file__).parents[1] / "golden/media").iterdir())}
QUICK = ("idefics3", "gemma3", "qwen3_vl")
NAMES = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FOLDERS]
SMALL = {"dtype": "float32", "max_num_seqs": 2, "adaptive": False, "max_model_len": 512}
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
DRAFTERS = {
    "ngram": lambda model: "ngram",
    "text-only model": lambda model: DrafterConfig(model, depth=3, top_k=2),
    "sparse": lambda model: DrafterConfig("self", budget=512),
    "snapkv": lambda model: DrafterConfig("self", budget=64, selection="snapkv"),
    "eagle3": lambda model: DrafterConfig(random_eagle(model.config, "float32"), depth=2, lookup="suffix"),
    "medusa": lambda model: random_medusa(model.config, "float32"),
    "dflash": lambda model: random_dflash(model.config, "float32"),
}


def golden(name):
    return np.load(FOLDERS[name] / "expected.npz")


def chat(first, second):
    kind = "audio" if isinstance(first, tuple) else "image"
    parts = [{"type": kind, kind: first}, {"type": "text", "text": "And in this one?"}, {"type": kind, kind: second}]
    return [{"role": "user", "content": parts}]


def golden_chat(name):
    inputs = golden(name)["first"], golden(name)["second"]
    return chat(*((each, 16_000) if "audio" in name else each for each in inputs))


def noise(seed, shape=(21, 34, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def data_url(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def assert_nothing_is_held(llm):
    assert_pool_is_whole(llm)
    cache = llm._scheduler.kv_manager.encoded
    pages = [page for entry in cache._entries.values() for page in entry.pages] + cache._free
    assert sorted(pages) == list(range(1, llm._runner.extras.encoder_pages + 1))
    assert not cache._held and not any(entry.users for entry in cache._entries.values())


@pytest.fixture(scope="module")
def llm():
    return LLM(FOLDERS["idefics3"], **SMALL)


@pytest.fixture
def passes(monkeypatch):
    """The names of the runner's calls that take time."""
    calls = []
    for name in ("begin_encoding", "encode_layer", "prefill", "burst"):

        def note(runner, *arguments, name=name, method=getattr(Runner, name)):  # noqa: B008
            calls.append(name)
            return method(runner, *arguments)

        monkeypatch.setattr(Runner, name, note)
    return calls


@pytest.mark.parametrize("name", NAMES)
def test_the_prompt_and_the_logits_match_transformers(name):
    llm = LLM(FOLDERS[name], **SMALL)
    expected = golden(name)
    result = llm.chat(golden_chat(name), dataclasses.replace(GREEDY, return_generation_logits=True))
    ids = np.array(result.prompt_token_ids)
    assert len(ids) == len(expected["prompt"]) and len(set(expected["prompt"][ids < 0])) == 1
    assert ids[ids >= 0].tolist() == expected["prompt"][ids >= 0].tolist()
    np.testing.assert_allclose(result.generation_logits, expected["logits"], atol=2e-4, rtol=0)
    assert result.token_ids == expected["output"].tolist()
    again = llm.chat(golden_chat(name), GREEDY)
    assert again.token_ids == result.token_ids and again.cached_tokens
    assert_nothing_is_held(llm)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_check_model(name):
    assert {"trees", "cached prefix", "same bits"} <= check_model(FOLDERS[name]).errors.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("idefics3", kind) for kind in DRAFTERS),
        ("gemma3", "eagle3"),
        ("qwen3_vl", "sparse"),
        ("qwen3_vl", "snapkv"),
        ("qwen3_5", "medusa"),
    ],
)
def test_every_drafter_keeps_the_text_cold_and_from_the_cache(name, kind):
    llm = LLM(FOLDERS[name], DRAFTERS[kind](load_model(FOLDERS[name], "float32")), **SMALL)
    for is_warm in (False, True):
        result = llm.chat(golden_chat(name), GREEDY)
        assert result.token_ids == golden(name)["output"].tolist()
        assert bool(result.cached_tokens) == is_warm and (result.stats.drafted or kind == "ngram")
    assert_nothing_is_held(llm)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_in_16_bits_a_drafter_a_batch_and_the_cache_change_no_bit(name):
    params = SamplingParams(seed=0, max_tokens=24, ignore_eos=True, logprobs=0)
    plain = LLM(FOLDERS[name], **SMALL | {"dtype": "bfloat16"}).chat(golden_chat(name), params)
    llm = LLM(
        FOLDERS[name], DrafterConfig(load_model(FOLDERS["idefics3"]), depth=2, top_k=4), **SMALL | {"dtype": "bfloat16"}
    )
    for _ in range(2):
        result, _ = llm.generate([llm.apply_chat_template(golden_chat(name)), "Hello"], params)
        assert result.logprobs == plain.logprobs


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_a_converted_folder_keeps_its_encoder(name, tmp_path):
    llm = LLM(convert(FOLDERS[name], tmp_path / "converted"), **SMALL)
    assert llm.chat(golden_chat(name), GREEDY).token_ids == golden(name)["output"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_chunk_and_no_cached_page_cuts_an_image_that_attends_both_ways(dtype, monkeypatch):
    llm = LLM(FOLDERS["gemma3"], **SMALL | {"dtype": dtype})
    prompt = llm.apply_chat_template(golden_chat("gemma3"))
    params = dataclasses.replace(GREEDY, logprobs=0)
    [whole] = llm.generate(prompt, params)
    monkeypatch.setattr(llm._runner, "brief_prefill", 32)
    *_, narrow = llm.stream(prompt, dataclasses.replace(params, cache_salt="narrow"))
    inside = next(end for end in range(64, 512, 64) if whole.prompt_token_ids[end - 1 : end + 1] == [-1, -1])
    table = llm._scheduler.kv_manager
    hit = table._hit
    monkeypatch.setattr(table, "_hit", lambda request, keys, **named: hit(request, keys[: inside // 64], **named))
    [resumed] = llm.generate(prompt, params)
    assert resumed.cached_tokens == inside
    for result in (narrow.result, resumed):
        found, expected = ([each.logprob for each in one.logprobs] for one in (result, whole))
        np.testing.assert_allclose(found, expected, atol=1e-4 if dtype == "float32" else 0, rtol=0)


@pytest.mark.slow
def test_rows_with_other_images_or_none_keep_their_own_positions():
    llm = LLM(FOLDERS["qwen3_vl"], **SMALL)
    prompts = [
        llm.apply_chat_template(each) for each in (golden_chat("qwen3_vl"), chat(noise(0, (8, 50, 3)), noise(1)))
    ]
    prompts.append(llm.tokenizer.encode("Hello"))
    alone = [llm.generate([prompt], dataclasses.replace(GREEDY, cache_salt="alone"))[0].token_ids for prompt in prompts]
    assert [result.token_ids for result in llm.generate(prompts, GREEDY)] == alone
    assert (
        LLM(load_model(FOLDERS["qwen3_vl"], "float32"), **SMALL).generate(prompts[2:], GREEDY)[0].token_ids == alone[2]
    )
    with pytest.raises(RequestError, match="a token must follow"):
        llm.generate({"prompt": "<|image_pad|>", "multi_modal_data": {"image": noise(0)}})


def test_audio_comes_as_a_file_in_a_chat_and_within_one_window():
    llm = LLM(FOLDERS["qwen2_audio"], **SMALL)

    def request_for(samples):
        soundfile.write(file := io.BytesIO(), samples, 16_000, format="WAV", subtype="FLOAT")
        part = {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"},
        }
        return llm._requests(llm.apply_chat_template([{"role": "user", "content": [part]}]), GREEDY)[0]

    [given] = llm._requests(llm.apply_chat_template(golden_chat("qwen2_audio")), GREEDY)
    assert request_for(golden("qwen2_audio")["second"]).media[0].digest == given.media[1].digest
    for size, cause in ((40_000, "the limit is 2"), (100, "too short")):
        with pytest.raises(RequestError, match=f"In audio 1: .*{cause}"):
            request_for(np.zeros(size))
    with pytest.raises(RequestError, match="takes no image"):
        llm.chat(chat(noise(0), noise(1)))


def test_a_checkpoint_without_its_vision_tensors_still_reads_text(tmp_path):
    folder = shutil.copytree(FOLDERS["qwen3_5"], tmp_path / "text only")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    assert LLM(folder).media_limits == {} and LLM(FOLDERS["qwen3_5"]).media_limits == {"image": 16}


def test_the_language_model_saves_as_a_llama(tmp_path):
    model = load_model(FOLDERS["idefics3"], "float32")
    saved = load_model(save_model(model, tmp_path))
    assert saved.config.model_type == "llama"
    np.testing.assert_array_equal(saved.head.weight[...], model.head.weight[...])


def test_images_of_one_size_never_share_pages(llm):
    first = llm.chat(chat(noise(1), noise(2)), GREEDY)
    other_start = llm.chat(chat(noise(3), noise(2)), GREEDY)
    other_end = llm.chat(chat(noise(1), noise(3)), GREEDY)
    assert first.prompt_token_ids == other_start.prompt_token_ids == other_end.prompt_token_ids
    assert other_start.cached_tokens == 0 and other_start.token_ids != first.token_ids
    assert other_end.cached_tokens == 128  # the second image starts in the third page
    cold = llm.chat(chat(noise(1), noise(3)), dataclasses.replace(GREEDY, cache_salt="cold"))
    assert (cold.token_ids, cold.cached_tokens) == (other_end.token_ids, 0)


def test_an_image_is_encoded_once_in_a_scope_whatever_precedes_it(llm, passes):
    def encoded(text, **more):
        passes.clear()
        llm.generate({"prompt": text, "multi_modal_data": {"image": noise(4)}}, dataclasses.replace(GREEDY, **more))
        return passes.count("begin_encoding")

    assert [encoded("a<image>?", n=2), encoded("b<image>?"), encoded("b<image>?", cache_salt="other")] == [7, 0, 7]


@pytest.mark.slow
def test_a_mixed_batch_in_small_caches_gives_what_each_prompt_gives_alone(llm):
    params = dataclasses.replace(GREEDY, max_tokens=100)
    prompts = [
        {"prompt": "<image>" + "?" * (seed % 2), "multi_modal_data": {"image": noise(seed)}} for seed in range(4)
    ]
    prompts += ["Hello", prompts[0]]
    alone = [llm.generate([prompt], params)[0].token_ids for prompt in prompts]
    small = LLM(FOLDERS["idefics3"], **SMALL | {"max_model_len": 256}, kv_cache_tokens=448, encoder_cache_tokens=256)
    assert [result.token_ids for result in small.generate(prompts, params)] == alone
    assert small.metrics().preemptions
    assert_nothing_is_held(small)


def test_a_stream_goes_on_while_an_image_is_encoded_and_a_cancelled_one_is_forgotten(llm, passes, monkeypatch):
    monkeypatch.setattr(llm._runner, "brief_prefill", 32)
    prompt = llm.apply_chat_template(chat(noise(5), noise(6)))
    expected = llm.generate(prompt, dataclasses.replace(GREEDY, cache_salt="apart"))[0].token_ids
    passes.clear()
    scheduler = llm._scheduler
    [reader] = llm._requests("Hello", dataclasses.replace(GREEDY, max_tokens=500))
    reader.streaming = True
    waiting = llm._requests(prompt, GREEDY)

    def interleave():
        scheduler.add([reader, *waiting])
        while passes.count("begin_encoding") < 2:
            scheduler.step()
        scheduler.cancel()

    llm._worker.post(interleave).result()
    assert "burst" in passes[passes.index("encode_layer") :]
    assert llm.generate(prompt, GREEDY)[0].token_ids == expected
    assert_nothing_is_held(llm)


@pytest.mark.slow
def test_a_large_image_is_encoded_in_steps_within_the_budget_and_gives_the_same_logits(monkeypatch):
    llm = LLM(FOLDERS["qwen3_vl"], enable_prefix_caching=False, **SMALL)
    encoders, costs = llm._runner.encoders, []
    step_cost = encoders.step_cost
    monkeypatch.setattr(encoders, "step_cost", lambda *step: costs.append(step_cost(*step)) or costs[-1])
    messages = [{"role": "user", "content": [{"type": "image", "image": noise(0, (36, 36, 3))}]}]
    params = dataclasses.replace(GREEDY, max_tokens=2, return_generation_logits=True)
    encoders.most_cost = 2**30
    whole = llm.chat(messages, params)
    encoders.most_cost = budget = max(costs) // 3
    costs.clear()
    np.testing.assert_allclose(llm.chat(messages, params).generation_logits, whole.generation_logits, atol=2e-5)
    assert len(costs) == 8 * encoders.depth(0) and max(costs) <= budget


def test_every_form_of_a_chat_gives_one_answer(llm):
    expected = golden("idefics3")
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(expected["first"]), "detail": "auto"}},
        {"type": "text", "text": "And in this one?"},
        {"type": "image", "image": Image.fromarray(expected["second"])},
    ]
    assert llm.chat([{"role": "user", "content": parts}], GREEDY).token_ids == expected["output"].tolist()


def test_a_template_that_reads_only_parts_gets_text_as_one_and_text_writes_no_placeholder(llm):
    ids = llm.apply_chat_template([{"role": "user", "content": "An <image>"}])
    assert llm.tokenizer.backend.decode(ids) == "user\nAn <image>assistant:" and 3 not in ids


@pytest.mark.slow
def test_a_grammar_holds_and_nothing_compiles_after_warm_up():
    llm = LLM(FOLDERS["idefics3"], "ngram", **SMALL)
    llm.warm_up()
    with no_compiling():
        result = llm.chat(chat(noise(0), noise(1, (9, 70, 3))), SamplingParams(choice=["cat", "dog"]))
    assert result.text in ("cat", "dog")


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1, 3), (2, 900, 3)])
def test_an_image_of_any_shape_is_read(llm, shape):
    [result] = llm.generate({"prompt": "<image>", "multi_modal_data": {"image": noise(0, shape)}}, GREEDY)
    assert len(result.token_ids) == 24


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt": "Hi", "multi_modal_data": {"image": noise(0)}}, "one <image> for each image, and has 0 for 1"),
        ({"prompt": "<image>", "multi_modal_data": {"image": b"text"}}, "In image 1: The image is not a JPEG"),
        ({"prompt": "<image>" * 17, "multi_modal_data": {"image": [b""] * 17}}, "limit_mm_per_prompt allows 16"),
        ({"prompt": "<image>" * 6, "multi_modal_data": {"image": [noise(0)] * 5 + [b""]}}, "the context holds 512"),
        ({"prompt": "Hi", "multi_modal_data": {"audio": b""}}, "takes no audio"),
        ({"prompt": "Hi", "multi_modal_data": {"video": b""}}, "not 'video'"),
        ({"text": "Hi"}, "has the keys"),
    ],
)
def test_a_bad_prompt_is_refused(llm, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(prompt)


def test_one_beam_after_an_image_is_greedy(llm):
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": noise(0)}}
    [[beam]] = llm.beam_search(prompt, BeamSearchParams(beam_width=1, max_tokens=6, ignore_eos=True))
    [greedy] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0))
    assert beam.token_ids == greedy.token_ids
    assert beam.cumulative_logprob == pytest.approx(greedy.cumulative_logprob, abs=1e-4)


def test_what_cannot_go_with_media_is_refused(llm):
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": noise(0)}}
    with pytest.raises(RequestError, match="without images"):
        llm.generate(prompt, SamplingParams(prompt_logprobs=0))
    with pytest.raises(RequestError, match="raise encoder_cache_tokens"):
        LLM(FOLDERS["idefics3"], encoder_cache_tokens=64).generate(prompt)
    with pytest.raises(RequestError, match="not a data, http, https or file URL"):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": "photo.png"}]}])


def test_the_settings_for_media():
    folder = FOLDERS["idefics3"]
    assert LLM(folder, limit_mm_per_prompt={"image": 0}).media_limits == {}
    whole = LLM(folder, mm_processor_kwargs={"do_image_splitting": False})
    [request] = whole._requests({"prompt": "<image>", "multi_modal_data": {"image": noise(0)}}, GREEDY)
    assert request.prompt.count(-1) == 16
    for settings in ({"mm_processor_kwargs": {"crop": 1}}, {"limit_mm_per_prompt": {"image": -1}}):
        with pytest.raises(ConfigError, match=next(iter(settings))):
            LLM(folder, **settings)
    with pytest.raises(ConfigError, match="has none"):
        LLM(folder.parents[1] / "families/llama", encoder_cache_tokens=64)
