"""Write tiny random models that read images or audio, and what transformers makes of some, into tests/golden/media.

    python scripts/golden/media.py [NAME ...]

Needs torch and transformers. The tests need only what this writes.
"""

import json
import shutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from common import GOLDEN_ROOT, randomised
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NEW_TOKENS = 24
TEXT: dict[str, Any] = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def tokenizer_with(tokens: list[str], media: str, **named: Any) -> Any:
    """`tokens` have the ids from 3 on. The template writes `media` for each input, and reads only lists of parts."""
    special = ["<pad>", "<s>", "</s>", *tokens]
    table = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(table)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    template = (
        "<s>{% for message in messages %}{{ message.role + '\n' }}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% elif part.type in ('image', 'audio') %}"
        + media
        + "{% endif %}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, pad_token="<pad>", bos_token="<s>", eos_token="</s>", **named
    )


def idefics3(model_type: str = "idefics3") -> tuple[Any, Any, Any, Callable[..., Any]]:
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer = tokenizer_with(tokens, "<image>")
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, **PIXELS)
    vision = SIGLIP | {"image_size": 16, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | {"model_type": "llama"}, vision_config=vision, image_token_id=3, pad_token_id=0
    )
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)
    return config, tokenizer, images, lambda text, inputs: processor(text=text, images=inputs, return_tensors="pt")


FAMILIES: dict[str, Callable[[], tuple[Any, Any, Any, Callable[..., Any]]]] = {
    "idefics3": idefics3,
    "smolvlm": lambda: idefics3("smolvlm"),
}


@torch.no_grad()
def write(name: str) -> None:
    folder = GOLDEN_ROOT / "media" / name
    shutil.rmtree(folder, ignore_errors=True)
    config, tokenizer, preprocessor, process = FAMILIES[name]()
    auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    randomised(auto.from_config(config)).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    preprocessor.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))

    random = np.random.default_rng(0)
    modality = "image"
    arrays = [random.integers(256, size=shape, dtype=np.uint8) for shape in ((21, 34, 3), (40, 12, 3))]
    parts = [{"type": modality}, {"type": "text", "text": "And in this one?"}, {"type": modality}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
    )
    inputs = process(text, [Image.fromarray(array) for array in arrays])
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(**inputs, **options, max_new_tokens=NEW_TOKENS)
    np.savez_compressed(
        folder / "expected.npz",
        first=arrays[0],
        second=arrays[1],
        prompt=inputs["input_ids"][0].numpy(),
        output=made.sequences[0, -NEW_TOKENS:].numpy(),
        logits=torch.cat(made.logits).numpy(),
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or FAMILIES:
        write(each)
