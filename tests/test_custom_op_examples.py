"""The two worked examples of custom ops."""

import pytest
import torch

from examples import custom_activation, custom_shader
from smidgen import artifacts
from smidgen_testing.graphs import Lambda, operators

vulkan = pytest.mark.needs("model_converter", "$SMIDGEN_VULKAN_PREFIX")


@pytest.mark.needs("ethosu.vela")
def test_the_activation_becomes_a_table_on_the_npu():
    model, samples = custom_activation.Model().eval(), torch.randn(16, 3, 8, 8)
    build = custom_activation.compile_model(model, samples)
    assert operators(build.graph) == {"Conv2d": 2, "Table": 1}
    assert not build.report.cpu_operators and build.report.npu_cycles > 0
    result = build.run(samples[:2], on="tosa")
    assert torch.equal(result, build.run(samples[:2]))
    torch.testing.assert_close(result, model(samples[:2]), atol=0.03, rtol=0)


@pytest.mark.needs("model_converter")
def test_the_shader_is_in_the_vgf_of_a_saved_build(tmp_path):
    model, image = custom_shader.Model().eval(), torch.randn(1, 1, 5, 5)
    custom_shader.compile_model(model, image).save(tmp_path)
    assert b"atan(y[i], x[i])" in (tmp_path / "model.vgf").read_bytes()
    torch.testing.assert_close(artifacts.load(tmp_path).run(image), model(image))


@vulkan
def test_the_shader_runs():
    model, images = custom_shader.Model().eval(), torch.randn(2, 1, 15, 15)
    result = custom_shader.compile_model(model, images[:1]).run(images, on="vgf")
    torch.testing.assert_close(result, model(images), atol=1e-3, rtol=0)


@vulkan
def test_a_shader_on_ports_with_a_repeated_argument_and_an_unused_result():
    def function(_, x, y):
        return custom_shader.to_polar(x, x)[1], *custom_shader.to_polar(x, y), x + y

    model, inputs = Lambda(function), (torch.randn(70), torch.randn(70))
    result = custom_shader.compile_model(model, *inputs).run(*inputs, on="vgf")
    torch.testing.assert_close(result, model(*inputs), atol=1e-3, rtol=0)
