"""Write transformers' greedy ids for published models with encoders, in float32, into tests/golden/real_media.

    python scripts/golden/real_media.py [NAME ...]

Needs torch and transformers. The picture there was drawn with Pillow, and the
recording is speech.txt as eSpeak NG reads it.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import soundfile
import torch
import transformers
from common import GOLDEN_ROOT
from PIL import Image

FOLDER = GOLDEN_ROOT / "real_media"
STORY = (FOLDER / "speech.txt").read_text().strip()


def smolvlm() -> dict[str, Any]:
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    question = "Which shapes are in this picture, and what are their colours?"
    settings = {"size": {"longest_edge": 1024}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(name, **settings)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
    inputs = processor(text=text, images=[Image.open(FOLDER / "shapes.png")], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    length = inputs["input_ids"].shape[1]
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=48)[0, length:].tolist()
    return {"model": name, "question": question, "settings": settings, "prompt_length": length, "token_ids": ids}


def text_to_text(name: str, prompt: str, **settings: Any) -> dict[str, Any]:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    plain = {"do_sample": False, "num_beams": 1, "min_length": 0, "forced_eos_token_id": None, "max_length": None}
    ids = model.generate(**inputs, **plain, **settings, max_new_tokens=64)[0].tolist()
    return {"model": name, "prompt": prompt, "settings": settings, "token_ids": ids}


def whisper() -> dict[str, Any]:
    """The first window, with timestamps and a detected language."""
    name = "openai/whisper-base"
    samples, rate = soundfile.read(FOLDER / "speech.ogg", dtype="float32")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(samples, sampling_rate=rate, return_tensors="pt").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    options = {"return_timestamps": True, "force_unique_generate_call": True, "return_dict_in_generate": True}
    return {"model": name, "token_ids": model.generate(features, task="transcribe", **options)["sequences"][0].tolist()}


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "smolvlm": smolvlm,
    "t5": lambda: text_to_text("google/flan-t5-base", f"translate English to German: {STORY[:159]}"),
    "bart": lambda: text_to_text("facebook/bart-large-cnn", STORY, no_repeat_ngram_size=3),
    "whisper": whisper,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record = {"transformers": transformers.__version__} | CASES[case]()
        (FOLDER / f"{case}.json").write_text(json.dumps(record) + "\n")
