import dataclasses

import jax.numpy as jnp
import pytest
from flax import nnx

from specjax import load_model
from specjax.bench.measure.limit import round_bytes
from specjax.decode.drafters.combined import Combined
from specjax.decode.drafters.dflash import DFlash
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.drafters.medusa import Medusa
from specjax.decode.drafters.ngram import NGram
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafting.drafter import Plain
from specjax.decode.drafting.shapes import DynamicTree, StaticTree
from specjax.model.draft import dflash, eagle, medusa
from specjax.model.families.llama import Llama
from specjax.model.presets import preset_config
from specjax.model.registry import abstract_model
from tests.model.test_families import FOLDERS

CONFIG = dataclasses.replace(preset_config("llama-3.1-8b"), num_layers=2)
H, V = 4096, 128_256
LAYER = 2 * (H * 6144 + H * H + 3 * H * 14_336)  # bytes, without the norms
HEAD, KV = 2 * V * H, 4096  # the latter for one token in one layer
BATCH, CONTEXT = 3, 30_000
STEP = 2 * LAYER + HEAD + 2 * KV * BATCH * CONTEXT


def abstract(config):
    return nnx.eval_shape(lambda: Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))


def test_the_bytes_of_a_round_match_a_count_by_hand(monkeypatch):
    for module in (dflash, eagle, medusa):
        monkeypatch.setattr(module, "fill_random", lambda network, seed: network)
    target, tied = abstract(CONFIG), abstract(dataclasses.replace(CONFIG, tie_embeddings=True))
    chain, window = StaticTree.chain(4), KV * BATCH * 2048
    eagle_1, eagle_3 = (eagle.random_eagle(CONFIG, jnp.bfloat16, version) for version in (1, 3))
    draft_head = 32_000 * (2 * H + 4)  # with its map of ids
    block = dflash.random_dflash(CONFIG, jnp.bfloat16)
    block_layer = LAYER - 2 * 3 * H * 2048 + 2 * H * 2048 + KV * BATCH * CONTEXT
    dspark = dflash.random_dspark(CONFIG, jnp.bfloat16)
    shortlists = BATCH * 4 * 1024 * 256 * 2
    peagle = eagle.random_peagle(CONFIG, jnp.bfloat16)
    for drafter, drafting in [
        (Plain(), 0),
        (NGram(), 0),
        (DraftModel(chain, tied), 4 * STEP),
        (Combined(NGram(), DraftModel(chain, target)), 4 * STEP),
        (Sparse(chain, budget=512), 4 * (2 * LAYER + HEAD + 2 * KV * BATCH * 512)),
        (Eagle(chain, eagle_1, 2048), 4 * (LAYER + 4 * H * H + HEAD + window)),
        (Eagle(DynamicTree(8, 10, 32), eagle_3, 2048), 6 * H * H + 8 * (LAYER + 2 * H * 6144 + draft_head + window)),
        (Medusa(chain, medusa.random_medusa(CONFIG, jnp.bfloat16)), 4 * (2 * H * H + HEAD)),
        (DFlash(chain, block), 5 * (block_layer + 2 * H * H) + HEAD),
        (DFlash(chain, dspark), 5 * (block_layer + 2 * H * H) + HEAD + shortlists),
        (Eagle(chain, peagle, 2048), 2 * (6 * H * H + 2 * H * 6144 + 4 * (LAYER + window)) + draft_head),
    ]:
        assert round_bytes(target, drafter, BATCH, CONTEXT) == pytest.approx(STEP + drafting, rel=1e-4), type(drafter)


def test_a_recurrent_layer_s_state_is_read_whatever_the_context():
    model = load_model(FOLDERS["mamba2"], "float32")
    spec, _ = model.cache_specs()
    state = 4 * (spec.heads * spec.key_dim * spec.value_dim + (spec.kernel_size - 1) * spec.channels)
    assert round_bytes(model, Plain(), 3, 1000) - round_bytes(model, Plain(), 1, 10) == 2 * 2 * state


def test_gemma_4_reads_no_table_of_its_layers_and_shared_pages_once_for_each_reader():
    model = abstract_model(preset_config("gemma-4-e2b"), "bfloat16")
    weights = round_bytes(model, Plain(), 1, 0)
    assert weights == 2 * (4_628_569_379 - 262_144 * 35 * 256)
    # 28 layers see one head of 256 in a window of 512, and 7 see all of one head of 512.
    assert round_bytes(model, Plain(), 1, 1000) - weights == 2 * 2 * (28 * 512 * 256 + 7 * 1000 * 512)
