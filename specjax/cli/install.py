"""Whether this environment can run specjax: by its packages' versions, and by trying."""

import importlib
from collections.abc import Iterator
from importlib import metadata

from specjax.errors import GenerationError

# What the commands import only when they need it, and with it every library that specjax depends on.
_PARTS = ("checkpoint.formats.orbax_part", "grammar", "serve.app", "train.job", "bench.results.plots")
_PROMPT = [1, 2, 3, 1, 2, 3, 1, 2]
_NEW_TOKENS = 8


def unmet_requirements() -> Iterator[str]:
    """A later `pip install` of something else can move a package out of its range, with no more than a warning."""
    from packaging.requirements import Requirement

    own = next(iter(metadata.distributions(name="specjax")), None)  # a checkout can run without being installed
    for requirement in map(Requirement, (own and own.requires) or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        found = next(iter(metadata.distributions(name=requirement.name)), None)
        if found is None:
            yield f'{requirement.name} is not installed; run `pip install "{requirement}"`'
        elif not requirement.specifier.contains(found.version, prereleases=True):
            yield f'specjax does not support {requirement.name} {found.version}; run `pip install "{requirement}"`'


def trial_run() -> str:
    """Draft and verify through the engine, with a model of a shape that the GPU kernels take. Says what ran."""

    from specjax import LLM, LlamaConfig, SamplingParams, random_model
    from specjax.kernels.choice import fastest_dtype

    for part in _PARTS:
        importlib.import_module(f"specjax.{part}")
    from transformers import AutoTokenizer  # noqa: F401 (transformers imports its parts on first use)

    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_layers=1, num_heads=2, num_kv_heads=1, head_dim=64
    )
    model = random_model(config, fastest_dtype() or "bfloat16")
    llm = LLM(model, "ngram", adaptive=False, max_model_len=128, max_num_seqs=1, kv_cache_tokens=256)
    [result] = llm.generate([_PROMPT], SamplingParams(seed=0, max_tokens=_NEW_TOKENS))
    if len(result.token_ids) != _NEW_TOKENS or not result.stats.drafted:
        raise GenerationError(f"the test run gave {len(result.token_ids)} tokens from {result.stats.drafted} drafts")
    return f"a tiny model gave {_NEW_TOKENS} tokens with a drafter, on the {result.backend} back end"
