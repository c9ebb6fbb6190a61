"""What is particular to the DSP kernels. `test_kernels.py` covers their shapes."""

import pytest
import torch

from smidgen.cortex_m import compile_graph
from smidgen.cortex_m.kernels import dsp
from smidgen.cortex_m.kernels.dsp.pairs import Pairing
from smidgen.cortex_m.kernels.weights import fold_channels
from smidgen.ir import Builder, Quant, Rescale, TensorType, ops
from smidgen_testing.kernel_rig import check_layers
from smidgen_testing.layers import Case, LayerFactory

pytestmark = pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm")


class Saturating(Case):
    """Its samples are all the lowest code or all the highest, which gives the extreme sums."""

    def sample(self, seed):
        (x,) = self.inputs
        return [torch.full(x.shape, x.q.limits[seed % 2], dtype=x.dtype)]


def linear(values, bias, rescales):
    """A linear layer on three rows whose channels have just these rescales."""
    x = TensorType.of((3, values.shape[1]), Quant(1.0))
    scales = torch.tensor([r.multiplier / 2**r.shift for r in rescales], dtype=torch.float64)
    weights = ops.Weights(values.to(torch.int8), torch.tensor(bias), scales)
    return ops.Linear(weights, quant=Quant(1.0, 3)), (x,)


def pairing_of(case):
    return Pairing.of(fold_channels(case.op, case.inputs[0]), 1)


def check_on_dsp(cases):
    results = check_layers(cases, "cortex-m4", select=dsp.candidates)
    assert len({id(result.case) for result in results}) == len(cases)


def test_channels_are_mixed_up_to_the_largest_sum_that_fits():
    values = torch.tensor([127, -127, -127, 127]).repeat(512, 1).T
    room = 2**23 - 127 * 128 * 512
    cases = [
        Saturating(*linear(values, [-bias, bias, bias, -bias], [Rescale(23456, 31)] * 4))
        for bias in (room - 1, room + 1)
    ]
    assert [pairing_of(case).mixed for case in cases] == [True, False]
    check_on_dsp(cases)


def test_a_weight_of_minus_128_beside_a_negative_one():
    values = torch.tensor([[-1, 5, 7, 2], [-128, 3, -128, 0]])
    check_on_dsp([Case(*linear(values, [0, 0], [Rescale(20000, 22)] * 2))])


def test_every_pair_of_shifts_at_the_edges_of_the_shared_one():
    def case(shifts):
        # Each bias puts its channel on a rounding edge, so that even a tiny product shows.
        rescales = [Rescale(32767, shift) for shift in shifts]
        biases = [2 ** (shift - 1) // 32767 for shift in shifts]
        return Case(*linear(torch.tensor([[1, 0, -1, 1]] * 2), biases, rescales))

    pairs = (16, 32), (32, 16), (15, 22), (22, 8), (17, 33), (33, 16), (22, 38), (38, 21), (30, 44)
    cases = [case(shifts) for shifts in pairs]
    shared = [pairing_of(each).scaling.shift for each in cases]
    assert shared == [0, 0, None, None, 1, None, 6, None, 12]
    check_on_dsp(cases)


def test_adding_a_convolution_to_its_own_input_needs_about_one_tensor():
    conv = LayerFactory(0).conv((1, 32, 32, 8), 8, 3, padding=1)
    b = Builder()
    x = b.input("x", conv.inputs[0])
    op = conv.op
    graph = b.finish(b.add(ops.Add(quant=Quant(2 * op.q.scale)), x, b.add(op, x)))
    build = compile_graph(graph, target="cortex-m4", name="skip")
    assert [layer.kernel for layer in build.report.layers] == ["dsp convolution 2x4 + add"]
    assert build.report.arena_bytes < 1.2 * conv.output.nbytes
    samples = [conv.sample(0)]
    assert torch.equal(build.execute(samples, "qemu")[0][0], graph.execute(samples[0])[0])
