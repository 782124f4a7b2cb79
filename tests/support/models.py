from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Parts(nn.Module):
    """`function(self, *inputs)`, on a module with these attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x, *more):
        return self.function(self, x, *more)


def tiny_bert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.5)
    return DistilBertForSequenceClassification(config).eval()
