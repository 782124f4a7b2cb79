import logging
import sys

import pytest
import torch

import hal
from hal import plugin
from hal.plugin import Backend, Device, Executable, hookimpl
from hal.registry import loading
from support.commands import run_hal
from support.models import mlp

X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(loading, "_registry", None)


class Notebook(Executable):
    @hookimpl
    def hal_backend(self):
        return Backend("notebook")

    @hookimpl
    def hal_devices(self):
        return [Device("chip")]

    @hookimpl
    def hal_compile(self, request):
        self.module = request.module
        return self

    def run(self, inputs):
        return self.module(*inputs)


def test_a_plugin_is_registered_replaced_and_removed_in_the_process():
    assert plugin.register(Notebook()) == "notebook"
    assert hal.compile(mlp(), backend="notebook", inputs=X).report.verified
    with pytest.raises(hal.PluginError, match=r"(?s)duplicate backend.*unregister"):
        plugin.register(Notebook())
    plugin.unregister("notebook")
    assert "notebook" not in [device.backend for device in hal.devices()]
    plugin.register(Notebook())
    with pytest.raises(hal.PluginError, match="implements no hook"):
        plugin.register(object())


def test_a_plugin_that_is_switched_off_says_so_and_is_not_imported(site, monkeypatch):
    module = site.install("bomb", "raise SystemExit")
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "Bomb, stablehlo")
    plugin.disable("torch")
    reasons = {device.backend: device.reason for device in hal.devices()}
    assert all("switched off" in reasons[name] for name in ("bomb", "mhlo", "torch")) and module not in sys.modules
    with pytest.raises(hal.UnavailableError, match="switched off"):
        hal.compile(mlp(), backend="torch")
    with pytest.raises(hal.BackendNotFoundError, match="did you mean 'ipu'"):
        plugin.disable("ipus")


def test_a_plugin_that_is_no_backend_wraps_hooks_and_sets_policy(caplog):
    class Audit:
        @hookimpl(wrapper=True)
        def hal_compile(self, request):
            logging.getLogger("audit").warning("compiling on %s", request.device.backend)
            return (yield)

        @hookimpl
        def hal_validate_config(self, request):
            if not request.config.verify:
                yield hal.ConfigError("verification must stay on here")

    plugin.register(Audit())
    assert hal.compile(mlp(), backend="torch", inputs=X).report.verified
    assert caplog.messages == ["compiling on torch"]
    with pytest.raises(hal.ConfigError, match="must stay on"):
        hal.compile(mlp(), backend="torch", verify=False)


def test_a_newer_contract_is_named_even_if_its_hooks_take_unknown_arguments(site):
    newer = """
    @hookimpl
    def hal_backend():
        return Backend("future", contract=CONTRACT_VERSION + 1)

    @hookimpl
    def hal_compile(request, wormhole): ...
    """
    site.backend("future", newer)
    assert "upgrade hal" in next(device.reason for device in hal.devices() if device.backend == "future")


@pytest.mark.parametrize("name", ["Acme", "../up", "a b", "9lives", "acme-", "auto", "mhlo", "native", "x" * 41, "old"])
def test_new_plugin_refuses_a_bad_name_or_an_existing_folder(capfd, tmp_path, monkeypatch, name):
    (tmp_path / "hal-old").mkdir()
    monkeypatch.chdir(tmp_path)
    assert run_hal(capfd, "new-plugin", name).code == 2
    assert list(tmp_path.rglob("*")) == [tmp_path / "hal-old"]


if sys.version_info >= (3, 11):

    def test_a_new_plugin_runs_the_graph(capfd, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        assert run_hal(capfd, "new-plugin", "big-chip", "--json").json == {"path": "hal-big-chip"}
        monkeypatch.syspath_prepend(tmp_path / "hal-big-chip")
        plugin.register(__import__("hal_big_chip"))
        model = mlp()
        fast = hal.compile(model, backend="big-chip", inputs=X)
        fast.save(tmp_path / "saved")
        expected = model(X)
        monkeypatch.delattr(torch.nn.Linear, "forward")
        torch.testing.assert_close((fast(X), hal.load(tmp_path / "saved")(X)), (expected, expected))
