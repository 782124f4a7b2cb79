"""Special functions, matrix algorithms and sampling, over their whole domains.

Each group's primitives are run by PyTorch in float64, which is quick; one model of every kind of loop is compiled.
"""

import itertools
import math

import pytest
import torch
from torch import linalg, special
from torch.nn import functional as F

import hal
from hal.conformance.case import Function, expect
from support.lowering import lowered

EDGES = [0, -0.0, 1, -1, 2, 0.5, -2.5, 13, 700, 1e-30, 1e5, -1e5, math.nan, math.inf, -math.inf]


def agrees(function, *inputs, rtol=1e-9, atol=1e-300):
    results = lowered(function, *inputs).results
    torch.testing.assert_close(results, list(function(*inputs)), rtol=rtol, atol=atol, equal_nan=True)


def numbers(*values):
    return torch.tensor([*EDGES, *values], dtype=torch.float64)


def test_bessel_functions():
    x = numbers(*torch.linspace(-30, 30, 301))
    names = ["modified_bessel_k0", "scaled_modified_bessel_k1", "spherical_bessel_j0", "i0", "i1e"]
    agrees(lambda x: [getattr(special, name)(x) for name in names], x)
    names = ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "airy_ai"]
    agrees(lambda x: [getattr(special, name)(x) for name in names], x[x != -1e5].float(), rtol=1e-4, atol=2e-5)


def test_orthogonal_polynomials():
    x, n = numbers(0.3, -0.77, 0.9999), torch.tensor([0, 1, 2, 2.7, -1, -0.5, 9, 20, math.inf, math.nan]).double()
    names = [name for name in dir(special) if "polynomial" in name]
    agrees(lambda x, n: [getattr(special, name)(x, n) for name in names], x[~x.isnan(), None], n, atol=1e-9)


def test_incomplete_gamma_and_zeta():
    x = numbers(5e-5, 1.5, 7.5, 101, 110, 1.003e5, 1.006e5, -100.25)
    agrees(lambda a, x: [a.igamma(x), a.igammac(x)], x[:, None], x, atol=1e-14)
    agrees(lambda a, x: [special.zeta(a, x)], x[x != math.inf, None], x, atol=1e-12)


@pytest.mark.slow
def test_matrices_that_are_singular_huge_or_tiny():
    a = torch.randn(4, 5, 5, dtype=torch.float64)
    a[1], a[2], a[3] = 0, torch.eye(5), a[3].round()[:, :2] @ a[3].round()[:2]

    def spectra(a):
        scaled = linalg.svdvals(a[..., :3] * 1e200) / 1e200, linalg.eigvalsh(a * 1e-200, "U") * 1e200
        return [*scaled, linalg.matrix_rank(a), linalg.pinv(a[..., :4]), linalg.matrix_exp(a - a.mT)]

    def reflections(a):
        q, r = linalg.qr(a[..., :3] * 1e200, "complete")
        return [q, r / 1e200, *linalg.qr(a[:, :2]), torch.ormqr(*torch.geqrf(a), a, left=False)]

    expect(hal.compile(Function(spectra), verify=False)(a), spectra(a))
    agrees(reflections, a[:3], atol=1e-12)


def test_every_padding_of_a_volume():
    volume, grid = torch.randn(2, 2, 1, 5, 6).double(), torch.randn(2, 3, 4, 5, 3).double() * 2
    grid.view(-1)[: 7 * len(EDGES) : 7] = numbers()
    settings = list(itertools.product(["bilinear", "nearest"], ["zeros", "border", "reflection"], [False, True]))
    agrees(lambda *inputs: [F.grid_sample(*inputs, *each) for each in settings], volume, grid, atol=1e-9)


def test_bins_and_segments():
    def binned(x, lengths):
        counts, edges = torch.histogramdd(x, [3, 2])
        segments = [torch.segment_reduce(x, kind, lengths=lengths) for kind in ("mean", "max")]
        return [counts, *edges, *torch.histogram(x, 4, range=(-1, 1), weight=x.abs(), density=True), *segments]

    agrees(binned, torch.randn(20, 2).double().round(decimals=1), torch.tensor([3, 0, 17]))


@pytest.mark.slow
def test_large_sizes_and_bits_through_the_toolchain():
    def function(a, signal, x):
        positive = a @ a.mT + torch.eye(len(a))
        solved = linalg.solve(a + 20 * torch.eye(len(a)).flip(0), a[0])
        iterated = signal.abs().igamma(signal.flip(0)), special.legendre_polynomial_p(signal, 5)
        return (solved, linalg.cholesky(positive), torch.fft.rfft(signal), iterated), (x.frexp(), x.nextafter(-x))

    inputs = torch.randn(80, 80), torch.randn(4099), numbers(1e-40).float()
    close, exact = hal.compile(Function(function), verify=False)(*inputs)
    expect(close, function(*inputs)[0])
    torch.testing.assert_close(exact, function(*inputs)[1], rtol=0, atol=0, equal_nan=True)


def test_what_would_differ_from_eager_is_refused():
    model = Function(lambda a: (linalg.svd(a).U, linalg.eigh(a).eigenvectors, special.bessel_j0(a)))
    with pytest.raises(hal.UnsupportedOperatorError, match="signs of its vectors") as caught:
        hal.compile(model, inputs=torch.randn(3, 3).double())
    assert len(caught.value.operators) == 3
