"""Fourier transforms, as matrix products: one for a short length, Cooley-Tukey steps for a long one, and
Bluestein's convolution for a long prime one.
"""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.complex_numbers import join, on_complex, parts

_DIRECT = 512

Parts = tuple[Tensor, Tensor]


def _roots(rows: int, columns: int, size: int, sign: int, dtype: torch.dtype) -> Parts:
    """exp(sign * 2 pi i * row * column / size), with exact zeros."""
    turns = torch.outer(torch.arange(rows), torch.arange(columns)) % size
    angles = turns.double() * (sign * 2 * math.pi / size)
    real, imaginary = (torch.where(part.abs() < 1e-15, 0, part).to(dtype) for part in (angles.cos(), angles.sin()))
    return real, imaginary


def _transform(real: Tensor, imaginary: Tensor, sign: int) -> Parts:
    """Along the last dimension, unscaled."""
    size = real.shape[-1]
    first = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    if size <= _DIRECT:
        c, d = _roots(size, size, size, sign, real.dtype)
        return real @ c - imaginary @ d, real @ d + imaginary @ c
    if first == 1:
        return _bluestein(real, imaginary, sign)
    second = size // first
    columns = (part.reshape(*real.shape[:-1], first, second).mT for part in (real, imaginary))
    a, b = _transform(next(columns), next(columns), sign)
    c, d = _roots(second, first, size, sign, real.dtype)
    a, b = _transform((a * c - b * d).mT, (a * d + b * c).mT, sign)
    return a.mT.flatten(-2), b.mT.flatten(-2)


def _bluestein(real: Tensor, imaginary: Tensor, sign: int) -> Parts:
    """The transform as a convolution with a chirp, which may be padded to a power of two."""
    size = real.shape[-1]
    padded = 1 << (2 * size - 2).bit_length()
    chirp = ((torch.arange(size) ** 2 % (2 * size)).double() * (sign * math.pi / size) * 1j).exp()
    kernel = torch.cat([chirp, chirp.new_zeros(padded - 2 * size + 1), chirp[1:].flip(0)]).conj()

    def times(factor: Tensor, a: Tensor, b: Tensor) -> Parts:
        c, d = parts(factor, real.dtype.to_complex())
        return a * c - b * d, a * d + b * c

    a, b = (torch.nn.functional.pad(part, (0, padded - size)) for part in times(chirp, real, imaginary))
    a, b = _transform(*times(torch.fft.fft(kernel, norm="forward"), *_transform(a, b, -1)), 1)
    return times(chirp, a[..., :size], b[..., :size])


@on_complex(aten._fft_c2c.default)
def complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    real, imaginary = parts(x, x.dtype.to_complex())
    for dim in dims:
        done = _transform(real.movedim(dim, -1), imaginary.movedim(dim, -1), -1 if forward else 1)
        real, imaginary = (part.movedim(-1, dim) for part in done)
    scale = math.prod(x.shape[dim] for dim in dims) ** (-normalization / 2)
    return join(real * scale, imaginary * scale) if normalization else join(real, imaginary)


@rule(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    result = complex_to_complex(x, dims[-1:], normalization, True)
    result = result.narrow(dims[-1], 0, x.shape[dims[-1]] // 2 + 1) if onesided else result
    return complex_to_complex(result, dims[:-1], normalization, True)


@on_complex(aten._fft_c2r.default)
def complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    real, imaginary = parts(complex_to_complex(x, dims[:-1], normalization, False).movedim(dims[-1], -1))
    if size <= _DIRECT:
        count = size // 2 + 1
        twice = 1 + (2 * torch.arange(count) % size != 0).unsqueeze(1)
        c, d = (part * twice * size ** (-normalization / 2) for part in _roots(count, size, size, 1, real.dtype))
        return torch.movedim(real[..., :count] @ c - imaginary[..., :count] @ d, -1, dims[-1])
    # The other half of the spectrum is the mirrored conjugate of the given one.
    given, inner = slice(size // 2 + 1), slice(1, (size + 1) // 2)
    whole = join(
        torch.cat([real[..., given], real[..., inner].flip(-1)], -1),
        torch.cat([imaginary[..., given], -imaginary[..., inner].flip(-1)], -1),
    )
    return parts(complex_to_complex(whole, [-1], normalization, False))[0].movedim(-1, dims[-1])
