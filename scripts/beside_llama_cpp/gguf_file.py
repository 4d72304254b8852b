"""A Llama checkpoint as a GGUF file, quantized by llama.cpp itself. It has no tokenizer, as it is given ids."""

import json
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from specjax.atomic import scratch_folder
from specjax.checkpoint.folder import open_checkpoint


def gguf_file(model: str, form: str, folder: Path) -> Path:
    """`form` is F16, or the name of one of llama.cpp's schemes. A file that is in the folder already is kept."""
    path = folder / f"{Path(model).name}-{form}.gguf"
    if path.exists():
        return path
    with scratch_folder(folder) as scratch:
        new = scratch / path.name
        if form == "F16":
            _convert(open_checkpoint(model).with_weights().folder, new)
        else:
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
            if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F16", folder)), bytes(new), settings):
                raise SystemExit(f"llama.cpp could not quantize {model} to {form}")
        new.replace(path)
    return path


def _convert(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SystemExit(f"{checkpoint} is not a Llama with plain RoPE, which is all that this script converts")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for shard in sorted(checkpoint.glob("model*.safetensors")):
        for name, tensor in load_file(shard).items():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
                tensor = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            dtype = np.float16 if tensor.ndim == 2 else np.float32
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
