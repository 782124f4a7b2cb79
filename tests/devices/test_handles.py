"""Resident inputs and results in the bundled plugins."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
import hal_mhlo
import hal_native
from hal_mhlo import checks
from support.commands import run_python
from support.devices import with_stand_in
from support.handles import assert_handles_are_independent, request_for

ROUTES = pytest.mark.parametrize("route", ["stablehlo-xla", "linalg-iree"])
ROWS, GOOD, BAD = torch.arange(8.0).view(4, 2), torch.tensor([3, 2, 1, 0]), torch.tensor([0, 1, 2, 4])


def shuffle(rows, order):
    return rows[order] + 1


@ROUTES
def test_mhlo_s_handles_are_independent(route):
    assert_handles_are_independent(hal_mhlo.hal_compile, "mhlo", route=route)


def test_torch_s_handles_are_independent():
    assert_handles_are_independent(hal_native.hal_compile, "torch")


@ROUTES
def test_saved_code_takes_handles_of_any_dtype_and_size(route):
    def function(*tensors):
        return tuple(torch.cat([tensor, tensor]) for tensor in tensors)

    inputs = (torch.tensor([200], dtype=torch.uint8), torch.tensor([1j]), torch.ones(0, 2), torch.tensor([2**40]))
    request, expected = request_for(function, inputs, route=route), list(function(*inputs))
    files = hal_mhlo.hal_compile(request).save()
    for takes, gives in [((0, 1, 2, 3), (0, 1, 2, 3)), ((0, 2), ()), ((), (1, 2))]:
        loaded = hal_mhlo.hal_load(replace(request, resident_inputs=takes, resident_results=gives), files)
        results = loaded.run([loaded.put(tensor) if i in takes else tensor for i, tensor in enumerate(inputs)])
        assert [not isinstance(result, torch.Tensor) for result in results] == [i in gives for i in range(4)]
        assert_close([loaded.get(result) if i in gives else result for i, result in enumerate(results)], expected)


@ROUTES
def test_a_program_with_no_code_has_handles(route):
    roles = {"resident_inputs": (0,), "resident_results": (0,)}
    empty = hal_mhlo.hal_compile(request_for(lambda x: x[:0] + 1, (ROWS,), roles=roles, route=route))
    held = empty.put(ROWS)
    assert_close([empty.get(empty.run([held])[0]), empty.get(held)], [ROWS[:0], ROWS])


@ROUTES
def test_a_failed_check_travels_with_the_handles(route):
    request = request_for(shuffle, (ROWS, GOOD), roles={"resident_inputs": (0,)}, route=route)
    reading = hal_mhlo.hal_compile(request)
    chained = hal_mhlo.hal_load(replace(request, resident_results=(0,)), reading.save())
    with pytest.raises(hal.InputError) as at_once:
        reading.run([reading.put(ROWS), BAD])

    (good,) = chained.run([chained.put(ROWS), GOOD])
    (bad,) = chained.run([good, BAD])
    (near,) = (far,) = chained.run([bad, GOOD])
    for _ in range(3 * checks.MOST_PENDING):
        (far,), (good,) = chained.run([far, GOOD]), chained.run([good, GOOD])
        assert max(len(far.pending), len(good.pending)) <= checks.MOST_PENDING
    for handle in (bad, near, far):
        for read in (chained.get, chained.peek, lambda handle: reading.run([handle, GOOD])):
            with pytest.raises(IndexError) as later:
                read(handle)
            assert str(later.value) == str(at_once.value)
    assert_close(chained.get(good), ROWS[GOOD] + 1 + 3 * checks.MOST_PENDING)


def test_an_atomic_run_raises_at_once_and_keeps_its_state():
    roles = {"carried": ((0, 0),), "resident_inputs": (1,), "atomic": True}
    step = hal_mhlo.hal_compile(request_for(lambda rows, order: rows + rows[order], (ROWS, GOOD), roles=roles))
    pick = request_for(lambda order: GOOD[order], (GOOD,), roles={"resident_results": (0,)})
    state = step.put(ROWS)
    for order in (step.put(BAD), *hal_mhlo.hal_compile(pick).run([BAD])):
        with pytest.raises(IndexError):
            step.run([state, order])
        (state,) = step.recover([state])
        assert_close(step.get(state), ROWS)


def test_a_program_with_handles_is_profiled_on_tensors():
    request = request_for(nn.Linear(2, 2).eval(), (ROWS,), roles={"resident_inputs": (0,), "resident_results": (0,)})
    assert sum(hal_mhlo.hal_compile(request).profile(request).values()) > 0


def test_chained_runs_on_an_accelerator_never_wait():
    """The process then forks, closes the executable and exits, each with work in flight."""
    done = run_python(
        """
        import os, signal, sys, warnings, torch, hal_mhlo
        from dataclasses import replace
        from support.devices import counting_waits
        from support.handles import request_for

        def step(state, weight, order):
            return (state @ weight)[order].tanh()

        state, weight, order = torch.randn(512, 512), torch.randn(512, 512) / 32, torch.arange(512)
        request = request_for(step, (state, weight, order), device="stand_in:1")
        ordinary = hal_mhlo.hal_compile(request)
        chained = hal_mhlo.hal_compile(replace(request, carried=((0, 0),)))
        with counting_waits() as waits:
            ordinary.run([state, weight, order])
        print("call", bool(waits))

        def chain(handle):
            for turn in range(10):
                given = [weight.clone(), order.roll(turn)]
                (handle,) = chained.run([handle, *given])
                given[0].zero_(), given[1].fill_(-1000)
            return handle

        handle = chained.put(state)
        with counting_waits() as waits:
            chained.put(order)
            handle = chain(handle)
            print("chain", waits)
            result = chained.get(handle)
            print("get", bool(waits))
        for turn in range(10):
            state = step(state, weight, order.roll(turn))
        torch.testing.assert_close(result, state, atol=1e-4, rtol=1e-4)

        handle = chain(handle)
        warnings.filterwarnings("ignore", ".*fork")
        sys.stdout.flush()
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit(7)
        print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        handle = chain(handle)
        chained.refresh(request)
        chain(handle)
        chained.close()
        """,
        env=with_stand_in(),
    )
    assert done[:2] == (0, "call True\nchain []\nget True\nchild 7\n"), done.err
