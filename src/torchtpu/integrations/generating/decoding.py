"""Stands for the model within one run of a decoding loop."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from torchtpu.capture.step import CapturedStep
from torchtpu.integrations.generating import layouts
from torchtpu.integrations.generating.rooms import Progress, Room, Rooms
from torchtpu.runtime import events
from torchtpu.runtime.lru import Lru

_MOST_LAYOUTS = 32


class _Steps(Lru[Hashable, CapturedStep]):
    """Kept on the model, from one `generate` to the next. A copy of the model starts afresh."""

    def __init__(self) -> None:
        super().__init__(_MOST_LAYOUTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Decoding:
    def __init__(self, model: Any, cache: Any, plain_call: Any) -> None:
        self._model, self._cache, self._plain_call = model, cache, plain_call
        self._rooms: Rooms | None = None
        self._has_stopped = self._has_stepped = False
        self._shapes: list[torch.Size] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return False

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        prepare = functools.partial(self._model.prepare_inputs_for_generation, *args, **kwargs)
        if self._has_stopped:
            return prepare()
        if self._rooms is None or self._rooms.are_full:
            self.finish()
            if not (rooms := Rooms(self._cache)).are_possible:
                self._stop("its cache is of a kind that cannot be given fixed shapes")
                return prepare()
            self._rooms, self._shapes = rooms, None
            rooms.make()
        inputs = prepare()
        if reason := self._choose_step(inputs):
            self._stop(reason)
            return prepare()
        self._prepare, self._prepared = prepare, {*inputs}
        return inputs

    def _choose_step(self, inputs: dict[str, Any]) -> str | None:
        """Gives the reason if there is none."""
        assert self._rooms
        if inputs.get("cache") is not self._cache:
            return "the model replaces its cache"
        self._tensors: list[torch.Tensor] = []
        others = {name: value for name, value in inputs.items() if name != "cache"}
        try:
            given = layouts.layout_of(others, self._tensors)
            shapes = [tensor.shape for tensor in self._tensors]
            cached = layouts.layout_of(self._cache, self._tensors)
        except layouts.Unknown as unknown:
            return str(unknown)
        if self._shapes not in (None, shapes):
            return "one of its inputs grows with each token"
        self._shapes = shapes
        if (steps := vars(self._model).get("_tpu_steps")) is None:
            steps = self._model._tpu_steps = _Steps()
        # With one step for all sizes of room, a capture would pad the rooms once more.
        key = given, cached, self._rooms.sizes
        if (step := steps.get(key)) is None:
            function = _step_for(given, cached, (*self._rooms.progress.firsts,))
            step = steps.put(key, CapturedStep(function, warns=False))
        self._step = step
        return None

    def __call__(self, **inputs: Any) -> Any:
        if not self._rooms:
            return self._plain_call(**inputs)
        progress, cache = self._rooms.progress, self._cache
        numbers = torch.tensor([progress.length, *progress.firsts.values()]).to("tpu")
        tensors, self._tensors = self._tensors, []
        try:
            kind, outputs, changes = self._step((self._model, numbers, *tensors), {})
        except Exception as error:
            if self._has_stepped or not self._rooms.can_repeat_a_step:
                raise
            # A model may claim to take a static cache, and refuse it in some configuration.
            self._stop(f"it fails with a cache of fixed shape: {error}")
            added = {name: x for name, x in inputs.items() if name not in self._prepared}
            return self._plain_call(**self._prepare(), **added)
        self._has_stepped = True
        if changes:
            vars(cache).update(vars(layouts.built(changes.layout, iter(changes.tensors), progress)))
        if changes and changes.is_uneven:
            self._stop("its layers do not each add one token to the cache")
        else:
            progress.length += 1
        if self._rooms and self._step.has_given_up:
            self._stop("it could not be recorded")
        return kind(**outputs, cache=cache)

    def _stop(self, reason: str) -> None:
        events.note(events.Kind.NO_REPLAY, "of generate's step", reason)
        self._has_stopped = True
        self.finish()

    def finish(self) -> None:
        rooms, self._rooms = self._rooms, None
        if rooms:
            rooms.give_back()


class _Changes(NamedTuple):
    """The cache, after a step that did more than write to its tensors."""

    layout: Hashable
    tensors: list[torch.Tensor]
    is_uneven: bool


def _step_for(given: Hashable, cached: Hashable, windows: tuple[int, ...]) -> Any:
    """Its cache is made anew around the tensors, so that one recording serves every call."""

    def decoding_step(model: Any, numbers: torch.Tensor, *tensors: torch.Tensor) -> Any:
        length, *firsts = numbers.unbind()
        progress, flat = Progress(length, dict(zip(windows, firsts, strict=True))), iter(tensors)
        inputs, cache = (layouts.built(each, flat, progress) for each in (given, cached))
        outputs = model(**inputs, cache=cache, return_dict=True)

        layers = getattr(cache, "self_attention_cache", cache).layers
        rooms = [layer for layer in layers if isinstance(layer, Room)]
        is_uneven = any(room.added != 1 for room in rooms)
        for room in () if is_uneven else rooms:
            room.added = 0
        after: list[torch.Tensor] = []
        layout = layouts.layout_of(cache, after)
        is_same = layout == cached and all(
            a is b for a, b in zip(after[::-1], tensors[::-1], strict=False)
        )
        others = {name: value for name, value in outputs.items() if name != "cache"}
        return (
            type(outputs),
            others,
            None if is_same and not is_uneven else _Changes(layout, after, is_uneven),
        )

    return decoding_step
