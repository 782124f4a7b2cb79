"""One capture, and few compilations, for any size."""

import copy
import gc
import math
import random
import threading
import tracemalloc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal import plugin
from support.models import Parts, mlp, tiny_bert
from support.plugins import Interpreted, Traced

pytestmark = pytest.mark.filterwarnings("error::hal.HalWarning")


def tokens(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


def check(fast, model, *shapes):
    for shape in shapes:
        x = torch.randn(shape)
        with torch.no_grad():
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def pooling():
    return Parts(lambda self, x: self.layer(x).mean(1), layer=nn.Linear(4, 3))


@pytest.mark.parametrize("name", ["graphs", pytest.param("mhlo", marks=pytest.mark.slow), "torch"])
def test_a_transformer_is_exported_once_from_a_single_token(name, graphs, exports):
    model = tiny_bert()
    fast = hal.compile(model, backend=graphs if name == "graphs" else name, dynamic=True, inputs=tokens(1, 1))
    for batch, length in [(1, 1), (3, 11), (2, 16), (5, 9), (1, 13)]:
        inputs = tokens(batch, length)
        assert_close(fast(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert len(exports) == 1
    assert fast.report.compilations == (1 if name == "torch" else 2)
    assert fast.report.verified
    assert fast.report.dynamic["attention_mask[0]"] == "equals input_ids[0]"
    assert "at most 512" in fast.report.dynamic["input_ids[1]"]
    with pytest.raises(hal.InputError, match="in eager PyTorch, fails"):
        fast(**tokens(1, 513))


@pytest.mark.slow
def test_a_decoder_with_a_cache_is_exported_once(graphs, exports):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    fast = hal.compile(model, backend=graphs, dynamic=True)
    for batch, length in [(4, 7), (1, 1), (3, 5)]:
        ids = tokens(batch, length)["input_ids"]
        got, want = fast(ids), model(ids)
        assert_close(got.logits, want.logits)
        assert_close(got.past_key_values.layers[0].keys, want.past_key_values.layers[0].keys)
    assert len(exports) == 1


@pytest.mark.parametrize("lengths", ["even", "mostly short", "alike in a call"])
def test_ragged_calls_take_few_programs_and_little_padding(lengths, backend):
    work = []

    class Counted(Interpreted):
        def run(self, inputs):
            work.append(inputs[0].numel())
            return super().run(inputs)

    fast, draw = hal.compile(pooling(), backend=backend(Counted), dynamic=True, verify=False), random.Random(0)
    real = 0
    for _ in range(300):
        count = draw.randint(1, 32)
        sizes = {"even": [draw.randint(1, 200) for _ in range(count)], "alike in a call": [draw.randint(1, 200)]}
        x = torch.ones(count, 2 + max(sizes.get(lengths) or [int(200 ** draw.random()) for _ in range(count)]), 4)
        fast(x)
        real += x.numel()
    assert fast.report.compilations <= 32
    assert real <= sum(work) <= 1.25 * real


def test_a_symbolic_program_is_verified_at_several_sizes_and_gives_way_if_it_is_wrong_at_1(backend):
    class Careless(Traced):
        def __init__(self, request):
            self.request = request

        def run(self, inputs):
            wrong = self.request.symbolic_shapes and len(inputs[0]) == 1
            return [result.detach() + (1 if wrong and broken else 0) for result in self.request.module(*inputs)]

    name, model, broken = backend(Careless, symbolic_sizes=True), pooling(), False
    fast = hal.compile(model, backend=name, dynamic=True, inputs=torch.randn(3, 5, 4))
    assert fast.report.other_sizes == ["float32[1,1,4]", "float32[1,8,4]", "float32[6,1,4]", "float32[6,8,4]"]
    broken = True
    fast = hal.compile(model, backend=name, dynamic=True, inputs=torch.randn(3, 5, 4))
    check(fast, model, (1, 5, 4), (1, 7, 4))
    assert "padded" in fast.report.dynamic["x[1]"]


def test_a_padded_requests_module_has_the_models_own_tensors_and_runs_its_hook_once(traced):
    model = Parts(lambda self, x: (self.linear(x) * self.scale).mean(1), linear=nn.Linear(4, 4))
    model.scale = torch.randn(4)
    model.register_forward_hook(lambda module, inputs, result: result + 1)
    fast = hal.compile(model, backend=traced, dynamic=True, inputs=torch.randn(3, 5, 4))
    check(fast, model, (3, 5, 4), (2, 7, 4))
    assert "padded" in fast.report.dynamic["x[1]"]


def test_a_backend_may_convert_a_copy_of_a_padded_requests_module(backend):
    class InFloat64(plugin.Executable):
        def __init__(self, request):
            self.module = copy.deepcopy(request.module).double()

        def run(self, inputs):
            return [each.float() for each in self.module.compute([inputs[0].double(), *inputs[1:]])]

    model = Parts(lambda self, x: self.linear(x).mean(1), linear=nn.Linear(4, 4))
    fast = hal.compile(model, backend=backend(InFloat64), dynamic=True)
    check(fast, model, (4, 5, 4), (4, 7, 4))
    assert fast.report.compilations == 1


BRANCHES = {
    "at 1": lambda self, x: x * 2 if x.shape[1] == 1 else x + 0,
    "at 1, for rare values": lambda self, x: x.clamp(max=1000) if x.shape[1] == 1 else x + 0,
    "at 1, by a bound": lambda self, x: x.clamp(max=1000 if x.shape[1] == 1 else 5000),
    "at 1, in a large batch": lambda self, x: x * 2 if x.shape[1] == 1 and x.shape[0] > 2 else x + 1,
    "at a derived 1": lambda self, x: x * 2 if x[:, ::3].shape[1] == 1 and x.shape[1] > 2 else x + 1,
    "by type": lambda self, x: x * 2 if isinstance(x.shape[1], int) and x.shape[1] > 5 else x + 1,
    "by text": lambda self, x: x * {"size 6": 2}.get(f"size {x.shape[1]}", 1),
    "at 1 and 1": lambda self, x: x + (x.shape == (1, 1)),
    "passing through at 1": lambda self, x: x if x.shape[0] == 1 else x - x.mean(0),
    "a squeeze": lambda self, x: x.squeeze() + 1,
    "past a length": lambda self, x: x.flip(1) if x.shape[1] > 6 else x.cumsum(1),
    "by parity": lambda self, x: x.view(len(x), -1, 2).sum(2) if x.shape[1] % 2 == 0 else x * 3,
    "a loop": lambda self, x: sum(x[:, index] * index for index in range(x.shape[1])),
    "a size in the result": lambda self, x: (x + 1, x.shape[1]),
    "a prefix": lambda self, x: x[:, :4].sum(1),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_python_that_depends_on_sizes_is_followed(name, graphs):
    model = Parts(BRANCHES[name])
    for first in [(1, 1), (2, 5)]:
        fast = hal.compile(model, backend=graphs, dynamic=True, verify=False, inputs=torch.randn(first))
        for shape in [(2, 5), (1, 1), (3, 1), (1, 8), (2, 6), (2, 3)]:
            x = torch.rand(shape) + 2000
            assert_close(fast(x), model(x))


def test_what_only_size_1_reads_is_followed_when_it_changes(graphs):
    def forward(self, x):
        return x * 2 if x.shape[1] == 1 and self.flag else [self.first, self.second][bool(x.shape[0] == 1)](x)

    model = Parts(forward, flag=False, first=nn.LayerNorm(4), second=nn.LayerNorm(4))
    fast = hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(2, 6, 4))
    model.flag = True
    nn.init.normal_(model.second.weight)
    check(fast, model, (2, 1, 4), (1, 6, 4))


def test_what_the_collector_runs_is_not_taken_for_the_model_s_path(graphs, exports):
    class Cycle:
        def __init__(self, size):
            self.size, self.itself = size, self

        def __del__(self):
            if self.size == 1:
                self.size = None

    def forward(self, x):
        Cycle(x.shape[0] if type(x) is torch.Tensor else 0)
        return x + bool(list(map(list, [()] * 2 * gc.get_threshold()[0])))

    model = Parts(forward)
    check(hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(4)), model, (1,))
    assert len(exports) == 1


def test_a_size_that_is_exported_again_and_again_is_warned_of(graphs):
    fast = hal.compile(Parts(lambda self, x: x / math.sqrt(len(x))), backend=graphs, dynamic=True)
    with pytest.warns(hal.HalWarning, match="exported 8 times"):
        for size in range(2, 10):
            assert_close(fast(torch.ones(size)), torch.ones(size) / size**0.5)


def test_the_report_says_what_fixes_or_limits_a_dimension(graphs):
    def forward(self, x):
        assert x.shape[1] % 3 == 0
        torch._assert(x.dim() == 3, f"a message does not fix {x.shape}")
        return self.layer(x + self.table[: x.shape[1]])

    model = Parts(forward, layer=nn.Linear(4, 2), table=torch.randn(21, 4))
    fast = hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(1, 6, 4))
    sizes = fast.report.dynamic
    assert "at most 21" in sizes["x[1]"] and "self.table[: x.shape[1]]" in sizes["x[1]"]
    assert "only if (x[1] % 3) == 0" in sizes["x[1]"] and "assert x.shape[1]" in sizes["x[1]"]
    assert sizes["x[2]"].startswith("fixed at 4")
    assert "x[2]: fixed at 4" in str(fast.report)
    check(fast, model, (2, 21, 4), (2, 18, 4), (1, 9, 4), (3, 15, 4))
    assert fast.report.compilations == 3
    assert hal.check(model, backend=graphs, dynamic=True, inputs="float32[1,6,4]").tables[0].rows == [*sizes.items()]


def test_only_the_named_dimensions_vary(graphs, exports):
    model = Parts(lambda self, x, mask: (x * mask).sum(1))
    fast = hal.compile(model, backend=graphs, dynamic={"x": [-1]})
    for shape in [(3, 5), (3, 7), (2, 7)]:
        x, mask = torch.randn(shape), torch.randn(shape)
        assert_close(fast(x, mask), model(x, mask))
        assert list(fast.report.dynamic) == ["x[1]", "more[0][1]"]
    assert len(exports) == 2


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [({"y": [0]}, "not an argument"), ({"x": [2]}, "dimension 2 of x"), ({"x": ["0"]}, "whole numbers"), (3, "table")],
)
def test_a_mistake_in_dynamic_is_named(dynamic, message, graphs):
    with pytest.raises(hal.ConfigError, match=message):
        hal.compile(Parts(lambda self, x: x + 1), backend=graphs, dynamic=dynamic, inputs=torch.ones(2, 2))


def test_a_model_that_only_exports_at_fixed_sizes_says_so(graphs):
    model = Parts(lambda self, x: x * len(f"{x.shape[0]:d}"))
    with pytest.warns(hal.HalWarning, match="each size is compiled by itself"):
        fast = hal.compile(model, backend=graphs, dynamic=True, inputs=torch.ones(3))
    check(fast, model, (3,), (12,))


def test_state_inputs_that_are_written_and_strided_views_behave_as_in_eager(graphs, exports):
    def forward(self, x):
        self.total += x.sum()
        return x.mul_(2).mean(1) + self.total

    model, twin = (Parts(forward, total=torch.zeros(())) for _ in range(2))
    fast = hal.compile(model, backend=graphs, dynamic=True)
    for batch, length in [(3, 5), (4, 7), (3, 6)]:
        x = torch.randn(batch, length)
        own = x.clone()
        assert_close((fast(x), x, model.total), (twin(own), own, twin.total))
    model = pooling()
    fast, whole = hal.compile(model, backend=graphs, dynamic=True), torch.randn(2, 9, 4)
    for length in (5, 6, 7):
        assert_close(fast(whole[:, :length]), model(whole[:, :length]))
    assert (len(exports), fast.report.compilations) == (2, 1)


def test_new_weights_keep_the_ladder_and_other_changes_capture_again(graphs, exports):
    model = Parts(lambda self, x: self.layer(x) * self.scale, layer=nn.Linear(4, 3), scale=2)
    fast = hal.compile(model, backend=graphs, dynamic=True, recompile=False, inputs=torch.randn(2, 5, 4))
    model.layer.reset_parameters()
    check(fast, model, (3, 6, 4), (3, 20, 4))
    assert (len(exports), fast.report.compilations) == (1, 2)
    with pytest.raises(hal.InputError, match="do not match"):
        fast(torch.randn(3, 4))
    model.scale = 3
    check(fast, model, (3, 7, 4))
    assert len(exports) == 2


def test_an_operator_that_the_backend_lacks_falls_back_at_any_size():
    model = Parts(lambda self, x: torch.special.erfcx(x).mean(1) + torch.ops.hal_sizes.twice(x).sum(1))
    with torch.library._scoped_library("hal_sizes", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        fast = hal.compile(model, dynamic=True, fallback=True)
        check(fast, model, (2, 5), (3, 2))
    assert fast.report.fallback_ops == ["hal_sizes.twice.default"]


def test_a_backend_that_takes_the_module_gets_padding_masked_too(traced):
    model = pooling()
    fast = hal.compile(model, backend=traced, dynamic=True)
    check(fast, model, (2, 5, 4), (3, 8, 4), (1, 6, 4))
    assert fast.report.compilations == 1


def test_known_sizes_go_on_while_a_new_one_compiles(backend):
    compiling, go_on = threading.Event(), threading.Event()

    def build(request):
        if request.inputs[0].shape[1] > 8:
            compiling.set()
            assert go_on.wait(60)
        return Interpreted(request)

    model = pooling()
    fast = hal.compile(model, backend=backend(build, thread_safe=True), dynamic=True, inputs=torch.randn(1, 8, 4))
    thread = threading.Thread(target=check, args=(fast, model, (1, 30, 4)))
    thread.start()
    assert compiling.wait(60)
    check(fast, model, (1, 8, 4), (3, 5, 4))  # The second is a new size, which a compiled program serves.
    go_on.set()
    thread.join()
    assert fast.report.compilations == 2


def test_the_ladder_compiles_ahead_with_progress(graphs, exports):
    model, seen = pooling(), []
    fast = hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(1, 3, 4))
    fast.precompile({"x": (5, 20, 4)}, progress=lambda *counts: seen.append(counts))
    assert seen == [(done, 12) for done in range(1, 13)]
    check(fast, model, *[(batch, length, 4) for batch in range(1, 6) for length in range(1, 21)])
    assert (len(exports), fast.report.compilations) == (1, 12)
    for up_to, message in [({"y": (1,)}, "no input 'y'"), ({"x": (5, 20)}, "not a shape"), ({"x": (1, 1, 5)}, "take")]:
        with pytest.raises(hal.InputError, match=message):
            fast.precompile(up_to)
    with pytest.raises(hal.ConfigError, match="max_variants"):
        hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(4, 4, 4), max_variants=2).precompile()


def test_buckets_split_a_batch_past_the_largest(graphs, exports):
    model = mlp()
    fast = hal.compile(model, backend=graphs, buckets={"dims": {"input": 0}, "sizes": [2, 8]})
    check(fast, model, (21, 4), (1, 4), (7, 4), (8, 4))
    assert (len(exports), fast.report.compilations) == (1, 2)


def test_buckets_cut_results_that_follow_at_a_stride(graphs, exports):
    model = nn.Sequential(nn.Conv1d(1, 4, 5, 3), nn.GroupNorm(4, 4), nn.Conv1d(4, 2, 3, 2, 1)).eval()
    fast = hal.compile(model, backend=graphs, buckets={"dims": {"input": 2}, "sizes": [32, 64]})
    check(fast, model, *[(1, 1, length) for length in range(20, 65, 3)])
    assert (len(exports), fast.report.compilations) == (1, 2)
    with pytest.raises(hal.InputError, match="largest bucket is 64"):
        fast(torch.ones(1, 1, 65))


@pytest.mark.slow
def test_buckets_that_pad_by_value_share_one_export_too(graphs, exports):
    model, buckets = tiny_bert(), {"dims": {"input_ids": 1, "attention_mask": 1}, "sizes": [4, 8, 16]}
    fast = hal.compile(model, backend=graphs, buckets=buckets, inputs=tokens(2, 6))
    fast.precompile()
    for inputs in (tokens(2, 3), tokens(2, 16)):
        assert_close(fast(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert (len(exports), fast.report.compilations) == (1, 3)


def test_with_dynamic_the_buckets_are_the_ladder(graphs):
    model = pooling()
    fast = hal.compile(model, backend=graphs, dynamic=True, buckets={"dims": {"x": 1}, "sizes": [50]})
    check(fast, model, (1, 1, 4), (2, 17, 4), (3, 50, 4))
    assert fast.report.compilations == 1


@pytest.mark.slow
def test_memory_levels_off_where_each_size_is_compiled(graphs):
    fast = hal.compile(Parts(lambda self, x: x.sort().values), backend=graphs, dynamic=True, max_variants=4)

    def held_after(sizes):
        for size in sizes:
            fast(torch.ones(size))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(range(2, 10))
    tracemalloc.start()
    try:
        assert -held_after(range(10, 20)) + held_after(range(20, 60)) < 40 * 4000
    finally:
        tracemalloc.stop()
