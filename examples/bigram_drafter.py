"""A drafter of your own: it learns which token last followed each token, and chains its guesses.

docs/guide/custom-drafters.md shows how to run and check it.
"""

import jax.numpy as jnp

from specjax.decode import Drafter, Memory, Tree


class Bigram(Drafter):
    size = 4  # nodes in a tree, the root included
    depth = 3  # drafts on its longest path

    def create_memory(self, target, batch):
        return jnp.zeros((batch, target.config.vocab_size), jnp.int32)

    def prefill(self, context, memory, chunk):
        """Called with each piece of the prompt, and with each accepted path. It remembers places in the text."""
        before, places = chunk.tokens[:, :-1], chunk.positions(chunk.tokens.shape[1])[:, 1:]
        filled = jnp.arange(before.shape[1]) < chunk.count[:, None]
        return Memory(memory.rows.at[jnp.arange(len(before))[:, None], before].max(jnp.where(filled, places, 0)))

    def propose(self, context, memory):
        rows, chain = jnp.arange(len(memory.rows)), [context.rows.newest]
        for _ in range(self.depth):
            chain.append(context.rows.tokens[rows, memory.rows[rows, chain[-1]]])
        return Tree.chain(chain[0], jnp.stack(chain[1:], axis=1)), memory


def create(target):
    return Bigram()
