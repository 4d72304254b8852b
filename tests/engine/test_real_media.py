"""Published models with encoders, against the ids that scripts/golden/real_media.py took from transformers."""

import difflib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from specjax import LLM, SamplingParams

pytestmark = [pytest.mark.hub, pytest.mark.slow]

FOLDER = Path(__file__).parents[1] / "golden/real_media"
SMALL = {"dtype": "float32", "max_num_seqs": 1, "adaptive": False}


def golden(case):
    return json.loads((FOLDER / f"{case}.json").read_text())


def test_smolvlm_describes_a_picture_as_transformers_does():
    expected = golden("smolvlm")
    llm = LLM(expected["model"], "suffix", mm_processor_kwargs=expected["settings"], max_model_len=1024, **SMALL)
    parts = [{"type": "image", "image": FOLDER / "shapes.png"}, {"type": "text", "text": expected["question"]}]
    result = llm.chat([{"role": "user", "content": parts}], SamplingParams(temperature=0, max_tokens=48))
    assert len(result.prompt_token_ids) == expected["prompt_length"]
    assert result.token_ids == expected["token_ids"]
    assert "circle" in result.text.lower()


@pytest.mark.parametrize(("case", "drafter"), [("t5", "google/flan-t5-small"), ("bart", "suffix")])
def test_a_translation_and_a_summary_match_transformers_with_drafts(case, drafter):
    expected = golden(case)
    llm = LLM(expected["model"], drafter, max_model_len=256, **SMALL)
    [result] = llm.generate(expected["prompt"], SamplingParams(temperature=0, max_tokens=64, **expected["settings"]))
    assert (result.prompt_token_ids + result.token_ids)[:65] == expected["token_ids"]
    assert result.stats.tokens_per_round > 1.3


def test_whisper_matches_transformers_on_a_window_and_hears_the_whole_recording():
    expected = golden("whisper")
    llm = LLM(expected["model"], "openai/whisper-tiny", **SMALL)
    samples, rate = soundfile.read(FOLDER / "speech.ogg", dtype="float32")
    prompt = {"prompt": "<|en|><|transcribe|>", "multi_modal_data": {"audio": (samples[: 30 * rate], rate)}}
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=None))
    assert result.prompt_token_ids + result.token_ids == expected["token_ids"]
    assert result.stats.tokens_per_round > 2

    whole = llm.transcribe(FOLDER / "speech.ogg")
    said, heard = (re.findall(r"\w+", text.lower()) for text in ((FOLDER / "speech.txt").read_text(), whole.text))
    assert whole.language == "en" and whole.segments[-1].end > whole.duration - 2 > 30
    assert difflib.SequenceMatcher(None, said, heard).ratio() > 0.9
    assert llm.transcribe((np.zeros(5 * rate), rate)).text == ""
