"""A small GPT-style language model of stock Flax layers, with no stage marks."""

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    def __init__(self, features: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(features, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, features, decode=False, keep_rngs=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(features, rngs=rngs)
        self.expand = nnx.Linear(features, 4 * features, rngs=rngs)
        self.contract = nnx.Linear(4 * features, features, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.contract(jax.nn.gelu(self.expand(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """Maps token ids [batch, time] to logits for each next token. The embedding is also the output layer.

    Attention is causal, so padding at the end of a row does not affect the tokens before it.

    Example:
        >>> transformer = ipujax.models.Transformer(100, 16, features=8, layers=1, rngs=nnx.Rngs(0))
        >>> transformer(jnp.zeros((2, 16), int)).shape
        (2, 16, 100)
    """

    def __init__(
        self,
        vocabulary_size: int,
        max_length: int,
        *,
        features: int = 128,
        heads: int = 4,
        layers: int = 4,
        rngs: nnx.Rngs,
    ) -> None:
        small = nnx.initializers.normal(0.02)
        self.embed = nnx.Embed(vocabulary_size, features, embedding_init=small, rngs=rngs)
        self.positions = nnx.Param(small(rngs.params(), (max_length, features)))
        self.blocks = nnx.List([Block(features, heads, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(features, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        length = ids.shape[1]
        if length > len(self.positions[...]):
            raise ValueError(f"Rows of {length} tokens are longer than max_length={len(self.positions[...])}.")
        x = self.embed(ids) + self.positions[...][None, :length]
        causal = jnp.tril(jnp.ones((1, 1, length, length), bool))
        for block in self.blocks:
            x = block(x, causal)
        return self.embed.attend(self.norm(x))
