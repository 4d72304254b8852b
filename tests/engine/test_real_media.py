"""Published models with encoders, against the ids that scripts/golden/real_media.py took from transformers."""

import json
from pathlib import Path

import pytest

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
