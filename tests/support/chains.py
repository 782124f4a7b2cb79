"""Chains of operators that move, cut and mix a tensor's dimensions."""

import torch
from hypothesis import strategies as st

STEPS = {
    "permute": lambda x, n: x.movedim(n % x.dim(), -1),
    "merge": lambda x, n: x.flatten(n % x.dim(), min(n % x.dim() + 1, x.dim() - 1)),
    "split": lambda x, n: x.unflatten(n % x.dim(), (2, -1)) if x.shape[n % x.dim()] % 2 == 0 else x,
    "slice": lambda x, n: x.movedim(n % x.dim(), 0)[n % len(x.movedim(n % x.dim(), 0)) :: 1 + n % 3],
    "select": lambda x, n: x.narrow(n % x.dim(), n % x.shape[n % x.dim()], 1),
    "normalize": lambda x, n: (x - x.amax(n % x.dim(), keepdim=True)).exp(),
    "sum": lambda x, n: x.sum(n % x.dim()) if x.dim() > 2 else x,
    "join": lambda x, n: torch.cat([x, x.tanh()], n % x.dim()),
    "product": lambda x, n: x @ x.transpose(-1, -2) / 8 if x.dim() > 1 else x,
    "where": lambda x, n: torch.where(x > 0, x, n),
}


CHAINS = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 11)), min_size=2, max_size=6)


def values_along(steps, x):
    values = [x]
    for name, number in steps:
        values.append(STEPS[name](values[-1], number))
    return values
