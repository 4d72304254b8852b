"""Commands that need a process and programs of their own."""

import json
import re
import subprocess
import sys

import pytest

from tests.serve.rig import environment, running_server, until, write_checkpoint


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_a_pinned_prompt_outlasts_a_full_pool_and_a_deaf_client_is_dropped(tmp_path):
    (file := tmp_path / "system.txt").write_text("X" * 70 + "\n")
    with running_server(tmp_path, "--pin-system-prompt", file, "--client-timeout", "1") as server:
        server.complete([[token] * 190 for token in range(10, 18)])
        messages = [{"role": "system", "content": "X" * 70}, {"role": "user", "content": "hi"}]
        assert server.chat(messages=messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 64

        body = {"messages": messages, "stream": True, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "n": 99}
        with server.open("/v1/chat/completions", json.dumps(body).encode()):
            until(lambda: server.metrics().get("responses_total499"))
            assert server.settled()["pages_in_use"] == 0


@pytest.mark.slow
def test_chat_reuses_its_history_colours_drafts_and_survives_a_long_line(tmp_path):
    target, drafter = write_checkpoint(tmp_path / "target"), write_checkpoint(tmp_path / "drafter", blur=0.05)
    command = [sys.executable, "-m", "specjax", "chat", target, "--drafter", f"{drafter},depth=3", "--no-adaptive"]
    lines = ["X" * 70, "Y" * 400, "more", "/clear", "X" * 70, "/exit", "unread"]
    done = subprocess.run(
        [*command, "--colour", "--seed", "1", "--max-tokens", "12"],
        input="\n".join(lines).encode(),
        capture_output=True,
        check=True,
        env=environment(),
    )
    notes = done.stderr.decode()
    first, second, again = re.findall(r"a round; .* (\d+) of (\d+) prompt tokens cached", notes)
    assert (first[0], second[0], again) == ("0", "64", ("64", first[1])) and int(second[1]) > int(first[1])
    assert notes.count("error: ") == 1 and b"\x1b[32m" in done.stdout
