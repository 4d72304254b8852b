"""One of two hosts of two devices each. The first prints what it generated, and what one device does."""

import json
import sys
from pathlib import Path

import jax

index, port, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
stages = int(sys.argv[4])
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(
    f"127.0.0.1:{port}", num_processes=2, process_id=index, coordinator_bind_address=f"127.0.0.1:{port}"
)

import numpy as np  # noqa: E402

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, load_model  # noqa: E402
from tests.tiny_models import blurred  # noqa: E402


def outputs(llm):
    llm.warm_up()
    llm.load_lora("a", folder / "lora")
    params = [SamplingParams(seed=seed, max_tokens=30, top_k=seed, lora="a" if seed else None) for seed in (0, 5, 0)]
    results = llm.generate([[1, 2, 3], list(range(30)), [4, np.ones((2, 32))]], params)
    [[beam, _]] = llm.beam_search([[1, 2]], BeamSearchParams(beam_width=2, max_tokens=4))
    new = blurred(load_model(folder / "model"), 0.5)
    llm.update_weights(new, drafter=new)
    [updated] = llm.generate([[1, 2, 3]], params[0])
    accepted = [updated.stats.accepted]  # which shows the drafter's weights, as the text cannot
    return [beam.token_ids, updated.token_ids, accepted, *(result.token_ids for result in results)]


options = {
    "max_num_seqs": 1,
    "max_model_len": 60,
    "kv_cache_tokens": 256,
    "max_loras": 1,
    "adaptive": False,
    "max_prompt_vectors": 2,
}
options["drafter"] = DrafterConfig(folder / "model", depth=2)
if stages > 1:
    options["token_map"] = range(25)
llm = LLM(folder / "model", tensor_parallel_size=4 // stages, pipeline_parallel_size=stages, **options)
if index == 0:
    print(json.dumps([outputs(llm), outputs(LLM(folder / "model", **options))]))
else:
    llm.follow()
