"""What a transcription can ask for."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranscriptionParams:
    """See `LLM.transcribe`. They are checked against the model, before any audio is read."""

    language: str | None = None
    task: str = "transcribe"
    prompt: str | None = None
    temperature: float = 0.0
    seed: int = 0
    logprobs: bool = False
    lora: str | None = None
    cache_salt: str | None = None
    max_seconds: float | None = None
