"""Running the observers of a plan and noting their results on the float graph.

That is what `prepare_pt2e` and `convert_pt2e` do, with the same observers. Leaving the graph as
it is takes a fraction of their time, and keeps the float model to check against.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.prepare import _create_obs_or_fq_from_qspec
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from smidgen.aten.constants import Constants
from smidgen.aten.grid import GRID_KEY, SCALES_KEY, Grid, along
from smidgen.aten.toolkit import is_op, run_graph, trace_origin
from smidgen.errors import SmidgenError, UnsupportedError
from smidgen.ir.graph import blaming
from smidgen.quantizer.capture import using_torch_tracers
from smidgen.quantizer.plan import Plan


@using_torch_tracers()  # observers are modules
def calibrate(module: GraphModule, plan: Plan, samples: Iterable[Sequence[Tensor]]) -> None:
    """Give each observed node its `Grid`, and each weighted layer its weight's scales."""
    if plan.in_float:
        raise UnsupportedError(
            "the quantizer leaves it in float, and an integer build has no float kernels",
            "give it get_symmetric_a16w8_quantization_config() if int8 is too coarse",
            trace_origin(plan.in_float[0]),
        )
    _observe_weights(module, plan)
    observers = [_observer(group.spec) for group in plan.groups]
    pairs = list(zip(plan.groups, observers, strict=True))
    observer_of = {node: observer for group, observer in pairs for node in group.nodes}

    def observe(node: Node, result: Any) -> Any:
        if is_op(node, "constant_pad_nd") and node in observer_of:
            observer_of[node](result[result.isfinite()])  # minus infinity pads a max pool
        elif node in observer_of:
            if not result.sum().isfinite() and not result.isfinite().all():
                raise _not_finite(node)
            observer_of[node](result)
        return result

    for sample in samples:
        run_sample(module, sample, observe)
    for group, observer in pairs:
        spec, (scale, zero_point) = group.spec, observer.calculate_qparams()
        with blaming(trace_origin(group.nodes[0])):
            limits = observer.quant_min, observer.quant_max
            grid = Grid.of(float(scale), int(zero_point), *limits, spec.dtype)
        for node in group.nodes:
            node.meta[GRID_KEY] = grid


def run_sample(module: GraphModule, sample: Sequence[Tensor], visit: Any = None) -> list[Any]:
    """`run_graph`, with PyTorch's complaints about the sample as a refusal."""
    try:
        return run_graph(module, sample, visit)
    except (IndexError, RuntimeError) as error:
        raise SmidgenError(
            f"the float model fails on a calibration sample: {error}",
            "give only samples that the model itself can run",
        ) from error


def _observer(spec: QuantizationSpec) -> Any:
    """For a spec that rounds in training, the observer alone."""
    made = _create_obs_or_fq_from_qspec(spec, {}, is_qat=False)
    return getattr(made, "activation_post_process", made)


def _observe_weights(module: GraphModule, plan: Plan) -> None:
    constants = Constants(module)
    for layer, spec in plan.weights.items():
        if layer.args[1] in constants:  # otherwise the importer refuses the layer
            weight, observer = constants.value(layer.args[1]), _observer(spec)
            if not weight.isfinite().all():
                raise SmidgenError(
                    "its weights contain NaN or infinity",
                    "check the checkpoint",
                    trace_origin(layer),
                )
            observer(weight)
            scales = observer.calculate_qparams()[0].double()
            layer.meta[SCALES_KEY] = along(scales, spec.ch_axis or 0, weight.dim())


def _not_finite(node: Node) -> SmidgenError:
    return SmidgenError(
        "its result is NaN or infinite on a calibration sample, which no integer can hold",
        "keep it finite, for example by clamping before a log or a division",
        trace_origin(node),
    )
