"""What the tracked modules hold besides the values of their parameters and buffers."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ballast import _modes
from ballast._modules import EXTRA_STATE, MAIN, Modules
from ballast._values import Decoder, Encoder, FilledDecoder

_SCALARS = bool | int | float | str | None


def with_extra_state(module: nn.Module, method: str) -> dict[str, nn.Module]:
    """The layers that have their own `method`, by the state dict's key for their extra state."""
    return {
        f"{name}.{EXTRA_STATE}".lstrip("."): layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if getattr(type(layer), method) is not getattr(nn.Module, method)
    }


def set_extra_states(setters: Mapping[str, nn.Module], states: Mapping[str, Any]) -> None:
    """`states` is what the engine has read from a file."""
    for key, layer in setters.items():
        if key in states:
            text, tensors = states[key]
            layer.set_extra_state(FilledDecoder(tensors).decode(json.loads(text)))


class Changes:
    """How modes, frozen flags, shapes and plain attributes differ from when the loop began.

    Only the differences are saved, so an edit to the script still takes effect on a resume.
    """

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._first_tensors = self._plain_tensors()
        self._first = self._read()

    def _plain_tensors(self) -> dict[tuple[nn.Module, str], torch.Tensor]:
        return {
            (layer, key): value
            for layer in self._modules.layers.values()
            for key, value in vars(layer).items()
            if isinstance(value, torch.Tensor)
            if (id(vars(layer)), key) not in self._modules.written_by_passes
        }

    def _read(self) -> dict[str, dict[str, Any]]:
        modules = self._modules
        modules.refresh()
        # Their numbers, such as a cached length, may describe a tensor that is not saved.
        with_caches = modules.cache_owners() | {
            layer
            for (layer, key), tensor in self._plain_tensors().items()
            if self._first_tensors.get((layer, key)) is not tensor
        }
        return {
            "training": {name: layer.training for name, layer in modules.layers.items()},
            "requires_grad": {each.name: each.tensor.requires_grad for each in modules.parameters},
            "shapes": {
                each.name: None if is_lazy(each.tensor) else list(each.tensor.shape)
                for each in modules.parameters + modules.buffers
            },
            "attributes": {
                f"{name}.{key}": value
                for name, layer in modules.layers.items()
                if layer not in with_caches
                for key, value in vars(layer).items()
                if isinstance(value, _SCALARS) and key != "training"
                if (id(vars(layer)), key) not in modules.written_by_passes
            },
        }

    def _differences(self) -> dict[str, dict[str, Any]]:
        found = {
            kind: {
                name: value
                for name, value in sorted(values.items())
                if name not in self._first[kind] or repr(value) != repr(self._first[kind][name])
            }
            for kind, values in self._read().items()
        }
        return {kind: values for kind, values in found.items() if values}

    def save(self, encoder: Encoder) -> dict[str, Any]:
        differences = self._differences()
        return {"changed": encoder.encode(differences, "changed")} if differences else {}

    def load(self, saved: Mapping[str, Any], decoder: Decoder) -> None:
        """Before the tensors are filled, because a change of mode may write to them."""
        modules, own = self._modules, self._differences()
        changed = decoder.decode(saved.get("changed", {"dict": []}))
        wanted = {kind: first | changed.get(kind, {}) for kind, first in self._first.items()}
        for entry in modules.parameters + modules.buffers:
            _resize(entry.tensor, wanted["shapes"].get(entry.name))
        for entry in modules.parameters:
            entry.tensor.requires_grad = wanted["requires_grad"][entry.name]
        _modes.set_modes(
            [
                (layer, wanted["training"].get(name, layer.training))
                for name, layer in modules.layers.items()
            ]
        )
        for path in own.get("attributes", {}) | changed.get("attributes", {}):
            name, _, key = path.rpartition(".")
            if name not in modules.layers:
                continue
            if path in wanted["attributes"]:
                vars(modules.layers[name])[key] = wanted["attributes"][path]
            else:
                vars(modules.layers[name]).pop(key, None)
        modules.invalidate()


def _resize(tensor: Any, shape: list[int] | None) -> None:
    if shape is None:
        return
    if is_lazy(tensor):
        tensor.materialize(tuple(shape))
    elif list(tensor.shape) != shape:
        tensor.data = tensor.detach().new_empty(shape)


class ExtraStates:
    """What get_extra_state returns, in the form that import and export use."""

    def __init__(self, modules: Modules, device: torch.device, has_average: bool) -> None:
        self._modules, self._device = modules, device
        # So that the moving average loads as a whole state dict.
        self._main_prefixes = ["ema/", "model/"] if has_average else ["model/"]
        self._loading: list[tuple[nn.Module, Any]] = []

    def _layers(self) -> Iterator[tuple[str, nn.Module]]:
        for name, module in self._modules.named.items():
            if isinstance(module, nn.Module):
                for prefix in self._main_prefixes if name == MAIN else [f"state/{name}/"]:
                    for key, layer in with_extra_state(module, "get_extra_state").items():
                        yield prefix + key, layer

    def save(self, encoder: Encoder) -> dict[str, Any]:
        saved: dict[str, Any] = {}
        for name, layer in self._layers():
            value = layer.get_extra_state()
            if isinstance(value, torch.Tensor):
                saved.setdefault("extra_tensors", {})[name] = encoder.encode(value, name)
                continue
            inner = Encoder(self._device)
            saved.setdefault("extra_state", {})[name] = inner.encode(value, name)
            encoder.tensors |= {f"extra_state/{name}/{k}": v for k, v in inner.tensors.items()}
        return saved

    def begin_load(self, saved: Mapping[str, Any], decoder: Decoder) -> None:
        self._loading = []
        for name, layer in self._layers():
            if name in saved.get("extra_tensors", {}):
                self._loading.append((layer, decoder.decode(saved["extra_tensors"][name])))
            elif name in saved.get("extra_state", {}):
                inner = Decoder(self._device)
                self._loading.append((layer, inner.decode(saved["extra_state"][name])))
                decoder.tensors |= {f"extra_state/{name}/{k}": v for k, v in inner.tensors.items()}

    def end_load(self) -> None:
        for layer, value in self._loading:
            if type(layer).set_extra_state is not nn.Module.set_extra_state:
                layer.set_extra_state(value)
        self._loading = []
