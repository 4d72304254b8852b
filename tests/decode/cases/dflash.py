import dataclasses
from functools import partial

from flax import nnx

from specjax.decode import DynamicTree
from specjax.decode.drafters.dflash import DFlash
from specjax.model.draft.convolution import ConvolutionConfig
from specjax.model.draft.dflash import DFlashConfig, DFlashNetwork, Sight
from specjax.model.draft.successors import SuccessorConfig
from tests.decode.cases import Case
from tests.tiny_models import randomised, tiny_model


def _build(**parts):
    """No block can foresee a random target. With four tokens, a tree of 24 nodes need not."""
    target = tiny_model(vocab_size=4)
    config = DFlashConfig(
        layers=dataclasses.replace(target.config, qk_norm=True),
        sights=(Sight(window=11), Sight()),
        taps=(1, 2),
        target_layers=2,
        block_size=6,
        mask_token_id=3,
        **parts,
    )
    network = randomised(nnx.eval_shape(lambda: DFlashNetwork(config, rngs=nnx.Rngs(0))))
    return target, DFlash(DynamicTree(depth=4, top_k=4, size=24), network)


_DSPARK = {"successors": SuccessorConfig("rnn", rank=8), "first_slot_drafts": True}
_DFLASH2 = {"successors": SuccessorConfig("selector", rank=8, top_k=4), "convolution": ConvolutionConfig(2, 8)}
CASES = [
    Case("dflash-best-first-tree", _build, branches=True),
    Case("dspark", partial(_build, **_DSPARK), branches=True, slow=True),
    Case("dflash2", partial(_build, **_DFLASH2), branches=True, slow=True),
]
