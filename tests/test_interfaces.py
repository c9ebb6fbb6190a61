"""Both backends, called as users of ExecuTorch and of plain PT2E would call them."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import quantizer as pt2e

from smidgen import arm, cortex_m
from smidgen.ir import SmidgenError
from smidgen.quantizer import Quantizer, quantize

MODEL, SAMPLES = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.linspace(-1, 1, 32).view(8, 4)
EXAMPLE = (SAMPLES[:1],)


class Wrapping(pt2e.Quantizer):
    """A quantizer with torchao's methods and no others."""

    def annotate(self, model):
        return Quantizer().annotate(model)

    def validate(self, model):
        pass


@pytest.mark.parametrize(("backend", "target"), [(cortex_m, "cortex-m4"), (arm, "tosa-int")])
def test_compile_takes_any_pt2e_quantizer(backend, target):
    build = backend.compile(
        MODEL, EXAMPLE, calibration=SAMPLES, target=target, quantizer=Wrapping()
    )
    torch.testing.assert_close(build.run(SAMPLES), MODEL(SAMPLES), atol=0.02, rtol=0)


def test_managers_and_partitioners_take_an_exported_program():
    program = torch.export.export(quantize(MODEL, EXAMPLE, calibration=SAMPLES), EXAMPLE)
    for manager in cortex_m.CortexMPassManager(), arm.ArmPassManager("tosa-int"):
        graph, modified = manager(program)
        assert modified
        torch.testing.assert_close(graph(*EXAMPLE), MODEL(*EXAMPLE), atol=0.02, rtol=0)
    assert len(arm.TOSAPartitioner("tosa-int").partition(program).partitions) == 1
    with pytest.raises(SmidgenError, match=r"transform\(graph\)"):
        cortex_m.CortexMPassManager(program)
