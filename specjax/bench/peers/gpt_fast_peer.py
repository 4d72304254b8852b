"""Times the decoding loop of the user's own checkout of gpt-fast, as its `generate.py --compile` runs it."""

import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from .protocol import REPEATS, STEPS, Row, TorchPeer, attempt

_SCALE = 0.02
_INT4_GROUP = 128
_ATTENTION_BLOCK = 128
_GREEDY = {"temperature": 0.0, "top_k": None}


class Peer(TorchPeer):
    """Its weights and its cache are random, as it reads only checkpoints that it has converted itself."""

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__(job)
        sys.path.insert(0, job["checkout"])
        # Its tokenizers need packages of their own, and no text is read here.
        sys.modules["tokenizer"] = types.ModuleType("tokenizer")
        vars(sys.modules["tokenizer"])["get_tokenizer"] = None
        self._generate: Any = importlib.import_module("generate")  # which also sets the compiler's options
        self._step = self._generate.decode_one_token
        self.about["dtype"] = job["dtype"] if job["dtype"] != "auto" else "bfloat16" if self.on_gpu else "float32"
        self._model = self._random_model(getattr(self.torch, self.about["dtype"]))

    def rounds(self) -> Iterator[Row]:
        for prompts in self.job["prompts"]:
            row = {"peer": "gpt-fast", "batch": len(prompts), "context": len(prompts[0])}
            yield attempt(row, self._compiled_rounds, prompts)

    def _random_model(self, dtype: Any) -> Any:
        models = importlib.import_module("model")
        with self.torch.device("meta"):
            model = models.Transformer(models.ModelArgs(**self.job["sizes"]))
            if self.job["quantization"] == "int8":
                importlib.import_module("quantize").WeightOnlyInt8QuantHandler(model).convert_for_runtime()
            elif self.job["quantization"] == "int4":
                handler = importlib.import_module("quantize").WeightOnlyInt4QuantHandler(model, _INT4_GROUP)
                handler.convert_for_runtime()
        model = model.to(dtype=dtype).to_empty(device=self.device)
        for name, tensor in model.state_dict().items():
            if name.endswith("norm.weight"):
                tensor.fill_(1)
            elif tensor.is_floating_point():
                tensor.normal_(std=_SCALE**2 if "scales" in name else _SCALE)
            else:
                tensor.random_(self.torch.iinfo(tensor.dtype).min, self.torch.iinfo(tensor.dtype).max)
        return model.eval()

    def _compiled_rounds(self, prompts: list[list[int]]) -> Row:
        torch = self.torch
        model = self._model
        context = len(prompts[0])
        length = context + (REPEATS + 1) * STEPS
        model.max_seq_length = -1  # or it would keep a larger cache from the row before
        with self.device:
            model.setup_caches(len(prompts), length + -length % _ATTENTION_BLOCK)
        for layer in model.layers:
            for cache in layer.attention.kv_cache.buffers():
                cache.normal_()
        token = torch.tensor([prompt[-1:] for prompt in prompts], dtype=torch.int, device=self.device)
        position = torch.tensor([context], dtype=torch.int, device=self.device)

        torch.compiler.reset()
        self._generate.decode_one_token = torch.compile(self._step, mode="reduce-overhead", fullgraph=True)

        def run(steps: int) -> None:
            nonlocal token
            tokens, _ = self._generate.decode_n_tokens(model, token, position, steps, **_GREEDY)  # advances `position`
            token = tokens[-1]

        return self.time_steps(run, len(prompts))
