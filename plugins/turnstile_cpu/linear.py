"""The matrix product that takes most of a decoding step, spread over all threads.

PyTorch may compute a single token's product in one thread, as MKL does on AMD processors. If we split the
weights by output rows, it becomes a batch of products, which PyTorch does spread over its threads.
"""

from math import gcd

import torch
from torch import Tensor


def install(model: torch.nn.Module) -> None:
    # vLLM stores its choice of CPU kernel on each linear layer, and has no setting for it.
    for layer in model.modules():
        if getattr(layer, "cpu_linear", None) is not None:
            layer.cpu_linear = linear  # type: ignore[assignment]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    parts = gcd(torch.get_num_threads(), len(weight))
    if parts == 1 or x.numel() != x.shape[-1]:
        return torch.nn.functional.linear(x, weight, bias)
    product = torch.bmm(x.reshape(1, 1, -1).expand(parts, 1, -1), weight.view(parts, -1, x.shape[-1]).mT)
    product = product.view(*x.shape[:-1], -1)
    return product if bias is None else product + bias
