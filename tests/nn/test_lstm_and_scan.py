import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_close
from zoo import executor_of

import ipujax
from ipujax._compiler.fusible import fusible_p
from ipujax._compiler.tracing.equations import at_any_depth
from ipujax.nn import LSTM


def flax_lstm(lstm, x, state):
    """Flax's own cell, with our weights."""
    cell = nnx.OptimizedLSTMCell(lstm.in_features, lstm.hidden_features, rngs=nnx.Rngs(0))
    cell.dense_i.kernel, cell.dense_h.kernel, cell.dense_h.bias = lstm.kernel, lstm.recurrent_kernel, lstm.bias
    (c, h), outputs = jax.lax.scan(cell.__call__, state[::-1], x.swapaxes(0, 1))
    return outputs.swapaxes(0, 1), h, c


@pytest.mark.parametrize(("steps", "checkpoints"), [(1, 0), (7, 0), (7, 2), (3, 9), (2048, 7), (2053, 7)])
def test_outputs_and_gradients_match_flax(steps, checkpoints):
    lstm = LSTM(3, 5, checkpoints=checkpoints, return_sequences=True, return_state=True, rngs=nnx.Rngs(1))
    random = np.random.default_rng(0)
    x, state = random.normal(size=(2, steps, 3)).astype("f4"), tuple(random.normal(size=(2, 2, 5)).astype("f4"))

    def both(apply):
        def loss(lstm, x, state):
            outputs, h, c = apply(lstm, x, state)
            return jnp.sin(outputs).mean() + (h * c).sum(), (outputs, h, c)

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(lstm, x, state)

    assert_close(both(LSTM.__call__), both(flax_lstm))


@pytest.mark.parametrize(
    ("rows", "steps", "sequences", "used", "wanted"),
    [
        (200, 5, True, "outputs", (0, 1, 2)),  # the gradient takes chunks of two steps, and one left over
        (200, 5, True, "c", (0,)),
        (200, 4, False, "outputs", (0,)),
        (600, 3, False, "h", (1,)),  # chunks of one step
        (1, 3, True, "outputs", (2,)),
    ],
)
def test_the_gradient_matches_autodiff_whatever_is_used_and_wanted(rows, steps, sequences, used, wanted):
    lstm = LSTM(3, 5, checkpoints=0, return_sequences=sequences, return_state=True, rngs=nnx.Rngs(1))
    random = np.random.default_rng(0)
    x, state = random.normal(size=(rows, steps, 3)).astype("f4"), tuple(random.normal(size=(2, rows, 5)).astype("f4"))

    def reference(*arguments):
        outputs, h, c = flax_lstm(*arguments)
        return outputs if sequences else h, h, c

    def gradient(apply):
        loss = lambda *arguments: jnp.sin(apply(*arguments)[["outputs", "h", "c"].index(used)]).mean()  # noqa: E731
        return jax.jit(jax.grad(loss, wanted))(lstm, x, state)

    assert_close(gradient(LSTM.__call__), gradient(reference), atol=2e-8)


def test_gradients_for_each_sample_and_of_a_gradient_penalty():
    lstm, state = LSTM(3, 5, checkpoints=1, rngs=nnx.Rngs(1)), (jnp.zeros((2, 5)),) * 2
    x = np.random.default_rng(0).normal(size=(3, 2, 4, 3)).astype("f4")

    def both(apply):
        def penalty(lstm):
            return (jax.grad(lambda x: jnp.sin(apply(lstm, x)).sum())(x[0]) ** 2).sum()

        each = jax.vmap(jax.grad(lambda lstm, x: apply(lstm, x).sum()), (None, 0))
        return jax.jit(lambda lstm: (each(lstm, x), jax.grad(penalty)(lstm)))(lstm)

    assert_close(both(LSTM.__call__), both(lambda lstm, x: flax_lstm(lstm, x, state)[1]))


def test_the_gradient_inside_a_callers_own_shard_map():
    lstm, x = LSTM(3, 3, rngs=nnx.Rngs(0)), np.random.default_rng(0).normal(size=(4, 5, 3)).astype("f4")

    def gradient(apply, lstm, x):
        return jax.grad(lambda lstm: apply(lstm, x, (x[:, 0], x[:, 1])).sum())(lstm)

    def on_device(lstm, x):
        return jax.lax.psum(gradient(LSTM.__call__, jax.lax.pcast(lstm, "rows", to="varying"), x), "rows")

    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    spread = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P()))
    assert_close(spread(lstm, x), gradient(lambda *arguments: flax_lstm(*arguments)[1], lstm, x))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_16_bit_lstm_keeps_its_type_and_needs_no_promotion(dtype):
    lstm, x = LSTM(3, 4, rngs=nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (2, 5, 3))
    exact = jax.value_and_grad(lambda lstm: flax_lstm(lstm, x, (jnp.zeros((2, 4)),) * 2)[1].sum())(lstm)
    narrow = jax.tree.map(lambda array: array.astype(dtype), (lstm, x))
    with jax.numpy_dtype_promotion("strict"):
        rounded = jax.value_and_grad(lambda lstm, x: lstm(x).sum())(*narrow)
    assert {leaf.dtype for leaf in jax.tree.leaves(rounded)} == {jnp.dtype(dtype)}
    assert_close(rounded, exact, atol=4 * float(jnp.finfo(dtype).eps))


def test_keras_defaults():
    lstm = LSTM(64, 32, rngs=nnx.Rngs(0))
    assert_close(lstm.recurrent_kernel[...] @ lstm.recurrent_kernel[...].T, np.eye(32), atol=1e-5)
    assert np.abs(lstm.kernel[...]).max() == pytest.approx(np.sqrt(6 / (64 + 128)), rel=0.01)
    assert list(lstm.bias[...]) == [0] * 32 + [1] * 32 + [0] * 64
    x = jax.random.normal(jax.random.key(0), (2, 3, 64))
    assert_close(lstm(x), flax_lstm(lstm, x, (jnp.zeros((2, 32)),) * 2)[1])


@pytest.mark.thorough
def test_dropout_has_one_mask_for_all_steps_and_none_in_eval_mode():
    lstm, x = LSTM(50, 2, dropout=0.5, rngs=nnx.Rngs(0)), jnp.ones((4, 3, 50))
    kept = nnx.grad(lambda x, lstm: lstm(x).sum())(x, twin := nnx.clone(lstm)) != 0
    assert (kept == kept[:, :1]).all()
    assert 0.35 < kept.mean() < 0.65
    twin.eval()
    assert_close(lstm(x), twin(2 * x * kept.astype(x.dtype)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LSTM(2, 3, dropout=1, rngs=nnx.Rngs(0)), "below 1"),
        (lambda: LSTM(2, 3, rngs=nnx.Rngs(0))(jnp.ones((4, 2))), r"\[batch, time >= 1, 2\]"),
        (lambda: LSTM(2, 3, rngs=nnx.Rngs(0))(jnp.ones((4, 1, 2)), (jnp.ones(3),) * 2), r"each of shape \(4, 3\)"),
        (lambda: ipujax.scan(max, 0, (jnp.ones(2), jnp.ones(3))), "one length"),
        (lambda: ipujax.scan(max, 0), "pass length="),
        (lambda: ipujax.scan(max, 0, jnp.ones(2), checkpoints=-1), "at least 0"),
        (lambda: ipujax.models.SplitLSTM(2, 2, readout="slices", rngs=nnx.Rngs(0))(jnp.ones((1, 3, 2))), "8 slices"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("length", "checkpoints"), [(0, 2), (1, 3), (3, 7), (12, 2), (13, 4)])
def test_scan_equals_lax_scan(length, checkpoints, reverse):
    xs = {"a": jnp.linspace(0, 1, length), "n": jnp.arange(length)}

    def both(scan, **options):
        def loss(w, a):
            carry, ys = scan(
                lambda c, x: (jnp.sin(w * c + x["a"]), (c, x["n"])), 0.5, xs | {"a": a}, reverse=reverse, **options
            )
            return carry + (ys[0] * ys[1].astype(float)).sum(), (carry, ys)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(0.7, xs["a"])

    assert_close(both(ipujax.scan, checkpoints=checkpoints), both(jax.lax.scan))


def test_kept_outputs_are_stacked_once_and_spare_a_second_forward_pass():
    lstm = LSTM(3, 64, checkpoints=7, return_sequences=True, rngs=nnx.Rngs(0))
    trainer = ipujax.Trainer(lstm, lambda lstm, x: lstm(x).sum(), optax.sgd(0.1))
    program = executor_of(trainer, np.ones((2, 64, 3), "f4")).program
    forward, backward = (program.phases[phase] for phase in sorted(program.phases, key=lambda p: p.kind != "F"))
    [stash] = forward.stores.values()
    [outputs] = [var for var in stash if var.aval.size >= 2 * 64 * 64]
    assert any(outputs in equation.invars for equation in forward.equations)  # the loss reads the same array
    passes = [e.params["kernel"] for e in at_any_depth(backward.equations) if e.primitive is fusible_p]
    assert passes == ["lstm_rebuild", "lstm_backward"]


def test_scan_without_inputs():
    assert list(ipujax.scan(lambda c, _: (2 * c, c), 1, length=5, checkpoints=1)[1]) == [1, 2, 4, 8, 16]


def test_checkpoints_save_memory_in_a_program_that_does_not_grow():
    def compiled(length, checkpoints):
        def loss(w, xs):
            return ipujax.scan(
                lambda h, x: (jnp.tanh(h @ w + x), None), jnp.ones((32, 64)), xs, checkpoints=checkpoints
            )[0].sum()

        return jax.jit(jax.grad(loss)).lower(jnp.ones((64, 64)), jnp.ones(length)).compile()

    plain = compiled(2053, 0).memory_analysis().temp_size_in_bytes
    for length, short in ((2048, 64), (2053, 69)):
        program = compiled(length, 7)
        assert program.memory_analysis().temp_size_in_bytes < 0.3 * plain
        assert program.as_text().count("\n") == pytest.approx(compiled(short, 7).as_text().count("\n"), rel=0.1)


def test_slices_read_out_each_slices_last_state():
    model = ipujax.models.SplitLSTM(3, 4, checkpoints=2, readout="slices", rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (2, 8, 3))
    states, state = [], (jnp.zeros((2, 4)),) * 2
    for i in range(3):
        state = flax_lstm(model.lstm, x[:, i * 8 // 3 : (i + 1) * 8 // 3], state)[1:]
        states.append(state[0])
    assert_close(model(x), model.dense(jnp.concatenate(states, 1)))


def test_reference_models_have_the_reference_sizes():
    def size(make, **options):
        model = nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0), **options))
        return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))

    assert size(ipujax.models.SplitLSTM, readout="slices") == 789_505
    assert size(ipujax.models.SentimentLSTM) == 2_691_713
    assert size(ipujax.models.FashionCNN) == 260_394
