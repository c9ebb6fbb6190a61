"""Small PyTorch models for tests, and the measure of a result against eager PyTorch."""

import torch
from torch import nn
from torch.utils import _pytree as pytree


class Model(nn.Module):
    """`function(self, *inputs)` as a module that holds the given modules and tensors."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def of(function):
    """A module without parameters."""
    return Model(lambda _, *inputs: function(*inputs))


def trained(model):
    """`model` in eval mode, with the uneven norms that training leaves: defaults hide faults."""
    with torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__:
                for name, low, high in [
                    ("weight", 0.6, 1.4),
                    ("bias", -0.3, 0.3),
                    ("running_mean", -0.3, 0.3),
                    ("running_var", 0.5, 1.5),
                ]:
                    if getattr(module, name, None) is not None:
                        getattr(module, name).uniform_(low, high)
    return model.eval()


def draw(inputs, count):
    """Samples for inputs that are each a shape (signed noise) or a function giving a tensor."""
    return [tuple(x() if callable(x) else torch.randn(x) for x in inputs) for _ in range(count)]


def eager(model, sample):
    with torch.no_grad():
        return model(*pytree.tree_map(torch.clone, sample))


def snr_db(expected, found):
    """The lowest signal-to-noise ratio of any output, over lists of results of one structure."""
    ratios = []
    assert pytree.tree_structure(expected) == pytree.tree_structure(found)
    columns = [zip(*map(pytree.tree_leaves, results), strict=True) for results in (expected, found)]
    for wanted, got in zip(*columns, strict=True):
        if not isinstance(wanted[0], torch.Tensor):
            assert wanted == got
            continue
        wanted, got = torch.stack(wanted), torch.stack(got)
        assert (wanted.shape, wanted.dtype) == (got.shape, got.dtype)
        noise = (wanted.double() - got.double()).square().sum()
        ratios.append(
            float(10 * torch.log10(wanted.double().square().sum() / noise)) if noise else 200
        )
    return min(ratios)
