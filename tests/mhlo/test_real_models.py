import pytest
import torch
import transformers
from PIL import Image

import hal
from hal.conformance.case import expect
from hal.integrations.transformers.loading import load_pretrained
from support.commands import run_hal, run_python
from support.hub import IMAGE_MODELS, MORE_MODELS, TEXT_MODELS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("runtime", ["xla", "iree"])
@pytest.mark.parametrize("name", TEXT_MODELS + IMAGE_MODELS)
def test_command_line(capfd, name, runtime):
    report = run_hal(capfd, "compile", f"hf:{name}", "--set", f"runtime={runtime}", "--json").json
    assert (report["verified"], report["second_input"], report["fallback_ops"]) == (True, "checked", [])


@pytest.mark.parametrize("name", MORE_MODELS)
def test_more_architectures(capfd, name):
    report = run_hal(capfd, "compile", f"hf:{name}", "--json").json
    assert (report["verified"], report["route"], report["fallback_ops"]) == (True, "stablehlo-xla", [])


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_tokenizer_output_of_two_lengths(name):
    model, tokenizer = load_pretrained(name, trust=False), transformers.AutoTokenizer.from_pretrained(name)
    compiled = hal.compile(model)
    for text in ("I love you", "A longer sentence gives a second signature."):
        batch = tokenizer(text, return_tensors="pt")
        with torch.no_grad():
            expect(compiled(**batch), model(**batch))


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_processor_output(name):
    model, processor = (
        load_pretrained(name, trust=False),
        transformers.AutoImageProcessor.from_pretrained(name),
    )
    batch = processor(Image.radial_gradient("L").convert("RGB"), return_tensors="pt")
    with torch.no_grad():
        expect(hal.compile(model, inputs=batch)(**batch), model(**batch))


@pytest.mark.parametrize(
    ("name", "argument", "shapes"),
    [
        (TEXT_MODELS[0], "input_ids", [(3, 41), (1, 1), (4, 7)]),
        (IMAGE_MODELS[0], "pixel_values", [(3, 3, 200, 211), (1, 3, 31, 90)]),
        ("facebook/wav2vec2-base-960h", "input_values", [(2, 15001), (1, 7777)]),
    ],
)
def test_a_dynamic_artifact_is_right_on_other_sizes_in_another_process(name, argument, shapes, tmp_path, capfd):
    assert run_hal(capfd, "compile", f"hf:{name}", "--dynamic", "-o", tmp_path / "m.hal").code == 0
    done = run_python(
        f"""
        import torch, hal
        from hal.integrations.transformers.loading import load_pretrained

        torch.manual_seed(0)
        loaded, model = hal.load({str(tmp_path / "m.hal")!r}), load_pretrained({name!r}, False)
        for shape in {shapes}:
            inputs = {{{argument!r}: torch.randn(shape)}}
            if {argument!r} == "input_ids":
                ids = torch.randint(1000, 2000, shape)
                inputs = {{"input_ids": ids, "attention_mask": (ids > 1200).long(), "token_type_ids": ids % 2}}
            torch.testing.assert_close(loaded(**inputs)[0], model(**inputs)[0], rtol=1e-3, atol=1e-3)
        assert loaded.config.model_type == model.config.model_type and loaded.processor is not None
        """
    )
    assert done.code == 0, done.err
