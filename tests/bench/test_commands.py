import json
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from specjax.bench import prompts
from specjax.bench.measure import loop, trace
from specjax.bench.measure.timing import Compiler
from specjax.bench.results.report import Report
from specjax.bench.workloads import models
from specjax.bench.workloads.arrays import random_array
from specjax.decode.drafting.drafter import Plain
from specjax.decode.state import Speculator
from tests.model.test_families import FOLDERS
from tests.tiny_checkpoints import with_tokenizer
from tests.tiny_models import tiny_model

ROUNDS = ("rounds", "tiny", "--context", 40)
TREE = ("--drafter", "tiny,depth=2,top_k=2", "--accept", 2)


@pytest.mark.slow
def test_rounds_with_forced_acceptance_and_a_profile(bench, tmp_path):
    code, out = bench(*ROUNDS, *TREE, "--no-first-token", "--profile", tmp_path / "traces", "--out", tmp_path)
    report = Report.load(tmp_path / "rounds.json")
    plain, tree = report.tables["rounds"]
    assert code == 0 and "projections" in out and report.machine["jax"] == jax.__version__
    assert [(row["acceptance"], row["tokens_per_round"]) for row in (plain, tree)] == [(None, 1), ("simulated", 2)]
    assert tree["speedup"] == pytest.approx(2 * plain["round_ms"] / tree["round_ms"])
    assert tree["limit_ms"] > 2 * plain["limit_ms"] and tree["peak_gb"] > tree["weights_and_pool_gb"]
    stages = [tree[f"{stage}_ms"] for stage in trace.STAGES]
    assert min(stages) > 0 and sum(stages) == pytest.approx(tree["round_ms"])
    assert sum(row["us"] for row in report.tables[tree["profile"]]) == pytest.approx(1e3 * tree["round_ms"])
    assert list((tmp_path / "traces").rglob("*.xplane.pb")) and (tmp_path / "rounds.png").stat().st_size


@pytest.mark.slow
def test_a_streamed_models_limit_is_the_time_of_its_bytes_on_the_bus(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("specjax.bench.rounds.measure_bus", lambda report: 1e6)
    code, _ = bench("rounds", "llama-160m", "--context", 64, "--gpu-weights-percent", 0, "--out", tmp_path)
    [row] = Report.load(tmp_path / "rounds.json").tables["rounds"]
    layer = 2 * (4 * 768 * 768 + 3 * 768 * 3072)
    assert code == 0 and row["limit_ms"] == pytest.approx(12 * layer / 1e3)


@pytest.mark.slow
def test_rows_with_lora_slots_read_more_and_are_compared_with_those_without(bench, tmp_path):
    code, _ = bench(*ROUNDS, "--max-loras", 2, "--batch", 3, "--no-first-token", "--out", tmp_path)
    bare, adapted = Report.load(tmp_path / "rounds.json").tables["rounds"]
    assert code == 0 and (bare["loras"], adapted["loras"]) == (0, 2) and adapted["limit_ms"] > bare["limit_ms"]
    assert adapted["plain_steps"] == adapted["round_ms"] / bare["round_ms"]


@pytest.mark.slow
def test_rounds_are_timed_under_a_grammar_alone_and_under_all_controls(bench, tmp_path):
    code, _ = bench(*ROUNDS, *TREE, "--grammar", "--controls", "--no-first-token", "--out", tmp_path)
    rows = Report.load(tmp_path / "rounds.json").tables["rounds"]
    assert code == 0 and [row["controls"] for row in rows] == [False, "grammar", True] * 2
    assert [row["plain_steps"] for row in rows[3:]] == [
        row["round_ms"] / plain["round_ms"] for plain, row in zip(rows[:3], rows[3:], strict=True)
    ]


def test_a_failed_row_and_a_failed_trace_cost_no_other_result(bench, tmp_path, monkeypatch):
    def time(self, sampled, *arguments, time=loop.Loop.time):
        if sampled.temperature == 1:
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return time(self, sampled, *arguments)

    monkeypatch.setattr(loop.Loop, "time", time)
    monkeypatch.setattr(trace, "record", None)
    code, out = bench(*ROUNDS, "--temperature", "1,0", "--out", tmp_path)
    tables = Report.load(tmp_path / "rounds.json").tables
    failed, timed = tables["rounds"]
    assert code == "error: 1 of the rows failed" and failed["error"] in out
    assert timed["round_ms"] > 0 and "trace_error" in timed and tables["first-token"][0]["first_token_ms"] > 0


def test_on_a_gpu_the_stages_come_from_a_program_whose_loops_are_not_graphs(bench, monkeypatch):
    """A trace of the timed program would hold one pass of each loop, however many it made."""
    ran, traced = [], []

    def compile(self, lowered, options=None, compile=Compiler.compile):
        program, seconds = compile(self, lowered, options).result()
        spy = mock.Mock(wraps=program, side_effect=lambda *arguments: ran.append(options) or program(*arguments))
        return self.submit(lambda: (spy, seconds))

    def record(call, folder):
        call()
        traced.append(ran[-1])
        return [trace.Kernel(0, 1, "a")]

    monkeypatch.setattr(Compiler, "compile", compile)
    monkeypatch.setattr(loop, "device_profile", lambda: mock.Mock(is_gpu=True))
    monkeypatch.setattr(trace, "record", record)
    assert bench(*ROUNDS, "--no-first-token")[0] == 0
    assert ["WHILE" in options["xla_gpu_enable_command_buffer"] for options in traced] == [False]


def test_a_context_that_was_not_prefilled_is_whole_and_never_zero():
    with Compiler() as compiler:
        speculator = Speculator(tiny_model(), Plain(), "xla")
        timed = loop.Loop(compiler, speculator, np.ones((2, 130), np.int32), real_prefill=False, traced=False)
    state = jax.device_get(timed.start(loop.Sampled()))
    assert state.rows.cached.tolist() == [129, 129] and len(np.unique(state.pages[0].table[:, :3])) == 6
    assert state.pools[0].data.all() and np.std(random_array((3000, 4), "float32")) == pytest.approx(1, abs=0.1)


def test_kernel(bench, tmp_path):
    code, _ = bench("kernel", "tiny", "--batch", 2, "--context", 128, "--nodes", "4,1", "--out", tmp_path)
    tables = Report.load(tmp_path / "kernel.json").tables
    one, four = tables["kernel"]
    assert code == 0 and four["over_one_node"] == four["us"] / one["us"] and (tmp_path / "kernel.png").exists()
    assert one["gb_per_s"] * one["us"] * 1e3 == pytest.approx(2 * 128 * 2 * 2 * 8 * 2)
    assert one["gb_per_s"] / one["bandwidth_share"] == pytest.approx(max(r["gb_per_s"] for r in tables["bandwidth"]))


@pytest.mark.slow
def test_prompts_resume_after_a_kill_but_not_with_other_settings(bench, folder, tmp_path, monkeypatch):
    questions = [("writing", ["hi there", "more"]), ("writing", ["past the limit"]), ("$\\math$", ["ab ab ab"])]
    file = tmp_path / "questions.jsonl"
    file.write_text("\n".join(json.dumps({"category": category, "turns": turns}) for category, turns in questions))
    command = ("prompts", folder, "--prompts", file, "--drafter", "ngram", "--limit", 1, "--max-tokens", 8)
    command += ("--temperature", "0,1", "--out", tmp_path)
    asked = []

    def answer(llm, ids, *arguments, answer=prompts._answer):
        asked.append(ids)
        if len(asked) == 4:
            raise KeyboardInterrupt
        return answer(llm, ids, *arguments)

    monkeypatch.setattr(prompts, "_answer", answer)
    monkeypatch.setattr("specjax.engine.llm.LLM.warm_up", lambda *_: None)  # it compiles more than these turns need
    assert bench(*command)[0] != 0
    before = Report.load(tmp_path / "prompts.json").tables["turns"]
    assert "it has seeds [0], and this one has [1]" in bench(*command, "--seed", 1)[0]

    assert bench(*command)[0] == 0
    tables = Report.load(tmp_path / "prompts.json").tables
    assert len(before) == 3 and tables["turns"][:3] == before and (len(tables["turns"]), len(asked)) == (12, 13)
    assert asked[4] == asked[2] and asked[2][: len(asked[0])] == asked[0]  # the second turn, with the saved history
    drafted = [(row["category"], row["turns"], row["mismatches"]) for row in tables["prompts"] if row["nodes"] > 1]
    assert drafted == [("overall", 3, 0), ("writing", 2, 0), ("$\\math$", 1, 0)] * 2

    file.write_text(file.read_text().replace("more", "less"))
    assert "it has questions" in bench(*command)[0]


@pytest.mark.slow
def test_the_peer_gets_the_same_work_and_its_crash_costs_nothing(bench, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\nimport json, sys\njob = json.load(sys.stdin)\n"
        "print(json.dumps({'about': {'torch': '9'}}))\n"
        "print(json.dumps({'context': len(job['prompts'][0][0]), 'drafts': list(job['drafts'])}))\nsys.exit(3)"
    )
    python.chmod(0o755)
    code, _ = bench(*ROUNDS, *TREE, "--no-first-token", "--peers", "--peer-python", python, "--out", tmp_path)
    tables = Report.load(tmp_path / "rounds.json").tables
    assert tables["peers"] == [{"context": 40, "drafts": [TREE[1]]}] and len(tables["rounds"]) == 2
    assert code != 0 and tables["peer"][0]["torch"] == "9" and "status 3" in tables["peer"][0]["error"]


def test_a_revision_is_the_one_measured(bench, monkeypatch):
    monkeypatch.setattr(models, "open_target", lambda model, revision: mock.Mock(folder=f"{model}/{revision}"))
    monkeypatch.setattr(prompts, "run_prompts_benchmark", lambda settings, out: sys.exit(settings.model))
    assert bench("prompts", "some/model", "--revision", "v1")[0] == "some/model/v1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("rounds tiny --batch 1,0", "positive integers"),
        ("rounds tiny --context 2k", "at most 1536"),
        ("rounds tiny --temperature -1", "temperature must be"),
        ("rounds tiny --top-p 0.9", "needs a --temperature"),
        ("rounds tiny --accept 2", "needs a --drafter"),
        ("rounds tiny --tree-size 8", "needs a --drafter"),
        ("rounds tiny --tree-size 8 --drafter ngram,tree_size=4", "leave one out"),
        ("rounds tiny --text a.txt", "with a tokenizer"),
        ("rounds tiny --peer-python python", "needs --peers"),
        ("rounds tiny --peers --peer-python /no/such/python", "Cannot run"),
        ("rounds tiny --gpt-fast /no/such/folder", "not a checkout"),
        ("rounds tiny --max-lora-rank 8", "needs --max-loras"),
        ("startup tiny --command chat", "generate and serve"),
        ("startup tiny --command generate --concurrency 2", "must have serve"),
        ("startup tiny --max-tokens 8", "need --concurrency"),
        ("startup tiny --drafter medusa", "only eagle3"),
        ("kernel tiny --revision v1", "is a preset"),
        ("kernel tiny --context 8 --nodes 9", "cannot be larger"),
        ("prompts tiny --prompts a.jsonl", "with a tokenizer"),
        ("prompts tiny --drafter ngram --accept 2 --acceptance typical", "not both"),
    ],
)
def test_bad_arguments_are_refused(bench, arguments, cause):
    assert cause in bench(*arguments.split())[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "glm4", "phi3", "granite", "smollm3"])
def test_rounds_of_each_family(name, bench, tmp_path):
    (folder := tmp_path / "model").mkdir()
    with_tokenizer(FOLDERS[name], folder, max_position_embeddings=1024, original_max_position_embeddings=1024)
    code, _ = bench(
        "rounds", folder, "--context", 64, "--drafter", "eagle3,depth=2", "--no-first-token", "--out", tmp_path
    )
    plain, drafted = Report.load(tmp_path / "rounds.json").tables["rounds"]
    assert code == 0 and 0 < plain["limit_ms"] < drafted["limit_ms"]
