"""What an optimizer has as its `state` while the real one is on a device."""

from __future__ import annotations

from typing import Any, Callable, Iterator, MutableMapping


class StandInState(MutableMapping[Any, Any]):
    """Its first use calls `sync`, which fills `state` and gives that back to the optimizer."""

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
