"""A CUDA graph's behaviour, on a CPU: the same operations on the same memory, with no Python."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if torch.is_tensor(leaf)]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        writes = function._schema.is_mutable
        if writes or function is aten.native_batch_norm.default:
            declared = zip(function._schema.arguments, args, strict=False)
            changed = [
                value
                for argument, value in declared
                if argument.alias_info and argument.alias_info.is_write
            ]
            written = tensors_in(changed if writes else args[3:5])
            self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = function(*args, **kwargs)
        outputs = [] if writes else [tensor.detach() for tensor in tensors_in(result)]
        self.operations.append((function, *inputs, outputs))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=False):
                output.copy_(value)


class Recorder:
    """Takes the place of `detvis.runtime.graphs.Recorder`."""

    def __init__(self, _device):
        self.on_stream = self.with_second_stream = self.in_order = nullcontext

    def record(self, work):
        tape = Tape()
        try:
            with tape:
                losses = work()
        finally:  # A capture runs nothing.
            for tensor, before in reversed(tape.overwritten):
                tensor.data.copy_(before)
        for loss in losses.values():
            loss.data.fill_(torch.nan)
        return tape.replay, losses
