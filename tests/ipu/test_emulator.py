import copy

import pytest
import torch
from torch import nn

import hal
from hal.conformance.case import Function
from support.ipu import LanguageModel, Regressor, chain, tokens, train_in_eager

pytestmark = pytest.mark.filterwarnings("ignore::hal.HalWarning")


def emulate(model, inputs=None, options=None, **config):
    return hal.compile(model, backend="ipu", device="emulator", inputs=inputs, options=options, **config)


@pytest.mark.parametrize(
    ("mode", "expected"), [("all", [1, 5, 9, 13, 17, 21]), ("final", [17, 21]), ("sum", [1 + 9 + 17, 5 + 13 + 21])]
)
def test_micro_batches_replicas_and_output_modes(mode, expected):
    options = {"device_iterations": 3, "replication_factor": 2, "inference_output_mode": mode}
    compiled = emulate(Function(torch.sum), torch.arange(12.0), options)
    assert compiled.report.verified
    assert compiled(torch.arange(12.0)).tolist() == expected
    with pytest.raises(hal.InputError, match="multiple of the config's batch factor, 6"):
        compiled(torch.arange(8.0))


def test_integers_narrow_to_32_bits():
    compiled = emulate(Function(lambda x: x * 1000), torch.tensor([1, 2]))
    assert compiled(torch.tensor([3, 4])).dtype == torch.int64
    with pytest.raises(hal.InputError, match="32 bits"):
        compiled(torch.tensor([2**31, 0]))
    with pytest.warns(hal.HalWarning, match="int32 overflows in aten::mul"), pytest.raises(hal.VerificationError):
        emulate(Function(lambda x: x * 1000), torch.tensor([2**30]))


def test_float64_is_lowered_only_when_asked():
    model, x = chain(2).double(), torch.randn(2, 4).double()
    with pytest.raises(hal.IncompatibleConfigError, match='precision="float32"'):
        emulate(model, x)
    assert emulate(model, x, precision="float32")(x).dtype == torch.float64


def test_float16_rounds_after_each_operator():
    x = torch.tensor([1.0, 0.3])
    assert emulate(Function(lambda x: (x + 2048) - 2048), x, precision="float16", verify=False)(x).tolist() == [0, 0]


def test_float16_overflow_is_found_even_if_the_result_is_finite():
    model = nn.Sequential(
        nn.Linear(4, 4), Function(lambda x: (x * 3e5).clamp(-1e4, 1e4) + (x * 3e5).reciprocal() * 1e9)
    )
    with pytest.warns(hal.HalWarning, match="float16 overflows in aten::mul, in 1"), pytest.raises(
        hal.VerificationError
    ):
        emulate(model.eval(), torch.randn(8, 4), precision="float16")


SERIALIZATIONS = [
    (True, {}),
    (True, {"embedding_serialization_factor": 3}),
    (False, {"embedding_serialization_factor": 3, "projection_serialization_factor": 8}),
    (False, {"serialized_embedding_splits_per_ipu": [1, 2], "serialized_projection_splits_per_ipu": [2, 2]}),
]


@pytest.mark.parametrize(("tied", "serialization"), SERIALIZATIONS)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_training_matches_eager_step_for_step(kind, tied, serialization):
    model = LanguageModel(2, tied).train()
    eager = copy.deepcopy(model)
    optimizers = [kind(each.parameters(), lr=0.01, weight_decay=0.1) for each in (model, eager)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    options = {"layers_per_ipu": [1, 1], "gradient_accumulation_steps": 7, "device_iterations": 2, **serialization}
    options.update(replication_factor=2, output_mode="all", execution="sharded")
    compiled = emulate(model, (tokens(28), tokens(28)), options, training=True, optimizer=optimizers[0])
    assert compiled.report.verified
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    for _ in range(3):
        batch = (tokens(28), tokens(28))
        torch.testing.assert_close(compiled(*batch)[1], train_in_eager(eager, optimizers[1], batch, 2, 14))
        torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
        for schedule in schedules:
            schedule.step()


def test_training_updates_buffers():
    model, x = Regressor(nn.BatchNorm1d(4)), torch.randn(8, 4)
    eager = copy.deepcopy(model)
    emulate(model, x, {"gradient_accumulation_steps": 2}, training=True)(x)
    train_in_eager(eager, torch.optim.SGD(eager.parameters(), lr=0.01), [x], 1, 2)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_training_in_float16_learns():
    model, x = Regressor(nn.LayerNorm(4)), torch.randn(8, 4)
    compiled = emulate(
        model, x, training=True, precision="float16", optimizer=torch.optim.SGD(model.parameters(), 0.05)
    )
    losses = [float(compiled(x)[1]) for _ in range(20)]
    assert compiled.report.verified
    assert losses[-1] < losses[0] / 2


def test_training_with_dropout_is_not_called_verified():
    report = emulate(Regressor(nn.Dropout()), torch.randn(8, 4), training=True).report
    assert (report.verified, "dropout" in report.reason) == (None, True)


def test_a_wrong_update_fails_verification(monkeypatch):
    from hal_ipu.running import emulator

    def too_far(training, limit):
        for parameter in training.optimizer.param_groups[0]["params"]:
            parameter.grad *= 1.02
        update(training, limit)

    update = emulator.update
    monkeypatch.setattr(emulator, "update", too_far)
    with pytest.raises(hal.VerificationError, match="training step"):
        emulate(Regressor(nn.Tanh()), torch.randn(8, 4), training=True)


@pytest.mark.parametrize(
    ("optimizer", "said"),
    [
        (lambda model: torch.optim.Adagrad(model.parameters()), "Adagrad"),
        (lambda model: torch.optim.Adam(model.parameters(), amsgrad=True), "amsgrad"),
        (lambda model: torch.optim.Adam(chain(1).parameters()), "not this model's"),
        (lambda model: torch.optim.Adam, "not an instance"),
        (lambda model: torch.optim.Adam(model.parameters()), "one loss"),
    ],
)
def test_training_mistakes(optimizer, said):
    model = chain(2)
    with pytest.raises(hal.ConfigError, match=said):
        emulate(model, "float32[2,4]", training=True, optimizer=optimizer(model))


def test_training_follows_freezing_and_spectral_norm():
    model, x = Regressor(nn.utils.spectral_norm(nn.Linear(4, 4))), torch.randn(8, 4)
    eager = copy.deepcopy(model)
    compiled, optimizer = emulate(model, x, training=True), torch.optim.SGD(eager.parameters(), lr=0.01)
    for frozen in (False, True, False):
        for each in (model, eager):
            each.net[0].requires_grad_(not frozen)
        compiled(x)
        train_in_eager(eager, optimizer, [x], 1, 1)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_training_refuses_what_a_compiled_step_would_drop():
    class Averaging(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean = self.running_mean + x.detach().mean(0)
            return x

    with pytest.raises(hal.IncompatibleConfigError, match="only in place"):
        emulate(Regressor(Averaging(4)), torch.randn(8, 4), training=True)
    model = Regressor(nn.Tanh())
    model.net[0].weight.register_hook(torch.zeros_like)
    with pytest.raises(hal.IncompatibleConfigError, match="gradient hook"):
        emulate(model, training=True)
