"""Any valid choice among equals passes, and a fault beside one does not."""

import math
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal import plugin
from hal._torch.eager import OperatorMode, arguments_of, tree_flatten
from hal.conformance.case import Subject, Wrong
from hal.verify.ties import settle
from hal.verify.tolerance import compare
from support.models import Function

WAYS = ["lowest", "highest", "random"]
needs_graphs = pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs torch.export")


class Chip(OperatorMode):
    """Sorts and scatters in plain Python, in its own way. `fault` may spoil each row of indices."""

    def __init__(self, way, fault=None, stable=True):
        super().__init__()
        self.way, self.fault, self.stable, self.random = way, fault, stable, random.Random(0)

    def order(self, count):
        order = self.random.sample(range(count), count) if self.way == "random" else list(range(count))
        return order[::-1] if self.way == "highest" else order

    def call(self, op, args, kwargs):
        name, given = op.__name__.partition(".")[0], {key: value for key, value, _ in arguments_of(op, args, kwargs)}
        if name in ("index_put", "index_put_", "index_copy", "put", "scatter") and "value" not in given:
            return self.write(op, *args)
        result = op(*args, **kwargs)
        if name not in ("sort", "topk", "kthvalue", "median", "nanmedian", "mode"):
            return result
        if given.get("stable") and self.stable:
            return result
        dim = -1 if given["dim"] is None else given["dim"]
        rows = args[0].movedim(dim, -1)
        values, indices = (
            (each if each.dim() == rows.dim() else each.unsqueeze(dim)).movedim(dim, -1) for each in result
        )
        pairs = zip(rows.reshape(-1, rows.shape[-1]).tolist(), values.reshape(-1, values.shape[-1]).tolist())
        chosen = [self.choose(row, wanted, given.get("sorted") is False) for row, wanted in pairs]
        indices.copy_(torch.tensor(chosen).view(indices.shape))
        values.copy_(rows.gather(-1, indices))
        if self.fault:
            indices.copy_(torch.tensor([self.fault(row) for row in chosen]).view(indices.shape))
        return result

    def choose(self, row, wanted, shuffled):
        unused, chosen = self.order(len(row)), []
        for value in wanted:
            chosen.append(next(i for i in unused if row[i] == value or (math.isnan(row[i]) and math.isnan(value))))
            unused.remove(chosen[-1])
        return [chosen[i] for i in self.order(len(chosen))] if shuffled else chosen

    def write(self, op, tensor, *rest):
        """The same writes in another order, for an index along the first dimension."""
        *dim, index, values = rest[:3] if isinstance(rest[0], int) else rest[:2]
        order = self.order(len(values))
        index = [index[0][order]] if isinstance(index, (list, tuple)) else index[order]
        return op(tensor, *dim, index, values[order], *rest[len(dim) + 2 :])


class OnChip(plugin.Executable):
    def __init__(self, request, chip, alter, graph):
        self.module, self.chip, self.alter = request.graph().module if graph else request.module, chip, alter

    def run(self, inputs):
        with Chip(*self.chip):
            return [result.clone() for result in self.alter(*self.module(*inputs))]


@pytest.fixture
def chip(backend):
    def register(*chip, alter=lambda *results: results, graph=False):
        return backend(lambda request: OnChip(request, chip, alter, graph))

    return register


def tied(dtype=torch.float32, shape=(4, 12)):
    return torch.randint(0, 3, shape).to(dtype)


def others(x):
    return torch.arange(x.numel()).view(x.shape).sin()


def experts(x):
    """Each token goes to its best two, as Mixtral writes it."""
    weights, chosen = x.float().softmax(-1).topk(2, sorted=False)
    result = torch.zeros(x.shape)
    for expert in range(x.shape[-1]):
        tokens, places = torch.where(chosen == expert)
        result.index_add_(0, tokens, (others(x)[tokens] * (expert + 1)).cos() * weights[tokens, places, None])
    return result


def assigned(x):
    result = torch.zeros(3, x.shape[1])
    result[slots(x)[:, 0]] = others(x)
    return result


def slots(x):
    return (x > 0).long()


def within_best_half(x):
    half = x.topk(x.shape[-1] // 2, sorted=False).indices
    return others(x).gather(-1, half).round().topk(2)


SHOWN = {
    "sort": lambda x: x.sort(),
    "argsort": lambda x: x.argsort(0, descending=True),
    "topk": lambda x: x.topk(3, largest=False),
    "unsorted topk": lambda x: x.topk(5, sorted=False),
    "unsorted values": lambda x: x.topk(5, sorted=False).values,
    "unsorted slice": lambda x: x.topk(5, sorted=False).indices[:, 1:3],
    "kthvalue": lambda x: x.kthvalue(4),
    "medians": lambda x: (x.median(0), x.nanmedian(1, keepdim=True)),
    "mode": lambda x: x.mode(),
    "sliced, reshaped and cast": lambda x: x.argsort()[:, 1:5].t().reshape(-1).int(),
    "joined": lambda x: torch.cat([x.argsort().flip(1).float(), others(x)], 1),
    "indices and a gather": lambda x: (order := x.argsort(), others(x).gather(1, order)),
    "scatter": lambda x: torch.zeros(3, x.shape[1]).scatter(0, slots(x), others(x)),
    "index_put": assigned,
    "index_copy": lambda x: torch.zeros(3, x.shape[1]).index_copy(0, slots(x)[:, 0], others(x)),
    "put": lambda x: torch.zeros(3).put(slots(x).flatten(), others(x).flatten()),
}
HIDDEN = {
    "gather": lambda x: others(x).gather(1, x.argsort()),
    "mask": lambda x: torch.zeros(x.shape).scatter(1, x.topk(2).indices, 1.0),
    "experts": experts,
    "offset in place": lambda x: x.argsort().add_(1),
    "a choice after a choice": within_best_half,
    "work after a scatter": lambda x: assigned(x).exp().sum(0),
}


@pytest.mark.parametrize("name", [*SHOWN, *HIDDEN])
def test_any_valid_choice_passes(chip, name):
    report = hal.compile(Function({**SHOWN, **HIDDEN}[name]), backend=chip("random"), inputs=tied(torch.int64)).report
    assert report.verified or "not compared" in report.reason
    assert name in HIDDEN or (report.reason, report.second_input) == (None, "checked")


@pytest.mark.parametrize("way", ["lowest", "highest"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_the_usual_ways_are_checked_in_full_even_where_they_do_not_show(chip, way, dtype):
    report = hal.compile(Function(HIDDEN["gather"]), backend=chip(way), inputs=tied(dtype)).report
    assert (report.verified, report.reason, report.second_input) == (True, None, "checked")
    assert way == "lowest" or (report.ties and "ties are broken" in str(report))


def test_the_report_says_what_was_not_compared(chip):
    report = hal.compile(Function(HIDDEN["gather"]), backend=chip("random"), inputs=tied(torch.bool)).report
    assert "of 48 values were not compared" in str(report) and report.second_input.startswith("partial")


def test_one_of_very_many_equals_may_make_the_cut(chip):
    model = Function(HIDDEN["mask"])
    assert hal.compile(model, backend=chip("random"), inputs=torch.zeros(1, 200)).report.verified


def is_accepted(function, x, *chip):
    def eager():
        return tree_flatten(function(x))[0]

    def difference(got, want):
        return compare(got, want, 1e-4, 1e-5)

    with Chip(*chip):
        actual = eager()
    got, want = (settle(eager, actual, difference) or (actual, eager()))[:2]
    return not any(difference(a, b).wrong for a, b in zip(got, want))


ROWS = st.lists(st.lists(st.sampled_from([0.0, -0.0, 1, 2, math.inf, math.nan]), min_size=6, max_size=6), min_size=1)
DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16])
INDEX_FAULTS = {
    "repeats an index": lambda row: [row[0], row[0], *row[2:]],
    "is out of range": lambda row: [row[0], 99, *row[2:]],
    "is negative": lambda row: [row[0], row[1] - len(row), *row[2:]],
}


@settings(max_examples=120)
@given(ROWS, DTYPES, st.sampled_from([*SHOWN.values(), *HIDDEN.values()]), st.sampled_from(WAYS))
def test_nans_and_signed_zeros_are_equals(rows, dtype, function, way):
    assert is_accepted(function, torch.tensor(rows, dtype=dtype), way)


@given(
    ROWS, st.sampled_from(["sort", "topk", "unsorted topk"]), st.sampled_from(WAYS), st.sampled_from([*INDEX_FAULTS])
)
def test_no_tie_hides_an_invalid_index(rows, name, way, fault):
    assert not is_accepted(SHOWN[name], torch.tensor(rows), way, INDEX_FAULTS[fault])


def last_row_spoiled(result):
    return [torch.cat([result[:-1], result[-1:] + 0.5])]


FAULTS = {
    "wrong values": (SHOWN["sort"], {"alter": lambda values, indices: (values * 1.01, indices)}),
    "wrong unsorted values": (SHOWN["unsorted values"], {"alter": lambda values: [values[:, [0, 0, 2, 3, 4]]]}),
    "indices of other values": (SHOWN["sort"], {"alter": lambda values, indices: (values, indices.flip(1))}),
    "a sliced index of another value": (SHOWN["sliced, reshaped and cast"], {"alter": lambda i: [(i + 1) % 12]}),
    "a gather by other indices": (SHOWN["indices and a gather"], {"alter": lambda i, got: (i, got.roll(1, 1))}),
    "a value that no write gave": (SHOWN["index_copy"], {"alter": lambda result: [result * 1.01]}),
    "values far from any choice's": (
        HIDDEN["gather"],
        {"alter": lambda result: [torch.cat([result[:1] + 100, result[1:]])]},
    ),
    "a token without ties": (experts, {"alter": last_row_spoiled}),
    "a mask's row without ties": (HIDDEN["mask"], {"alter": last_row_spoiled}),
    "the last of equal maxima": (
        lambda x: (x.argsort(), x.argmax(1), x.flip(1).argmax(1)),
        {"alter": lambda order, first, last: (order, 11 - last, last)},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_beside_ties_is_caught(chip, name):
    function, fault = FAULTS[name]
    x = torch.cat([tied(), torch.arange(12.0)[None]])
    with pytest.raises(hal.VerificationError, match="differs from eager PyTorch on the examples"):
        hal.compile(Function(function), backend=chip("random", **fault), inputs=x)


def test_a_stable_sort_must_be_stable(chip):
    model = Function(lambda x: (x.sort(stable=True), x.topk(2)))
    with pytest.raises(hal.VerificationError, match="on the examples"):
        hal.compile(model, backend=chip("highest", None, False), inputs=tied())


def test_a_tie_does_not_excuse_a_further_input(chip):
    model, name = Function(lambda x: (x.relu().argsort(), x * 2)), chip("random", alter=lambda i, x: (i, x.abs()))
    with pytest.raises(hal.VerificationError, match="second input"):
        hal.compile(model, backend=name, inputs=torch.rand(4, 12) + 1)


def test_conformance_judges_alike(backend):
    def subject(name, *chip):
        return Subject({"backend": backend(lambda request: OnChip(request, chip, lambda *r: r, False), name)})

    subject("right", "random").agrees(SHOWN["sort"], (tied(),), (tied(),))
    with pytest.raises(Wrong):
        subject("wrong", "random", INDEX_FAULTS["repeats an index"]).agrees(SHOWN["sort"], (tied(),))


def test_ties_are_not_taken_for_rounding(chip):
    model = Function(lambda x: others(x).gather(1, x.bfloat16().topk(2).indices))
    report = hal.compile(model, backend=chip("highest"), inputs=1 - torch.arange(48.0).view(4, 12) * 1e-6).report
    assert report.max_abs_error == 0


@needs_graphs
def test_indices_may_be_a_list_in_parts(backend):
    name = backend(lambda request: OnChip(request, ("highest",), lambda *results: results, True), fallback=True)
    model = Function(lambda x: x.topk(2).indices.tolist())
    assert hal.compile(model, backend=name, inputs=torch.ones(1, 8), fallback=True).report.verified


@needs_graphs
def test_a_saved_graph_is_judged_alike(chip, tmp_path):
    hal.compile(Function(SHOWN["unsorted topk"]), backend="torch", inputs=tied()).save(tmp_path / "saved")
    loaded = hal.load(tmp_path / "saved", backend=chip("random"), device="chip")
    loaded(tied())
    assert (loaded.report.verified, loaded.report.reason) == (True, None)


@needs_graphs
def test_bisection_passes_over_a_tie(chip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = chip("random", alter=lambda *results: [r + (r.dim() == 0) for r in results], graph=True)
    with pytest.raises(hal.VerificationError, match=r"at fault is aten\.sum"):
        hal.compile(Function(lambda x: x.sort().values.sum()), backend=name, inputs=tied(), debug=True)
