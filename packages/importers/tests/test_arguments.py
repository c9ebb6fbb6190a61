"""`shapes`, `constants` and `outputs`."""

import subprocess
import sys

import numpy as np
import pytest

from smidgen.aten.model_file import model_file_of
from smidgen.errors import SmidgenError
from smidgen_testing.model_files import assert_close, loaded, noise, parsed, results
from smidgen_testing.tflite_files import written

MODEL = parsed(
    """g (float[n, time] x, float[2, n, 1] state, int64 rate) => (float y) {
        gain = Cast<to = 1>(rate)
        scaled = Mul(x, gain)
        sum = Add(scaled, state)
        y = own.Decode(sum)
    }"""
)
FIXED = {"shapes": {"x": (3, 5)}, "constants": {"rate": 2}, "outputs": ["sum"]}


def ports(module):
    nodes = module.graph.find_nodes(op="placeholder")
    pairs = zip(model_file_of(module.graph).inputs, nodes, strict=True)
    return {port.name: tuple(node.meta["val"].shape) for port, node in pairs}


def test_a_named_size_is_the_same_in_every_input():
    module, x, state = loaded(MODEL, **FIXED), noise(3, 5), noise(2, 3, 1)
    assert ports(module) == {"x": (3, 5), "state": (2, 3, 1)}
    assert_close(results(module, [x, state]), [2 * x + state])


def test_outputs_come_in_their_order_and_drop_inputs_that_they_do_not_need():
    module = loaded(MODEL, shapes={"x": (1, 2)}, outputs=["scaled", "gain"])
    assert ports(module) == {"x": (1, 2), "rate": ()}
    assert_close(results(module, [np.float32([[1, 2]]), 3]), [[[3, 6]], 3])


def test_one_number_fills_a_frozen_input():
    module = loaded(MODEL, **FIXED | {"constants": {"rate": 1, "state": 0.5}})
    assert_close(results(module, [np.zeros((3, 5), "float32")]), [np.full((2, 3, 5), 0.5)])


def test_the_batch_is_the_axis_that_is_named_so():
    text = "g (float[{}] x) => (float y) {{ y = Relu(x) }}"
    assert ports(loaded(parsed(text.format("4, batch_size, 3")))) == {"x": (4, 1, 3)}
    guessed = loaded(parsed(text.format("rows, 3")))
    assert ports(guessed) == {"x": (1, 3)} and "(rows, 3)" in model_file_of(guessed.graph).notes[0]
    for sizes in ("time, batch, 3", "samples"):
        with pytest.raises(SmidgenError, match="leaves its size open"):
            loaded(parsed(text.format(sizes)))


def test_open_sizes_of_a_tflite_file():
    content = written(
        lambda f: f.op("TANH", f.input(1, 1, 3, name="x", shapeSignature=[-1, -1, 3]))
    )
    with pytest.raises(SmidgenError, match=r"'x' \(input\).*\(\?, \?, 3\)\n.*shapes="):
        loaded(content)
    assert ports(loaded(content, shapes={"x": (1, 7, 3)})) == {"x": (1, 7, 3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": {}}, r"leaves its size open: \(n, time\)"),
        ({"shapes": {"X": (1, 2)}}, "no input named 'X'\n.*'x'"),
        ({"shapes": {"x": (1, 2, 3)}}, "does not fit input 'x'"),
        ({"shapes": {"x": (1, 0)}}, "does not fit input 'x'"),
        ({"shapes": {"x": (1, 2), "state": (3, 1, 1)}}, "does not fit input 'state'"),
        ({"shapes": {"x": 576}}, "tuple of whole numbers"),
        ({"shapes": {"x": (10**6, 10**6)}}, "above the limit"),
        ({"constants": {"rate": 0.5}}, "does not fit its type, int64"),
        ({"constants": {"rate": "fast"}}, "not made of numbers"),
        ({"constants": {"state": [1, 2]}}, "does not fit input 'state'"),
        ({"outputs": ["summ"]}, "no tensor named 'summ'\n.*'sum'"),
        ({"outputs": []}, "empty"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(SmidgenError, match=message):
        loaded(MODEL, **FIXED | change)


def test_the_package_imports_without_torch():
    code = "import sys, smidgen.importers; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
