"""CUDA graphs for a machine without CUDA: a recording notes PyTorch's operations, and a replay runs only those."""

import warnings
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITS = {torch.ops.aten._local_scalar_dense, torch.ops.aten.item, torch.ops.aten.nonzero}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in WAITS, "operation not permitted when stream is capturing"
        if not op.is_view:
            self.overwritten += [(x, x.clone()) for x in tree_leaves(args) if torch.is_tensor(x)]
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(kept) and kept is not new:
                    kept.data.copy_(new)


@contextmanager
def recording(graph, stream):
    with graph:
        yield
    for tensor, before in reversed(graph.overwritten):  # on CUDA, nothing has run
        if not torch.equal(tensor, before):
            tensor.data.copy_(before)


class WarnOfWaits(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in WAITS:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        return op(*args, **kwargs or {})

    def switch(self, mode):
        self.__enter__() if mode == "warn" else self.__exit__(None, None, None)


def install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", WarnOfWaits().switch)
