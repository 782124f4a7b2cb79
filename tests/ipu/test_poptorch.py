"""The PopTorch path. Tests that take `poptorch` run on the real SDK too; those that take `machine` look beneath it."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import hal
from hal_ipu import IncompatibleIPUConfigError
from support.ipu import LanguageModel, chain, on_ipu, places, tokens, train_in_eager

pytestmark = pytest.mark.filterwarnings("ignore::hal.HalWarning")

TWO = {"layers_per_ipu": [2, 2]}


@pytest.mark.parametrize("device", [None, "model"])
def test_inference_with_new_shapes_and_weights(poptorch, device):
    model, ids = LanguageModel(), tokens(6)
    options = {**TWO, "device_iterations": 3, "execution": "pipelined", "embedding_serialization_factor": 2}
    with on_ipu(model, ids, options, device=device) as compiled:
        assert compiled.report.verified
        torch.testing.assert_close(compiled(ids[:3]), model(ids[:3]), rtol=1e-4, atol=1e-4)
        compiled.load_state_dict(LanguageModel().state_dict())
        for batch in (ids[:3], ids):
            torch.testing.assert_close(compiled(batch), model(batch), rtol=1e-4, atol=1e-4)
        assert compiled.report.compilations == 2


def test_outputs_come_back_in_the_models_dtypes(poptorch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.AdaptiveMaxPool1d(1, return_indices=True)).double()
    x = torch.randn(2, 4).double()
    with on_ipu(model.eval(), x, precision="float32") as compiled:
        assert [result.dtype for result in compiled(x)] == [torch.float64, torch.int64]


def test_training_follows_the_scheduler_and_copies_weights_back(poptorch):
    model = LanguageModel(tied=False).train()
    eager = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, eager)]
    options = {**TWO, "gradient_accumulation_steps": 3, "embedding_serialization_factor": 2}
    options["recompute_checkpoint_every_layer"] = True
    with on_ipu(model, (tokens(6), tokens(6)), options, training=True, optimizer=optimizers[0]) as compiled:
        assert compiled.report.verified
        for _ in range(3):
            batch = (tokens(6), tokens(6))
            loss = train_in_eager(eager, optimizers[1], batch, 1, 3)[-1]
            torch.testing.assert_close(compiled(*batch)[1], loss, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] /= 2
    assert type(model) is LanguageModel


def test_offline_compiles_but_does_not_run(poptorch):
    with on_ipu(LanguageModel(), tokens(2), TWO, device="offline") as compiled:
        assert compiled.report.verified is None
        with pytest.raises(hal.UnavailableError, match="only compile"):
            compiled(tokens(2))


def test_blocks_follow_the_plan_and_stay_off_the_callers_model(machine):
    model = LanguageModel()
    on_ipu(model, tokens(2), {"layers_per_ipu": [1, 3], "embedding_serialization_factor": 4})
    assert [places(machine)[name] for name in ("table", "tower.0.down", "tower.1.up", "out")] == [0, 0, 1, 0]
    assert (machine.sessions[-1].graph.stages, machine.sessions[-1].graph.notes) == ([0, 1, 0], ["serialized in 4"])
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_training_options(machine):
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
    on_ipu(model, inputs, options, training=True, verify=False)
    expected = {
        "execution_mode": 0,
        "output_mode": 0,
        "available_memory_proportion": {0: 0.1, 1: 0.3},
        "random_seed": 0,
        "location_optimizer": {"onChip": 0, "useReplicatedTensorSharding": 1},
        "automaticLossScalingSettings.enabled": True,
        "partialsTypeMatMuls": "float",
    }
    session = machine.sessions[-1]
    assert {key: session.options[key] for key in expected} == expected
    assert (Path(session.options["cachePath"]).parent.name, session.graph.notes) == ("programs", ["checkpoint"] * 3)
    assert torch.get_rng_state().equal(state)


def test_half_precision_and_the_cache(machine, cache_folder):
    table = torch.nn.Embedding(12, 4).eval()
    assert on_ipu(table, tokens(2), precision="float16")(tokens(2)).dtype == torch.float32
    session = machine.sessions[-1]
    assert session.options["partialsTypeMatMuls"] == "half"
    assert [weight.dtype for weight in session.weights.values()] == [torch.float16]
    assert Path(session.options["cachePath"]).parent == cache_folder / "backends" / "ipu"
    on_ipu(table, tokens(2), cache=False)
    assert not machine.sessions[-1].options["enableEngineCaching"]


def test_variants_take_turns_and_closing_releases_the_device(machine):
    with on_ipu(LanguageModel(), tokens(4), {**TWO, "replication_factor": 4}) as compiled:
        for batch in (8, 4):
            compiled(tokens(batch))
            assert list(machine.attached.values()) == [8]
    assert machine.attached == {}


@pytest.mark.parametrize(
    ("text", "kind", "said"),
    [
        ("Out of memory on tile 0: 700000 bytes used", hal.CompileError, "move layers off IPU 1"),
        (
            "Unsupported ops found in compiled model: [aten::tril, aten::isinf]",
            hal.UnsupportedOperatorError,
            "aten::isinf",
        ),
        ("'poplar_stream_memory_allocation_error': too large", hal.CompileError, "lower device_iterations"),
        ("index out of range", IncompatibleIPUConfigError, r"may not match(?s:.*)ipu_config\.json"),
    ],
)
def test_failure_while_building(machine, tmp_path, text, kind, said):
    (tmp_path / "ipu_config.json").write_text('{"layers_per_ipu": [1, 3]}')
    machine.failures["compile"] = machine.Error(text)
    with pytest.raises(kind, match=said) as caught:
        hal.compile(LanguageModel(), tmp_path, inputs=tokens(2))
    assert caught.value.__cause__ is machine.failures["compile"]


def test_recovery_action_is_kept(machine):
    compiled = on_ipu(chain(1), "float32[1,4]")
    machine.failures["run"], machine.RecoverableError.recovery_action = (
        machine.RecoverableError("link down"),
        "LINK_RESET",
    )
    with pytest.raises(hal.ExecutionError, match="LINK_RESET") as caught:
        compiled(torch.ones(1, 4))
    machine.RecoverableError.recovery_action = "FULL_RESET"
    assert pickle.loads(pickle.dumps(caught.value)).recovery_action == "LINK_RESET"


def test_an_offline_compilation_is_saved_and_loads_only_with_trust(machine, tmp_path):
    model, ids = LanguageModel(), tokens(2)
    with on_ipu(model, ids, TWO, device="offline") as compiled:
        compiled.save(tmp_path / "saved")
    with pytest.raises(hal.ArtifactError, match="trust=True"):
        hal.load(tmp_path / "saved")
    with hal.load(tmp_path / "saved", trust=True) as loaded:
        torch.testing.assert_close(loaded(ids), model(ids))
        assert machine.sessions[-1].loaded and loaded.report.compilations == 0


def test_a_long_report_of_running_out_of_memory_is_read_from_its_file(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "poptorch_error.log").write_text("Out of memory on tile 7: 700000 bytes used" + "\ndetail" * 100)
    machine.failures["compile"] = machine.Error("'popart_exception': See poptorch_error.log for details")
    with pytest.raises(hal.CompileError, match=r"does not fit.*tile 7") as caught:
        on_ipu(LanguageModel(), (tokens(2), tokens(2)), training=True)
    assert "recompute" not in caught.value.help  # There is no pipeline.


def test_an_artifact_does_not_hold_the_examples(poptorch, tmp_path):
    secret = torch.randn(3, 4)
    on_ipu(chain(2), secret, device="offline").save(tmp_path / "saved")
    files = [file.read_bytes() for file in (tmp_path / "saved").iterdir()]
    assert not any(secret[0].numpy().tobytes() in content for content in files)


def test_two_models_take_turns_only_where_both_do_not_fit(machine):
    model, ids, four = LanguageModel(), tokens(2), {**TWO, "replication_factor": 2}
    with on_ipu(model, ids, four) as first, on_ipu(model, ids, four) as second:
        assert [*machine.attached.values()] == [4, 4]
        with on_ipu(model, ids, four) as third:
            for each in (first, second, third, first):
                torch.testing.assert_close(each(ids), model(ids))


def test_a_model_gives_way_where_another_process_holds_ipus_unseen(machine):
    machine.attached["another process"] = 7
    models, x = [chain(1), chain(2)], torch.randn(2, 4)
    compiled = [on_ipu(model, x) for model in models]
    for index in (0, 1, 0):
        torch.testing.assert_close(compiled[index](x), models[index](x))
    with pytest.raises(hal.UnavailableError, match="Failed to acquire"):
        on_ipu(chain(2), x, {"layers_per_ipu": [1, 1]})
    torch.testing.assert_close(compiled[0](x), models[0](x))


def test_torch_compile_reaches_the_ipu_on_any_torch(machine):
    model, x = chain(2), torch.randn(2, 4)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=hal.dynamo_backend(backend="ipu"))(x), model(x))
        assert machine.transfers["run"]
        torch._dynamo.reset()
        by_name = torch.compile(model, backend="hal", options={"backend": "ipu"})
        if torch.__version__ >= "2.1":
            torch.testing.assert_close(by_name(x), model(x))
        else:
            with pytest.raises(hal.ConfigError, match=r"drops the options(?s:.*)hal\.dynamo_backend"):
                by_name(x)
