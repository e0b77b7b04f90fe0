import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, assert_same, promoting

from ipujax import optim

PARAMS = {"a": np.array([1.0, -2.0], "f4"), "b": np.float32(0.5)}
GRADS = [
    jax.tree.map(lambda p, s=s: np.random.default_rng(s).normal(size=p.shape).astype("f4"), PARAMS) for s in range(6)
]


def run(optimizer, grads, params=PARAMS):
    @jax.jit
    def step(params, state, grad):
        updates, state = optimizer.update(grad, state, params)
        with promoting():
            return optax.apply_updates(params, updates), state

    state, states = optimizer.init(params), []
    for grad in grads:
        params, state = step(params, state, grad)
        states.append(state)
    return params, states


@pytest.mark.parametrize("eps_style", ["optax", "keras"])
@pytest.mark.parametrize("decay_style", ["optax", "graphcore"])
def test_adamw_follows_its_formulas(eps_style, decay_style):
    w, m, v = PARAMS["a"].astype(float), 0, 0
    for t, grad in enumerate(GRADS, 1):
        rate, g = 0.1 / t, grad["a"]
        m, v, c1, c2 = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g, 1 - 0.8**t, 1 - 0.9**t
        step = m / c1 / (np.sqrt(v / c2) + 0.1) if eps_style == "optax" else np.sqrt(c2) / c1 * m / (np.sqrt(v) + 0.1)
        w = w - rate * step - 0.05 * w * (rate if decay_style == "optax" else 1)
    optimizer = optim.adamw(
        lambda k: 0.1 / (k.astype(float) + 1), 0.8, 0.9, 0.1, 0.05, eps_style=eps_style, decay_style=decay_style
    )
    assert_close(run(optimizer, GRADS)[0]["a"], w)


@pytest.mark.promotes
def test_adamw_equals_optax_with_a_mask_and_injected_hyperparameters():
    options = {"learning_rate": 0.1, "weight_decay": 0.3, "mask": {"a": True, "b": False}}
    injected = optax.inject_hyperparams(optim.adamw, static_args="mask")(**options)
    assert_close(run(injected, GRADS)[0], run(optax.adamw(**options), GRADS)[0])


@pytest.mark.parametrize(("reduction", "factor"), [("sum", 1), ("mean", 1 / 3), ("running_mean", 1 / 3)])
def test_accumulate_runs_the_optimizer_once_per_update(reduction, factor):
    inner = optax.chain(
        optax.add_decayed_weights(0.1), optax.sgd(lambda k: 0.1 * (k.astype(float) + 1), momentum=0.5), optim.ema(0.5)
    )
    totals = [jax.tree.map(lambda *g: sum(g) * factor, *GRADS[i : i + 3]) for i in (0, 3)]
    params, states = run(optim.accumulate(inner, 3, reduction), GRADS)
    expected, inner_states = run(inner, totals)
    assert_close((params, states[-1].inner), (expected, inner_states[-1]))
    assert_same(run(optim.accumulate(inner, 3, reduction), GRADS[:2])[0], PARAMS)


def test_accumulate_sums_float16_in_float32():
    params, _ = run(optim.accumulate(optax.sgd(1e-4), 2, "sum"), [jnp.float16(60000)] * 2, jnp.float16(0))
    assert params == -12


def test_ema_follows_the_updated_weights_and_its_schedule():
    _, states = run(optax.chain(optax.sgd(1.0), optim.ema(lambda k: 0.5 / (k.astype(float) + 1))), [1.0, 1.0], 0.0)
    assert [optax.tree.get(state, "average") for state in states] == [-0.5, 0.25 * -0.5 + 0.75 * -2]


def test_the_average_of_a_16_bit_weight_moves():
    ema = optim.ema(0.999)
    step = lambda state, _: (ema.update(jnp.bfloat16(0), state, jnp.bfloat16(2))[1], None)  # noqa: E731
    state, _ = jax.lax.scan(step, ema.init(jnp.bfloat16(1)), length=1000)
    assert state.average == pytest.approx(2 - 0.999**1000, rel=1e-5)


def test_a_static_scale_divides_and_applies_even_nan():
    scaled = [jax.tree.map(lambda g: 8 * g, grad) for grad in GRADS]
    assert_close(run(optim.loss_scaled(optax.sgd(0.1), 8), scaled)[0], run(optax.sgd(0.1), GRADS)[0])
    assert np.isnan(run(optim.loss_scaled(optax.sgd(0.1), 8), [np.nan], 0.0)[0])


def test_a_dynamic_scale_skips_backs_off_and_grows():
    optimizer = optim.loss_scaled(
        optax.sgd(1.0, momentum=0.5), optim.DynamicScale(initial=8, growth_interval=2, maximum=2**40)
    )
    w, states = run(optimizer, [8.0, np.inf, 4.0, 4.0], 0.0)
    assert [state.loss_scale for state in states] == [8, 4, 4, 8]
    assert (w, states[-1].skipped_updates) == (-1 - 1.5 - 1.75, 1)


def test_the_automatic_scale_keeps_graphcores_period_and_limits():
    def scales(gradients, **options):
        states = run(optim.loss_scaled(optax.sgd(0.0), optim.AutomaticScale(**options)), gradients, 0.0)[1]
        return [float(state.loss_scale) for state in states]

    small, large = jnp.float16(8188), jnp.float16(8192)
    assert scales([small] * 18) == [1] * 8 + [2] * 9 + [4]
    assert scales([large, small, small] + [small] * 3, initial=4, update_frequency=2) == [4, 4, 2, 2, 2, 4]
    assert scales([large] * 2, initial=2, update_frequency=1) == [1, 1]
    assert scales([1e9] * 3, initial=4096, update_frequency=1) == [8192, 16384, 16384]  # float32 is not watched


@pytest.mark.parametrize(
    ("dtype", "low", "gap"), [("float16", 1, 2**-10), ("bfloat16", -2, 2**-7), ("float16", 0, 2**-24)]
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, low, gap):
    rounded = np.asarray(
        jax.jit(optim.stochastic_round, static_argnums=1)(jnp.full(20000, low + gap / 4), dtype, jax.random.key(0)),
        float,
    )
    assert set(rounded) == {low, low + gap}
    assert (rounded > low).mean() == pytest.approx(0.25, abs=0.01)
    exact = jnp.array([0, 1.5, -np.inf, np.inf])
    assert (optim.stochastic_round(exact, dtype, jax.random.key(0)).astype("f4") == exact).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.adamw(1, b2=1), "b2 must be"),
        (lambda: optim.adamw(1, eps_style="tf"), "'keras'"),
        (lambda: optim.accumulate(optax.sgd(1), 0), "at least 1"),
        (lambda: optim.ema(0.5).update(0.0, optim.ema(0.5).init(0.0)), "needs them"),
        (lambda: optim.DynamicScale(initial=0.5), "minimum <= initial"),
        (lambda: optim.DynamicScale(backoff_factor=1), "between 0 and 1"),
        (lambda: optim.DynamicScale(growth_factor=0.5), "at least 1"),
        (lambda: optim.AutomaticScale(initial=3), "power of two"),
        (lambda: optim.AutomaticScale(initial=16384), "cannot rise"),
        (lambda: optim.stochastic_round(jnp.ones(1), "float32", None), "float16 or bfloat16"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
