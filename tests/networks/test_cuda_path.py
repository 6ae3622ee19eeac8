"""What training on CUDA needs of the networks and losses, checked without a card."""

import copy
from unittest import mock

import pytest
import torch
from small_networks import batch, build, build_disturbed, each_16_bit_type, each_network, loss_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_mamba.networks import CSMUNet, EViMNet

PATCH = (24, 20)

each_dimension = pytest.mark.parametrize("patch", [PATCH, (3, 12, 10)], ids=["2d", "3d"])


class OperatorInputs(TorchDispatchMode):
    """Notes the calls of each operator that has `word` in its name, and the types of their first arguments."""

    def __init__(self, word):
        super().__init__()
        self.word, self.calls, self.types = word, [], set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if self.word in operator.name():
            self.calls.append((operator, args))
            self.types.add(args[0].dtype)
        return operator(*args, **kwargs or {})


@each_network
@each_dimension
def test_no_tensor_strays_to_the_cpu(kind, patch):
    with mock.patch("torch.cuda.is_available", return_value=True):  # or autocast turns itself off
        autocast = torch.autocast("cuda", torch.float16)
    with FakeTensorMode(), torch.no_grad():
        with torch.device("cuda"):
            network, (image, labels) = build(kind, patch), batch(patch)
        with autocast:  # outside torch.device, where a tensor made without a device is on the CPU
            outputs, foreground = network(image, with_foreground=True)
            loss = loss_of(lambda *_, **__: (outputs, foreground), image, labels)
    assert {(logits.device.type, logits.dtype) for logits in outputs} == {("cuda", torch.float16)}
    assert (loss.device.type, loss.dtype) == ("cuda", torch.float32)


@each_16_bit_type
@each_dimension
def test_no_fft_runs_in_16_bits(patch, dtype):
    network = build(EViMNet, patch)
    with OperatorInputs("fft") as seen:
        with torch.autocast("cpu", dtype):
            loss = loss_of(network, *batch(patch))
        loss.backward()
    assert seen.types == {torch.float32, torch.complex64}


@each_network
def test_fp16_steps_with_a_gradient_scaler_learn(kind):
    network, data = build_disturbed(kind, PATCH), batch(PATCH)
    optimiser, scaler = torch.optim.AdamW(network.parameters(), 1e-3), torch.amp.GradScaler("cpu", init_scale=1024)
    losses = []
    for _ in range(3):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            losses.append(loss_of(network, *data))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimiser)
        scaler.update()
    assert scaler.get_scale() == 1024  # no step was skipped
    assert losses[2] < losses[1] < losses[0]


@each_network
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.1)], ids=["fp16", "bf16"])
@torch.no_grad()
def test_16_bit_logits_are_near_those_of_float32(kind, dtype, tolerance):
    network, (image, _) = build_disturbed(kind, PATCH, deep_supervision=False).eval(), batch(PATCH)
    with torch.autocast("cpu", dtype):
        actual = network(image)
    expected = network(image)
    assert actual.dtype == dtype
    assert (actual - expected).norm() < tolerance * expected.norm()


@each_16_bit_type
def test_the_scan_operator_declares_the_types_and_strides_that_the_network_gets(dtype):
    network = build_disturbed(CSMUNet, PATCH)
    with OperatorInputs("nnunet_mamba::") as seen, torch.autocast("cpu", dtype):
        network(batch(PATCH)[0])
    assert seen.types == {dtype}
    operator, arguments = seen.calls[0]
    leaves = [part.detach().requires_grad_() if torch.is_tensor(part) else part for part in arguments]
    torch.library.opcheck(operator, leaves, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))


def with_one_block_of_each_kind(kind):
    """Tracing takes seconds a block, and the repeats run the same code."""
    if kind is EViMNet:
        network = build_disturbed(kind, PATCH, encoder_depths=(1, 1, 1), transformer_depth=1)
        for index in (1, 2):
            network.encoder.after_stage[index] = network.skip_attention[index] = nn.Identity()
    else:
        network = build_disturbed(kind, PATCH, supervised_outputs=2)
        for block in network.basm[1:]:
            block.mamba = block.allocation = None
    return network


@each_network
def test_network_and_loss_compile_to_one_graph(kind):
    network, data = with_one_block_of_each_kind(kind), batch(PATCH)

    def run(step):
        torch.manual_seed(0)  # the same dropout
        loss = step(network, *data)
        return loss, torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(network.parameters()))])

    expected_loss, expected = run(loss_of)
    loss, gradient = run(torch.compile(loss_of, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(loss, expected_loss)
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


@each_network
@each_dimension
def test_conversion_to_sync_batch_norm_changes_nothing(kind, patch):
    network, (image, labels) = build_disturbed(kind, patch), batch(patch)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(network))
    assert not any(isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d) for module in converted.modules())
    for training in (True, False):
        losses = []
        for version in (network, converted):
            torch.manual_seed(0)
            losses.append(loss_of(version.train(training), image, labels))
        torch.testing.assert_close(*losses)
    network.load_state_dict(converted.state_dict())  # a checkpoint from several cards loads on one
