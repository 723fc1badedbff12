import pytest
import torch

from turnstile_cpu.linear import linear


@pytest.mark.parametrize("threads", [1, 4, 5])
@pytest.mark.parametrize("tokens", [(), (1,), (1, 1), (3,)])
@pytest.mark.parametrize("biased", [False, True])
def test_the_split_product_equals_pytorchs(monkeypatch, threads, tokens, biased):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(*tokens, 8), torch.randn(6, 8), torch.randn(6) if biased else None
    torch.testing.assert_close(linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias))
