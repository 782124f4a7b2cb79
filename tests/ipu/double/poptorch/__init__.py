"""A strict stand-in for PopTorch 3.4: it refuses what PopTorch refuses, and computes on the CPU in float32.

FAKE_IPUS is the number of IPUs. Tests read `executors` and `attached`, and set `failures`.
"""

import enum
import os
import sys

import torch

from poptorch._executor import (  # noqa: F401
    BeginBlock,
    Error,
    Executor,
    RecoverableError,
    attached,
    executors,
    failures,
    identity_loss,
)
from poptorch._options import *  # noqa: F403

__version__ = "3.4.0-double"

sys.excepthook = lambda *exception: None
os.environ.setdefault("RDMAV_FORK_SAFE", "1")

MatMulSerializationMode = enum.Enum("MatMulSerializationMode", "InputChannels ReducingDim OutputChannels Disabled")
serialized = []
checkpoints = []


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= int(os.environ.get("FAKE_IPUS", "0"))


def ipuHardwareVersion():
    assert ipuHardwareIsAvailable(), "Failed to query IPU version"
    return 2


def inferenceModel(model, options=None):
    if options.Training.gradient_accumulation != 1:
        raise Error("You must set gradientAccumulation to 1")
    return Executor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    assert type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
    own = {parameter.data_ptr() for parameter in model.parameters()}
    assert all(parameter.data_ptr() in own for group in optimizer.param_groups for parameter in group["params"])
    return Executor(model, options, optimizer)


def serializedMatMul(lhs, rhs, mode, factor=0, keep_precision=False):
    assert isinstance(mode, MatMulSerializationMode)
    assert rhs.shape[-1 if mode is MatMulSerializationMode.OutputChannels else -2] % factor == 0
    serialized.append((mode.name, factor))
    return lhs @ rhs


def recomputationCheckpoint(tensor):
    if not isinstance(tensor, torch.Tensor):
        raise ValueError("All inputs must be tensors")
    checkpoints.append(tensor.shape)
    return tensor
