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
from common import GOLDEN_ROOT, SHAPE, randomised
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NEW_TOKENS = 24
TEXT = SHAPE | {"vocab_size": 288}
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


def gemma3() -> tuple[Any, Any, Any, Callable[..., Any]]:
    """An image is longer than a narrow chunk, and than the window. The second is so long that it gets crops."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tokenizer_with(list(named.values()), "<start_of_image>", extra_special_tokens=named)
    crops: dict[str, Any] = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}
    crops["pan_and_scan_min_ratio_to_activate"] = 2.0
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}, **crops, **PIXELS)
    text = TEXT | {"head_dim": 8, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text | {"query_pre_attn_scalar": 16},
        vision_config=SIGLIP | {"image_size": 24, "patch_size": 2, "vision_use_head": False},
        mm_tokens_per_image=36,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
    return (
        config,
        tokenizer,
        images,
        lambda text, inputs: processor(text=text, images=inputs, **crops, return_tensors="pt"),
    )


def qwen_vision(
    model_type: str, text: dict[str, Any], vision: dict[str, Any]
) -> tuple[Any, Any, Any, Callable[..., Any]]:
    tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer = tokenizer_with(tokens, "<|vision_start|><|image_pad|><|vision_end|>")
    size = {"shortest_edge": 16, "longest_edge": 4096}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=2, **PIXELS)
    shape = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=TEXT | text,
        vision_config=shape | {"out_hidden_size": 32, "num_position_embeddings": 25} | vision,
        image_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )

    def process(text: str, inputs: list[Any]) -> Any:
        """The whole processor needs torchvision, for video. All that it does to an image's pad is to repeat it."""
        made = images(inputs, return_tensors="pt")
        first, *rest = text.split(tokens[0])
        counts = (made["image_grid_thw"].prod(-1) // 4).tolist()
        ids = tokenizer(
            first + "".join(tokens[0] * n + part for n, part in zip(counts, rest, strict=True)), return_tensors="pt"
        )
        return {**ids, **made, "mm_token_type_ids": (ids["input_ids"] == 3).int()}

    return config, tokenizer, images, process


def qwen2_audio() -> tuple[Any, Any, Any, Callable[..., Any]]:
    tokenizer = tokenizer_with(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], "<|audio_bos|><|AUDIO|><|audio_eos|>")
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2)
    audio = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    audio |= {"num_mel_bins": 8, "max_source_positions": 100}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio, text_config=TEXT | {"model_type": "qwen2"}, audio_token_index=3
    )
    processor = transformers.Qwen2AudioProcessor(extractor, tokenizer)
    options = {"sampling_rate": 16_000, "return_tensors": "pt"}
    return config, tokenizer, extractor, lambda text, inputs: processor(text=text, audio=inputs, **options)


_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 1], "mrope_interleaved": True}
_QWEN3_VL = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _MROPE}
_QWEN3_5 = {
    "head_dim": 32,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim")},
    **{f"linear_{key}": 2 for key in ("num_key_heads", "num_value_heads")},
}
FAMILIES: dict[str, Callable[[], tuple[Any, Any, Any, Callable[..., Any]]]] = {
    "idefics3": idefics3,
    "smolvlm": lambda: idefics3("smolvlm"),
    "gemma3": gemma3,
    "qwen2_audio": qwen2_audio,
    "qwen3_vl": lambda: qwen_vision("qwen3_vl", _QWEN3_VL, {"deepstack_visual_indexes": [0, 2]}),
    "qwen3_5": lambda: qwen_vision("qwen3_5", _QWEN3_5, {}),
}


@torch.no_grad()
def write(name: str) -> None:
    folder = GOLDEN_ROOT / "media" / name
    shutil.rmtree(folder, ignore_errors=True)
    config, tokenizer, preprocessor, process = FAMILIES[name]()
    modality = "audio" if "audio" in name else "image"
    auto = transformers.AutoModelForSeq2SeqLM if modality == "audio" else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    randomised(auto.from_config(config)).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    preprocessor.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))

    random = np.random.default_rng(0)
    arrays: list[Any] = [random.integers(256, size=shape, dtype=np.uint8) for shape in ((21, 34, 3), (40, 12, 3))]
    given = [Image.fromarray(array) for array in arrays]
    if modality == "audio":  # sawtooth waves, which compress well
        given = arrays = [
            (np.arange(size) % period / period - 0.5).astype(np.float32)
            for size, period in ((32_000, 90), (11_111, 37))
        ]
    parts = [{"type": modality}, {"type": "text", "text": "And in this one?"}, {"type": modality}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
    )
    inputs = process(text, given)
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
