"""What the tests run on a back end. Another process may run it, so it lives in a module that can be imported."""

import torch

from nnunet_mamba.ops import operators
from nnunet_mamba.ops.examples import output_and_gradients
from nnunet_mamba.ops.layout import Operands


def mend_interpreter():
    """Triton 3.6's interpreter takes a loop's bound by int(array), which today's NumPy refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def run_on(device, function, inputs, dy):
    results = function({name: tensor.to(device) for name, tensor in inputs.items()}, dy.to(device))
    return {name: value.cpu() if torch.is_tensor(value) else value for name, value in results.items()}


def deterministically(inputs, dy):
    """In this mode torch also fills fresh memory with NaN, which shows up any that a kernel leaves unwritten."""
    torch.use_deterministic_algorithms(True)
    try:
        return output_and_gradients(inputs, dy)
    finally:
        torch.use_deterministic_algorithms(False)


def under_autocast(inputs, dy):
    with torch.autocast(dy.device.type, torch.float16):
        return output_and_gradients(inputs, dy)


def opcheck(operands, dy):
    leaves = [tensor.detach().requires_grad_(tensor.numel() > 0) for tensor in operands.values()]
    states = operators.scan(*operands.values(), True)[1]
    tests = "test_schema", "test_autograd_registration", "test_faketensor"
    return {
        "forward": torch.library.opcheck(operators.scan, (*leaves, True), test_utils=tests),
        "inference": torch.library.opcheck(operators.scan, (*operands.values(), False), test_utils=tests),
        "backward": torch.library.opcheck(operators.scan_backward, (*operands.values(), states, dy), test_utils=tests),
    }


def shapes_through_triton(batch, grid, channels, state, rank=0, dtype=torch.float16):
    """Both passes on tensors without memory, for a test that has replaced `launch`."""
    from nnunet_mamba.ops import triton_scan

    directions, plain = 2 * len(grid) if len(grid) > 1 else 1, len(grid) == 1
    with torch.device("meta"):
        u = torch.empty(batch, *grid, channels, dtype=dtype)
        coefficients = torch.empty(batch, *grid, directions, rank + 2 * state, dtype=torch.float32 if plain else dtype)
        modulation, parameters = torch.empty(batch, *grid, 2), torch.empty(directions, channels, state + 2 + rank)
    operands = Operands(u, u if plain else u.new_empty(0), coefficients, modulation, parameters)
    y, states = triton_scan.forward(operands, True)
    triton_scan.backward(operands, states, y)
