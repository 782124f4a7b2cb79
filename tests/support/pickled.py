"""Models that the releases' pickles in tests/deployment name. They cannot be moved or renamed."""

from torch import nn


class Loss(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum()


class Branches(nn.Module):
    """It cannot be exported, since its Python reads a tensor's value."""

    def forward(self, x):
        return x * 2 if x.tolist()[0][0] > 0 else x
