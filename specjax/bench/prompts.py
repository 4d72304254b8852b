"""Whole answers through `LLM`, one request at a time: several drafters against plain decoding. A run can resume."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

from specjax.bench.measure.machine import describe_machine
from specjax.bench.measure.timing import Compiler, noting_failure
from specjax.bench.peers.launch import transformers_rows
from specjax.bench.results.recommend import SIMULATED
from specjax.bench.results.report import Report, Row, grouped
from specjax.bench.results.summary import fastest, repeated_4_grams, summarise, turn_key
from specjax.bench.settings import PromptsSettings
from specjax.bench.workloads.conversations import Conversation, encode, plan_conversations
from specjax.bench.workloads.models import (
    PLAIN,
    Entrant,
    build_entrants,
    config_of,
    dtype_of,
    load_target,
    tokenizer_of,
)
from specjax.decode.sampling.accept import Fidelity, Simulated
from specjax.engine.llm import LLM
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.setup.rules import build_rule
from specjax.errors import ConfigError, RequestError
from specjax.text.end_of_turn import end_of_turn_ids
from specjax.text.tokenizer import Tokenizer


def run_prompts_benchmark(settings: PromptsSettings, out: Path | None) -> Report:
    config, tokenizer = config_of(settings.model), tokenizer_of(settings.model)
    if settings.prompts and tokenizer is None:
        raise ConfigError("--prompts needs a checkpoint with a tokenizer. Leave it out for random prompts.")
    conversations = plan_conversations(settings, config.vocab_size)
    # An answer may take more tokens when it is encoded again than it took to write.
    longest = max(
        len(encode(each.turns, [""] * (len(each.turns) - 1), tokenizer, raw=settings.raw))
        + (2 * len(each.turns) - 1) * settings.max_tokens
        for each in conversations
    )
    max_length = min(longest, config.max_positions)

    report = _resumed(settings.as_json() | {"questions": _digest([each.turns for each in conversations])}, out)
    report.save(out)
    if settings.peers:
        stops = end_of_turn_ids(config, tokenizer) if _stops_at_eos(settings) else ()
        _run_peers(settings, conversations, report, out, {"max_length": max_length, "stop_tokens": stops})
    machine = describe_machine() | {"dtype": str(dtype_of(settings.model, settings.dtype))}
    _check_same(report.machine or machine, machine, out)
    report.machine = machine

    engines = _engines(settings, tokenizer, max_length)
    report.notes = [] if settings.accept is None else [SIMULATED]
    try:
        _run_turns(settings, conversations, engines, report, out)
    finally:  # a run that is cut short has a summary too
        report.tables["prompts"] = summarise(report.table("turns"))
        report.tables["recommended"] = fastest(report.table("prompts"))
        report.save(out)
    return report


def _run_turns(
    settings: PromptsSettings,
    conversations: list[Conversation],
    engines: list[tuple[Entrant, LLM]],
    report: Report,
    out: Path | None,
) -> None:
    done = {_key(row): row for row in report.table("turns")}
    for conversation in conversations:
        answers: list[str] = []
        for turn in range(1, len(conversation.turns) + 1):
            rows = [entrant.columns | conversation.columns | {"turn": turn} for entrant, _ in engines]
            for row, (_, llm) in zip(rows, engines, strict=True):
                if _key(row) not in done:
                    with noting_failure(row):
                        ids = encode(conversation.turns, answers, llm.tokenizer, raw=settings.raw)
                        row |= _answer(llm, ids, row, settings)
                    done[_key(row)] = row
                    report.add("turns", row, out)
            # Everyone continues from plain decoding's answer, so that all meet the same prompts.
            if "error" in (plain := done[_key(rows[0])]):
                break
            answers.append(plain["answer"])


def _key(row: Row) -> tuple[object, ...]:
    return row["drafter"], row["nodes"], *turn_key(row)


def _resumed(settings: dict[str, Any], out: Path | None) -> Report:
    """Turns that failed are tried again."""
    if out is None or not (out / "prompts.json").exists():
        return Report("prompts", settings)
    report = Report.load(out / "prompts.json")
    if turns := [row for row in report.table("turns") if "error" not in row]:
        _check_same(report.settings, settings, out)
        report.tables["turns"] = turns
        return report
    return Report("prompts", settings)


def _check_same(saved: dict[str, Any], wanted: dict[str, Any], out: Path | None) -> None:
    for name, value in wanted.items():
        if saved.get(name) != value:
            raise ConfigError(
                f"Cannot resume the run in {out}: it has {name} {saved.get(name)!r}, and this one has {value!r}. "
                "Use another --out."
            )


def _engines(settings: PromptsSettings, tokenizer: Tokenizer | None, max_length: int) -> list[tuple[Entrant, LLM]]:
    rule = build_rule(settings.acceptance or "shared-noise") if settings.accept is None else Simulated(settings.accept)
    target, engines = load_target(settings.model, settings.dtype, settings.quantization, settings.kv_cache_dtype), []
    for entrant in build_entrants(settings.model, settings.drafters, settings.tree_sizes, target, tokenizer):
        llm = LLM(
            target,
            entrant.drafter,
            acceptance="shared-noise" if entrant.name == PLAIN else rule,
            adaptive=settings.adaptive,
            tokenizer=settings.model if tokenizer else None,
            backend=settings.backend,
            max_model_len=max_length,
            max_num_seqs=1,
            enable_prefix_caching=False,  # or a question would be cheaper at its second seed
        )
        engines.append((entrant, llm))
    with Compiler() as compiler:
        list(compiler.map(lambda engine: engine[1].warm_up([1]), engines))
    return engines


def _answer(llm: LLM, ids: list[int], row: Row, settings: PromptsSettings) -> Row:
    if len(ids) >= llm.max_model_len:
        raise RequestError(f"The prompt has {len(ids)} tokens, which leaves no room in {llm.max_model_len}")
    params = SamplingParams(
        temperature=row["temperature"],
        top_p=settings.top_p,
        seed=row["seed"],
        max_tokens=settings.max_tokens,
        ignore_eos=not _stops_at_eos(settings),
    )
    began = time.perf_counter()
    [result] = llm.generate([ids], params)
    seconds = time.perf_counter() - began
    plain, simulated = row["drafter"] == PLAIN, result.fidelity == Fidelity.SIMULATED
    return {
        "backend": result.backend,
        "acceptance": None if plain else "simulated" if simulated else "measured",
        "prompt_tokens": len(ids),
        "tokens": len(result.token_ids),
        "rounds": result.stats.rounds,
        "repeats": repeated_4_grams(result.token_ids),
        "seconds": seconds,
        "digest": _digest(result.token_ids),
        "should_match": not plain and not simulated and (result.fidelity == Fidelity.TEXT or not row["temperature"]),
        "answer": result.text if plain else None,
    }


def _run_peers(
    settings: PromptsSettings, conversations: list[Conversation], report: Report, out: Path | None, work: dict[str, Any]
) -> None:
    """The peer keeps its own history, so a conversation that it did not finish starts again."""
    names = ("question", "temperature", "seed")
    theirs = [row for row in report.table("turns") if row["nodes"] is None]
    ways, done, left = len(grouped(theirs, "drafter")), grouped(theirs, *names), []
    for each in conversations:
        rows = done.get(tuple(each.columns[name] for name in names), [])
        # The first conversation alone cannot show how many ways the peer has.
        if len(done) < 2 or len(rows) < ways * len(each.turns):
            report.tables["turns"] = [row for row in report.table("turns") if row not in rows]
            left.append(vars(each))
    work |= {"conversations": left, "max_tokens": settings.max_tokens, "top_p": settings.top_p, "raw": settings.raw}
    for row in transformers_rows(settings, report, work) if left else ():
        if (ids := row.pop("token_ids", None)) is not None:
            row |= {"tokens": len(ids), "digest": _digest(ids), "acceptance": "measured"}
            row["should_match"] = bool(settings.prompts) and not row["temperature"]
        report.add("turns", row | {"nodes": None}, out)


def _stops_at_eos(settings: PromptsSettings) -> bool:
    """Text that means nothing would end at random."""
    return settings.prompts is not None and settings.accept is None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
