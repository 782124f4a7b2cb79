"""A plugin's executables that take and give handles, with no core between them and the test."""

from dataclasses import replace
from unittest import mock

import torch
from torch.testing import assert_close

import hal
from support.models import Function
from support.plugins import Interpreted

_BUILDERS = {
    "mhlo": "hal_mhlo.compiling.compile_request",
    "torch": "hal_native.executable.TorchExecutable",
}


def request_for(function, inputs, backend="mhlo", roles=None, **config):
    """What the backend's `hal_compile` would get for a model or a function, with the fields in `roles` replaced."""
    model = function if isinstance(function, torch.nn.Module) else Function(function)
    with mock.patch(_BUILDERS[backend], side_effect=lambda request, *_: Interpreted(request)) as build:
        hal.compile(model, backend=backend, inputs=inputs, cache=False, **config)
    return replace(build.call_args.args[0], **(roles or {}))


def assert_handles_are_independent(compile, backend, **config):
    """No handle changes with the tensor that it came from, or when a handle that it came from is donated."""
    table, x = torch.arange(6.0).view(2, 3), torch.ones(2, 3)

    def spread(table, x, unused):
        twice = table + x
        return table.clone(), x.clone(), twice, twice.clone(), table.T.clone().T

    roles = {"resident_inputs": (0, 2), "resident_results": (0, 1, 2, 3, 4)}
    first = compile(request_for(spread, (table, x, x.clone()), backend, roles, **config))
    second = compile(request_for(lambda state: state.neg(), (x,), backend, {"carried": ((0, 0),)}, **config))
    held, unused, given = first.put(table.clone()), first.put(x.clone()), x.clone()
    results, expected = first.run([held, given, unused]), spread(table, x, x)
    given.zero_()
    first.run([held, given, unused])
    for index, handle in enumerate(results):
        assert_close([first.get(later) for later in results[index:]], list(expected[index:]))
        assert_close(second.get(second.run([handle])[0]), -expected[index])
    assert_close([first.get(held), first.get(unused)], [table, x])
