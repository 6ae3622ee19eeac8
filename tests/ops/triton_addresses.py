"""Dry runs in Triton's interpreter that record every address and touch none.

The interpreter runs one program at a time in ordinary memory, so neither a race nor a stray read shows in its results.
"""

from collections import defaultdict
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from ops.scan_checks import shapes_through_triton
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from nnunet_mamba.ops import triton_scan

SPACING = 2**48  # between the made-up addresses of two tensors


def dry_run(case, deterministic, last_program_only=False):
    """{(launch, kernel, tensor): (its size, [(access, program, offsets), ...])}, in elements."""
    found, launches = {}, []

    def launch(kernel, programs, device, **arguments):
        tensors = [(name, value) for name, value in arguments.items() if torch.is_tensor(value)]
        accesses, current = defaultdict(list), [None]

        def program_id(builder, axis):
            current[0] = programs - 1 if last_program_only else builder.grid_idx[axis]
            return TensorHandle(np.array([current[0]], np.int32), tl.int32)

        def record(access, pointers, mask):
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
            if addresses.size:
                index = round(addresses[0] / SPACING)
                name, tensor = tensors[index - 1]
                accesses[name].append((access, current[0], (addresses - index * SPACING) // tensor.itemsize))
            return TensorHandle(np.zeros(pointers.data.shape, np.float32), tl.float32)

        for i, (name, _) in enumerate(tensors, 1):
            pointer = tl.pointer_type(tl.float32)
            arguments[name] = tl.tensor(TensorHandle(np.array([i * SPACING], np.uint64), pointer), pointer)
        with patch.multiple(
            InterpreterBuilder,
            create_get_program_id=program_id,
            create_masked_load=lambda _, pointers, mask, *rest: record("load", pointers, mask),
            create_masked_store=lambda _, pointers, value, mask, *rest: record("store", pointers, mask),
            create_atomic_rmw=lambda _, operation, pointers, value, mask, *rest: record("add", pointers, mask),
        ):
            kernel[(1 if last_program_only else programs,)](**arguments)
        launches.append(kernel.__name__)
        for name, tensor in tensors:
            if accesses[name]:
                found[len(launches), kernel.__name__, name] = tensor.numel(), accesses[name]

    with (
        patch.object(triton_scan, "launch", launch),
        patch.object(torch, "are_deterministic_algorithms_enabled", lambda: deterministic),
    ):
        shapes_through_triton(*case, dtype=torch.float32)
    return found
