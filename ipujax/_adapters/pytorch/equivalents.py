"""Tells a user who passes a PyTorch optimizer or loss what to write instead."""

import traceback
from pathlib import Path

import optax
import torch

_TORCH_FOLDER = str(Path(torch.__file__).parent)
_LOSSES = {
    "crossentropy": "optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=1).mean()",
    "nll": "-jnp.take_along_axis(log_probabilities, labels[:, None], 1).mean()",
    "mse": "optax.squared_error(outputs, targets).mean()",
    "l1": "jnp.abs(outputs - targets).mean()",
    "huber": "optax.huber_loss(outputs, targets).mean()",
    "smoothl1": "optax.huber_loss(outputs, targets).mean()",
    "bcewithlogits": "optax.sigmoid_binary_cross_entropy(logits, labels).mean()",
    "binarycrossentropywithlogits": "optax.sigmoid_binary_cross_entropy(logits, labels).mean()",
    "ctc": "optax.ctc_loss(logits, logit_paddings, labels, label_paddings).mean()",
}
_SCHEDULED = (
    " Those are only its scheduler's present values. Put an Optax schedule in place of the rate, such as "
    "optax.warmup_cosine_decay_schedule. It counts updates, not epochs."
)
_IN_THE_MODULE = (
    "compute it in the module's forward, with any options, and use loss_fn=lambda model, batch: model(*batch)"
)


def refuse_torch_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = " Give each of its groups its own with optax.partition." * (len(optimizer.param_groups) > 1)
        scheduled = _SCHEDULED * ("initial_lr" in optimizer.param_groups[0])
        raise TypeError(
            f"optimizer is PyTorch's {type(optimizer).__name__}, but the update runs in JAX. Pass "
            f"{_in_optax(type(optimizer).__name__.lower(), optimizer.param_groups[0])} instead.{groups}{scheduled}"
        )


def _in_optax(name: str, group: dict) -> str:
    rate, decay = float(group["lr"]), group.get("weight_decay", 0)
    is_plain = not any(group.get(option) for option in ("amsgrad", "maximize", "dampening", "lr_decay"))
    if name in ("adam", "adamw") and is_plain:
        settings = f"{rate}, b1={group['betas'][0]}, b2={group['betas'][1]}, eps={group['eps']}"
        if name == "adamw" or group.get("decoupled_weight_decay"):
            return f"optax.adamw({settings}, weight_decay={decay})"
        step = f"optax.adam({settings})"
    elif name == "sgd" and is_plain:
        step = f"optax.sgd({rate}, momentum={group['momentum'] or None}, nesterov={group['nesterov']})"
    elif name == "rmsprop" and is_plain:
        settings = f"decay={group['alpha']}, eps={group['eps']}, eps_in_sqrt=False, centered={group['centered']}"
        step = f"optax.rmsprop({rate}, {settings}, momentum={group['momentum'] or None})"
    else:
        return f"the nearest of Optax's, such as optax.{name if hasattr(optax, name) else 'adamw'},"
    return f"optax.chain(optax.add_decayed_weights({decay}), {step})" if decay else step


def refuse_torch_loss(loss_fn: object) -> None:
    name = getattr(loss_fn, "__name__", type(loss_fn).__name__)
    if isinstance(loss_fn, torch.nn.Module) or (getattr(loss_fn, "__module__", None) or "").startswith("torch."):
        raise TypeError(
            f"loss_fn is PyTorch's {name}, but it must be a function of (model, batch) that works on JAX arrays. Write "
            f"one that calls the model and returns {_in_jax(name)}. Or {_IN_THE_MODULE}."
        )


def _in_jax(loss: str) -> str:
    known = _LOSSES.get(loss.lower().replace("_", "").removesuffix("loss"))
    return f"{known}, if the loss has its default options" if known else "the same in jax.numpy or optax.losses"


def explain_use_of_torch(error: Exception) -> None:
    """For an error in `loss_fn` itself. It raises a clearer one if PyTorch was handed a JAX array."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(Path(frame.filename).name == "exporting.py" for frame in frames):
        return
    inside = [frame for frame in frames if frame.filename.startswith(_TORCH_FOLDER)]
    if inside or ("Tensor" in str(error) and "Tracer" in str(error)):
        name = next((frame.name for frame in inside if frame.filename.endswith("functional.py")), "")
        raise TypeError(
            f"loss_fn gives JAX arrays to {f'the PyTorch function {name}' if name else 'PyTorch'}. Only the model's "
            f"own modules take them. Write {_in_jax(name)}. Or {_IN_THE_MODULE}."
        ) from error
    error.add_note("In loss_fn, the batch and what the module returns are JAX arrays, not PyTorch tensors.")
