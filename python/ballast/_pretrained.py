"""What the folder of a Transformers or PEFT model holds, for export and for loading an adapter.

checkpoint/pretrained.h reads these records. A library that the program has not imported has no
model here, so this imports neither.
"""

import copy
import dataclasses
import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ballast import _wrappers

_ADAPTER_CONFIG = "adapter_config.json"
_BASE_PATH = "base_model_name_or_path"
_PEFT_PREFIX = "base_model.model."

State = Mapping[str, torch.Tensor]


def _is_a(module: nn.Module, library: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def _is_peft_model(module: nn.Module) -> bool:
    return _is_a(module, "peft", "PeftModel")


def _has_adapter(module: nn.Module) -> bool:
    # Transformers' add_adapter and PEFT's inject_adapter_in_model leave the model unwrapped.
    return _is_peft_model(module) or bool("peft" in sys.modules and vars(module).get("peft_config"))


def _outermost(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if _has_adapter(module) or _is_a(module, "transformers.modeling_utils", "PreTrainedModel"):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, f"{prefix}{name}.")


def _model_files(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = str(model.dtype).removeprefix("torch.")
    # It would name a weights file that the folder does not have.
    vars(config).pop("transformers_weights", None)
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.compile_config = None
        files["generation_config.json"] = generation.to_json_string()
    return files


def _untied_keys(model: Any, state: State) -> list[str]:
    tied = getattr(model, "all_tied_weights_keys", {})
    return [key for key in state if key not in tied or state[key] is not state.get(tied[key])]


def _active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapters", model.peft_config)
    names: list[str] = list(active() if callable(active) else active)
    if len(names) != 1:
        raise ValueError(f"the adapters {names} are active, and a folder holds one")
    return names[0]


def _adapter_config(config: Any, base: nn.Module) -> dict[str, Any]:
    fields: dict[str, Any] = config.to_dict() | {"inference_mode": True}
    fields[_BASE_PATH] = fields[_BASE_PATH] or getattr(base, "name_or_path", None) or None
    if fields["task_type"] is None:
        name, library = type(base).__name__, type(base).__module__
        fields["auto_mapping"] = {"base_model_class": name, "parent_library": library}
    return fields


def _adapter_keys(model: nn.Module, adapter: str, state: State) -> dict[str, str]:
    """PEFT picks and renames the tensors, and their identity tells which key each had."""
    # An alias for each key, since tied keys share a tensor.
    aliases = {key: tensor.detach() for key, tensor in state.items()}
    keys = {id(tensor): key for key, tensor in aliases.items()}
    picked = sys.modules["peft"].get_peft_model_state_dict(
        model, state_dict=aliases, adapter_name=adapter, save_embedding_layers=False
    )
    # A prompt is computed, unless its encoder is only a table.
    prompt = [key for key in state if key.startswith(f"prompt_encoder.{adapter}.")]
    if len(prompt) == 1 and "prompt_embeddings" in picked:
        picked["prompt_embeddings"] = aliases[prompt[0]]
    if computed := [name for name, tensor in picked.items() if id(tensor) not in keys]:
        raise ValueError(f"PEFT computes {computed[0]} when it saves this kind of adapter")
    return {name: keys[id(tensor)] for name, tensor in sorted(picked.items())}


def _resized_embeddings(base: Any, path: str | None) -> list[nn.Parameter]:
    """As PEFT decides whether to save them, but without the network."""
    if not path or not _is_a(base, "transformers.modeling_utils", "PreTrainedModel"):
        return []
    try:
        first = type(base.config).from_pretrained(path, local_files_only=True)
    except (OSError, ValueError):
        return []
    old, new = (getattr(each.get_text_config(), "vocab_size", 0) for each in (first, base.config))
    if old == new:
        return []
    layers = [base.get_input_embeddings(), base.get_output_embeddings()]
    return [each for layer in layers if layer is not None for each in layer.parameters()]


@dataclasses.dataclass
class _Folder:
    """`tensors` gives the key in the module's state dict for each name in the weights file."""

    tensors: dict[str, str]
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    key_prefix: str = ""
    # The rest is an adapter's. PEFT loads any tensor of the base model that it finds in the file.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    file_prefix: str = ""
    base: dict[str, tuple[str, torch.Tensor]] = dataclasses.field(default_factory=dict)
    resized: set[str] = dataclasses.field(default_factory=set)
    trained: set[str] = dataclasses.field(default_factory=set)

    def save(self) -> dict[str, Any]:
        self.trained |= {name for name, (_, tensor) in self.base.items() if tensor.requires_grad}
        # Sets are sorted, since their order differs between processes.
        config = json.dumps(self.config, indent=2, sort_keys=True, default=sorted)
        return {
            "files": {_ADAPTER_CONFIG: config} if self.config else self.files,
            "tensors": self.tensors,
            "base_tensors": {k: self.base[k][0] for k in sorted(self.resized | self.trained)},
            "file_prefix": self.file_prefix,
            "key_prefix": self.key_prefix,
            "notes": self.notes,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        self.trained = self.base.keys() & saved.get("base_tensors", {})
        if self.config and _ADAPTER_CONFIG in saved.get("files", {}):
            # Each node may have the base model elsewhere, and all workers must save the same.
            self.config[_BASE_PATH] = json.loads(saved["files"][_ADAPTER_CONFIG])[_BASE_PATH]


def _adapter_folder(model: Any, state: State) -> _Folder:
    adapter, wrapped = _active_adapter(model), _is_peft_model(model)
    base, prefix = (model.get_base_model(), "") if wrapped else (model, _PEFT_PREFIX)
    keys = {name: _adapter_keys(model, name, state) for name in sorted(model.peft_config)}
    adapters = {id(state[key]) for each in keys.values() for key in each.values()}
    folder = _Folder(
        tensors={prefix + name: key for name, key in keys.pop(adapter).items()},
        notes=[f"left out the adapter {name}, which is not active" for name in keys],
        config=_adapter_config(model.peft_config[adapter], base),
        file_prefix=prefix,
        base={prefix + k: (k, v) for k, v in state.items() if id(v) not in adapters},
    )
    resized = set(map(id, _resized_embeddings(base, folder.config[_BASE_PATH])))
    folder.resized = {name for name, (_, tensor) in folder.base.items() if id(tensor) in resized}
    return folder


def _folder_of(module: nn.Module, prefix: str, model: nn.Module) -> _Folder:
    """`model` is the submodule at `prefix`."""
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    if _has_adapter(model):
        folder = _adapter_folder(model, state)
    else:
        folder = _Folder({key: key for key in _untied_keys(model, state)}, _model_files(model))

    def outer(key: str) -> str:
        return _wrappers.plain_name(module, prefix + key)

    folder.key_prefix = outer("")
    folder.tensors = {name: outer(key) for name, key in folder.tensors.items()}
    folder.base = {name: (outer(key), tensor) for name, (key, tensor) in folder.base.items()}
    if outside := [key for key in module.state_dict() if not key.startswith(prefix)]:
        folder.notes.append(f"left out what is outside {prefix[:-1]}, such as {outside[0]}")
    folder.save()  # So that what JSON cannot hold fails now.
    return folder


class Records:
    """Of the modules that are such a model, or hold one. A part of the program's state.

    They follow the script and not the checkpoint, as the models' settings do.
    """

    def __init__(self, named: Mapping[str, object]) -> None:
        self._folders: dict[str, _Folder] = {}
        # Training goes on without a folder. Export and loading then say why there is none.
        self._problems: dict[str, str] = {}
        for name, module in sorted(named.items()):
            if isinstance(module, nn.Module):
                self._add(name, module)

    def _add(self, name: str, module: nn.Module) -> None:
        found = dict(_outermost(module))
        # Such as a policy beside its reference model.
        found = {prefix: each for prefix, each in found.items() if _has_adapter(each)} or found
        if len(found) > 1:
            names = " and ".join(prefix[:-1] for prefix in found)
            self._problems[name] = f"it holds {names}. Give each model a name of its own"
        elif found:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._folders[name] = _folder_of(module, *found.popitem())
            except Exception as error:
                self._problems[name] = f"{error}. Use the library's own saving and loading"

    def save(self) -> dict[str, Any]:
        records = {name: each.save() for name, each in self._folders.items()}
        records |= {name: {"problem": text} for name, text in self._problems.items()}
        return {"pretrained": records} if records else {}

    def load(self, saved: Mapping[str, Any]) -> None:
        for name, folder in self._folders.items():
            folder.load(saved.get("pretrained", {}).get(name, {}))
