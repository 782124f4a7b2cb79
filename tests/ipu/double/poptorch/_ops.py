"""Annotations. They act on the graph that is being captured, and do nothing on the CPU."""

import enum

import torch
from ipu_machine import Error

MatMulSerializationMode = enum.Enum("MatMulSerializationMode", "InputChannels ReducingDim OutputChannels Disabled")
capturing = []


class Block:
    _stages_manager = None

    def __init__(self, user_id=None, ipu_id=None):
        self._place = user_id, ipu_id

    @staticmethod
    def start(user_id=None, ipu_id=None):
        if Block._stages_manager is not None:
            Block._stages_manager.beginStage(user_id, ipu_id)

    def __enter__(self):
        Block.start(*self._place)

    def __exit__(self, *exception):
        for graph in capturing:
            graph.begin_block(None)


class _BlockHook:
    def __init__(self, user_id, ipu_id):
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, module, inputs):
        Block.start(self._user_id, self._ipu_id)


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if any(isinstance(hook, _BlockHook) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("module has already been assigned to a block.")
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none")
    for graph in capturing:
        graph.add_loss(x)
    return x


def serializedMatMul(lhs, rhs, mode, factor=0, keep_precision=False):
    assert isinstance(mode, MatMulSerializationMode)
    assert rhs.shape[-1 if mode is MatMulSerializationMode.OutputChannels else -2] % factor == 0
    for graph in capturing:
        graph.notes.append(f"serialized in {factor}")
    return lhs @ rhs


def recomputationCheckpoint(tensor):
    if not isinstance(tensor, torch.Tensor):
        raise ValueError("All inputs must be tensors")
    for graph in capturing:
        graph.notes.append("checkpoint")
    return tensor
