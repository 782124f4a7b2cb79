"""Two processes under DistributedDataParallel end where one does with twice the batch.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 train_ddp.py
"""

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import hal


def train(wrap, rank, count):
    """On this process's share of each batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    forward, optimizer = wrap(hal.compile(model, gradients=True)), torch.optim.AdamW(model.parameters(), lr=0.01)
    for batch in torch.randn(20, 32, 16):
        x = batch.chunk(count)[rank]
        nn.functional.mse_loss(forward(x), x[:, :1].sin()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


distributed.init_process_group("gloo")
together = train(DistributedDataParallel, distributed.get_rank(), distributed.get_world_size())
alone = train(lambda model: model, 0, 1)
assert distributed.get_world_size() > 1
torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-4)
distributed.destroy_process_group()
