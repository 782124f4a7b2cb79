"""Imports point one way, and the general code knows no feature."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
GENERAL = ["frontend", "verify", "graph", "sizes", "runtime", "compiler", "dispatch"]
# A part of the core imports only those that stand before it.
LAYERS = [
    *("errors", "pickles", "heap", "host", "quiet", "deadline", "stages", "_torch", "threads", "toolchain", "report"),
    *("contract", "config", "frontend", "verify", "graph", "sizes", "store", "registry", "plugin"),
    *("runtime", "compiler", "dispatch", "bench"),
    *("jobs.forward", "jobs.generate", "jobs.train", "jobs.auto", "jobs.partial"),
    *("integrations.transformers", "api", "integrations.dynamo", "integrations.lightning", "lightning"),
    *("demo", "conformance", "cli"),
]
FEATURE_WORDS = {
    *("generate", "generates", "generating", "generation", "prefill", "logits", "kv", "beam", "beams"),
    *("training", "trains", "trainable", "optimizer", "backward", "differentiated"),
    *("transformers", "huggingface", "lightning"),
}
PUBLIC = {"hal": "__init__.py", "hal.plugin": "plugin.py", "hal.graph": "graph/__init__.py"}


def imports(file):
    """Each module and name that is imported at run time."""
    tree = ast.parse(file.read_text())
    guarded = [node for node in ast.walk(tree) if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)]
    for_types = {inner for node in guarded for inner in ast.walk(node)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) and node not in for_types:
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node not in for_types:
            assert node.level == 0, f"{file} has a relative import"
            yield from ((node.module, alias.name) for alias in node.names)


def exported(module):
    listed = re.search(r"__all__ = (\[.*?\])", (ROOT / "hal" / PUBLIC[module]).read_text(), re.S)
    return ast.literal_eval(listed[1])


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).replace(".__init__", "")


MODULES = {module_name(file): file for file in (ROOT / "hal").rglob("*.py") if "template" not in file.parts}


def layer_of(module):
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"hal.{layer}.")), None)


def imported_modules(file):
    """Those of hal, as in `from hal.store import cache` too."""
    found = {f"{module}.{name}" if f"{module}.{name}" in MODULES else module for module, name in imports(file)}
    return found & MODULES.keys()


def identifiers(file):
    """Each name that the code defines or uses, with the expression that it is an attribute of."""
    for node in ast.walk(ast.parse(file.read_text())):
        owner = node.value if isinstance(node, ast.Attribute) else None
        for field in ("id", "attr", "name", "arg"):
            if isinstance(name := getattr(node, field, None), str):
                yield name, getattr(owner, "attr", getattr(owner, "id", None))


@pytest.mark.parametrize("layer", LAYERS)
def test_the_core_imports_downwards_and_names_no_vendor(layer):
    files = [file for module, file in MODULES.items() if layer_of(module) == layer]
    assert files
    for file in files:
        assert not any(module.startswith("hal_") for module, _ in imports(file)), f"{file} imports a plugin"
        above = set(LAYERS[LAYERS.index(layer) + 1 :])
        assert [module for module in imported_modules(file) if layer_of(module) in above] == [], file
        assert not re.findall(r"(?i)\b(?:poptorch|poplar|graphcore|jax|torch_mlir|onnx\w*)\b", file.read_text()), file


def test_every_part_of_the_core_has_a_layer():
    assert {module for module in MODULES if not layer_of(module)} == {
        "hal",
        "hal.__main__",
        "hal.jobs",
        "hal.integrations",
    }


def test_no_modules_import_each_other():
    waiting = {module: imported_modules(file) - {"hal", module} for module, file in MODULES.items()}
    while free := {module for module, needed in waiting.items() if not needed & waiting.keys()}:
        waiting = {module: needed for module, needed in waiting.items() if module not in free}
    assert {module: needed & waiting.keys() for module, needed in waiting.items()} == {}


@pytest.mark.parametrize("layer", GENERAL)
def test_the_general_code_names_no_feature(layer):
    """`training` may only be a module's own flag."""
    for file in (ROOT / "hal" / layer).rglob("*.py"):
        found = {
            name
            for name, owner in identifiers(file)
            if FEATURE_WORDS.intersection(re.findall("[a-z]+", re.sub("([A-Z][a-z])", r"_\1", name).lower()))
            and not (name == "training" and owner in ("self", "module", "model", "own", "layer"))
        }
        assert not found, file


def test_only_its_integration_imports_a_library():
    homes = {"transformers": "transformers", "huggingface_hub": "transformers", "lightning": "lightning"}
    homes.update(pytorch_lightning="lightning")
    for module, file in MODULES.items():
        used = {homes.get(imported.partition(".")[0]) for imported, _ in imports(file)} - {None}
        assert all(module.startswith(f"hal.integrations.{home}") for home in used), file


def test_what_only_an_ipu_needs_is_fenced_off():
    """Micro-batches, and steps that the backend takes by itself."""
    names = {"Batching", "Training", "read_weights", "release_optimizer"}
    fenced = ("hal.contract", "hal.plugin", "hal.registry", "hal.compiler.micro_batches", "hal.jobs.train.by_backend")
    users = [module for module, file in MODULES.items() if names.intersection(name for name, _ in identifiers(file))]
    assert users and [module for module in users if not module.startswith((*fenced, "hal.store"))] == []


@pytest.mark.parametrize("package", sorted(ROOT.glob("plugins/*/hal_*")), ids=lambda path: path.name)
def test_plugins_import_only_public_names(package):
    for file in package.rglob("*.py"):
        if sys.version_info < (3, 11) and package.name in ("hal_mhlo", "hal_ort"):
            file = package / "__init__.py"  # The rest may use syntax that this Python cannot parse.
        for module, name in imports(file):
            top = module.partition(".")[0]
            assert top == package.name or not top.startswith("hal_"), f"{file} imports another plugin"
            if top == "hal":
                assert module in PUBLIC and name in (None, *exported(module)), f"{file} imports {module}.{name}"
        assert not re.findall(r"\brequest\._\w+", file.read_text()), file


def test_the_core_keeps_torch_s_private_names_in_one_package():
    holders = (torch, torch.Tensor, torch.nn.Module(), torch.ops.aten.add.Tensor)
    private = {name for holder in holders for name in dir(holder) if re.match("_[a-zA-Z]", name)}
    for file in set((ROOT / "hal").rglob("*.py")) - set((ROOT / "hal" / "_torch").iterdir()):
        used = [module for module, name in imports(file) if re.match(r"torch\b.*\._[a-zA-Z]", f"{module}.{name}")]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                used += private.intersection([node.attr])
        assert not used, file
