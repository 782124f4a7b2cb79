"""The cache that transformers' loop sees, while the keys and values are on the device."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from hal.integrations.transformers.caches import as_cache, check_cache, keeps_every_token, own_part, past_of, refill
from hal.integrations.transformers.compiled import CompiledSteps
from hal.integrations.transformers.releases import check_release
from hal.integrations.transformers.tuple_caches import TupleCache
from hal.jobs.generate.decoder import Decoder
from hal.jobs.generate.library import Memory, Past, Tokens

_CACHE_SETTINGS = (
    "_is_user_defined",
    "activate_past_recording",
    "get_max_cache_shape",
    "get_max_length",
    "get_recurrent_states_to_keep",
    "is_recording_past",
)
"""Members of the library's cache that do not depend on its keys and values. The loop may use them for each token."""


class CarriedCache:
    """The loop's view of a KV cache on the device. `given` is transformers' own cache, filled only when it is read.

    This object passes for `given`, and has all of its members. The methods defined here need no copy from the device.
    """

    is_compileable, is_croppable = False, True

    def __init__(self, given: Any, steps: CompiledSteps, may_go_back: bool = False) -> None:
        """If it `may_go_back` by any number of tokens, its layers with a sliding window keep every token."""
        self.given, self._steps, self._may_go_back = as_cache(given), steps, bool(may_go_back)
        self.decoder: Decoder | None = None
        self.rehearsed = 0
        """Tokens that only count towards its length. See `Generation.rehearse`."""
        self._is_written = True

    def decoder_for(self, tokens: Tokens, memory: Memory) -> Decoder:
        """The decoder that is about to add tokens like these."""
        if self.decoder is None:
            check_release()
            check_cache(self.given)
            own, length = own_part(self.given), self.get_seq_length()
            past = past_of(own) if length else Past({}, {})
            self.decoder = self._steps.start(tokens, memory, past, length, self._may_go_back or keeps_every_token(own))
        self._is_written = False
        return self.decoder

    def leave_device(self) -> Any:
        """`as_given()`. The next step starts from that again, so the caller may change it."""
        given, self.decoder = self.as_given(), None
        return given

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The number of tokens so far."""
        return self.rehearsed + (int(self.given.get_seq_length()) if self.decoder is None else self.decoder.length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams stay with their own prompt, so cross-attention's part need not move."""
        if self.decoder is None:
            self.given.reorder_cache(beam_idx)
            return
        with self._steps.unwatched():
            self.decoder.reorder(beam_idx)
        self._is_written = False

    def crop(self, tokens: int) -> None:
        """Drop so many tokens, if the number is negative; or else keep so many."""
        if self.decoder is None:
            self.given.crop(tokens)
            return
        self.decoder.truncate(tokens if tokens > 0 else self.decoder.length + tokens)
        self._is_written = False

    def written(self) -> Any:
        """`given`, brought up to date from the device."""
        if self.decoder is not None and self.decoder.latest is not None and not self._is_written:
            own, crossing = self.decoder.read()
            refill(own_part(self.given), own, self.decoder.length)
            if crossing:
                refill(self.given.cross_attention_cache, Past(crossing, {}), 0)
                self.given.is_updated = dict.fromkeys(crossing, True)
            self._is_written = True
        return self.given

    def as_given(self) -> Any:
        """`written()`, in the form that the installed release of transformers uses."""
        return self.written().as_given() if isinstance(self.given, TupleCache) else self.written()

    def __getitem__(self, layer: int) -> tuple[Tensor]:
        """Older releases read the number of tokens from the shape of the first keys."""
        if layer:
            raise IndexError(layer)
        return (torch.empty(1, 1, self.get_seq_length(), 1, device="meta"),)

    def __getattr__(self, name: str) -> Any:
        if name == "given" or name.startswith("__"):  # As while it is copied.
            raise AttributeError(name)
        if name in _CACHE_SETTINGS:
            return getattr(self.given, name)
        if inspect.isfunction(getattr(type(self.given), name, None)):
            return functools.partial(self._call_on_host, name)
        if not hasattr(type(self.given), name) and name not in vars(self.given):
            raise AttributeError(f"a {type(self.given).__name__} has no {name}")
        return getattr(self.written(), name)

    def _call_on_host(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self.leave_device()
        return getattr(self.given, method)(*args, **kwargs)

    def __len__(self) -> int:
        return len(self.written().layers) if isinstance(self.given, TupleCache) else len(self.written())

    def __bool__(self) -> bool:
        return True  # Otherwise Python would ask `__len__`, which copies the cache.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The loop finds the parts of an encoder-decoder's cache by `isinstance`."""
        return CarriedCache if isinstance(self.given, TupleCache) else type(self.given)
