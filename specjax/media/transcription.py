"""What was said in a recording, and the forms in which people keep that."""

import dataclasses
import html
import json
from typing import Any

FORMATS = ("text", "json", "verbose_json", "srt", "vtt")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str
    token_ids: list[int]
    # The rest are those of the window that it was in.
    window_start: float
    temperature: float
    compression_ratio: float
    no_speech_prob: float
    avg_logprob: float | None  # if logprobs were asked for


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcription:
    segments: list[Segment]
    language: str  # a code such as "en"
    language_name: str
    task: str
    duration: float
    tokens: int  # that were generated, in this many rounds
    rounds: int

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def formatted(self, kind: str) -> str:
        """In one of `FORMATS`, as OpenAI's API has them."""
        match kind:
            case "text":
                return f"{self.text}\n"
            case "json":
                return json.dumps({"text": self.text}) + "\n"
            case "verbose_json":
                return json.dumps(self._verbose()) + "\n"
            case "srt":
                return "".join(f"{nth}\n{_cue(each, ',')}" for nth, each in enumerate(self.segments, 1))
            case "vtt":
                return "WEBVTT\n\n" + "".join(_cue(each, ".", escaped=True) for each in self.segments)
        raise ValueError(f"A transcription's format is one of {', '.join(FORMATS)}, not {kind!r:.40}")

    def _verbose(self) -> dict[str, Any]:
        segments = []
        for index, segment in enumerate(self.segments):
            fields = dataclasses.asdict(segment)
            renamed = {"id": index, "seek": round(100 * fields.pop("window_start")), "tokens": fields.pop("token_ids")}
            segments.append(renamed | fields)
        about = {"task": self.task, "language": self.language_name, "duration": self.duration}
        return about | {"text": self.text, "segments": segments}


def _cue(segment: Segment, point: str, *, escaped: bool = False) -> str:
    """An empty line or an arrow in its text would end it."""
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if escaped else text.replace("-->", "->")
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{text}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
