"""The PopTorch path. Tests that take `poptorch` run on the real SDK too; those that take `double` look inside it."""

import copy
import pickle

import pytest
import torch
import transformers

import hal
from hal_ipu import IncompatibleIPUConfigError
from support.ipu import LanguageModel, chain, tokens, train_in_eager

pytestmark = pytest.mark.filterwarnings("ignore::hal.HalWarning")

TWO = {"layers_per_ipu": [2, 2]}


def compile(model, inputs, options=None, **config):
    return hal.compile(model, backend="ipu", inputs=inputs, options=options, **config)


@pytest.mark.parametrize("device", [None, "model"])
def test_inference_with_new_shapes_and_weights(poptorch, device):
    model, ids = LanguageModel(), tokens(6)
    options = {**TWO, "device_iterations": 3, "execution": "pipelined", "embedding_serialization_factor": 2}
    with compile(model, ids, options, device=device) as compiled:
        assert compiled.report.verified
        torch.testing.assert_close(compiled(ids[:3]), model(ids[:3]), rtol=1e-4, atol=1e-4)
        compiled.load_state_dict(LanguageModel().state_dict())
        for batch in (ids[:3], ids):
            torch.testing.assert_close(compiled(batch), model(batch), rtol=1e-4, atol=1e-4)
        assert compiled.report.compilations == 2


def test_outputs_come_back_in_the_models_dtypes(poptorch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.AdaptiveMaxPool1d(1, return_indices=True)).double()
    x = torch.randn(2, 4).double()
    with compile(model.eval(), x, precision="float32") as compiled:
        assert [result.dtype for result in compiled(x)] == [torch.float64, torch.int64]


def test_bert(poptorch):
    config = transformers.BertConfig(vocab_size=12, hidden_size=8, num_hidden_layers=4, num_attention_heads=2)
    with compile(transformers.BertForMaskedLM(config).eval(), {"input_ids": tokens(2)}, TWO) as compiled:
        assert compiled.report.verified


def test_training_follows_the_scheduler_and_copies_weights_back(poptorch):
    model = LanguageModel(tied=False).train()
    eager = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, eager)]
    options = {**TWO, "gradient_accumulation_steps": 3, "embedding_serialization_factor": 2}
    options["recompute_checkpoint_every_layer"] = True
    with compile(model, (tokens(6), tokens(6)), options, training=True, optimizer=optimizers[0]) as compiled:
        assert compiled.report.verified
        for _ in range(3):
            batch = (tokens(6), tokens(6))
            loss = train_in_eager(eager, optimizers[1], batch, 1, 3)[-1]
            torch.testing.assert_close(compiled(*batch)[1], loss, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] /= 2
        with pytest.raises(hal.InputError, match="one input signature"):
            compiled(tokens(3), tokens(3))
    assert type(model) is LanguageModel


def test_offline_compiles_but_does_not_run(poptorch):
    with compile(LanguageModel(), tokens(2), TWO, device="offline") as compiled:
        assert compiled.report.verified is None
        with pytest.raises(hal.UnavailableError, match="only compile"):
            compiled(tokens(2))


def test_blocks_follow_the_plan_and_stay_off_the_callers_model(double):
    model = LanguageModel()
    compile(model, tokens(2), {"layers_per_ipu": [1, 3], "embedding_serialization_factor": 4})
    assert double.executors[-1].blocks == {"table": 0, "tower.0": 0, "tower.1": 1, "tower.2": 1, "tower.3": 1, "out": 0}
    assert set(double.serialized) == {("OutputChannels", 4)}
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_training_options(double):
    options = {
        **TWO,
        "gradient_accumulation_steps": 5,
        "replication_factor": 2,
        "matmul_proportion": [0.1, 0.3],
        "seed": 0,
    }
    options.update(optimizer_state_offchip=True, replicated_tensor_sharding=True, recompute_checkpoint_every_layer=True)
    options.update(auto_loss_scaling=True, executable_cache_dir="programs")
    inputs = (tokens(10), tokens(10))
    model = LanguageModel()
    state = torch.get_rng_state()
    compile(model, inputs, options, training=True, verify=False)
    made = double.executors[-1].options
    assert (type(made.strategy), made.output_mode) == (double.PipelinedExecution, double.OutputMode.Final)
    assert (made.proportions, made.cache, made.random_seed) == ({"IPU0": 0.1, "IPU1": 0.3}, "programs", 0)
    assert (made.TensorLocations.optimizer.on_chip, made.TensorLocations.optimizer.sharded) == (False, True)
    assert (made.Training.loss_scaling, made.Precision.partials, len(double.checkpoints)) == (True, torch.float32, 3)
    assert torch.get_rng_state().equal(state)


def test_half_precision_and_the_cache(double, tmp_path):
    table = torch.nn.Embedding(12, 4).eval()
    assert compile(table, tokens(2), precision="float16")(tokens(2)).dtype == torch.float32
    executor = double.executors[-1]
    assert executor.options.Precision.partials == next(executor.model.parameters()).dtype == torch.float16
    assert executor.options.cache == str(tmp_path / "cache" / "backends" / "ipu")
    compile(table, tokens(2), cache=False)
    assert double.executors[-1].options.cache is None


def test_variants_take_turns_and_closing_releases_the_device(double):
    with compile(LanguageModel(), tokens(4), {**TWO, "replication_factor": 4}) as compiled:
        for batch in (8, 4):
            compiled(tokens(batch))
            assert list(double.attached.values()) == [8]
        with pytest.raises(hal.UnavailableError, match="Failed to acquire"):
            compile(chain(1), "float32[1,4]")
    assert double.attached == {}


@pytest.mark.parametrize(
    ("text", "kind", "said"),
    [
        ("Out of memory on tile 0: 700000 bytes used", hal.CompileError, "move layers off IPU 1"),
        (
            "Unsupported ops found in compiled model: [aten::tril, aten::isinf]",
            hal.UnsupportedOperatorError,
            "aten::isinf",
        ),
        ("index out of range", IncompatibleIPUConfigError, r"may not match(?s:.*)ipu_config\.json"),
    ],
)
def test_failure_while_building(double, tmp_path, text, kind, said):
    (tmp_path / "ipu_config.json").write_text('{"layers_per_ipu": [1, 3]}')
    double.failures["compile"] = double.Error(text)
    with pytest.raises(kind, match=said) as caught:
        hal.compile(LanguageModel(), tmp_path, inputs=tokens(2))
    assert caught.value.__cause__ is double.failures["compile"]


def test_recovery_action_is_kept(double):
    compiled = compile(chain(1), "float32[1,4]")
    double.failures["run"], double.RecoverableError.recovery_action = double.RecoverableError("link down"), "LINK_RESET"
    with pytest.raises(hal.ExecutionError, match="LINK_RESET") as caught:
        compiled(torch.ones(1, 4))
    double.RecoverableError.recovery_action = "FULL_RESET"
    assert pickle.loads(pickle.dumps(caught.value)).recovery_action == "LINK_RESET"


def test_an_offline_compilation_is_saved_and_loads_only_with_trust(double, tmp_path):
    model, ids = LanguageModel(), tokens(2)
    with compile(model, ids, TWO, device="offline") as compiled:
        compiled.save(tmp_path / "saved")
    with pytest.raises(hal.ArtifactError, match="trust=True"):
        hal.load(tmp_path / "saved")
    with hal.load(tmp_path / "saved", trust=True) as loaded:
        torch.testing.assert_close(loaded(ids), model(ids))
        assert double.executors[-1].loaded and loaded.report.compilations == 0
