"""Which types a convolution takes, and in which it sums and stores."""

import functools

import torch

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF = (torch.float16, torch.bfloat16)
REAL = (*HALF, torch.float32, torch.float64)
FLOATING = (*FP8, *REAL)
INTEGER = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
CONVOLVED = (*FLOATING, torch.int8)
POOLED = (*CONVOLVED, torch.uint8)
STORED = (*FLOATING, *INTEGER, torch.bool)


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require(argument: str, dtype: object, accepted: tuple[torch.dtype, ...] = STORED) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in accepted:
        raise TypeError(f"{argument} is {dtype!r}; expected one of {', '.join(map(name, accepted))}")
    return dtype


def require_pair(names: tuple[str, str], a: torch.dtype, b: torch.dtype) -> None:
    """The two operands of a convolution share a type, except that the fp8 types mix."""
    require(f"the dtype of {names[0]}", a, CONVOLVED)
    if a != b and not (a in FP8 and b in FP8):
        raise TypeError(f"{names[0]} is {name(a)} but {names[1]} is {name(b)}; expected one dtype, or two fp8 types")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        return torch.int32
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which a fusion computes with a value of `dtype`."""
    return torch.float32 if dtype in HALF or dtype in FP8 else dtype


def default_result(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int8 else torch.bfloat16 if dtype in FP8 else dtype


def resolve_precision(precision: str | None, device: torch.device) -> str:
    """How fp32 operands are multiplied. `None` follows PyTorch, which uses TF32 only on a GPU."""
    if precision is None:
        if device.type != "cuda":
            return "ieee"
        return "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "ieee"  # type: ignore[attr-defined]
    if precision not in ("ieee", "tf32"):
        raise ValueError(f"precision is {precision!r}; expected 'ieee', 'tf32' or None")
    return precision


def promote(*types: torch.dtype) -> torch.dtype:
    """PyTorch's promotion, which has no rule for fp8 with another type: there it counts as bf16."""
    if len(set(types)) == 1:
        return types[0]
    return functools.reduce(torch.promote_types, (torch.bfloat16 if dtype in FP8 else dtype for dtype in types))
