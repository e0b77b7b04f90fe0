"""What an export would drop or freeze is refused, with the module, the user's line and a way out."""

import inspect
import random
import re
import threading
from collections import deque
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from ipujax import Layout, Trainer, whole_batch

torch = pytest.importorskip("torch")
from torch_loop import SGD, TorchLoop, assert_same_module, check, mean_square, normal  # noqa: E402

pytestmark = pytest.mark.slow
nn, F = torch.nn, torch.nn.functional
X = normal(8, 3)
GENERATOR, STEPS = np.random.default_rng(0), [0]


class Schedule:
    rate = 1.0

    def __call__(self):
        self.rate /= 2
        return self.rate


class Inner(nn.Linear):
    all_calls = 0

    def __init__(self, body):
        super().__init__(3, 3)
        self.body, self.calls, self.state, self.plain = body, 0, None, torch.zeros(3)
        self.own, self.history = random.Random(0), []
        self.schedule, self.settings, self.temperature = Schedule(), SimpleNamespace(step=0), np.float32(1)
        self.bank, self.turned, self.detached = deque(maxlen=3), self.weight.t(), self.weight.detach()
        self.register_buffer("kept", torch.zeros(3))

    def forward(self, x):
        return self.body(self, super().forward(x))


def holding(body):
    return nn.Sequential(nn.Linear(3, 3), nn.Sequential(Inner(body)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


def autocast(self, h):
    with torch.autocast("cpu"):
        return h @ self.weight


def counted(self, h):
    self.calls += 1
    return h * 2


def counted_outside(self, h):
    STEPS[0] += 1
    return h * 2


def counted_in_settings(self, h):
    self.settings.step += 1
    return h * 2


def counted_in_class(self, h):
    Inner.all_calls += 1
    return h * 2


def cooled(self, h):
    self.temperature *= np.float32(0.5)
    return h * 2


def carried(self, h):
    self.state = h.detach() if self.state is None else self.state + h.detach()
    return h + self.state


def first_call_differs(self, h):
    h, self.calls = h * (2 if self.calls else 3), 1
    return h


REFUSED = [
    (lambda self, h: Reversed.apply(h), r"autograd\.Function Reversed.*detach"),
    (lambda self, h: torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=True), "recompute='layers'"),
    (lambda self, h: (h.register_hook(torch.neg), h)[1], "gradient hook.*Optax"),
    (lambda self, h: torch.autograd.grad(h.sum(), h)[0], r"takes a gradient.*jax\.grad"),
    (lambda self, h: h * np.random.rand(), r"outside PyTorch.*torch\.rand"),
    (lambda self, h: h.sin() if random.uniform(0, 1) < 2 else h, "outside PyTorch"),
    (lambda self, h: h.sin() * self.own.random(), "outside PyTorch"),
    (lambda self, h: h + torch.from_numpy(GENERATOR.normal(size=3)).float(), "outside PyTorch"),
    (lambda self, h: h * np.random.default_rng().random(), "outside PyTorch"),
    (lambda self, h: h if torch.rand([]) < 0.1 else -h, "LayerDrop.*layerdrop"),
    (lambda self, h: h if h.sum() > 0 else -h, r"from a tensor's values.*torch\.where"),
    (lambda self, h: h if h.sum().item() > 0 else -h, r"from a tensor's values.*in loss_fn\.(\n|$)"),
    (lambda self, h: F.ctc_loss(h, torch.ones(1).long(), [8], [1]), r"optax\.ctc_loss"),
    (lambda self, h: h if torch.equal(h, h) else -h, "from a tensor's values"),
    (lambda self, h: h * h.sum().item(), r"item\(\).*Keep it as a tensor"),
    (lambda self, h: h * (h.sum().item() + 1), r"item\(\).*Keep it as a tensor"),
    (lambda self, h: h[h > 0], r"shape depends on the data.*torch\.where"),
    (lambda self, h: torch.tensor(h.detach().numpy()), "NumPy array"),
    (lambda self, h: mystery(h), r"tests\.mystery\.default, which has no JAX rule"),
    (lambda self, h: (self.weight.data.clamp_(-1, 1), h)[1], r"the parameter 1\.0\.weight in place.*buffer"),
    (lambda self, h: (setattr(self.bias, "data", h[0]), h)[1], r"the parameter 1\.0\.bias in place"),
    (lambda self, h: (h.data.round_(), h)[1], r"through \.data.*straight-through"),
    (lambda self, h: (setattr(self.kept, "data", h), h)[1], r"another shape or type through \.data"),
    (lambda self, h: h + self.plain.add_(1), r"plain tensor 1\.0\.plain in place.*register_buffer"),
    (lambda self, h: (h.view(torch.int32).zero_(), h)[1], "another type.*clone"),
    (lambda self, h: h + h.detach().clone().resize_(3), "other memory"),
    (lambda self, h: (setattr(self, "kept", h.detach()), h + 1)[1], r"makes 1\.0\.kept anew.*__init__"),
    (lambda self, h: (self.history.append(h), h + 1)[1], r"keeps history\[1\] from one call.*register_buffer"),
    (lambda self, h: (self.bias.requires_grad_(False), h)[1], "freezes or unfreezes.*before you build"),
    (autocast, r"autocast.*Precision\(compute="),
    (counted, "keeps calls from one call"),
    (counted_outside, r"keeps STEPS\[0\] from one call"),
    (carried, "keeps state from one call"),
    (first_call_differs, "keeps calls from one call"),
    (counted_in_settings, r"keeps settings\.step from one call"),
    (counted_in_class, "keeps all_calls from one call"),
    (cooled, "keeps temperature from one call"),
    (lambda self, h: (self.bank.append(h), sum(self.bank))[1], r"keeps bank\[0\] from one call"),
    (lambda self, h: h @ self.turned, r"1\.0\.turned, which was made from a weight.*in forward"),
    (lambda self, h: h @ self.detached, r"1\.0\.detached, which was made from a weight"),
]


@pytest.mark.parametrize(("body", "message"), REFUSED)
def test_refused_before_training(body, message, capfd):
    trainer = Trainer(holding(body), mean_square, SGD)
    with pytest.raises(ValueError, match=message) as caught:
        trainer.step(X)
    assert str(caught.value).startswith("The module 1.0 (Inner) ")
    lines, first = inspect.getsourcelines(body)
    assert first <= int(re.search(rf", at {re.escape(__file__)}:(\d+) ", str(caught.value))[1]) < first + len(lines)
    assert trainer.updates == 0
    assert capfd.readouterr() == ("", "")


def test_a_higher_order_operation():
    trainer = Trainer(holding(lambda self, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,))), mean_square, SGD)
    with pytest.raises(ValueError, match=r"1\.0 \(Inner\) uses torch\.cond.*torch\.where"):
        trainer.step(X)


def test_the_way_out_of_a_function_works_and_prediction_needs_none():
    module = holding(lambda self, h: Reversed.apply(h))
    np.testing.assert_allclose(Trainer(module).predict(X), module(torch.tensor(X)).detach(), atol=1e-6)
    module[1][0].body = lambda self, h: (2 * h).detach() - h
    trainer = Trainer(module, mean_square, SGD, micro_batches=2)
    module[1][0].body = lambda self, h: Reversed.apply(h)
    trainer.step(X), TorchLoop(module, mean_square).step(X)
    assert_same_module(trainer.model, module)


def a_hook(*gradients):
    return None


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_full_backward_hook(a_hook),
        lambda layer: layer.register_full_backward_pre_hook(a_hook),
        lambda layer: layer.weight.register_hook(a_hook),
        lambda layer: layer.bias.register_post_accumulate_grad_hook(a_hook),
    ],
)
def test_gradient_hooks(register):
    register((module := nn.Sequential(nn.Linear(3, 3)))[0])
    with pytest.raises(ValueError, match=r"0 \(Linear\) has a gradient hook.*refusals\.py:\d+ \(a_hook\)"):
        Trainer(module, mean_square, SGD).step(X)


def test_a_weight_that_is_reached_from_outside():
    weights = {}
    module = holding(lambda self, h: h @ weights["first"])
    weights["first"] = module[0].weight
    with pytest.raises(ValueError, match=r"from outside.*through self"):
        Trainer(module, mean_square, SGD).step(X)


def test_a_thread_that_draws_meanwhile_is_not_blamed_on_the_module():
    def draw():
        while not done.wait(0.001):
            np.random.rand(), random.random()

    done, thread = threading.Event(), threading.Thread(target=draw)
    thread.start()
    try:
        check(holding(lambda self, h: h.sin()), mean_square, X, updates=1)
        with pytest.raises(ValueError, match="outside PyTorch"):
            Trainer(holding(lambda self, h: h * np.random.rand()), mean_square, SGD).step(X)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    "body", [lambda self, h: h.double().sin().float(), lambda self, h: h * (h.long() * 1000003 % 7)]
)
def test_arithmetic_that_seems_to_need_64_bits_gets_a_warning(body):
    with pytest.warns(UserWarning, match=r"1\.0 \(Inner\).*refusals\.py:\d+.*jax_enable_x64"):
        Trainer(holding(body), mean_square, SGD).plan(X)


def test_pytorchs_checkpoints_are_right_and_say_that_they_save_nothing():
    module = holding(lambda self, h: torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=False))
    with pytest.warns(UserWarning, match=r"saves no memory.*recompute='layers'"):
        check(module, mean_square, X, updates=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda weights: torch.optim.Adam(weights, 0.01, betas=(0.8, 0.9), weight_decay=0.1),
        lambda weights: torch.optim.AdamW(weights, 0.01),
        lambda weights: torch.optim.RMSprop(weights, 0.01, momentum=0.5, centered=True),
    ],
)
def test_a_pytorch_optimizer_gets_an_equivalent_that_is_right(make):
    optimizer = make((module := nn.Linear(3, 2)).parameters())
    with pytest.raises(TypeError, match="optimizer is PyTorch's") as caught:
        Trainer(module, mean_square, optimizer)
    trainer = Trainer(module, mean_square, eval(re.search("Pass (.*) instead", str(caught.value))[1]))
    for _ in range(3):
        trainer.step(X), TorchLoop(module, mean_square, 1, optimizer).step(X)
    assert_same_module(trainer.model, module)


def test_an_optimizer_with_a_scheduler_is_told_of_schedules():
    optimizer = torch.optim.AdamW((module := nn.Linear(3, 2)).parameters())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    with pytest.raises(TypeError, match="Optax schedule in place of the rate"):
        Trainer(module, mean_square, optimizer)


def sharing_memory():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight.data = module[0].weight.data
    return module


def with_buffer(tensor):
    (module := nn.Linear(3, 3)).register_buffer("extra", tensor)
    return module


def on_meta():
    with torch.device("meta"):
        return holding(lambda self, h: h + self.plain.to(h.device))


def stepping(loss_fn, module=None):
    return lambda: Trainer(module or holding(lambda self, h: h), loss_fn, SGD).step(X)


def noting(self, h):
    self.state = h
    return h, threading.Event()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Trainer(nn.Linear(3, 3), nn.CrossEntropyLoss(), SGD), r"optax\.softmax_cross.*module's forward"),
        (lambda: Trainer(nn.Linear(3, 3), F.mse_loss, SGD), r"optax\.squared_error"),
        (stepping(lambda model, x: F.mse_loss(model(x), x)), r"function mse_loss.*optax\.squared_error"),
        (stepping(lambda model, x: nn.CrossEntropyLoss()(model(x), x)), r"optax\.softmax_cross_entropy"),
        (stepping(lambda model, x: torch.mean(model(x))), r"JAX arrays to PyTorch.*jax\.numpy"),
        (stepping(lambda model, x: model(x).float()), "are JAX arrays, not PyTorch tensors"),
        (stepping(lambda model, x: model.eval()(x)), "uses the module's eval"),
        (stepping(lambda model, x: setattr(model, "rate", 1)), "uses the module's rate"),
        (stepping(lambda model, x: model[:1](x)), "slice of a Sequential"),
        (stepping(lambda model, x: model(x)[0] + model[1][0].state, holding(noting)), "have forward return"),
        (stepping(lambda model, x: model(x)[0] + model.extra_repr(), holding(noting)), r"sets 1\.0\.state.*one method"),
        (stepping(mean_square, holding(lambda self, h: h * self.schedule())), r"keeps schedule\.rate from one call"),
        (stepping(lambda model, x: [*model(x)[1]], holding(noting)), "returned a Event"),
        (stepping(lambda model, x: torch.no_grad()(model.forward)(x)), r"no_grad.*stop_gradient"),
        (stepping(mean_square, nn.BatchNorm1d(3, momentum=None)), r"torch_loop\.py:\d+.*Give it a momentum"),
        (lambda: Trainer(nn.BatchNorm1d(3), mean_square, SGD, micro_batches=8).step(X), "fewer micro_batches"),
        (stepping(lambda model, x: model(x)[1].keys, holding(noting)), "returned a Event"),
        (lambda: Trainer(m := nn.Linear(3, 3), mean_square, torch.optim.Adamax(m.parameters())), r"optax\.adamax"),
        (lambda: Trainer(nn.Linear(3, 3).requires_grad_(False), mean_square, SGD), "requires_grad=False"),
        (lambda: Trainer(nn.Sequential(nn.Linear(3, 3)), mean_square, SGD, trainable="a"), r"PathContains\(0\)"),
        (lambda: Trainer(lambda: nn.Linear(3, 3)), "makes a PyTorch module.*meta"),
        (lambda: Trainer(nn.LazyLinear(3)), "lazy layer"),
        (lambda: Trainer(nn.Linear(3, 3).double()), r"module\.float\(\)"),
        (lambda: Trainer(sharing_memory()), r"0\.weight and 1\.weight.*share their memory"),
        (lambda: Trainer(with_buffer(torch.eye(2).to_sparse())), "extra is sparse"),
        (lambda: Trainer(with_buffer(torch.tensor(2**40))), "extra has values that do not fit int32"),
        (lambda: Trainer(on_meta(), mean_square, SGD).plan(X), "meta device.*register_buffer"),
        (lambda: setattr(Trainer(nn.Linear(3, 3)), "model", nn.Linear(3, 3, False)), "only one of them has bias"),
        (lambda: setattr(Trainer(nn.Linear(3, 3)), "model", {"bias": jnp.ones(3)}), "got a dict"),
        (lambda: Trainer(holding(None)).load({"1/0/bias": np.ones(3)}), r"example, 1\.0\.bias"),
        (lambda: Trainer(nnx.Linear(3, 3, rngs=nnx.Rngs(0))).load(nn.Linear(3, 3)), "weight.*kernel"),
        (
            lambda: Trainer(holding(lambda self, h: h), mean_square, optax.sgd(1), layout=Layout(split=("1/0",))).plan(
                X
            ),
            r"The layers are 0, 1\.0\.",
        ),
    ],
)
def test_other_mistakes(act, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        act()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    with pytest.raises(TypeError, match="TorchScript"):
        Trainer(torch.jit.script(nn.Linear(3, 3)))


def test_whole_batch_inside_a_module_is_refused_with_the_way_out():
    class Gathering(torch.nn.Linear):
        def forward(self, x):
            return whole_batch(super().forward(x))

    trainer = Trainer(Gathering(2, 2), lambda model, x: model(x).var(), optax.sgd(0.1), micro_batches=2)
    with pytest.raises(TypeError, match="have the module return its rows"):
        trainer.step(np.ones((4, 2), "f4"))
