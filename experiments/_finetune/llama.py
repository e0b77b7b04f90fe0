"""A Llama-type language model in stock NNX, with scanned layers that are annotated for tensor parallelism.

Its modules have the names that they have in Hugging Face's files.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import ipujax
from experiments._finetune.llama_config import LlamaConfig
from experiments._finetune.model import Lora

Axes = tuple[str | None, str | None]
# Megatron's pairing: a layer split by columns feeds one split by rows, so only the second needs a sum over devices.
BY_COLUMNS: Axes = (None, "model")
BY_ROWS: Axes = ("model", None)
# The axis that stacks the layers belongs to no axis of a mesh.
STACKED = {nnx.PARTITION_NAME: None}


class Cache(NamedTuple):
    """Of the tokens so far: [rows, layers, positions, key-value heads, head_dim], or one layer's part of that."""

    keys: jax.Array | np.ndarray
    values: jax.Array | np.ndarray


class Build(NamedTuple):
    """What all layers are made from."""

    config: LlamaConfig
    lora: Lora | None
    matrix_type: DTypeLike  # how the embedding and the kernels are stored


class Places(NamedTuple):
    """Each token's position in its text, [rows, tokens], and a number for that text if a row may hold several."""

    positions: jax.Array
    segments: jax.Array | None = None


def empty_cache(config: LlamaConfig, rows: int, positions: int) -> Cache:
    shape = (rows, config.layers, positions, config.key_value_heads, config.head_dim)
    return Cache(np.zeros(shape, np.float32), np.zeros(shape, np.float32))


def _annotated(initializer: nnx.Initializer, *axes: str | None) -> nnx.Initializer:
    """The annotation is only recorded, so the model can be made where there is no mesh."""
    return nnx.with_partitioning(initializer, axes, eager_sharding=False)


def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 16-bit kernel is not cast first, since the backward pass would keep that copy of every layer's."""
    return jax.lax.dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())), preferred_element_type=x.dtype)


class Projection(nnx.Linear):
    """With an adapter, if `build` has one. Its arrays have the paths of `nnx.LoRALinear`'s."""

    def __init__(self, inputs: int, outputs: int, axes: Axes, bias: bool, build: Build, rngs: nnx.Rngs) -> None:
        super().__init__(
            inputs,
            outputs,
            use_bias=bias,
            param_dtype=build.matrix_type,
            kernel_init=_annotated(nnx.initializers.lecun_normal(), *axes),
            bias_init=_annotated(lambda key, shape, _: jnp.zeros(shape), axes[1]),
            rngs=rngs,
        )
        self.scale = build.lora and build.lora.scale
        self.lora = build.lora and nnx.LoRA(
            inputs,
            build.lora.rank,
            outputs,
            a_initializer=_annotated(nnx.initializers.lecun_uniform(), axes[0], None),
            b_initializer=_annotated(nnx.initializers.zeros, None, axes[1]),
            rngs=rngs,
        )

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        y = _product(x, self.kernel[...])
        y = y if self.bias is None else y + self.bias[...][None, None]
        return y if self.lora is None or self.scale is None else y + self.scale * self.lora(x)


def _norm(config: LlamaConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    scale_init = _annotated(nnx.initializers.ones, None)
    return nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, scale_init=scale_init, rngs=rngs)


def rotate(x: jax.Array, positions: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Turns each pair (i, i + head_dim / 2) of x[rows, tokens, heads, head_dim] by its position times frequency i."""
    # Not a matmul, which 16-bit compute would round: bfloat16 cannot tell position 257 from 256.
    angles = positions.astype(jnp.float32)[:, :, None, None] * jnp.array(frequencies, jnp.float32)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, build: Build, rngs: nnx.Rngs) -> None:
        config, bias = build.config, build.config.attention_bias
        self.head_dim, self.frequencies, self.dropout = config.head_dim, config.rotary_frequencies, config.dropout
        queries, keys = config.heads * config.head_dim, config.key_value_heads * config.head_dim
        self.q_proj = Projection(config.width, queries, BY_COLUMNS, bias, build, rngs)
        self.k_proj = Projection(config.width, keys, BY_COLUMNS, bias, build, rngs)
        self.v_proj = Projection(config.width, keys, BY_COLUMNS, bias, build, rngs)
        self.o_proj = Projection(queries, config.width, BY_ROWS, bias, build, rngs)

    def __call__(
        self, x: jax.Array, places: Places, cache: Cache | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Cache | None]:
        rows, tokens, _ = x.shape
        by_head = (rows, tokens, -1, self.head_dim)
        queries = rotate(self.q_proj(x).reshape(by_head), places.positions, self.frequencies)
        keys = rotate(self.k_proj(x).reshape(by_head), places.positions, self.frequencies)
        values = self.v_proj(x).reshape(by_head)
        if cache is not None:
            slots = jnp.arange(rows)[:, None], places.positions
            cache = Cache(jnp.asarray(cache.keys).at[slots].set(keys), jnp.asarray(cache.values).at[slots].set(values))
            visible = jnp.arange(cache.keys.shape[1])[None, None, None] <= places.positions[:, None, :, None]
            mixed = ipujax.nn.attention(queries, *cache, mask=visible)
        elif dropout_key is not None:
            mixed = self._attend_with_dropout(queries, keys, values, places.segments, dropout_key)
        else:
            mixed = ipujax.nn.attention(queries, keys, values, is_causal=True, segments=places.segments)
        return self.o_proj(mixed.reshape(rows, tokens, -1)), cache

    def _attend_with_dropout(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, segments: jax.Array | None, key: jax.Array
    ) -> jax.Array:
        """It holds a score for every pair of tokens."""
        visible = jnp.tri(queries.shape[1], dtype=bool)[None, None]
        if segments is not None:
            visible &= segments[:, None, :, None] == segments[:, None, None, :]
        keys, values = (jnp.repeat(each, queries.shape[2] // each.shape[2], axis=2) for each in (keys, values))
        return nnx.dot_product_attention(
            queries, keys, values, mask=visible, dropout_rng=key, dropout_rate=self.dropout, broadcast_dropout=False
        )


class SwiGLU(nnx.Module):
    def __init__(self, build: Build, rngs: nnx.Rngs) -> None:
        width, inner, bias = build.config.width, build.config.mlp_width, build.config.mlp_bias
        self.gate_proj = Projection(width, inner, BY_COLUMNS, bias, build, rngs)
        self.up_proj = Projection(width, inner, BY_COLUMNS, bias, build, rngs)
        self.down_proj = Projection(inner, width, BY_ROWS, bias, build, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, build: Build, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(build.config, rngs)
        self.self_attn = Attention(build, rngs)
        self.post_attention_layernorm = _norm(build.config, rngs)
        self.mlp = SwiGLU(build, rngs)

    def __call__(
        self, x: jax.Array, places: Places, cache: Cache | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Cache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), places, cache, dropout_key)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """With `lora`, each of a block's seven projections has an adapter. Activations are always float32."""

    def __init__(
        self, config: LlamaConfig, lora: Lora | None = None, matrix_type: DTypeLike = jnp.float32, *, rngs: nnx.Rngs
    ) -> None:
        @nnx.vmap(transform_metadata=STACKED)
        def make_blocks(key: jax.Array) -> Block:
            return Block(Build(config, lora, matrix_type), nnx.Rngs(key))

        self.padding_id, self.layers = config.padding_id, config.layers
        embedding_init = _annotated(nnx.initializers.normal(0.02), *BY_ROWS)
        self.embed_tokens = nnx.Embed(
            config.vocabulary, config.width, param_dtype=matrix_type, embedding_init=embedding_init, rngs=rngs
        )
        self.blocks = make_blocks(jax.random.split(rngs.params(), config.layers))
        self.norm = _norm(config, rngs)
        plain = Build(config, None, matrix_type)
        self.lm_head = (
            None if config.tied else Projection(config.width, config.vocabulary, BY_COLUMNS, False, plain, rngs)
        )

    def __call__(self, ids: jax.Array) -> jax.Array:
        """The logits of the token after each of ids[rows, tokens]."""
        return self.logits(self.hidden(ids))

    def hidden(
        self, ids: jax.Array, positions: jax.Array | None = None, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """What the logits are made from. Wherever `positions` is 0 a new text begins, which sees no earlier one."""
        if positions is None:
            places = Places(jnp.arange(ids.shape[1])[None])
        else:
            places = Places(positions, jnp.cumsum(positions == 0, axis=1))
        return self._through_blocks(self._embed(ids), places, None, dropout_key)[0]

    def output_kernel(self) -> jax.Array:
        return self.embed_tokens.embedding[...].T if self.lm_head is None else self.lm_head.kernel[...]

    def logits(self, hidden: jax.Array) -> jax.Array:
        return _product(hidden, self.output_kernel())

    def extend(self, ids: jax.Array, positions: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Adds ids[rows, tokens] to the cache at these positions, and gives the logits of the token after the last."""
        x, by_layer = self._through_blocks(self._embed(ids), Places(positions), _swap_rows_and_layers(cache), None)
        assert by_layer is not None
        return self.logits(x[:, -1]), _swap_rows_and_layers(by_layer)

    def _embed(self, ids: jax.Array) -> jax.Array:
        x = self.embed_tokens(ids).astype(jnp.float32)
        if self.padding_id is None:
            return x
        # As in PyTorch, looking up the padding token does not train its row.
        return jnp.where(ids[..., None] == self.padding_id, jax.lax.stop_gradient(x), x)

    def _through_blocks(
        self, x: jax.Array, places: Places, cache: Cache | None, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Cache | None]:
        @nnx.scan(in_axes=(nnx.Carry, 0, 0, 0), out_axes=(nnx.Carry, 0), transform_metadata=STACKED)
        def each_block(
            x: jax.Array, block: Block, own: Cache | None, key: jax.Array | None
        ) -> tuple[jax.Array, Cache | None]:
            return block(x, places, own, key)

        keys = None if dropout_key is None else jax.random.split(dropout_key, self.layers)
        x, cache = each_block(x, self.blocks, cache, keys)
        return self.norm(x), cache


def _swap_rows_and_layers(cache: Cache) -> Cache:
    return Cache(cache.keys.swapaxes(0, 1), cache.values.swapaxes(0, 1))
