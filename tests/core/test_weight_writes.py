"""A write to a weight takes effect at the next call, by whatever route it comes."""

import copy
import pickle

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal.frontend import watching
from hal.frontend.tensors import checksum
from support.models import Parts, mlp
from support.plugins import Traced

X = torch.linspace(-1, 1, 8).view(2, 4)
SMALL_BYTES = watching._SMALL_BYTES
needs_marks = pytest.mark.skipif(torch.__version__ < "2.3", reason="it has no copy-on-write storage")


@pytest.fixture(autouse=True)
def marks_every_storage(monkeypatch):
    monkeypatch.setattr(watching, "_SMALL_BYTES", 0)


def through_data(model, folder):
    return lambda: model[0].weight.data.neg_()


def through_an_earlier_alias(model, folder):
    return model[0].weight.data.neg_


def through_numpy(model, folder):
    return lambda: model[0].weight.detach().numpy().__imul__(-1)


def through_an_earlier_array(model, folder):
    row = model[0].weight.detach().numpy()[1:]
    return lambda: row.__imul__(-1)


def through_an_array_that_is_kept(model, folder):
    kept = {}
    return lambda: (kept.get(0) if kept else kept.setdefault(0, model[0].weight.detach().numpy())).__imul__(-1)


def through_the_array_it_came_from(model, folder):
    array = numpy.ones((8, 4), "float32")
    model[0].weight.data = torch.from_numpy(array)
    return lambda: array.__imul__(-1)


def through_a_shared_vector(model, folder):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    return vector.neg_


def in_inference_mode(model, folder):
    with torch.inference_mode():
        model[0].weight = nn.Parameter(torch.randn(8, 4), requires_grad=False)
    return torch.inference_mode()(lambda: model[0].weight.neg_())


def in_a_mapped_file(model, folder):
    safetensors.torch.save_file(model.state_dict(), folder / "weights")
    for name, tensor in safetensors.torch.load_file(folder / "weights").items():
        model.get_parameter(name).data = tensor
        model.register_buffer(name.replace(".", "_"), safetensors.torch.load_file(folder / "weights")[name])
    return through_data(model, folder)


def in_shared_memory(model, folder):
    return through_data(model.share_memory(), folder)


def by_new_memory_twice(model, folder):
    def write():
        values = -model[0].weight.detach()
        model[0].weight.data = torch.zeros(8, 4)
        model[0].weight.data = values.clone()

    return write


ROUTES = [
    *(through_data, through_an_earlier_alias, through_numpy, through_an_earlier_array, through_an_array_that_is_kept),
    *(through_the_array_it_came_from, through_a_shared_vector, in_inference_mode, in_a_mapped_file, in_shared_memory),
    by_new_memory_twice,
]


@pytest.mark.parametrize("small", [0, 1024], ids=["marked", "compared"])
@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_a_write_takes_effect_in_every_compiled_form_of_the_model(traced, route, small, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_SMALL_BYTES", small)
    model = mlp()
    write = route(model, tmp_path)
    forms = [hal.compile(model, backend=name, inputs=X) for name in (traced, traced, "torch")]
    for _ in range(3):
        before = model(X)
        for fast in forms * 2:
            assert_close(fast(X), before)
        write()
        assert not torch.allclose(model(X), before)


def test_a_write_to_a_tensor_in_a_container_takes_effect(traced):
    model = Parts(lambda self, x: x * self.scales[0], scales=[torch.ones(4)])
    fast = hal.compile(model, backend=traced, inputs=X)
    model.scales[0].data.mul_(3)
    assert_close(fast(X), X * 3)


def test_the_torch_backend_follows_a_write_to_weights_that_it_has_converted():
    model = mlp()
    fast = hal.compile(model, backend="torch", precision="bfloat16", inputs=X)
    model[2].bias.data.add_(100)
    assert_close(fast(X), model(X), rtol=0.05, atol=0.05)


@pytest.fixture
def checksums(monkeypatch):
    taken = []
    monkeypatch.setattr(watching, "checksum", lambda tensor: taken.append(1) or checksum(tensor))
    return taken


@needs_marks
@pytest.mark.parametrize("route", [through_data, through_numpy, through_a_shared_vector, in_a_mapped_file])
def test_calls_read_no_weight_until_one_is_written(traced, route, checksums, tmp_path):
    model = mlp()
    write = route(model, tmp_path)
    fast = hal.compile(model, backend=traced, inputs=X)
    for _ in range(2):
        checksums.clear()
        assert_close([fast(X), fast(X)], [model(X)] * 2)
        assert not checksums
        write()
        fast(X)
        assert checksums


@needs_marks
def test_a_backend_s_own_arrays_cost_no_checksum_and_reading_costs_no_compilation(backend, checksums):
    class WithArrays(Traced):
        def __init__(self, request):
            super().__init__(request)
            self.arrays = [parameter.detach().numpy() for parameter in request.module.parameters()]

    model = mlp()
    fast = hal.compile(model, backend=backend(WithArrays), inputs=X)
    checksums.clear()
    fast(X)
    assert not checksums
    model[0].weight.data_ptr(), copy.deepcopy(model)
    fast(X)
    assert fast.report.compilations == 1


@needs_marks
def test_a_loaded_or_unpickled_model_needs_no_checksum(checksums, tmp_path):
    fast = hal.compile(mlp(), inputs=X)
    fast.save(tmp_path / "a.hal")
    for each in (hal.load(tmp_path / "a.hal"), pickle.loads(pickle.dumps(fast))):
        each(X)
        checksums.clear()
        result = each(X)
        assert not checksums
        assert_close(result, fast(X))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_native_code_can_still_enlarge_a_small_buffer(traced, monkeypatch):
    monkeypatch.setattr(watching, "_SMALL_BYTES", SMALL_BYTES)
    model = Parts(lambda self, x: x * self.scale, scale=torch.ones(1))
    fast = hal.compile(model, backend=traced, inputs=X)
    torch.add(X[0], 1, out=model.scale).mul_(2)
    assert_close(fast(X), model(X))


def test_torch_compile_follows_a_write_through_data(traced):
    model = mlp()
    fast = torch.no_grad()(torch.compile(model, backend=hal.dynamo_backend(backend=traced)))
    fast(X)
    model[0].weight.data.neg_()
    assert_close(fast(X), model(X))


@pytest.mark.parametrize("shape", [(3,), (64, 64), (2042, 16), (16, 2042)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_checksum_changes_when_values_are_moved_or_scaled(shape, dtype):
    tensor = torch.randn(shape).to(dtype)
    changed = [tensor.flip(0), tensor.flip(-1), tensor.roll(1, 0), -tensor, tensor / 2]
    assert checksum(tensor.clone()) == checksum(tensor)
    assert checksum(tensor) not in map(checksum, changed)
