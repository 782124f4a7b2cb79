"""The table of patches: hal changes nothing outside it, and each row leaves other threads their usual behaviour."""

import ast
import dataclasses
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal._torch import patches
from hal._torch.patches import PATCHES, How, patch, targets
from hal._torch.tracing import OLDEST_FOR_GRAPHS
from hal.frontend.isolation import isolated
from hal.integrations.transformers.loading import load_pretrained
from support.models import Parts
from support.plugins import Interpreted

needs_graphs = pytest.mark.skipif(torch.__version__ < OLDEST_FOR_GRAPHS, reason="nothing is traced")
HAL = Path(hal.__file__).parent
X = torch.linspace(-1, 1, 12).view(3, 4)


def in_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@dataclasses.dataclass
class Settings:
    gain: float = 2.0


class Configured(nn.Linear):
    def __init__(self, branches=False):
        super().__init__(4, 4)
        self.settings, self.branches = Settings(), branches

    def forward(self, x):
        x = super().forward(x) * self.settings.gain
        return x.sin() if self.branches and x.sum() > 0 else x


class Doubling:
    def __getattribute__(self, name):
        return 2 * super().__getattribute__(name) if name == "gain" else super().__getattribute__(name)


def use_attributes(base):
    """A base class that comes after the patched class still gets its turn."""
    instance = type("Mixed", (base, Doubling), {})()
    instance.gain = 4
    return instance.gain, hasattr(instance, "missing")


def resize():
    tensor = torch.ones(2)
    return tensor.resize_(3).shape, tensor.resize_as_(X).shape, tensor.untyped_storage().resize_(64).nbytes()


def step():
    parameter = nn.Parameter(torch.ones(1))
    parameter.grad = torch.ones(1)
    torch.optim.SGD([parameter], lr=0.5).step()
    return parameter.item()


def save_and_load():
    torch.save([1], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def dynamo_waits():
    """The row's target is only read under this lock."""
    lock = torch._dynamo.convert_frame.compile_lock
    return not (lock.acquire(blocking=False) and (lock.release() or True))


SHARED = {
    "module reads": (lambda: use_attributes(nn.Module), (8, False)),
    "object reads": (lambda: use_attributes(Settings), (8, False)),
    "stderr": (lambda: print("seen", file=sys.stderr), None),
    "unpickling": (save_and_load, [1]),
    "dynamo sizes": (dynamo_waits, True),
}
PERMANENT = {
    "resizing": (resize, ((3,), (3, 4), 64)),
    "control flow": (lambda: torch.cond(X.sum() < 1, torch.sin, torch.cos, (X,)).equal(X.sin()), True),
    "optimizer steps": (step, 0.5),
    "submodules": (lambda: type(nn.Sequential(nn.Tanh())[0]), nn.Tanh),
}


PASSING_ON = {"choose_by_thread", "_call_on", "_call_class_method", "<lambda>"}


def call_targets(row):
    """What each target answers, and which of hal's functions run. Only the original can give the original's error."""
    ran, answers = set(), []
    for owner, name, _ in targets(row, [sys.modules[__name__]]):
        function = getattr(owner, name, None) or __builtins__[name]
        sys.setprofile(lambda frame, *_: ran.add(frame.f_code))
        try:
            answer = function() if row == "tracing flags" else function(*range(30), unknown=0)
            answers.append(getattr(answer, "__qualname__", answer))  # A generator counts by its name.
        except (TypeError, ValueError, AttributeError) as error:
            answers.append(str(error))
        finally:
            sys.setprofile(None)
    return answers, {code.co_name for code in ran if code.co_filename.startswith(str(HAL))}


@needs_graphs
def test_every_row_acts_as_the_original_in_another_thread(backend, monkeypatch, capsys, tmp_path):
    by_thread = [row for row, each in PATCHES.items() if each.how in (How.WRAPPER, How.CODE)]
    assert {*by_thread, *SHARED, *PERMANENT} == set(PATCHES)
    usual, seen = {row: call_targets(row)[0] for row in by_thread}, {}

    def targets_and_then_look(row, owners=()):
        yield from targets(row, owners)  # `patch` has applied each target by the time that it asks for the next.
        if row in by_thread:
            answers, ran = in_another_thread(call_targets, row)
            seen.setdefault(row, []).append(answers == usual[row] and ran <= PASSING_ON)
        elif row in SHARED:
            seen.setdefault(row, []).append(in_another_thread(SHARED[row][0]) == SHARED[row][1])

    monkeypatch.setattr(patches, "targets", targets_and_then_look)
    name = backend(Interpreted, fallback=True)
    hal.compile(Configured().eval(), backend=name, inputs=X, dynamic=True)
    hal.compile(Configured(), backend=name, inputs=X, gradients=True)
    assert hal.compile(Configured(branches=True).eval(), backend=name, inputs=X, fallback=True).report.verified
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(hal.ModelLoadError):
        load_pretrained(str(tmp_path), trust=False)
    assert capsys.readouterr().err.count("seen") == len(seen["stderr"])
    seen.update({row: [in_another_thread(use) == expected] for row, (use, expected) in PERMANENT.items()})
    assert {row for row in PATCHES if usual.get(row, True) and not all(seen.get(row, [False]))} == set()


def test_only_the_table_s_file_sets_an_attribute_of_another_library():
    """But for torch's public switches, and for the command line, whose process is hal's own."""
    found = []
    for file in set(HAL.rglob("*.py")) - {Path(patches.__file__), *HAL.glob("cli/*.py")}:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imports = [node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))]
        foreign = [node for node in imports if (getattr(node, "module", None) or "").split(".")[0] != "hal"]
        names = {(alias.asname or alias.name).split(".")[0] for node in foreign for alias in node.names}
        written = [node for node in nodes if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)]
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            name = getattr(call.func, "id", getattr(call.func, "attr", ""))
            written += call.args[:1] if name in ("setattr", "delattr", "patched", "patched_attributes") else []
            found += [f"{file}: {name}"] if name.startswith(("register_module_", "register_optimizer_")) else []
        for node in written:
            path = []
            while isinstance(node, ast.Attribute):
                node, path = node.value, [node.attr, *path]
            if getattr(node, "id", None) in names and path[:1] != ["backends"]:
                found.append(f"{file}:{node.lineno}")
    assert not found, "\n".join(found)


@needs_graphs
@pytest.mark.parametrize("row", [row for row, each in PATCHES.items() if each.only_saves_time])
def test_a_patch_that_only_saves_time_is_skipped_when_its_target_is_gone(backend, monkeypatch, row):
    monkeypatch.setitem(PATCHES, row, PATCHES[row]._replace(targets=PATCHES[row].targets + "_renamed"))
    assert hal.compile(Configured().eval(), backend=backend(Interpreted), inputs=X, dynamic=True).report.verified


def test_a_needed_patch_whose_target_is_gone_fails_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setitem(PATCHES, "module to", PATCHES["module to"]._replace(targets="torch.nn:Module.to,Module.gone"))
    before = nn.Module.to
    with pytest.raises(AttributeError, match="gone"), patch("module to", lambda _: print):
        pass
    assert nn.Module.to is before


def test_seeding_by_an_imported_name_is_private_and_the_default_generator_stays_a_generator():
    seed, before = torch.manual_seed, torch.get_rng_state()
    with isolated():
        seed(7)
        assert torch.initial_seed() == 7 and torch.default_generator.get_state().equal(before)
        assert in_another_thread(lambda: torch.rand(1, generator=torch.random.default_generator)).shape == (1,)


def test_a_model_that_names_a_seeding_function_compiles_once(traced):
    from torch import initial_seed

    model = Parts(lambda self, x: x * self.gain if initial_seed() >= 0 else x, gain=2).eval()
    fast = hal.compile(model, backend=traced, inputs=X)
    for model.unread in range(2):
        assert_close(fast(X), model(X))
    assert fast.report.compilations == 1


def read_in_a_thread(self, x):
    return x * in_another_thread(lambda: self.gain)


@pytest.mark.parametrize(
    "forward",
    [read_in_a_thread, lambda self, x: x * self.weak().gain, lambda self, x: x * (type(self) is Parts and self.gain)],
    ids=["thread", "weak reference", "exact type"],
)
def test_reads_that_only_a_patch_of_the_class_can_see_are_guarded(traced, forward):
    model = Parts(forward, gain=2).eval()
    model.weak = weakref.ref(model)
    fast = hal.compile(model, backend=traced, inputs=X)
    model.gain = 3
    assert_close(fast(X), X * 3)


@needs_graphs
def test_another_thread_can_use_torch_compile_while_reads_are_watched(monkeypatch):
    results = []

    def compile_elsewhere(row, owners=()):
        yield from targets(row, owners)
        if row == "object reads":
            results.append(in_another_thread(torch.compile(other, backend="eager", fullgraph=True), X))

    other = Configured()
    monkeypatch.setattr(patches, "targets", compile_elsewhere)
    hal.compile(Configured().eval(), backend="torch", inputs=X)
    assert_close(results, [other(X)])


def test_a_mocked_seeding_function_does_not_stop_a_compilation():
    with mock.patch("torch.random.manual_seed"), ThreadPoolExecutor(1) as pool:
        pool.submit(list).result()  # Seeding is patched only while other threads exist.
        assert hal.compile(nn.Linear(4, 4).eval(), backend="torch", inputs=X).report.verified
