"""Write tiny random encoder-decoder models, and what transformers and PEFT make of them, into tests/golden/seq2seq.

    python scripts/golden/encoder_decoder.py [NAME ...]

Needs torch, transformers and peft. The tests need only what this writes.
"""

import json
import shutil
import sys
from typing import Any

import numpy as np
import peft
import torch
import transformers
from common import GOLDEN_ROOT, randomised
from media import tokenizer_with

NEW_TOKENS = 40
VOCAB = 288
_T5 = {"model_type": "t5", "vocab_size": VOCAB, "d_model": 32, "d_kv": 6, "num_heads": 4, "d_ff": 24, "num_layers": 3}
_T5 |= {"num_decoder_layers": 2, "relative_attention_num_buckets": 16, "relative_attention_max_distance": 36}
_T5 |= {"decoder_start_token_id": 0, "eos_token_id": 2}
_STACKS = {"d_model": 32, "encoder_layers": 3, "decoder_layers": 2, "encoder_attention_heads": 2}
_STACKS |= {"decoder_attention_heads": 4, "encoder_ffn_dim": 40, "decoder_ffn_dim": 24}

# As in Whisper: the text, the EOS, the other special tokens, and a timestamp for every step of its 2 seconds.
_END = 261
_SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech"]
_SPECIAL += ["notimestamps"]
_IDS = {name: _END + index for index, name in enumerate(_SPECIAL)}
_SPEECH = {
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": _IDS[code] for code in ("en", "de")},
    "task_to_id": {task: _IDS[task] for task in ("translate", "transcribe")},
    "no_timestamps_token_id": _IDS["notimestamps"],
    "prev_sot_token_id": _IDS["startofprev"],
    "max_initial_timestamp_index": 10,
    "suppress_tokens": [*range(0, _END, 3), *range(_END + 1, _IDS["notimestamps"])],
    "begin_suppress_tokens": [_END, 223],
}
_WHISPER = {"model_type": "whisper", "vocab_size": _IDS["notimestamps"] + 102, "num_mel_bins": 8}
_WHISPER |= {"max_source_positions": 100, "max_target_positions": 256, "decoder_start_token_id": _END + 1}
_WHISPER |= {"eos_token_id": _END, "pad_token_id": _END, "bos_token_id": _END, "begin_suppress_tokens": None}

SETTINGS: dict[str, dict[str, Any]] = {
    "t5": _T5,
    "flan-t5": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": _STACKS
    | {"model_type": "bart", "vocab_size": VOCAB, "max_position_embeddings": 256, "scale_embedding": True},
    "whisper": _STACKS | _WHISPER,
}


@torch.no_grad()
def write(name: str) -> None:
    folder = GOLDEN_ROOT / "seq2seq" / name
    shutil.rmtree(folder, ignore_errors=True)
    hears = name == "whisper"
    auto = transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(**SETTINGS[name]))
    if name == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for path, parameter in randomised(model).named_parameters():
        if path.endswith(".q.weight"):  # T5's unscaled scores would be so sharp that rounding decided them
            parameter *= 0.3
        elif name != "flan-t5" and path.endswith(("shared.weight", "embed_tokens.weight")):
            parameter *= 0.3  # or a tied head would only repeat its input
    generation = model.generation_config
    generation.update(**(_SPEECH if hears else {}), forced_eos_token_id=None, allow_custom_entries=True)
    generation.forced_bos_token_id = 1 if name == "bart" else None
    generation._from_model_config = False
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = tokenizer_with([], "")
    tokenizer.chat_template = None
    tokenizer.add_tokens([f"<|{each}|>" for each in _SPECIAL] if hears else [], special_tokens=True)
    tokenizer.eos_token = "<|endoftext|>" if hears else "</s>"
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))

    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    saved = _heard(model, folder) if hears else _read(model)
    source = torch.from_numpy(saved["source"])
    tokens = torch.randint(VOCAB, (1, 48))
    tokens[0, 0] = model.config.decoder_start_token_id
    saved |= {"tokens": tokens.numpy(), "logits": model(source, decoder_input_ids=tokens).logits.numpy()[:, -12:]}

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear"))
    for path, parameter in adapted.named_parameters():
        if "lora_" in path:
            parameter.normal_(std=0.1)
    adapted.save_pretrained(folder / "lora")
    (folder / "lora/README.md").unlink()
    settings = json.loads((folder / "lora/adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    (folder / "lora/adapter_config.json").write_text(json.dumps(settings))
    saved["lora_logits"] = adapted(source, decoder_input_ids=tokens).logits.numpy()[0, -1]
    np.savez_compressed(folder / "expected.npz", **saved)


def _read(model: Any) -> dict[str, Any]:
    source = torch.randint(3, VOCAB, (1, 70))
    options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": NEW_TOKENS}
    output = model.generate(source, **options)[0]
    beams = model.generate(source, **options | {"max_new_tokens": 8, "num_beams": 3, "num_return_sequences": 3})
    return {"source": source.numpy(), "output": output.numpy(), "beams": beams.numpy()}


def _heard(model: Any, folder: Any) -> dict[str, Any]:
    """One window, with and without timestamps."""
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2)
    extractor.save_pretrained(folder)
    samples = (0.1 * np.sin(np.arange(24_000) ** 2 / 30_000)).astype(np.float32)
    source = extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    saved = {"source": source.numpy()}
    for key, timestamps in (("output", False), ("timed", True)):
        options = {
            "language": "de",
            "task": "transcribe",
            "return_timestamps": timestamps,
            "max_new_tokens": NEW_TOKENS,
        }
        made = model.generate(source, **options, force_unique_generate_call=True, return_dict_in_generate=True)
        saved[key] = made["sequences"][0].numpy()
    return saved


if __name__ == "__main__":
    for each in sys.argv[1:] or SETTINGS:
        write(each)
