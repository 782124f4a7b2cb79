"""Batch inference with Ray Data. It needs the extra `ray`."""

import numpy
import ray
import torch

import hal
import hal.demo

BATCH = 8


class Classify:
    def __init__(self, model):
        self.fast = ray.get(model)

    def __call__(self, batch):
        logits = self.fast(torch.tensor(batch["data"]))
        assert self.fast.report.compilations == 0
        return {"ids": batch["data"], "logits": logits.numpy()}


if __name__ == "__main__":
    model, _ = hal.demo.transformer()
    ids = numpy.random.default_rng(0).integers(1000, size=(50, 16))
    # The bucket pads a short last batch, which would otherwise compile again in the worker.
    fast = hal.compile(model, inputs=f"int64[{BATCH},16]", buckets={"dims": {"input_ids": 0}, "sizes": [BATCH]})

    ray.init(address="local", include_dashboard=False)
    results = ray.data.from_numpy(ids).map_batches(
        Classify, fn_constructor_args=[ray.put(fast)], batch_size=BATCH, compute=ray.data.ActorPoolStrategy(size=1)
    )
    rows = results.take_batch(len(ids))
    torch.testing.assert_close(torch.tensor(rows["logits"]), model(torch.tensor(rows["ids"])), rtol=1e-4, atol=1e-4)
    assert len(rows["logits"]) == len(ids)
    print(f"{len(ids)} rows were classified on Ray")
