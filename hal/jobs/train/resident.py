"""What steps leave on a device, and when the caller's model and optimizer get it back."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from contextlib import contextmanager
from typing import Any, Callable, Iterator, MutableMapping

import torch
from torch import nn
from torch.optim import Optimizer

from hal._torch.autograd import mark_stepped
from hal._torch.eager import MODULE_TABLES
from hal.frontend.isolation import is_isolated
from hal.stages import uninterrupted

_latest: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Resident]] = weakref.WeakKeyDictionary()
"""For each model, the resident that trained it last."""


class Resident(ABC):
    """One compiled model's weights and optimizer state, while the device has newer ones than the caller."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, syncs_weights: bool) -> None:
        self.optimizer = optimizer
        self._model, self._is_lazy = model, not syncs_weights
        self._lock = threading.RLock()
        self._hooks: list[Any] = []

    def take_over(self) -> None:
        """Before a step: another compiled form of the model must first write back what it has trained."""
        latest = _latest.get(self._model)
        other, _latest[self._model] = latest and latest(), weakref.ref(self)
        if isinstance(other, Resident) and other is not self:
            other.sync_weights()

    def sync_weights(self, keeps_hooks: bool = False) -> None:
        """Write the weights that are on the device into the model's parameters."""
        with self._atomic():
            self._write_weights()
            while self._hooks and not keeps_hooks:
                self._hooks.pop().remove()

    def sync(self) -> None:
        """Bring the optimizer's state back too. The next step starts from the caller's tensors."""
        with self._atomic():
            self.sync_weights()
            self._release()

    @abstractmethod
    def _write_weights(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    def _after_step(self) -> None:
        mark_stepped(self.optimizer)
        if not self._is_lazy:
            self._write_weights()
        elif not self._hooks:
            self._hooks = [_add_hook(module, self) for module in self._model.modules()]

    @contextmanager
    def _atomic(self) -> Iterator[None]:
        with self._lock, uninterrupted(), torch.inference_mode(False), torch.no_grad():
            yield


class LazyOptimizerState(MutableMapping[Any, Any]):
    """An optimizer's `state` while the real one is on a device. Its first use calls `sync`, which fills `state`."""

    def __init__(self, state: Any, sync: Callable[[], None]) -> None:
        self.state, self._sync = state, sync

    def restored(self) -> Any:
        """The real state."""
        self._sync()
        return self.state

    def __getitem__(self, parameter: Any) -> Any:
        return self.restored()[parameter]

    def __setitem__(self, parameter: Any, state: Any) -> None:
        self.restored()[parameter] = state

    def __delitem__(self, parameter: Any) -> None:
        del self.restored()[parameter]

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self.restored()

    def __iter__(self) -> Iterator[Any]:
        yield from self.restored()

    def __len__(self) -> int:
        return len(self.restored())

    def __repr__(self) -> str:
        return repr(self.restored())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.restored().__reduce_ex__(protocol)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self.restored().get(parameter, default)


def _add_hook(module: nn.Module, resident: Resident) -> Any:
    """A copy or a pickle takes a module's attributes in their order, so the weights are put after the hooks."""
    attributes = vars(module)
    for table in MODULE_TABLES if next(reversed(attributes)) not in MODULE_TABLES else ():
        attributes[table] = attributes.pop(table)
    return module.register_state_dict_pre_hook(_Hook(resident))


class _Hook:
    """Syncs the weights before a module's `state_dict`, and as the module is copied. The copy's hook does nothing."""

    def __init__(self, resident: Resident | None = None) -> None:
        self._resident = resident

    def __call__(self, *arguments: Any) -> None:
        if self._resident is not None:
            self._resident.sync_weights(keeps_hooks=True)  # torch is iterating over the hooks.

    def __reduce__(self) -> Any:
        if not is_isolated():  # hal's own shadows share the weights' memory.
            self()
        return _Hook, ()
