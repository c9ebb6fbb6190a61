"""Rewrites the calls on complex tensors as calls on real ones.

A complex value becomes its two parts. One of which only the magnitude is ever used becomes a
single tensor, the squared magnitudes, which the FFT gives directly:

    stft(x).transpose(1, 2).abs().pow(2)    ->    real_fft(frames, power=True).transpose(...)
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from smidgen.aten import transforms
from smidgen.aten.constants import Constants
from smidgen.aten.editor import Editor, add_attribute, by_position, replace
from smidgen.aten.registry import SPELLINGS, Role, lookup
from smidgen.aten.spellings.fourier import Parts
from smidgen.aten.toolkit import arguments, is_op, named_arguments, shape_of, trace_origin
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import blaming

_SPECTRA = "stft", "fft_rfft", "fft_fft", "_fft_r2c"
_COPIES = "clone", "contiguous", "detach", "alias", "resolve_conj", "resolve_neg", "to", "_to_copy"
_VIEWS = (
    "reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "permute",
    "transpose", "t", "mT", "movedim", "swapaxes", "slice", "narrow", "select",
)  # fmt: skip
_LINEAR = "sum", "mean", "neg", "pad", "split", "split_with_sizes", "chunk", "unbind", "unfold"
"""Besides what only moves elements, the operators that treat the two parts alike."""


def split_complex_values(module: GraphModule, editor: Editor) -> None:
    """Rewrite in place. The graph's own inputs and outputs must be real."""
    if any(map(_is_complex, module.graph.nodes)) or any(
        is_op(n, "stft") for n in module.graph.nodes
    ):
        _recognise_powers(module, editor)
        _Splitting(module, editor).run()


def _recognise_powers(module: GraphModule, editor: Editor) -> None:
    """`view_as_real(z).pow(2).sum(-1)` is `z.abs().square()`, also from a real `stft`."""
    for node in list(module.graph.nodes):
        if is_op(node, "stft") and not _is_complex(node):
            named = {**named_arguments(node), "return_complex": True}
            spectrum = editor.call(node, by_position(node.target), *named.values())
            replace(node, editor.call(node, torch.view_as_real, spectrum))
        elif is_op(node, "sum.dim_IntList") and _is_square(squares := node.args[0]):
            _, axes, keep_axis, dtype = arguments(node)
            pairs, rank = squares.args[0], len(shape_of(squares))
            if is_op(pairs, "view_as_real") and [*(axes or ())] in ([-1], [rank - 1]) and not dtype:
                powers = editor.call(node, lambda z: z.abs().square(), pairs.args[0])
                replace(
                    node, editor.call(node, torch.unsqueeze, powers, -1) if keep_axis else powers
                )
    module.graph.eliminate_dead_code()


def _is_square(node: Any) -> bool:
    return is_op(node, "square") or (is_op(node, "pow.Tensor_Scalar") and node.args[1] == 2)


def _is_complex(arg: object) -> bool:
    values = pytree.tree_leaves(arg.meta.get("val")) if isinstance(arg, Node) else [arg]
    return any(isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()) for x in values)


def _scaled_operand(node: Node) -> Node | None:
    """The complex operand of a product with, or a quotient by, something real."""
    if not is_op(node, "mul", "div") or len(node.args) != 2 or node.kwargs:
        return None
    a, b = node.args
    if is_op(node, "mul") and _is_complex(b):
        a, b = b, a
    return a if isinstance(a, Node) and _is_complex(a) and not _is_complex(b) else None


class _Splitting:
    def __init__(self, module: GraphModule, editor: Editor) -> None:
        self._module, self._editor, self._constants = module, editor, Constants(module)
        self._values: dict[Node, Any] = {}
        self._in_powers = self._find_powers()

    def run(self) -> None:
        graph = self._module.graph
        for node in list(graph.nodes):
            involved = any(map(_is_complex, (node, *node.all_input_nodes)))
            if node.op == "output" and involved:
                raise UnsupportedError(
                    "the model returns a complex tensor", "return torch.view_as_real of it"
                )
            if involved and node not in self._constants:
                with blaming(trace_origin(node)):
                    result = self._rewrite(node)
                if _is_complex(node):
                    self._values[node] = result
                else:
                    node.replace_all_uses_with(result)
        graph.eliminate_dead_code()

    def _find_powers(self) -> set[Node]:
        """The spectra, with their views and multiples, of which only magnitudes are used."""
        nodes = [node for node in self._module.graph.nodes if _is_complex(node)]

        def passes_on(node: Node) -> bool:
            return is_op(node, *_COPIES, *_VIEWS) or _scaled_operand(node) is not None

        enough: set[Node] = set()
        for node in reversed(nodes):
            if all(is_op(x, "abs") or (x in enough and passes_on(x)) for x in node.users):
                enough.add(node)
        found: set[Node] = set()
        for node in nodes:
            follows = passes_on(node) and not found.isdisjoint(node.all_input_nodes)
            if node in enough and (is_op(node, *_SPECTRA) or follows):
                found.add(node)
        return found

    def _call(self, node: Node, function: Callable[..., Any], *args: Any) -> Any:
        """Add `function(*args)` before `node`, with each complex argument as its real form."""

        def plainly(*values: Any) -> Any:  # tracing would make a node of a named tuple
            result = function(*values)
            return tuple(result) if isinstance(result, Parts) else result

        result = self._editor.call(node, plainly, *map_arg(args, partial(self._real_form, node)))
        return result if isinstance(result, Node) else tuple(result)

    def _real_form(self, user: Node, arg: Node) -> Any:
        if _is_complex(arg) and arg not in self._values:  # a constant
            value = self._constants.value(arg).resolve_conj()
            self._values[arg] = tuple(self._stored(user, x) for x in (value.real, value.imag))
        return self._values.get(arg, arg)

    def _stored(self, anchor: Node, value: Tensor) -> Node:
        node = add_attribute(self._module, anchor, "fourier_constant", value)
        node.meta["val"] = anchor.meta["val"].fake_mode.from_tensor(value, static_shapes=True)
        return node

    def _rewrite(self, node: Node) -> Any:
        if node.op == "placeholder":
            raise UnsupportedError("it is complex", "pass the real and imaginary parts separately")
        if node.target is operator.getitem:
            results, index = node.args
            return tuple(part[index] for part in self._values[results])  # type: ignore[index]
        if is_op(node, *_SPECTRA, "istft", "fft_irfft", "_fft_c2r"):
            return self._transform(node, named_arguments(node))
        source = node.all_input_nodes[0]
        if is_op(node, "abs"):
            return self._magnitude(node, source)
        if is_op(node, *_COPIES) and _is_complex(node) and _is_complex(source):
            return self._values[source]
        if operand := _scaled_operand(node):
            factor = node.args[1] if node.args[0] is operand else node.args[0]
            return self._call(
                node, _divided if is_op(node, "div") else _multiplied, operand, factor
            )
        if rule := lookup(_RULES, node):
            numbers = pytree.tree_map_only(complex, lambda z: (z.real, z.imag), arguments(node))
            return self._call(node, rule, *numbers)
        spelling = lookup(SPELLINGS, node)
        moves = spelling is not None and spelling.role is Role.SHARED
        if (moves or is_op(node, *_VIEWS, *_LINEAR)) and _keeps_parts_apart(node):
            return self._part_by_part(node)
        raise UnsupportedError(
            "it is not supported on complex numbers", "compute with .real and .imag instead"
        )

    def _part_by_part(self, node: Node) -> Any:
        function = by_position(node.target)
        if node in self._in_powers:
            return self._call(node, function, *arguments(node))

        def part(index: int) -> Any:
            def picked(arg: Node) -> Node:
                found: Node = self._real_form(node, arg)[index] if _is_complex(arg) else arg
                return found

            return self._call(node, function, *map_arg(arguments(node), picked))

        return part(0), part(1)

    def _magnitude(self, node: Node, z: Node) -> Node:
        """A power of the magnitude needs no square root in between."""
        powers = self._values[z] if z in self._in_powers else self._call(node, _power, z)
        for user in list(node.users):
            raised = is_op(user, "pow.Tensor_Scalar") and user.args[1] > 0  # type: ignore[operator]
            if raised or is_op(user, "square"):
                half = user.args[1] / 2 if raised else 1  # type: ignore[operator]
                user.replace_all_uses_with(
                    powers if half == 1 else self._call(user, torch.pow, powers, half)
                )
        magnitudes: Node = self._call(node, torch.sqrt, powers)
        return magnitudes

    def _transform(self, node: Node, named: dict[str, Any]) -> Any:
        x, power = named["self"], node in self._in_powers
        if is_op(node, *_SPECTRA) and _is_complex(x):
            raise UnsupportedError("it transforms a complex signal", "transform a real one")
        if is_op(node, "stft"):
            return self._stft(node, named)
        if is_op(node, "istft"):
            return self._istft(node, named)
        if is_op(node, "fft_rfft", "fft_fft", "fft_irfft"):
            length, axis, norm = named["n"], named["dim"], transforms.NORMS[named["norm"]]
            onesided = is_op(node, "fft_rfft")
        else:  # as `run_decompositions` leaves them
            if len(named["dim"]) > 1:
                raise UnsupportedError("it transforms several axes", "transform one at a time")
            length, (axis,) = named.get("last_dim_size"), named["dim"]
            onesided = bool(named.get("onesided"))
            norm = named["normalization"] / 2 if length is None else 1 - named["normalization"] / 2
        if is_op(node, *_SPECTRA):
            return self._call(node, transforms.rfft, x, length, axis, norm, onesided, power)
        return self._call(node, _irfft, x, length, axis, norm)

    def _window(self, named: dict[str, Any]) -> Tensor:
        window = named["window"]
        if window not in self._constants or _is_complex(window):
            raise UnsupportedError("its window is computed or complex", "make it a real buffer")
        size, length = named["win_length"], named["n_fft"]
        return transforms.whole_window(self._constants.value(window), size, length)

    def _stft(self, node: Node, named: dict[str, Any]) -> Any:
        x, length, window = named["self"], named["n_fft"], self._window(named)
        if named["align_to_window"]:
            raise UnsupportedError("it aligns frames to the window", "pad the signal instead")
        if named.get("center"):
            x = self._call(node, _centered, x, length // 2, named["pad_mode"])
        return self._call(
            node,
            transforms.stft,
            *(x, length, named["hop_length"] or length // 4),
            None if (window == 1).all() else self._stored(node, window),
            *(named["normalized"], named["onesided"] is not False, node in self._in_powers),
        )

    def _istft(self, node: Node, named: dict[str, Any]) -> Any:
        if named["return_complex"]:
            raise UnsupportedError("it gives a complex signal", "leave return_complex out")
        length, frames, size = named["n_fft"], shape_of(named["self"])[-1], shape_of(node)[-1]
        hop, start = named["hop_length"] or length // 4, length // 2 * named["center"]
        stop = min(start + size, length + hop * (frames - 1))
        weights, edges = transforms.synthesis(self._window(named), hop, frames, slice(start, stop))
        constants = (None if x is None else self._stored(node, x) for x in (weights, edges))
        options = named["self"], hop, named["normalized"]
        return self._call(node, transforms.istft, *options, *constants, (start, stop, size))


def _keeps_parts_apart(node: Node) -> bool:
    """Whether nothing real is mixed in, which would have no imaginary part to go with it."""
    named = named_arguments(node)
    joined = named.get("tensors") or [node.all_input_nodes[0]]
    return _is_complex(node) and all(map(_is_complex, joined)) and not named.get("value")


def _parts(z: Any) -> Parts:
    """Of a complex value, or of a real one."""
    return Parts(*z) if isinstance(z, tuple | list) else Parts(z, z * 0)


def _spectrum(z: Any) -> transforms.Spectrum:
    return z if isinstance(z, Tensor) else Parts(*z)


def _multiplied(z: Any, factor: Any) -> transforms.Spectrum:
    return transforms.scaled(_spectrum(z), factor)


def _divided(z: Any, divisor: Any) -> transforms.Spectrum:
    return transforms.scaled(_spectrum(z), 1 / divisor)


def _power(z: Any) -> Tensor:
    real, imag = _parts(z)
    return real * real + imag * imag


def _as_real(z: Any) -> Tensor:
    return torch.stack(_parts(z), -1)


def _irfft(z: Any, length: int | None, axis: int, norm: float) -> Tensor:
    return transforms.irfft(_parts(z), length, axis, norm)


def _centered(x: Tensor, amount: int, mode: str) -> Tensor:
    padded = torch.nn.functional.pad(x.reshape(1, -1, x.shape[-1]), (amount, amount), mode)
    return padded.reshape(*x.shape[:-1], -1)


def _alike(real: Any, imag: Any) -> Parts:
    """Both parts in the shape that they broadcast to."""
    real, imag = (
        x if isinstance(x, Tensor) else other * 0 + x for x, other in ((real, imag), (imag, real))
    )
    shape = torch.broadcast_shapes(real.shape, imag.shape)
    return Parts(*(x if x.shape == shape else x.expand(shape) for x in (real, imag)))


def _sum(a: Any, b: Any, alpha: float = 1, *, sign: int = 1) -> Parts:
    factor = sign * alpha
    return _alike(
        *(
            x + y if factor == 1 else x + factor * y
            for x, y in zip(_parts(a), _parts(b), strict=True)
        )
    )


def _product(a: Any, b: Any) -> Parts:
    (a_real, a_imag), (b_real, b_imag) = _parts(a), _parts(b)
    return Parts(a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real)


def _conjugate(z: Any) -> Parts:
    return Parts(z[0], -z[1])


def _quotient(a: Any, b: Any) -> transforms.Spectrum:
    return _divided(_product(a, _conjugate(_parts(b))), _power(b))


def _unit(angle: Tensor, size: Any) -> Parts:
    return Parts(size * angle.cos(), size * angle.sin())


def _angle(z: Any) -> Tensor:
    """Twice the arctangent of the half angle's tangent, in whichever form does not cancel."""
    real, imag = _parts(z)
    reach = (_power(z).sqrt() + real.abs()).clamp(min=torch.finfo(torch.float32).tiny)
    acute = 2 * torch.atan(imag / reach)
    half_turn = torch.pi * (1 - 2 * (imag < 0).to(imag.dtype))
    return acute + (real < 0).to(real.dtype) * (half_turn - 2 * acute)


_RULES: dict[str, Callable[..., Any]] = {
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "view_as_real": _as_real,
    "view_as_complex": lambda x: Parts(x[..., 0], x[..., 1]),
    "complex": _alike,
    "polar": lambda size, angle: _unit(angle, size),
    "exp": lambda z: _unit(z[1], z[0].exp()),
    "angle": _angle,
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
    "add": _sum,
    "sub": partial(_sum, sign=-1),
    "mul": _product,
    "div.Tensor": _quotient,
}
"""Each takes the operator's arguments, with every complex one as its two parts."""
