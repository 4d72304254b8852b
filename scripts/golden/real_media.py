"""Write transformers' greedy ids for published models with encoders, in float32, into tests/golden/real_media.

    python scripts/golden/real_media.py [NAME ...]

Needs torch and transformers. The picture there was drawn with Pillow.
"""

import json
import sys
from typing import Any

import torch
import transformers
from common import GOLDEN_ROOT
from PIL import Image

FOLDER = GOLDEN_ROOT / "real_media"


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


CASES = {"smolvlm": smolvlm}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record = {"transformers": transformers.__version__} | CASES[case]()
        (FOLDER / f"{case}.json").write_text(json.dumps(record) + "\n")
