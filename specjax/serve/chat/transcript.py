"""Builds a chat's messages from an API that has a reply's reasoning, text and calls as items of their own."""

from typing import Any

from specjax.serve.json_object import Json


class Transcript:
    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        """Neighbours of one role are joined, as many templates want one system message and turns that alternate."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") == role:
            last["content"] += parts
        else:
            self.messages.append({"role": role, "content": list(parts)})

    def think(self, text: str) -> None:
        self.say("assistant", [])
        message = self.messages[-1]
        message["reasoning_content"] = "\n".join(filter(None, [message.get("reasoning_content"), text])) or None

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        self.say("assistant", [])
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.messages[-1].setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
