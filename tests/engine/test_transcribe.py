"""Whisper's rules and windows. tests/engine/test_real_media.py has speech."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from specjax import LLM
from specjax.cli import main
from specjax.engine.params.transcription import TranscriptionParams
from specjax.engine.speech.transcriber import split_at_timestamps
from specjax.errors import RequestError
from tests.engine.test_encoder_decoder import CHIRP, FOLDERS, GREEDY, SMALL, golden, prompt_of
from tests.engine.test_media import assert_nothing_is_held

END, START, GERMAN, TRANSLATE, PREVIOUS, NO_SPEECH, ZERO = 261, 262, 264, 265, 267, 268, 270
LONG = np.tile(CHIRP[0], 3), 16_000  # 4.5 seconds, in windows of 2


@pytest.fixture(scope="module")
def llm():
    return LLM(FOLDERS["whisper"], **SMALL)


def scripted(llm, *outputs, audio=LONG, no_speech=0.01, logprob=-0.1, **settings):
    """Transcribes with these outputs in place of the model's. Text in them is tokenized, and a number is a time."""
    asked = []
    outputs = list(outputs)

    def run(prompt, params):
        if params.max_tokens == 1:
            return SimpleNamespace(token_ids=[GERMAN], logprobs=[SimpleNamespace(top={NO_SPEECH: np.log(no_speech)})])
        asked.append((prompt["prompt_token_ids"], params.temperature))
        parts = [
            llm.tokenizer.encode(each) if isinstance(each, str) else [ZERO + round(50 * each)]
            for each in outputs.pop(0)
        ]
        ids = [*(token for part in parts for token in part), END]
        total = None if params.logprobs is None else logprob * len(ids)
        return SimpleNamespace(token_ids=ids, cumulative_logprob=total, stats=SimpleNamespace(rounds=1))

    *_, last = llm.transcribe_windows(audio, TranscriptionParams(**settings), run)
    assert not outputs
    return last.so_far, asked


def test_timestamps_follow_transformers_rules(llm):
    expected = golden("whisper")["timed"].tolist()
    assert llm.generate(prompt_of("whisper", expected[:3]), GREEDY)[0].token_ids == expected[3:]


@pytest.mark.parametrize(
    ("tokens", "spans", "used"),
    [
        ([100, 1, 110, 112, 2, 130], [(0, 10, [100, 1, 110]), (12, 30, [112, 2, 130])], 50),
        ([100, 1, 110, 112, 2], [(0, 10, [100, 1, 110])], 10),
        ([100, 1, 110, 110], [(0, 10, [100, 1, 110])], 10),
        ([105, 1, 120], [(5, 20, [105, 1, 120])], 50),
        ([100, 1, 2], [(0, 50, [100, 1, 2])], 50),
        ([100, 1, 100, 100], [(0, 0, [100, 1, 100])], 50),
        ([], [(0, 50, [])], 50),
    ],
)
def test_a_window_is_cut_at_its_timestamps_and_always_moves_on(tokens, spans, used):
    assert split_at_timestamps(tokens, 100, 50) == (spans, used)


def test_a_segment_that_is_cut_off_is_heard_again_in_the_next_window(llm):
    outputs = (0, " one", 1.2, 1.5, " tw"), (0.3, " two", 1.0), (0, " a --> <b>", 1.9)
    result, asked = scripted(llm, *outputs, task="translate", prompt="Al</s>")
    assert [(each.start, each.end) for each in result.segments] == [(0, 1.2), (1.5, 2.2), (3.2, 4.5)]
    assert (result.text, result.language, result.duration) == ("one two a --> <b>", "de", 4.5)
    assert asked[0][0] == [PREVIOUS, *llm.tokenizer.encode_as_text(" Al</s>"), START, GERMAN, TRANSLATE]
    assert result.formatted("srt").endswith("\n\n3\n00:00:03,200 --> 00:00:04,500\na -> <b>\n\n")
    assert result.formatted("vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.200\none\n\n")
    assert "a --&gt; &lt;b&gt;" in result.formatted("vtt")
    assert json.loads(result.formatted("verbose_json"))["language"] == "german"
    late = dataclasses.replace(result, segments=[dataclasses.replace(result.segments[0], start=3599.9996, end=3723.5)])
    assert "01:00:00,000 --> 01:02:03,500" in late.formatted("srt")


def test_a_loop_is_tried_again_warmer_and_silence_gives_nothing(llm):
    result, asked = scripted(llm, (0, " la" * 40, 1), (0, " sung", 1), audio=CHIRP)
    assert result.text == "sung" and [temperature for _, temperature in asked] == [0, 0.2]
    assert scripted(llm, (0, " you", 1), audio=CHIRP, no_speech=0.9, logprob=-2)[0].text == ""
    assert scripted(llm, (0, " sure", 1), audio=CHIRP, no_speech=0.9)[0].text == "sure"
    assert scripted(llm, (0, " you", 1), audio=(np.zeros(999), 16_000))[0].text == ""


def test_each_window_is_encoded_once_and_the_segments_are_in_order(llm, monkeypatch):
    begin = llm._runner.encoders.begin
    passes = []
    monkeypatch.setattr(llm._runner.encoders, "begin", lambda *given: passes.append(0) or begin(*given))
    windows = list(llm.transcribe_windows(LONG, TranscriptionParams(language="German", cache_salt="new")))
    times = [time for each in windows[-1].so_far.segments for time in (each.start, each.end)]
    assert times and times == sorted(times) and times[-1] <= 4.5 == windows[-1].seconds
    assert len(passes) == len(windows) >= 3
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"language": "Klingon"}, "no language 'Klingon'"),
        ({"task": "sing"}, "translate or transcribe|transcribe or translate"),
        ({"temperature": -1}, "temperature"),
        ({"prompt": 5}, "prompt must be text"),
        ({"lora": "mine"}, "mine"),
    ],
)
def test_a_bad_setting_is_refused(llm, settings, cause):
    with pytest.raises(RequestError, match=cause):
        llm.transcribe(CHIRP, **settings)


def test_generate_takes_one_window_and_no_bare_text(llm):
    with pytest.raises(RequestError, match=r"lasts 4\.5 seconds, and the limit is 2"):
        llm.generate({"prompt": "", "multi_modal_data": {"audio": LONG}})
    with pytest.raises(RequestError, match="reads one recording"):
        llm.generate("Hello")


@pytest.mark.slow
def test_the_command_writes_a_file_for_each_recording(llm, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["transcribe", str(FOLDERS["whisper"]), *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    files = [tmp_path / "a täke.wav", tmp_path / "b.flac"]
    for file in files:
        soundfile.write(file, *CHIRP)
    code, out, said = run(*files, "--format", "srt", "--out", tmp_path / "out")
    assert (code, out) == (0, "") and "b.flac: 1.5 s of" in said
    assert (tmp_path / "out/a täke.srt").read_text() == llm.transcribe(files[0]).formatted("srt")
    assert json.loads(run(files[1], "--format", "json")[1]) == {"text": llm.transcribe(files[1]).text}
    for arguments, cause in [
        ([*files, "--format", "srt", "--out", tmp_path / "out"], "exists already"),
        ([*files, "--format", "srt"], "--out FOLDER"),
        ([files[0], "--format", "pdf"], "--format must be"),
        ([tmp_path / "missing.wav"], "Cannot read"),
        ([files[0], "--language", "xx"], "no language"),
    ]:
        code, _, said = run(*arguments)
        assert code and cause in f"{code}{said}"
