"""Arrays and models of other libraries."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_torch_module(model: object) -> bool:
    return hasattr(model, "state_dict") and hasattr(model, "named_parameters")


def to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # a PyTorch tensor; NumPy cannot take its bfloat16 directly
        array = array.detach().cpu()
        array = array.float().numpy().astype(jnp.bfloat16) if "bfloat16" in str(array.dtype) else array
    return np.asarray(array)


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSUTMm" and not array.dtype.names
