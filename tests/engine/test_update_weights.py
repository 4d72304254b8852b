"""New weights under Hugging Face's names, and a drafter's. tests/engine/test_llm.py has those given as modules."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import LLM, ConfigError, DrafterConfig, DrafterError, SamplingParams, load_model
from specjax.kernels.matmul.rounding import pack
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.export import export_eagle3
from specjax.model.quantize import quantize
from tests.engine.checks import no_compiling
from tests.model.test_families import FOLDERS
from tests.tiny_models import blurred, tiny_model


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("name", "scheme"), [("qwen2", None), ("phi3", None), ("gemma3", None), ("smollm3", "int8")])
def test_a_dict_from_transformers_gives_the_model_that_its_checkpoint_does(name, scheme):
    model = load_model(FOLDERS[name], "float32")
    llm = LLM(blurred(model), quantization=scheme)
    llm.update_weights(load_file(FOLDERS[name] / "model.safetensors"))
    assert_same(llm._runner.speculator.target, quantize(model, scheme) if scheme else model)


def test_a_torch_state_dict_is_copied():
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(FOLDERS["smollm3"], dtype=torch.bfloat16)
    model = load_model(FOLDERS["smollm3"])
    llm = LLM(blurred(model))
    llm.update_weights(theirs.state_dict())
    with torch.no_grad():
        theirs.model.norm.weight.zero_()
    assert_same(llm._runner.speculator.target, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lack 'model.norm.weight'"),
        ({"model.extra": np.ones(1)}, "no place for 'model.extra'"),
        ({"model.layers.0.self_attn.k_proj.weight": np.ones((16, 5))}, "differ in their inputs"),
        ({"model.layers.0.mlp.down_proj.weight": np.ones((5, 32), np.float32)}, "should be"),
    ],
)
def test_a_dict_that_does_not_fit_is_refused(change, message):
    tensors = load_file(FOLDERS["llama"] / "model.safetensors") | change
    with pytest.raises(ConfigError, match=message):
        LLM(FOLDERS["llama"]).update_weights({name: value for name, value in tensors.items() if value is not None})


def test_a_new_drafter_is_accepted_more_gives_the_same_text_and_compiles_nothing():
    target = tiny_model()
    llm = LLM(target, DrafterConfig(tiny_model(seed=1), depth=2), adaptive=False, max_model_len=64, max_num_seqs=1)
    params = SamplingParams(temperature=0, max_tokens=30)
    [before] = llm.generate([[1, 2]], params)
    llm.update_weights(drafter=target)
    with no_compiling():
        [after] = llm.generate([[1, 2]], params)
    assert after.token_ids == before.token_ids and after.stats.rounds == 10 < before.stats.rounds


def test_an_eagle_head_takes_the_tensors_that_training_writes_at_every_level(tmp_path):
    target = tiny_model(num_layers=8)
    old, new = (random_eagle(target.config, "float32", seed=seed) for seed in range(2))
    export_eagle3(new, tmp_path)
    llm = LLM(target, DrafterConfig(old, lookup="suffix"))
    llm.update_weights(drafter=load_file(tmp_path / "model.safetensors"))
    assert len(llm._runner.levels.drafters) > 1
    for drafter in llm._runner.levels.drafters:
        assert_same(drafter.model.head, new)


def test_a_quantized_copy_follows_its_target_and_a_lookup_has_nothing_to_update():
    target = tiny_model()
    llm = LLM(blurred(target), DrafterConfig("self", quantization="int8"))
    llm.update_weights(target)
    assert_same(llm._runner.speculator.drafter.model, quantize(target, "int8"))
    with pytest.raises(ConfigError, match="follows the target"):
        llm.update_weights(drafter=target)
    with pytest.raises(DrafterError, match="0 networks"):
        LLM(target, "ngram").update_weights(drafter=target)


def test_new_weights_are_rounded_in_the_groups_that_another_device_chose():
    def in_one_group(model):
        model = quantize(model, "int4")
        layer = model.layers[0].mlp.down
        layer.weight.set_value(pack(layer.matrix(), "int4", 1))
        return model

    llm = LLM(in_one_group(tiny_model(intermediate_size=64)))
    new = tiny_model(intermediate_size=64, seed=1)
    llm.update_weights(new)
    found = llm._runner.speculator.target.layers[0].mlp.down.matrix()
    assert_same(found, pack(new.layers[0].mlp.down.matrix(), "int4", 1))
