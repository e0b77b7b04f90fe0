"""Watches a module's calls of PyTorch during an export, for what the graph would not show."""

import re
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from jax.extend import source_info_util
from torch.fx import Node
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

from ipujax._adapters.pytorch.origins import CallOrigin, is_users, origin_in
from ipujax._compiler.marks import STAGE_SCOPE

Tensor = torch.Tensor
Result = TypeVar("Result")

NO_HOOKS = "Remove the hook. To change a weight's gradient, chain an Optax transformation before the optimizer."
HOST_DRAW = "draws random numbers outside PyTorch, so every update would reuse one draw"
DRAW_IN_TORCH = (
    "Draw them with torch.rand and its like, or pass them in the batch. For SpecAugment in a Hugging Face speech "
    "model, set config.apply_spec_augment=False."
)

_KEY = "ipujax"
_SEEKS_SHORTCUT = "_detect_is_causal_mask"  # if nn.Transformer is told no, it applies the mask like any other
_SET_REQUIRES_GRAD = (Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]
_USE_DATA = (Tensor.data.__get__, Tensor.data.__set__)  # type: ignore[attr-defined]
_ASK_FOR_SHAPES = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    Tensor.size,
    Tensor.dim,
)
_FUNCTION_APPLY = torch.autograd.Function.apply.__code__
_GENERATORS = frozenset(["default_rng", "RandomState", "Random", "SystemRandom", "urandom"])
# How a draw from torch.rand compares with zero.
_AGAINST_ZERO = {"lt": False, "le": False, "gt": True, "ge": True}
_ONLY_FOR_GRADIENTS = {
    Tensor.register_hook: ("registers a gradient hook, which would never run", NO_HOOKS),
    Tensor.register_post_accumulate_grad_hook: ("registers a gradient hook, which would never run", NO_HOOKS),
}
_REFUSED = {
    torch.nn.functional.ctc_loss: ("uses ctc_loss, which cannot be exported", "Use optax.ctc_loss in loss_fn."),
    **dict.fromkeys(
        [torch.autograd.grad, torch.autograd.backward, Tensor.backward],
        ("takes a gradient in its forward pass", "Take it in loss_fn, with jax.grad around the call of the model."),
    ),
    **dict.fromkeys(
        [Tensor.numpy, Tensor.__array__],
        ("turns a tensor into a NumPy array", "Compute with PyTorch's operations, or do that part in loss_fn."),
    ),
}


class Circumstances(NamedTuple):
    """What was so when an operation was called.

    Attributes:
        stage: That of an `ipujax.stage` around it.
        via_data: Whether it takes the `.data` of a tensor that has a gradient.
    """

    origin: CallOrigin
    stage: int | None = None
    has_gradient: bool = True
    via_data: bool = False
    is_checkpoint: bool = False


def circumstances_of(node: Node) -> Circumstances | None:
    """None for a node that is no part of the call."""
    return node.meta.get("custom", {}).get(_KEY)


class TorchCall(NamedTuple):
    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    origin: CallOrigin


class CallWatcher(TorchFunctionMode):
    """Notes each operation's `Circumstances` on its nodes, and refuses what an exported graph would get wrong.

    Args:
        modules: By id, with the whole model first.
        originals: The ids of the tensors of the module that the user gave, of which this one is a copy.
        counts: False for a repeat of the call, whose nodes are passed over.
    """

    def __init__(
        self, modules: Mapping[int, CallOrigin], originals: Collection[int], training: bool, counts: bool
    ) -> None:
        super().__init__()
        self.calls: list[TorchCall] = []
        self._modules, self._originals, self._training, self._counts = modules, originals, training, counts
        self._draws: dict[object, bool | None] = {}  # from torch.rand, and for a comparison of one any certain result
        self._is_checkpoint = False

    def run(self, function: Callable[[], Result]) -> Result:
        with self._noting(Circumstances(next(iter(self._modules.values())))), self:
            return function()

    def mark_checkpoint(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        self._is_checkpoint = True
        try:
            return torch.ops.aten.alias.default(leaf)
        finally:
            self._is_checkpoint = False

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or function in _ASK_FOR_SHAPES:
            return function(*args, **kwargs)
        frames = list(traceback.walk_stack(sys._getframe(1)))
        origin = origin_in(frames, self._modules)
        self.calls.append(call := TorchCall(function, args, kwargs, origin))
        self._check(call)
        self._check_callers([frame for frame, _ in frames])
        if function is torch._is_all_true:  # only torch.distributions asks, to check its arguments
            return True
        if function is Tensor.__bool__ and any(frame.f_code.co_name == _SEEKS_SHORTCUT for frame, _ in frames):
            return False
        if function is Tensor.__bool__ and args[0] in self._draws:
            return self._decide(args[0], origin)
        if function in _SET_REQUIRES_GRAD:
            return self._set_requires_grad(call)
        stages = re.findall(rf"{STAGE_SCOPE}(\d+)", str(source_info_util.current_name_stack()))
        stage = int(stages[-1]) if stages else None
        now = Circumstances(origin, stage, torch.is_grad_enabled(), is_checkpoint=self._is_checkpoint)
        if function in _USE_DATA:
            return self._use_data(now, *(each for each in args if isinstance(each, Tensor)))
        with self._noting(now):
            result = function(*args, **kwargs)
        self._follow_draws(call, result)
        return result

    def _noting(self, now: Circumstances) -> AbstractContextManager[None]:
        return annotate({_KEY: now if self._counts else None})

    def _use_data(self, now: Circumstances, tensor: Tensor, new: Tensor | None = None) -> Tensor | None:
        """Reading `.data` is `detach`, and assigning to it is a copy into that."""
        if new is not None and (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
            raise now.origin.refusal("gives a tensor another shape or type through .data", "Make a new tensor instead.")
        with self._noting(now._replace(via_data=tensor.requires_grad)):
            detached = tensor.detach()
            if new is None:
                return detached
            detached.copy_(new.detach())
        return None

    def _set_requires_grad(self, call: TorchCall) -> object:
        tensor, *wanted = *call.args, *call.kwargs.values()
        assert isinstance(tensor, Tensor)
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad != all(wanted) and self._training:
            raise call.origin.refusal(
                "freezes or unfreezes a weight in its forward pass", "Set requires_grad before you build the Trainer."
            )
        # An input is a leaf in PyTorch's own loop, where this is allowed, but here it is a copy.
        return call.function(*call.args, **call.kwargs) if tensor.is_leaf else tensor

    def _check(self, call: TorchCall) -> None:
        origin = call.origin
        if refused := _REFUSED.get(call.function) or (self._training and _ONLY_FOR_GRADIENTS.get(call.function)):
            raise origin.refusal(*refused)
        if torch.is_autocast_enabled("cpu"):
            raise origin.refusal("uses torch.autocast", "Drop it, and pass Precision(compute='bfloat16') to Trainer.")
        if any(id(argument) in self._originals for argument in (*call.args, *call.kwargs.values())):
            raise origin.refusal(
                "reaches one of its tensors from outside, as through a global variable, so would see its first value",
                "Reach it through self, or through a hook's module argument.",
            )

    def _check_callers(self, frames: list[FrameType]) -> None:
        for depth, frame in enumerate(frames):
            code = frame.f_code
            if code is CallWatcher.run.__code__:
                return
            if is_users(frame) and not _GENERATORS.isdisjoint(code.co_names):
                raise self._origin_of(frames[depth:]).refusal(HOST_DRAW, DRAW_IN_TORCH)
            if self._training and code is _FUNCTION_APPLY:
                self._check_function(frame.f_locals["cls"], frame.f_locals["args"], frames[depth:])
            if self._training and code.co_name == "checkpoint" and code.co_filename == torch.utils.checkpoint.__file__:
                warnings.warn(
                    "The module uses torch.utils.checkpoint, which saves no memory here. Use "
                    "Layout(recompute='layers'), or ipujax.checkpoint on the tensors to keep.",
                    stacklevel=1,
                )

    def _check_function(self, function: type, args: Sequence[object], frames: list[FrameType]) -> None:
        if not any(isinstance(each, Tensor) and each.requires_grad for each in args):
            return
        if function.__name__.startswith("GeneratedBackwardFor"):  # a custom operation, which needs a rule anyway
            return
        way_out = (
            "Write it with ordinary operations. With detach, x + (y - x).detach() has y's value and x's gradient, and "
            "(2 * x).detach() - x reverses a gradient."
        )
        if function.__name__ == "CheckpointFunction":
            way_out = "Turn gradient checkpointing off, and use Layout(recompute='layers')."
        elif function.__name__ == "BackwardHookFunction":
            way_out = NO_HOOKS
        what = f"uses the autograd.Function {function.__name__}, whose backward would never run"
        raise self._origin_of(frames).refusal(what, way_out)

    def _origin_of(self, frames: list[FrameType]) -> CallOrigin:
        return origin_in(((frame, frame.f_lineno) for frame in frames), self._modules)

    def _follow_draws(self, call: TorchCall, result: object) -> None:
        """LayerDrop branches on `torch.rand([]) < rate`. With a rate of 0, that needs no value."""
        name = getattr(call.function, "__name__", "").strip("_")
        if call.function is torch.rand:
            self._draws[result] = None
        elif name in _AGAINST_ZERO and len(call.args) == 2 and call.args[0] in self._draws:
            is_zero = isinstance(rate := call.args[1], int | float) and rate == 0
            self._draws[result] = _AGAINST_ZERO[name] if is_zero else None

    def _decide(self, condition: object, origin: CallOrigin) -> bool:
        if (outcome := self._draws[condition]) is None:
            raise origin.refusal(
                "branches on a random number, as LayerDrop does, but every update runs the same operations",
                "Set that rate to 0: in a Hugging Face config it is layerdrop, encoder_layerdrop or decoder_layerdrop. "
                "Or compute both sides and use torch.where.",
            )
        return outcome
