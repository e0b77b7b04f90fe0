"""Operations with effects, references, inner programs or rules of their own: each works, or is refused by name."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import checkify, io_callback
from jax.experimental import pallas as pl
from jax.experimental.ode import odeint
from oracle import assert_close, micro_batches_of
from zoo import EXECUTORS, clip_gradient, pairs

import ipujax
from ipujax import Layout, Precision, Trainer, stage

both_executors = pytest.mark.parametrize("executor", EXECUTORS)
PARAMS = dict(zip("abc", np.random.default_rng(0).normal(0, 0.5, (3, 4, 4)).astype("f4"), strict=True))
SGD, BATCH = optax.sgd(1.0), pairs(6)


def around(middle):
    """A loss with `middle(x, weight)` as the second of three layers."""

    def loss_fn(params, batch):
        return ((middle(jnp.tanh(batch[0] @ params["a"]), params["b"]) @ params["c"] - batch[1]) ** 2).mean()

    return loss_fn


def assert_gradients_of_jax(loss_fn, batch=BATCH, **layout):
    each = [jax.jit(jax.grad(loss_fn))(PARAMS, micro) for micro in micro_batches_of(batch, 2)]
    expected = jax.tree.map(lambda first, second: (first + second) / 2, *each)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(expected))
    assert_close(Trainer(PARAMS, loss_fn, SGD, micro_batches=2, layout=Layout(**layout)).gradients(batch), expected)


def through_a_ref(x, w):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x
    ref[0] += x[1]
    y = ref[...] @ w  # a cut before it falls while the reference lives
    ref[...] *= y
    return jax.freeze(ref)


def ref_in_a_loop(x, w):
    ref = jax.new_ref(x)

    def step(_, scale):
        ref[...] = jnp.tanh(ref[...] @ w) * scale
        return None, None

    jax.lax.scan(step, None, jnp.arange(1.0, 3))
    return ref[...]


def with_a_callback(x, w):
    jax.debug.callback(lambda _: None, x)
    return jax.pure_callback(np.sign, jax.ShapeDtypeStruct(x.shape, x.dtype), jax.lax.stop_gradient(x)) + x @ w


def root(x, w):
    def solve(_, guess):
        return jnp.cbrt(x @ w + 9)

    return jax.lax.custom_root(lambda y: y**3 - x @ w - 9, x, solve, lambda g, y: y / g(jnp.ones_like(y)))


MIDDLES = {
    "ref": through_a_ref,
    "ref in a loop": ref_in_a_loop,
    "callbacks": with_a_callback,
    "odeint": lambda x, w: odeint(lambda y, _, w: jnp.tanh(y @ w), x, np.float32([0, 0.3]), w)[-1],
    "linear solve": lambda x, w: jnp.linalg.solve(w + 3 * jnp.eye(4), x.T).T,
    "custom root": root,
    "switch": lambda x, w: jax.lax.switch((x[0] > 0).sum() % 2, [lambda: x @ w, lambda: jnp.sin(x @ w.T)]),
    "inner gradient": lambda x, w: jax.grad(lambda x: jnp.tanh(x @ w).sum())(x),
    "ragged dot": lambda x, w: jax.lax.ragged_dot(x, jnp.stack([w, w.T]), jnp.array([1, 2])),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.parametrize(
    "layout",
    [
        {"executor": "mpmd", "split": ("b", "c"), "schedule": "zero_bubble"},
        pytest.param({"executor": "spmd", "split": ("c",), "recompute": True, "replicas": 2}, marks=pytest.mark.slow),
    ],
    ids=["mpmd", "spmd"],
)
def test_the_gradient_is_jaxs(name, layout):
    assert_gradients_of_jax(around(MIDDLES[name]), **layout)


@pytest.mark.promotes
@both_executors
def test_a_custom_rule_on_a_weight_sees_the_gradient_of_all_stages(executor):
    def loss_fn(params, x):
        w = clip_gradient(params["w"])
        with stage(0):
            x = x * w
        with stage(1):
            return (x * w).sum()

    trainer = Trainer({"w": np.ones(3, "f4")}, loss_fn, SGD, layout=Layout(executor=executor))
    assert_close(trainer.gradients(np.ones((1, 3), "f4")), {"w": np.full(3, 0.01, "f4")})


@both_executors
def test_picking_the_labels_of_one_row(executor):
    def loss_fn(params, batch):
        x, labels = batch
        return -jax.nn.log_softmax(x @ params["a"] @ params["b"] @ params["c"])[jnp.arange(len(labels)), labels].mean()

    assert_gradients_of_jax(loss_fn, (pairs(2)[0], np.int32([1, 3])), split=2, executor=executor)


@pytest.mark.promotes
@both_executors
def test_the_running_mean_of_float64_gradients_is_exact(executor):
    with jax.enable_x64():
        x, params = np.random.default_rng(0).normal(size=(6, 3)), {"a": np.ones(3), "b": np.ones(3)}
        layout = Layout(split=2, executor=executor)
        trainer = Trainer(params, lambda p, x: (x * p["a"] * p["b"]).sum(), SGD, micro_batches=6, layout=layout)
        assert_close(trainer.gradients(x), dict.fromkeys("ab", x.mean(0)), rtol=1e-14, atol=0)


@pytest.mark.promotes
@both_executors
def test_sharpness_aware_minimisation(executor):
    optimizer = optax.contrib.sam(optax.sgd(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.01)))
    loss_fn, params, state = around(jnp.matmul), PARAMS, optimizer.init(PARAMS)
    trainer = Trainer(PARAMS, loss_fn, optimizer, layout=Layout(split=2, executor=executor))
    for _ in range(4):
        trainer.step(pairs(4))
        updates, state = jax.jit(optimizer.update)(jax.jit(jax.grad(loss_fn))(params, pairs(4)), state, params)
        params = optax.apply_updates(params, updates)
    assert_close(trainer.model, params)


def test_a_ragged_dot_is_counted_and_rounded():
    def product(params, x):
        return jax.lax.ragged_dot(x, params["w"], jnp.array([1, 2]))

    params, x = {"w": np.ones((2, 4, 5), "f4")}, np.full((3, 4), 1.001, "f4")
    trainer = Trainer(params, lambda p, x: product(p, x).sum(), precision=Precision(compute="bfloat16"))
    assert trainer.plan(x).stages[0].forward_flops == 2 * 3 * 4 * 5
    assert (trainer.predict(x, product) == 4).all()


def test_a_product_that_asks_for_the_highest_precision_keeps_it():
    def angles(params, positions):
        return jnp.einsum("ni,ij->nj", positions, params["frequency"], precision=jax.lax.Precision.HIGHEST)

    trainer = Trainer({"frequency": np.ones((1, 1), "f4")}, precision=Precision(compute="bfloat16"))
    with pytest.warns(UserWarning, match="has nothing to act on"):
        assert trainer.predict(np.arange(1000, 1004, dtype="f4")[:, None], angles).ravel().tolist() == [
            *range(1000, 1004)
        ]


def test_stochastic_rounding_keeps_its_float16_value_on_a_gpu():
    rounding = jax.jit(lambda x, key: ipujax.optim.stochastic_round(x, jnp.float16, key))
    text = rounding.trace(jnp.ones(3), jax.random.key(0)).lower(lowering_platforms=("cuda",)).as_text()
    assert any("optimization_barrier" in line and "xf16>" in line for line in text.splitlines())


def in_a_kernel(x, w):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    frozen = map(jax.lax.stop_gradient, (x, w))
    return x + pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(*frozen) @ w


def test_a_pallas_kernel_runs_but_cannot_be_rounded():
    assert_gradients_of_jax(around(in_a_kernel), split=("c",))
    with pytest.raises(ValueError, match="cannot round the product inside the pallas_call at"):
        Trainer(PARAMS, around(in_a_kernel), SGD, precision=Precision(compute="bfloat16")).plan(pairs(2))


def own_shard_map(x, w):
    return jax.shard_map(jnp.sin, mesh=jax.sharding.Mesh(jax.devices()[:1], "x"), in_specs=jax.P(), out_specs=jax.P())(
        x
    )


def checked(x, w):
    checkify.check((x < 2).all(), "too large")
    return x @ w


def ordered(x, w):
    io_callback(lambda _: None, None, jax.lax.stop_gradient(x), ordered=True)
    return x @ w


OFFLOAD = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (own_shard_map, r"shard_map or pmap at .*test_operations\.py.*stage_mesh"),
        (checked, r"checkify\.check at .*test_operations\.py"),
        (ordered, r"callback at .*test_operations\.py.* is ordered"),
        (jax.checkpoint(lambda x, w: jnp.sin(x @ w), policy=OFFLOAD), "is offloaded to the host"),
    ],
)
def test_what_cannot_run_is_named(middle, message):
    layout = Layout(split=("c",), executor="spmd")
    with pytest.raises(ValueError, match=message):
        Trainer(PARAMS, around(middle), SGD, micro_batches=2, layout=layout).step(pairs(4))


@pytest.mark.promotes
def test_references_that_outlive_a_call_are_refused():
    outer = jax.new_ref(jnp.ones(4))
    with pytest.raises(ValueError, match=r"closes over a jax\.Ref"):
        Trainer(PARAMS, around(lambda x, w: x @ w * outer[...]), SGD).step(pairs(2))
    model = nnx.with_vars(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), ref=True)
    with pytest.raises(ValueError, match=r"nnx\.with_vars\(model, ref=False\)"):
        Trainer(model)
    assert Trainer(nnx.with_vars(model, ref=False)).predict(np.ones((1, 1), "f4")) == 1


@pytest.mark.thorough
@both_executors
def test_a_decoding_loop_gives_the_same_under_marks_and_split(executor):
    def model(params, x):
        for index, name in enumerate("abc"):
            with stage(index):
                x = jnp.tanh(x @ params[name])
        return x

    def scanned(params, x):
        return jax.lax.scan(lambda x, _: (model(params, x),) * 2, x, length=3)[1].swapaxes(0, 1)

    def unrolled(params, x):
        return model(params, jax.lax.fori_loop(0, 2, lambda _, x: model(params, x), model(params, model(params, x))))

    x = pairs(4)[0]
    for split in (None, 3):
        layout = Layout(split=split, executor=executor)
        trainer = Trainer(PARAMS, lambda p, x: model(p, x).sum(), optax.sgd(0.0), micro_batches=2, layout=layout)
        for decode in (scanned, unrolled):
            assert_close(trainer.predict(x, decode), jax.jit(partial(decode, PARAMS))(x))
            trainer.step(x)
