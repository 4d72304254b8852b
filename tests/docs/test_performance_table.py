"""The performance page is what its script makes of the stored results."""

import json

import pytest

from scripts.performance_table import PAGE, RESULTS, command, updated
from specjax import DrafterConfig
from specjax.bench.results.report import Report
from specjax.bench.settings import KernelSettings, RoundsSettings, StartupSettings

MACHINE = {"device": "a card", "jax": "1", "flax": "2", "specjax": "3", "dtype": "bfloat16"}
PLAIN = {"drafter": "plain", "nodes": 1, "backend": "xla", "batch": 1, "context": 1024, "temperature": 0.0}
PLAIN |= {"round_ms": 2.0, "spread": 0.01, "tokens_per_s": 500.0, "plain_steps": 1.0, "limit_share": 0.5}
DRAFTED = PLAIN | {"drafter": "ngram", "nodes": 6, "acceptance": "simulated", "tokens_per_round": 3.0}
DRAFTED |= {"round_ms": 3.0, "tokens_per_s": 1000.0, "plain_steps": 1.5}


def store(path, rows):
    Report("rounds", RoundsSettings(model="llama-68m").as_json(), MACHINE, {"rounds": rows}).save(path.parent)
    (path.parent / "rounds.json").rename(path)


def test_the_page_is_up_to_date():
    assert updated(PAGE.read_text(), RESULTS) == PAGE.read_text(), "Run `python scripts/performance_table.py`"


def test_work_is_listed_once_with_its_labels_and_failures_are_left_out(tmp_path, capsys):
    store(tmp_path / "1.json", [PLAIN])
    store(tmp_path / "2.json", [PLAIN | {"round_ms": 2.1}, DRAFTED, {"drafter": "suffix", "error": "Out of memory"}])
    rows = [line for line in updated(PAGE.read_text(), tmp_path).splitlines() if line.startswith("| `")]
    assert rows == [
        "| `llama-68m` | bfloat16, random | Plain step, `xla` | 1 | 1k | 2.00 ms | 1% | 500 |  | 50% | 1 |",
        "| `llama-68m` | bfloat16, random | Round of `ngram`, 6 nodes, 3.0 tokens a round (simulated), `xla` "
        "| 1 | 1k | 3.00 ms | 1% | 1,000 | 1.50 | 50% | 2 |",
    ]
    assert "2.json: 1 of its rows failed" in capsys.readouterr().err


def test_peers_and_adapters_stand_beside_the_plain_step(tmp_path):
    settings = RoundsSettings(model="llama-68m", max_loras=4).as_json() | {"gpt_fast": "/home/me/gpt-fast"}
    peer = {"peer": "gpt-fast", "batch": 1, "context": 1024, "round_ms": 4.0, "spread": 0.0, "tokens_per_s": 250.0}
    rounds = [PLAIN | {"loras": 0}, PLAIN | {"loras": 4, "plain_steps": 1.25}]
    Report("rounds", settings, MACHINE, {"rounds": rounds, "peers": [peer]}).save(tmp_path)
    page = updated(PAGE.read_text(), tmp_path)
    assert "| Plain step, 4 LoRA slots of rank 16, `xla` | 1 | 1k | 2.00 ms | 1% | 500 | 1.25 | 50% | 1 |" in page
    assert "| gpt-fast | 1 | 1k | 4.00 ms |" in page and "llama-68m --gpt-fast PATH --max-loras 4  #" in page


def test_starts_and_the_servers_load_have_tables_of_their_own(tmp_path):
    settings = StartupSettings(model="llama-68m", drafter="eagle3", commands=["serve"], concurrencies=[8]).as_json()
    cold = {"command": "serve", "start": "cold", "loaded_s": 3.0, "first_answer_s": 20.0, "every_batch_s": 60.0}
    starts = [cold, cold | {"start": "second", "first_answer_s": 2.0}]
    load = {"concurrency": 8, "tokens_per_s": 1234.0, "first_token_ms_p50": 50.0, "per_token_ms_p50": 5.0}
    Report("startup", settings, MACHINE, {"startup": starts, "serve": [load]}).save(tmp_path)
    page = updated(PAGE.read_text(), tmp_path)
    assert "| `eagle3` | `serve` | The first answer, from then | 20.0 s | 2.0 s | 1 |" in page
    assert "| `eagle3` | 8 | 1k and 256 | 1,234 | 50 ms | 5.00 ms | 1 |" in page
    assert "specjax bench startup llama-68m --drafter eagle3 --command serve --concurrency 8  #" in page


@pytest.mark.parametrize(
    ("mode", "settings", "options"),
    [
        ("rounds", RoundsSettings(model="m"), ""),
        (
            "rounds",
            RoundsSettings(model="m", drafters={n: DrafterConfig(n) for n in ("ngram", "suffix")}, accept=4.0),
            " --drafter ngram --drafter suffix --accept 4",
        ),
        ("rounds", RoundsSettings(model="m", controls=True, first_token=False), " --controls --no-first-token"),
        ("kernel", KernelSettings(model="m", contexts=[100, 32_768], nodes=[4]), " --context 100,32k --nodes 4"),
    ],
)
def test_a_command_is_rebuilt_from_its_settings(mode, settings, options):
    assert command({"mode": mode, "settings": settings.as_json()}) == f"specjax bench {mode} m{options}"


def test_a_recorded_command_is_taken_as_it_is():
    assert command({"command": ["specjax", "bench", "rounds", "my model"]}) == "specjax bench rounds 'my model'"


def test_results_of_another_mode_are_refused(tmp_path):
    (tmp_path / "load.json").write_text(json.dumps({"version": 1, "mode": "serve"}))
    with pytest.raises(SystemExit, match=r"load\.json is not a result"):
        updated(PAGE.read_text(), tmp_path)
