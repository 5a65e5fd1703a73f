import copy
from functools import partial

import torch

from slotrae.runtime.compilation import compile_blocks


def create_network():
    network = torch.nn.Module()
    network.blocks = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()))
    return network


def test_a_failing_compiler_falls_back_without_changing_a_global_setting(monkeypatch):
    graphs = []

    def fail(graph, inputs):
        graphs.append(graph)
        raise RuntimeError("no C compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail))
    network, x = create_network(), torch.ones(2, 4)
    expected = network.blocks(x)
    compile_blocks(network)
    assert torch.equal(network.blocks(x), expected)
    assert graphs and not torch._dynamo.config.suppress_errors


@torch.no_grad()
def test_a_copy_of_a_compiled_network_uses_its_own_weights(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    network, x = create_network(), torch.ones(2, 4)
    compile_blocks(network)
    duplicate = copy.deepcopy(network)
    for weight in duplicate.parameters():
        weight.zero_()
    assert network.blocks(x).any() and not duplicate.blocks(x).any()
