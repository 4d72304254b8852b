"""Times transformers: compiled steps, assisted generation, and whole answers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from .protocol import REPEATS, STEPS, Row, TorchPeer, attempt, intervals, speed

_ASSISTED_TOKENS = 32


class Peer(TorchPeer):
    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__(job)
        import transformers

        self.transformers = transformers
        self.model = self._load(job["model"])
        self.assistants = {f"transformers assisted by {name}": self._load(each) for name, each in job["drafts"].items()}
        self.about |= {"dtype": str(self.model.dtype).removeprefix("torch."), "transformers": transformers.__version__}

    def rounds(self) -> Iterator[Row]:
        for prompts in self.job["prompts"]:
            ids = self.torch.tensor(prompts, device=self.device)
            workload = {"batch": len(prompts), "context": len(prompts[0])}
            yield attempt({"peer": "transformers compiled", **workload}, self._compiled_rounds, ids)
            if len(prompts) == 1:  # all that assisted generation supports
                for (name, assistant), draft in zip(self.assistants.items(), self.job["drafts"].values(), strict=True):
                    yield attempt({"peer": name, **workload}, self._assisted_rounds, ids, assistant, draft["depth"])

    def prompts(self) -> Iterator[Row]:
        ways: dict[str, dict[str, Any]] = {"transformers": {}}
        if self.on_gpu:  # where `generate` compiles whenever it is given a static cache
            ways["transformers compiled"] = {"past_key_values": self._static_cache(self.job["max_length"])}
        ways |= {name: {"assistant_model": assistant} for name, assistant in self.assistants.items()}
        for options in ways.values():
            attempt({}, self._answer, list(range(8)), 8, {"temperature": 0, "seed": 0}, options)

        for conversation in self.job["conversations"]:
            said: list[str] = []
            for turn, prompt in enumerate(conversation["turns"], 1):
                ids = self._encode([*said, prompt]) if isinstance(prompt, str) else prompt
                for name, options in ways.items():
                    row = {"drafter": name, **conversation["columns"], "turn": turn}
                    yield attempt(row, self._answer, ids, self.job["max_tokens"], row, options)
                    if not options and isinstance(prompt, str):
                        said += [prompt, self._tokenizer.decode(row.get("token_ids", []), skip_special_tokens=True)]

    def _load(self, source: dict[str, Any]) -> Any:
        models, dtype = self.transformers.AutoModelForCausalLM, self.job["dtype"]
        if dtype == "auto":
            dtype = "float32" if not self.on_gpu else "auto" if "folder" in source else "bfloat16"
        if "folder" in source:
            model = models.from_pretrained(source["folder"], dtype=dtype).to(self.device)
        else:
            with self.device:
                config = self.transformers.AutoConfig.for_model(**source["config"])
                model = models.from_config(config, dtype=getattr(self.torch, dtype))
        # A checkpoint's own sampling defaults would make it do other work than specjax does.
        model.generation_config = self.transformers.GenerationConfig(
            eos_token_id=self.job.get("stop_tokens") or None, pad_token_id=0
        )
        return model.eval()

    def _static_cache(self, length: int) -> Any:
        return self.transformers.StaticCache(config=self.model.config, max_cache_len=_in_blocks(length))

    def _compiled_rounds(self, ids: Any) -> Row:
        """A bare loop that never waits for the device, which is faster than `generate`."""
        (batch, context), torch = ids.shape, self.torch
        length = _in_blocks(context + (REPEATS + 1) * STEPS)
        cache = self._static_cache(length)
        # A sliding layer counts its tokens in Python, and would compile again at every step. The mask has the window.
        cache.layers = [
            self.transformers.StaticLayer(max_cache_len=length) if getattr(layer, "is_sliding", False) else layer
            for layer in cache.layers
        ]

        def step(tokens: Any, positions: Any) -> Any:
            output = self.model(tokens, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
            return output.logits.argmax(dim=-1)

        token = step(ids, torch.arange(context, device=self.device)[None])
        position = torch.full((1, 1), context, device=self.device)
        torch.compiler.reset()
        compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=False)

        def run(steps: int) -> None:
            nonlocal token
            for _ in range(steps):
                torch.compiler.cudagraph_mark_step_begin()
                token = compiled(token, position).clone()
                position.add_(1)

        with self._experts_for_decoding():
            return self.time_steps(run, batch)

    @contextlib.contextmanager
    def _experts_for_decoding(self) -> Iterator[None]:
        """On a GPU, `generate` leaves the grouped matmul after the prompt, unless the model chooses by itself."""
        switches = self.on_gpu and getattr(self.model.config, "_experts_implementation", None) == "grouped_mm"
        if switches:
            self.model.set_experts_implementation("batched_mm")
        try:
            yield
        finally:
            if switches:
                self.model.set_experts_implementation("grouped_mm")

    def _assisted_rounds(self, ids: Any, assistant: Any, depth: int) -> Row:
        """Chains of a fixed depth, so that a round is the work that it is in specjax."""
        assistant.generation_config.update(
            num_assistant_tokens=depth, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0.0
        )
        with self._passes() as times:
            self.model.generate(ids, assistant_model=assistant, do_sample=False, max_new_tokens=_ASSISTED_TOKENS)
        return speed(intervals(times), 1, _ASSISTED_TOKENS / len(times))

    def _answer(self, prompt: list[int], max_tokens: int, settings: Row, options: dict[str, Any]) -> Row:
        ids, cache = self.torch.tensor([prompt], device=self.device), options.get("past_key_values")
        sampling = {"temperature": settings["temperature"], "top_p": self.job["top_p"], "top_k": 0}
        options = options | ({"do_sample": True, **sampling} if settings["temperature"] else {"do_sample": False})
        self.torch.manual_seed(settings["seed"])
        if cache is not None:
            cache.reset()
        with contextlib.ExitStack() as stack:
            passes = stack.enter_context(self._passes()) if "assistant_model" in options else None
            began = self.now()
            output = self.model.generate(
                ids, attention_mask=self.torch.ones_like(ids), max_new_tokens=max_tokens, **options
            )
            seconds = self.now() - began
        new = output[0, len(prompt) :].tolist()
        return {"prompt_tokens": len(prompt), "rounds": len(passes or new), "seconds": seconds, "token_ids": new}

    @contextlib.contextmanager
    def _passes(self) -> Iterator[list[float]]:
        """When each pass of the target ended."""
        times: list[float] = []
        with self.model.register_forward_hook(lambda *_: times.append(self.now())):
            yield times

    @functools.cached_property
    def _tokenizer(self) -> Any:
        kind = getattr(self.transformers, self.job["tokenizer_class"])
        return kind.from_pretrained(self.job["model"]["folder"], trust_remote_code=False)

    def _encode(self, said: list[str]) -> list[int]:
        if self.job["raw"]:
            return self._tokenizer.encode("\n".join(said))
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(text, add_special_tokens=False)


def _in_blocks(length: int) -> int:
    return length + -length % 64
