"""The peak memory of reading prompts and training data, for a file and for one ten times its size. Linux only.

The text is this project's docs, repeated. Each file is read in a process of its own.
"""

import argparse
import csv
import io
import itertools
import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from specjax.text.prompt_files import read_prompts
from specjax.text.tokenizer import Tokenizer
from specjax.train.data.examples import read_data
from specjax.train.settings import Settings


def table(*rows: list[str]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def chat(turns: list[str]) -> str:
    roles = itertools.cycle(("user", "assistant"))
    return json.dumps({"messages": [{"role": next(roles), "content": turn} for turn in turns]})


# For each case: its reader, its file's suffix, and the file's text, from lines of prose.
CASES: dict[str, tuple[str, str, Callable[[list[str]], str]]] = {
    "Prompts, text": ("prompts", "txt", "\n".join),
    "Prompts, JSON": ("prompts", "json", lambda lines: json.dumps([{"prompt": line} for line in lines])),
    "Prompts, JSON Lines": ("prompts", "jsonl", lambda lines: "\n".join(json.dumps({"prompt": x}) for x in lines)),
    "Prompts, CSV": ("prompts", "csv", lambda lines: table(["prompt"], *([line] for line in lines))),
    "Data, text": ("data", "txt", "\n".join),
    "Data, JSON of texts": ("data", "json", lambda lines: json.dumps([{"text": line} for line in lines])),
    "Data, CSV of prompts": ("data", "csv", lambda lines: table(["prompt"], *([line] for line in lines))),
    "Data, JSON Lines of chats": ("data", "jsonl", lambda x: "\n".join(map(chat, map(list, itertools.batched(x, 4))))),
    "Data, one endless chat": ("data", "jsonl", chat),
    "Data, one endless word": ("data", "txt", lambda lines: re.sub("[^a-z]", "x", "".join(lines))),
}


def prose(size: int) -> Iterator[str]:
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    paragraphs = (" ".join(part.split()) for page in pages for part in page.read_text("utf-8").split("\n\n"))
    for line in itertools.cycle(filter(None, paragraphs)):
        if size <= 0:
            return
        size -= len(line)
        yield line


def status(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def peak(model: str, reader: str, path: Path) -> int:
    """The bytes by which reading raises the resident memory."""
    tokenizer = Tokenizer.of(model)
    tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    plan = Settings(data=(path,)).for_machine(
        on_cpu=False, devices=1, memory=2**34, hidden_size=4096, vocab_size=2**16, max_positions=2048
    )
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    read_prompts(path) if reader == "prompts" else read_data(plan, tokenizer)
    return status("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id, for its tokenizer")
    parser.add_argument("--megabytes", type=float, default=2, help="of text in the smaller file")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, (reader, suffix, write) in CASES.items():
            path = Path(folder, f"file.{suffix}")
            cells = [name]
            for scale in (1, 10):
                path.write_text(write(list(prose(int(1e6 * scale * options.megabytes)))), encoding="utf-8")
                used = pool.submit(peak, options.model, reader, path).result()
                cells.append(f"{used / 1e6:.0f} MB for {path.stat().st_size / 1e6:.1f} MB")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
