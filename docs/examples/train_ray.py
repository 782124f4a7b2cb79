"""Ray Train starts the workers and wraps each compiled model in DistributedDataParallel."""

import tempfile

import ray
import ray.train.torch
import torch
from torch import nn

import hal


def train(wrap, rank, count):
    """On this worker's share of each batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(20, 32, 16):
        x = batch.chunk(count)[rank]
        nn.functional.mse_loss(forward(x), x[:, :1].sin()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def worker():
    rank = ray.train.get_context().get_world_rank()
    together = train(lambda model: ray.train.torch.prepare_model(hal.compile(model, gradients=True)), rank, 2)
    eager = train(lambda model: model, 0, 1)
    assert all(torch.allclose(together[name], eager[name], atol=1e-4) for name in eager)


if __name__ == "__main__":
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        scaling, run = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
        ray.train.torch.TorchTrainer(worker, scaling_config=scaling, run_config=run).fit()
    ray.shutdown()
