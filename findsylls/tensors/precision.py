"""The supported dtypes of an encoder's weights."""

import torch

from findsylls import InputError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def get_dtype(precision: str) -> torch.dtype:
    if precision not in _DTYPES:
        raise InputError(f"precision must be one of {', '.join(_DTYPES)}, not {precision!r}.")
    return _DTYPES[precision]
