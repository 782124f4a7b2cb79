"""`threads`, for backends that run on PyTorch's threads and for those that have their own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
from hal import host, threads
from support.models import mlp
from support.plugins import Traced

X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(host, "_cpu_quota", lambda: None)
    monkeypatch.setattr(threads, "_seen", threading.local())
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_a_backend_that_knows_nothing_of_it_obeys_and_other_threads_keep_theirs(backend):
    class Counting(Traced):
        def run(self, inputs):
            with ThreadPoolExecutor() as pool:
                counts.append((torch.get_num_threads(), pool.submit(torch.get_num_threads).result()))
            return super().run(inputs)

    counts = []
    hal.compile(mlp(), backend=backend(Counting), inputs=X, threads=3)(X)
    assert counts[-1] == (3, 4) and torch.get_num_threads() == 4


@pytest.mark.parametrize(("asked", "told"), [(None, [4, 1]), (3, [3])])
def test_one_with_its_own_threads_is_told_of_each_change(asked, told, backend):
    def build(request):
        counts.append(request.threads)
        return Traced(request)

    counts = []
    fast = hal.compile(mlp(), backend=backend(build, own_threads=True), inputs=X, threads=asked)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fast, X).result()  # That thread goes on with four.
        torch.set_num_threads(1)
        for _ in range(2):
            fast(X), pool.submit(fast, X).result()
    assert counts == told


@pytest.mark.parametrize(("asked", "told"), [(None, [2, 1]), (3, [3])])
def test_a_cpu_quota_limits_the_default_number(asked, told, backend, monkeypatch):
    def build(request):
        counts.append(request.threads)
        return Traced(request)

    counts = []
    monkeypatch.setattr(host, "_cpu_quota", lambda: 2)
    fast = hal.compile(mlp(), backend=backend(build, own_threads=True), inputs=X, threads=asked)
    for count in (3, 1):
        torch.set_num_threads(count)
        fast(X)
    assert counts == told


@pytest.mark.parametrize("count", [0, -1, 257, 1.5, True])
def test_a_count_that_is_out_of_range_is_refused(count):
    with pytest.raises(hal.ConfigError, match="threads"):
        hal.compile(mlp(), backend="torch", threads=count)
