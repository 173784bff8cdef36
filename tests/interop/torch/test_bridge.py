import torch


def test_a_small_network_equals_eager(check):
    network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
    check(network, torch.randn(3, 8), others=[(torch.randn(3, 8),)])
