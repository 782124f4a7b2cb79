"""Generation on the stand-in accelerator, whose runs go on after they are launched."""

import json

import pytest

from support.commands import run_python
from support.devices import with_stand_in

WATCHED = """
import json, torch, hal
from hal_mhlo.executable import MhloExecutable
from hal_mhlo.runtimes import xla_memory
from support.devices import counting_waits
from support.generation import llama, new_tokens, text

events, model = [], llama(num_hidden_layers=1, vocab_size=1000)

def watch(owner, name, describe):
    usual = getattr(owner, name)

    def watched(self, *args, **kwargs):
        with counting_waits() as waits:
            result = usual(self, *args, **kwargs)
        events.append(describe(self, args[0], len(waits)))
        return result

    setattr(owner, name, watched)

watch(MhloExecutable, "run", lambda self, inputs, waits: ("step" if len(inputs) > 6 else "pick", waits))
fast = hal.compile(model, backend="mhlo", device="stand_in:1", cache_length=128)
engine = hal.Engine(fast, slots=1, max_length=128)
ways = {
    "generate": lambda: new_tokens(fast, text(9), max_new_tokens=20),
    "with a penalty": lambda: new_tokens(fast, text(9), max_new_tokens=20, repetition_penalty=1.5),
    "engine": lambda: list(engine.submit(text(9), max_new_tokens=20)),
    "sampled": lambda: list(engine.submit(text(9), max_new_tokens=20, do_sample=True, top_k=1, top_p=0.9)),
}
for way in ways.values():
    way()
watch(MhloExecutable, "get", lambda self, handle, waits: ("read", handle.like.nbytes))
watch(xla_memory.DeviceMemory, "_send", lambda self, tensor, waits: ("in", tensor.nbytes))
watch(xla_memory.DeviceMemory, "download", lambda self, buffer, waits: ("out", buffer.nbytes))
found = {}
for name, way in ways.items():
    events.clear()
    settings = {"repetition_penalty": 1.5} if "penalty" in name else {}
    found[name] = way() == new_tokens(model, text(9), max_new_tokens=20, **settings), events[:]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_only_token_ids_cross_for_each_token_and_no_step_waits_for_the_one_before():
    done = run_python(WATCHED, env=with_stand_in())
    assert done.out, done.err
    for name, (is_right, events) in json.loads(done.out).items():
        steps = [index for index, (kind, _) in enumerate(events) if kind == "step"]
        steady, order = events[steps[-16] :], [kind for kind, _ in events if kind in ("step", "read")]
        assert is_right and not any(waits for kind, waits in events if kind in ("step", "pick")), name
        assert order[-31:] == ["step", "read"] * 15 + ["read"], name
        # An id comes out, and a word for each of the step's checks. A sampled row's random number goes in.
        assert max(size for kind, size in steady if kind == "out") <= 32, name
        assert [size for kind, size in steady if kind == "in"] == [4] * 16 * (name == "sampled"), name
