"""The job that picks its token inside the program."""

import pytest
import torch

import hal
from hal.jobs.generate.greedy import greedy_tokens
from support.commands import run_python
from support.devices import with_stand_in
from support.generation import VOCABULARY, OnDevice, after_prefill, prompt


def picked(fast, inputs, count):
    buffers = list(greedy_tokens(*after_prefill(fast, inputs), count))
    return torch.cat([buffer.read() for buffer in buffers], 1)[: len(inputs["input_ids"])]


@pytest.mark.parametrize("name", ["torch", "released plugin"])
def test_it_picks_eager_s_tokens(model, device, name):
    fast, inputs = hal.compile(model, backend="torch" if name == "torch" else device), prompt(5, 2, 7)
    assert torch.equal(picked(fast, inputs, 8), model.generate(**inputs, max_new_tokens=8)[:, -8:])
    assert fast.report.verified


def test_a_program_that_picks_another_token_is_refused(model, backend):
    class Wrong(OnDevice):
        def run(self, inputs):
            first, *rest = super().run(inputs)
            return [first if first.is_floating_point() else (first + 1) % VOCABULARY, *rest]

    with pytest.raises(hal.VerificationError, match="the prediction after token"):
        picked(hal.compile(model, backend=backend(Wrong)), prompt(3), 2)


def test_ten_chained_steps_on_an_accelerator_never_wait():
    done = run_python(
        """
        import itertools, torch, hal
        from hal.jobs.generate.greedy import greedy_tokens
        from support.devices import counting_waits
        from support.generation import after_prefill, llama, prompt

        model, inputs = llama(num_hidden_layers=1), prompt(3)
        fast = hal.compile(model, backend="mhlo", device="stand_in:1", cache_length=32)
        steps = greedy_tokens(*after_prefill(fast, inputs), 11)
        buffers = [next(steps)]
        with counting_waits() as while_stepping:
            buffers += itertools.islice(steps, 10)
        with counting_waits() as while_reading:
            tokens = torch.cat([buffer.read() for buffer in buffers], 1)
        expected = model.generate(**inputs, max_new_tokens=11)[:, -11:]
        print(len(while_stepping), len(while_reading) > 0, torch.equal(tokens, expected))
        """,
        env=with_stand_in(),
    )
    assert done.out == "0 True True\n", done.err
