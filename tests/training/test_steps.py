"""`training=True` on backends that run graphs."""

import copy
import io
import os
import pickle
import signal
import sys
from contextlib import ExitStack

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hal
from hal.jobs.train.optimizers import rule_of
from support.generation import OnDevice
from support.plugins import Interpreted
from support.training import Classifier, Pair, adamw, batch, eager_step, sgd

rate, switch = st.sampled_from([0.0, 0.3]), st.booleans()


@given(
    st.one_of(
        st.tuples(st.just("SGD"), st.fixed_dictionaries({"momentum": rate, "dampening": rate})),
        st.tuples(st.just("SGD"), st.just({"momentum": 0.5, "nesterov": True})),
        st.tuples(
            st.sampled_from(["Adam", "AdamW"]),
            st.fixed_dictionaries({"amsgrad": switch, "betas": st.tuples(rate, rate)}),
        ),
    ),
    st.fixed_dictionaries({"weight_decay": rate, "maximize": switch}),
)
def test_a_rule_is_pytorch_s_own_update_and_can_reveal_its_gradient(kind, common):
    parameter = torch.randn(5, dtype=torch.float64)
    optimizer = getattr(torch.optim, kind[0])([parameter], 0.1, **kind[1], **common)
    rule = rule_of(optimizer, group := optimizer.param_groups[0])
    weight, moments = parameter.clone(), [torch.zeros_like(parameter) for _ in rule.moments]
    for steps in range(3):
        parameter.grad = gradient = torch.randn_like(parameter)
        assert_close(rule.updated(weight, gradient, weight.new_tensor(rule.revealing()), *moments)[0], gradient)
        weight, *moments = rule.updated(weight, gradient, weight.new_tensor(rule.settings(group, steps)), *moments)
        optimizer.step()
        assert_close([weight, *moments], [parameter, *(optimizer.state[parameter][name] for name in rule.moments)])


def test_groups_frozen_tied_and_unused_weights_and_a_scheduler(plain, recwarn):
    def grouped(model):
        rest = [*model.body.parameters(), *model.unused.parameters()]
        return torch.optim.AdamW(
            [{"params": rest, "weight_decay": 0.5}, {"params": model.head.parameters(), "amsgrad": True}]
        )

    model = Classifier(nn.Linear(8, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    model.body[5].weight, model.unused = model.body[1].weight, nn.Linear(2, 2)
    model.body[0].requires_grad_(False)
    pair = Pair(model, make_optimizer=grouped, backend=plain)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.05, 6) for each in (pair.optimizer, pair.twin_optimizer)]
    for _ in range(5):
        pair.step()
        assert_close(model.state_dict(), pair.twin.state_dict(), **pair.tolerance)
        for scheduler in schedulers:
            scheduler.step()
    report = pair.assert_alike().fast.report
    assert (report.compilations, report.optimizer, len(recwarn)) == (1, "AdamW, compiled", 0)
    assert report.verified and report.gradient_error < 1e-4 and report.update_error < 1e-3


def test_new_sizes_and_thawed_weights_keep_the_optimizer_s_state(remote):
    pair = Pair(Classifier(), backend=remote)
    for frozen, rows in ((True, 6), (True, 4), (False, 6), (True, 4)):
        for model in (pair.model, pair.twin):
            model.body.requires_grad_(not frozen)
        pair.step(batch(rows))
    pair.assert_alike()


@pytest.mark.parametrize(("sync_weights", "downloads"), [(True, 4), (False, 0)])
def test_the_state_stays_on_the_device(remote, sync_weights, downloads):
    pair = Pair(Classifier(), backend=remote, sync_weights=sync_weights)
    pair.step()
    before = pair.model.head.weight.clone()
    OnDevice.seen.clear()
    pair.step()
    assert (OnDevice.seen["put"], OnDevice.seen["get"]) == (0, downloads)
    assert torch.equal(before, pair.model.head.weight) != sync_weights
    pair.fast.sync()
    assert_close(pair.model.head.weight, pair.twin.head.weight)
    pair.step()
    assert_close(pair.model.head.state_dict(), pair.twin.head.state_dict())


@pytest.mark.parametrize("backend_name", ["remote", "plain"])
def test_the_caller_s_writes_between_steps_count(request, backend_name):
    pair = Pair(Classifier(), backend=request.getfixturevalue(backend_name))
    pair.step()
    for model in (pair.model, pair.twin):
        model.head.weight.data.clamp_(-0.1, 0.1)
    pair.step()
    for model, optimizer in ((pair.model, pair.optimizer), (pair.twin, pair.twin_optimizer)):
        optimizer.state[model.head.bias]["exp_avg"].fill_(1)
    pair.run(1)


@pytest.mark.parametrize("sync_weights", [True, False])
def test_a_run_that_is_stopped_and_resumed_equals_one_that_was_not(remote, sync_weights):
    def start():
        torch.manual_seed(0)
        optimizer = adamw(model := Classifier(nn.BatchNorm1d(8), nn.Dropout()))
        return hal.compile(
            model, training=True, optimizer=optimizer, backend=remote, sync_weights=sync_weights
        ), optimizer

    batches, file = [batch() for _ in range(4)], io.BytesIO()
    step, optimizer = start()
    for number, inputs in enumerate(batches):
        if number == 2:
            torch.save((step.state_dict(), optimizer.state_dict(), torch.get_rng_state()), file)
        step(**inputs)
    resumed, own = start()
    resumed(**batch())
    weights, state, seed = torch.load(io.BytesIO(file.getvalue()))
    resumed.load_state_dict(weights), own.load_state_dict(state), torch.set_rng_state(seed)
    for inputs in batches[2:]:
        resumed(**inputs)
    assert_close(resumed.state_dict(), step.state_dict(), rtol=0, atol=0)
    assert_close(own.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def hooked(model):
    model.head.weight.register_hook(lambda gradient: gradient * 2)
    return sgd(model)


def clipping(model):
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *arguments: nn.utils.clip_grad_value_(model.parameters(), 0.01))
    return optimizer


@pytest.mark.parametrize("make", [lambda model: torch.optim.RMSprop(model.parameters(), 1e-3), hooked, clipping])
def test_another_optimizer_steps_in_pytorch(plain, make):
    assert (
        "in PyTorch" in Pair(Classifier(nn.Dropout()), make_optimizer=make, backend=plain).run().fast.report.optimizer
    )


def test_an_optimizer_that_needs_a_closure(plain):
    model, inputs = Classifier(), batch()
    step = hal.compile(model, training=True, optimizer=torch.optim.LBFGS(model.parameters()), backend=plain)
    assert step(**inputs)["loss"] > 5 * model(**inputs)["loss"]


BOTH_KINDS = pytest.mark.parametrize(
    "config", [{"backend": "torch", "sync_weights": False}, {"backend": "ipu", "device": "emulator"}], ids=str
)


@BOTH_KINDS
def test_after_eval_a_call_evaluates(config):
    model, inputs = Classifier(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout().eval()), batch()
    step = hal.compile(model, training=True, optimizer=sgd(model), **config)
    for _ in range(2):
        before = copy.deepcopy(step.state_dict())
        assert step.train().training and [model.body[2].training, model.body[3].training] == [True, False]
        step(**inputs)
        result, after = step.eval()(**inputs), copy.deepcopy(step.state_dict())
        assert_close(result, model(**inputs))
        assert_close(step(**inputs), result, rtol=0, atol=0)
        assert_close(step.state_dict(), after, rtol=0, atol=0)
        assert not copy.deepcopy(step).training
        assert not step.training and not torch.equal(before["head.bias"], after["head.bias"])


@BOTH_KINDS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_a_step_evaluates(config, mode):
    pair, inputs = Pair(Classifier(), make_optimizer=sgd, **config), batch()
    pair.step()
    with mode():
        assert_close(pair.fast(**inputs), pair.twin(**inputs))
    pair.assert_alike().run(1)


def test_under_no_grad_a_step_keeps_the_modules_modes(plain):
    pair, inputs = Pair(Classifier(nn.Tanh(), nn.BatchNorm1d(8)), backend=plain), batch()
    with torch.no_grad():
        assert_close(pair.fast(**inputs), pair.twin(**inputs))
    pair.assert_alike()


@BOTH_KINDS
def test_a_step_follows_the_model_s_own_mode(config):
    pair, inputs = Pair(Classifier(nn.Tanh(), nn.BatchNorm1d(8)), make_optimizer=sgd, **config), batch()
    for evaluated in (pair.model, pair.fast):
        pair.step()
        evaluated.eval(), pair.twin.eval()
        assert not pair.fast.training and not copy.deepcopy(pair.fast).training
        assert_close(pair.fast(**inputs), pair.twin(**inputs))
        pair.assert_alike()
        pair.model.train(), pair.twin.train()
    pair.run(1)


@BOTH_KINDS
def test_a_model_that_came_in_eval_mode_trains_until_it_is_told_to_evaluate(config):
    pair = Pair(Classifier(nn.Dropout()).eval(), make_optimizer=sgd, **config).run(1)
    with torch.no_grad():
        pair.fast(**batch())
    pair.model.train().eval()  # No call has seen the model in train mode, so it still trains.
    pair.run(1).fast.eval()(**batch())
    pair.assert_alike()


def test_a_step_includes_a_gradient_that_was_left_for_it(plain):
    pair, first, second = Pair(Classifier(), backend=plain).run(1), batch(), batch()
    pair.twin_optimizer.zero_grad()
    for model in (pair.model, pair.twin):
        model(**first)["loss"].backward()
    with pytest.raises(IndexError):  # A step that fails keeps the gradient for the next.
        pair.fast(second["x"], torch.full((6,), 7))
    pair.fast(**second)
    pair.twin(**second)["loss"].backward()
    pair.twin_optimizer.step()
    assert all(parameter.grad is None for parameter in pair.model.parameters())
    assert pair.assert_alike().run(1).fast.report.optimizer == "AdamW, compiled"


def test_a_step_gives_its_inputs_their_gradients(plain):
    pair, inputs = Pair(Classifier(), backend=plain), batch()
    own, twin = (inputs["x"].clone().requires_grad_() for _ in range(2))
    pair.fast(own * 2, inputs["labels"])
    eager_step(pair.twin, pair.twin_optimizer, {**inputs, "x": twin * 2})
    assert_close(own.grad, twin.grad)
    pair.assert_alike()


def test_a_backend_s_own_step_refuses_gradients_that_it_would_lose():
    pair, inputs = Pair(Classifier(), make_optimizer=sgd, backend="ipu", device="emulator").run(1), batch()
    with pytest.raises(hal.InputError, match="the input x requires a gradient"):
        pair.fast(inputs["x"].clone().requires_grad_(), inputs["labels"])
    pair.model(**inputs)["loss"].backward()
    with pytest.raises(hal.InputError, match=r"body\.0\.weight has a \.grad"):
        pair.fast(**inputs)
    pair.optimizer.zero_grad(set_to_none=False)
    pair.run(1)


@pytest.mark.parametrize("sync_weights", [True, False])
def test_a_step_that_fails_on_mhlo_changes_nothing(sync_weights):
    pair = Pair(Classifier(), sync_weights=sync_weights)
    pair.step()
    with pytest.raises(IndexError):
        pair.fast(torch.randn(6, 4), torch.full((6,), 7))
    pair.run(1)


def test_state_that_a_failure_has_used_up_is_not_passed_off_as_fresh(remote):
    pair = Pair(Classifier(), backend=remote).run(1)
    saved = pair.optimizer.state_dict()
    with pytest.raises(hal.HalError):
        pair.fast(torch.randn(6, 4), torch.full((6,), 7))
    for use in (pair.optimizer.state_dict, pair.step):
        with pytest.raises(hal.ExecutionError, match="checkpoint"):
            use()
    pair.optimizer.load_state_dict(saved)
    pair.run(1)


def test_ctrl_c_lets_the_step_end(backend, sigint_handler):
    class Interrupted(OnDevice):
        def run(self, inputs):
            if interrupts:
                os.kill(os.getpid(), interrupts.pop())
            return super().run(inputs)

    interrupts, inputs = [], batch()
    pair = Pair(Classifier(nn.BatchNorm1d(8)), make_optimizer=sgd, backend=backend(Interrupted)).run(1)
    interrupts.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        pair.fast(**inputs)
    pair.twin_optimizer.zero_grad()
    pair.twin(**inputs)["loss"].backward()
    pair.twin_optimizer.step()
    pair.assert_alike()


@pytest.mark.parametrize("make_optimizer", [adamw, lambda model: torch.optim.RMSprop(model.parameters())])
def test_every_signal_handler_waits_for_the_step_to_end(backend, make_optimizer):
    class Interrupted(OnDevice):
        def run(self, inputs):
            while pending:
                signal.raise_signal(pending.pop())
            return super().run(inputs)

    def save_and_exit(*arguments):
        saved.append(copy.deepcopy((pair.model.state_dict(), pair.optimizer.state_dict()["state"])))
        sys.exit()

    pending, saved, inputs, numbers = [], [], batch(), (signal.SIGTERM, signal.SIGUSR1)
    pair = Pair(Classifier(), make_optimizer=make_optimizer, backend=backend(Interrupted))
    pair.step()
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, save_and_exit))
        pending += numbers
        with pytest.raises(SystemExit):
            pair.fast(**inputs)
        assert {*map(signal.getsignal, numbers)} == {save_and_exit}
    eager_step(pair.twin, pair.twin_optimizer, inputs)
    assert_close(saved, [(pair.twin.state_dict(), pair.twin_optimizer.state_dict()["state"])] * 2, **pair.tolerance)


@pytest.mark.parametrize(("spoilt", "said"), [(2, "the gradient of head"), (3, "the update of exp_avg of head")])
def test_a_wrong_step_is_caught(backend, spoilt, said):
    class Wrong(Interpreted):
        def run(self, inputs):
            return [result * (1.05 if place == spoilt else 1) for place, result in enumerate(super().run(inputs))]

    with pytest.raises(hal.VerificationError, match=said):
        Pair(Classifier(nn.Dropout()), backend=backend(Wrong), inputs=batch())


def test_compiling_changes_nothing_and_closing_gives_all_back(remote):
    pair = Pair(
        Classifier(nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout()), backend=remote, inputs=batch(), sync_weights=False
    )
    pair.assert_alike().step()
    copied = pickle.loads(pickle.dumps(pair.fast))
    assert_close(copied.state_dict(), pair.twin.state_dict(), **pair.tolerance)
    pair.step()
    pair.fast.close()
    assert_close([*pair.model.parameters()], [*pair.twin.parameters()], **pair.tolerance)
    assert isinstance(pair.optimizer.state, dict)
    with pytest.raises(hal.ExecutionError, match="closed"):
        pair.fast.eval()(**batch())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_current_and_keep_their_links_and_their_mode(copied):
    pair = Pair(Classifier(nn.Dropout()), backend="torch", sync_weights=False)
    pair.step()
    assert_close([*copied(pair.model).parameters()], [*pair.twin.parameters()], **pair.tolerance)
    pair.step()
    assert_close([*copy.deepcopy(pair.model.head).parameters()], [*pair.twin.head.parameters()], **pair.tolerance)
    pair.fast, pair.optimizer = copied((pair.fast.eval(), pair.optimizer))
    assert not pair.fast.training
    pair.model = pair.fast.train().original
    pair.run(1)


def test_a_pickle_of_a_module_with_weights_of_its_own_is_current():
    pair = Pair(Classifier(), backend="torch", sync_weights=False)
    pair.step()
    assert_close(pickle.loads(pickle.dumps(pair.model.head)).weight, pair.twin.head.weight, **pair.tolerance)


@pytest.mark.filterwarnings("ignore:no optimizer")
def test_train_wakes_a_model_that_came_in_eval_mode(plain):
    assert hal.compile(Classifier().eval(), training=True, optimizer=None, backend=plain).train().original.head.training


def test_check_traces_the_step_and_a_detached_loss_is_refused():
    assert hal.check(Classifier(), training=True, inputs=batch()).ok
    model = Classifier()
    model.register_forward_hook(lambda module, inputs, result: result["loss"].detach())
    assert [problem.code for problem in hal.check(model, training=True, inputs=batch()).problems] == ["loss"]


def test_only_weights_that_nothing_else_can_see_leave_their_file(tmp_path):
    safetensors.torch.save_file({"0": torch.ones(3), "a": torch.ones(4), "b": torch.ones(4)}, tmp_path / "w")
    model = nn.ParameterDict(safetensors.torch.load_file(tmp_path / "w"))
    model["array"] = nn.Parameter(torch.from_numpy((array := torch.ones(5).numpy())[1:]))
    alias = model["b"].detach()
    assert all(parameter.data_ptr() % 64 for parameter in model.values())
    hal.compile(model, gradients=True, backend="torch")
    assert not model["a"].data_ptr() % 64
    assert (model["b"].data_ptr(), model["array"].data_ptr()) == (alias.data_ptr(), array[1:].ctypes.data)


def test_check_does_not_advise_a_fallback_that_training_lacks(plain):
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, inputs, result: result if result.sum() > 0 else -result)
    (problem,) = hal.check(model, backend=plain, gradients=True, inputs=torch.ones(1, 2)).problems
    assert "torch.compile" in problem.help and "fallback=True" not in problem.help
