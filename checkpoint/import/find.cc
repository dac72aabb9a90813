#include "checkpoint/import/find.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <set>

#include "checkpoint/import/dcp_folder.h"
#include "checkpoint/import/layouts.h"
#include "checkpoint/import/safetensors_file.h"
#include "checkpoint/import/torch_tensor.h"
#include "checkpoint/json.h"
#include "checkpoint/manifest.h"
#include "checkpoint/modules.h"
#include "checkpoint/pretrained.h"
#include "checkpoint/reader.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"

namespace ballast {
namespace {

using Folder = std::shared_ptr<Store>;

// Accelerate, and so Transformers' Trainer, saves an FSDP run as two distributed checkpoints.
constexpr char kFsdpModelName[] = "pytorch_model_fsdp_0";
constexpr char kFsdpOptimizerName[] = "optimizer_0";

std::string WhatItIs(std::string_view start) {
  using namespace std::string_view_literals;
  static constexpr auto kSigns = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`"},
      {"<", "an HTML or XML page, most likely the error page of a failed download"},
      {"\x1f\x8b", "compressed with gzip. Unpack it first"},
      {"GGUF", "a GGUF file"},
      {"\x89HDF", "an HDF5 file, as Keras writes"},
      {"\x93NUMPY", "a NumPy array"},
      {"\x80", "a plain pickle, not one from torch.save"},
      {"{", "JSON, not weights"},
      {"\0\0\0\0\0\0\0\0"sv, "all zeros at its start: a download that never finished?"},
  });
  if (start.empty()) return "it is empty";
  if (start.size() > 262 && start.substr(257, 5) == "ustar") {
    return "it is a tar archive. If PyTorch 0.1 saved it and you trust it, convert it: "
           "torch.save(torch.load(FILE, weights_only=False), OUT)";
  }
  for (const auto& [sign, what] : kSigns) {
    if (absl::StripLeadingAsciiWhitespace(start).starts_with(sign))
      return absl::StrCat("it is ", what);
  }
  return "it is neither a torch.save file nor safetensors";
}

absl::Status RefuseKey(const std::string& key, std::string_view what) {
  if (key.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(what, " has no parts for `key` to choose"));
}

absl::StatusOr<Blob> OpenBlob(const Folder& folder, const std::string& name) {
  ASSIGN_OR_RETURN(const int64_t size, folder->Size(name));
  return Blob{size, [folder, name](int64_t start, std::span<char> into) {
                return folder->Read(name, start, into);
              }};
}

absl::StatusOr<SavedObject> OpenTorchFile(const Folder& folder, const std::string& name) {
  ASSIGN_OR_RETURN(const Blob blob, OpenBlob(folder, name));
  ASSIGN_OR_RETURN(const std::shared_ptr<TorchFile> file, TorchFile::Open(blob));
  return ObjectOf(file);
}

absl::StatusOr<SavedObject> OpenDistributed(const std::string& uri) {
  return dcp::OpenFolder([folder = Folder(OpenStore(uri))](const std::string& name) {
    return OpenBlob(folder, name);
  });
}

absl::StatusOr<nlohmann::json> ReadJson(const Folder& folder, const std::string& name) {
  ASSIGN_OR_RETURN(const std::string text, ReadObject(*folder, name, kMaxJsonBytes));
  return ParseJsonObject(text);
}

absl::StatusOr<Found> ReadShards(const Folder& folder, const std::string& index_name) {
  ASSIGN_OR_RETURN(nlohmann::json index, ReadJson(folder, index_name));
  std::set<std::string> shards;
  for (const nlohmann::json& shard : index["weight_map"]) {
    if (!shard.is_string() || absl::StrContains(shard.get<std::string>(), '/')) {
      return absl::InvalidArgumentError(index_name + " names a file outside its folder");
    }
    shards.insert(shard.get<std::string>());
  }
  Found all;
  for (const std::string& shard : shards) {
    ASSIGN_OR_RETURN(const Blob blob, OpenBlob(folder, shard));
    absl::StatusOr<Found> some = ReadWeightsFile(blob, "");
    RETURN_IF_ERROR(Annotate(some.status(), shard));
    std::ranges::move(some->weights, std::back_inserter(all.weights));
    std::ranges::move(some->left_out, std::back_inserter(all.left_out));
  }
  if (all.weights.size() != index["weight_map"].size()) {
    return absl::DataLossError("its shards hold other tensors than " + index_name + " lists");
  }
  all.notes = {absl::StrCat("weights: ", Count(std::ssize(all.weights), "tensor"), " in ",
                            Count(std::ssize(shards), "shard"))};
  return all;
}

absl::StatusOr<Found> ReadNamed(const Folder& folder, const std::string& name,
                                const std::string& key) {
  if (name.ends_with(".index.json")) {
    RETURN_IF_ERROR(RefuseKey(key, "a state dict in shards"));
    return ReadShards(folder, name);
  }
  ASSIGN_OR_RETURN(const Blob blob, OpenBlob(folder, name));
  return ReadWeightsFile(blob, key);
}

// The weights are worth having even if this is not readable.
void AddOptimizer(const absl::StatusOr<SavedObject>& saved, const std::string& name, Found& found) {
  absl::StatusOr<OptimizerGroups> groups = saved.ok() ? ReadOptimizer(*saved) : saved.status();
  found.notes.push_back(groups.ok()
                            ? "optimizer state in " + name
                            : absl::StrCat("left out ", name, ": ", groups.status().message()));
  if (groups.ok()) found.optimizer = *std::move(groups);
}

void AddOptimizerFile(const Folder& folder, const std::string& name, Found& found) {
  const absl::StatusOr<SavedObject> saved = OpenTorchFile(folder, name);
  if (!absl::IsNotFound(saved.status())) AddOptimizer(saved, name, found);
}

// guided-diffusion writes modelN.pt, ema_RATE_N.pt and optN.pt side by side.
absl::Status AddNumberedSiblings(const Folder& folder, std::string_view name, Found& found) {
  int64_t step = 0;
  if (!absl::ConsumePrefix(&name, "model") || name.size() < 9 || !name.ends_with(".pt") ||
      !absl::ascii_isdigit(name[0]) || !absl::SimpleAtoi(absl::StripSuffix(name, ".pt"), &step)) {
    return absl::OkStatus();
  }
  AddOptimizerFile(folder, absl::StrCat("opt", name), found);
  if (!found.step && folder->Size(absl::StrCat("opt", name)).ok()) {
    found.step = step;
    found.notes.push_back(absl::StrCat("step ", step, " in its name"));
  }
  ASSIGN_OR_RETURN(std::vector<std::string> averages, folder->List());
  std::erase_if(averages, [&](const std::string& each) {
    return !each.starts_with("ema_") || !each.ends_with(absl::StrCat("_", name));
  });
  if (averages.size() > 1)
    found.notes.emplace_back("left out several averages: name one as the path");
  if (averages.size() != 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(Found average, ReadNamed(folder, averages[0], ""));
  found.ema = std::move(average.weights);
  for (const std::string& part : average.left_out) {
    found.left_out.push_back(absl::StrCat(part, " in ", averages[0]));
  }
  found.notes.push_back("moving average in " + averages[0]);
  return absl::OkStatus();
}

// A checkpoint's tensors, under their whole names.
using Untaken = std::map<std::string, StoredTensor>;

// Their names lose the prefix.
StoredTensors Take(const std::string& prefix, Untaken& rest) {
  StoredTensors taken;
  for (auto each = rest.lower_bound(prefix); each != rest.end() && each->first.starts_with(prefix);
       each = rest.erase(each)) {
    taken.emplace_back(std::move(each->second)).info.name.erase(0, prefix.size());
  }
  return taken;
}

StoredTensors TakeStateDict(const v1::Manifest& manifest, const std::string& prefix,
                            Untaken& rest) {
  // These go first, since their tensors may be under `prefix` too.
  StoredTensors extras;
  for (const auto& [name, entry] : ExtraEntriesOf(manifest, prefix)) {
    extras.push_back(
        {.info = {name.substr(prefix.size())},
         .extra = std::make_shared<ExtraState>(entry.json, Take(entry.tensor_prefix, rest))});
  }
  StoredTensors entries = Take(prefix, rest);
  std::ranges::move(extras, std::back_inserter(entries));
  return entries;
}

// Removes the first part of `name` and its slash, and returns that part.
std::string ConsumePart(std::string_view& name) {
  const std::string part(name.substr(0, name.find('/')));
  name.remove_prefix(std::min(name.size(), part.size() + 1));
  return part;
}

// The module that an optimizer's parameter is in, and its name there. "a.b" may be the main
// module's as well as the `b` of module `a`.
std::pair<std::string, std::string> OwnerOf(const CheckpointReader& reader,
                                            const std::string& parameter) {
  const size_t dot = parameter.find('.');
  if (dot != std::string::npos &&
      reader.Find(ModulePrefix(kDefaultModule) + parameter) == nullptr) {
    std::pair owner(parameter.substr(0, dot), parameter.substr(dot + 1));
    if (reader.Find(ModulePrefix(owner.first) + owner.second) != nullptr) return owner;
  }
  return {std::string(kDefaultModule), parameter};
}

// Takes all optimizers' tensors. The module's are of use only if one optimizer has them all.
void TakeOptimizers(const CheckpointReader& reader, const std::string& module, Untaken& rest,
                    Found& found) {
  std::map<std::string, std::map<std::string, StoredTensors>> by_optimizer;
  const auto add = [&](const std::string& optimizer, std::string_view name, StoredTensor tensor) {
    const auto [owner, parameter] = OwnerOf(reader, ConsumePart(name));
    tensor.info.name = name;
    if (owner == module) {
      by_optimizer[optimizer][parameter].push_back(std::move(tensor));
    } else {
      found.left_out.push_back("the optimizer state of " + owner);
    }
  };
  for (const StoredTensor& each : Take(std::string(kOptimizerPrefix), rest)) {
    add("optimizer", each.info.name, each);
  }
  for (const StoredTensor& each : Take("optimizers/", rest)) {
    std::string_view name = each.info.name;
    const std::string optimizer = ConsumePart(name);
    add(optimizer, name, each);
  }
  if (by_optimizer.size() > 1) found.left_out.push_back("the several optimizers of " + module);
  if (by_optimizer.size() != 1) return;
  std::vector<OptimizerSlot>& slots = found.optimizer.emplace_back();
  for (auto& [name, state] : by_optimizer.begin()->second)
    slots.push_back({name, std::move(state)});
}

// "state/teacher/fc.weight" is a part of "state/teacher", and "model/fc.weight" of "model".
std::string PartOf(std::string_view name) {
  absl::ConsumePrefix(&name, "extra_state/");
  std::string first = ConsumePart(name);
  if (first == kDefaultModule || first == "ema" || first == "grad" || name.empty()) return first;
  return absl::StrCat(first, "/", ConsumePart(name));
}

absl::StatusOr<Found> ReadCheckpoint(const std::string& uri, const std::string& key) {
  ASSIGN_OR_RETURN(CheckpointReader opened, CheckpointReader::Open(uri));
  const auto reader = std::make_shared<CheckpointReader>(std::move(opened));
  const v1::Manifest& manifest = reader->manifest();
  ASSIGN_OR_RETURN(const std::string module, ChooseModule(manifest, key, "`key`"));
  Untaken rest;
  for (const v1::TensorEntry& entry : manifest.tensors()) {
    rest[entry.name()] = {InfoOf(entry), [reader, &entry](int64_t start, std::span<char> into) {
                            return reader->ReadChunk(
                                entry, entry.chunks(static_cast<int>(start / kChunkBytes)), into);
                          }};
  }
  Found found{.weights = TakeStateDict(manifest, ModulePrefix(module), rest),
              .step = manifest.progress().step()};
  if (module == kDefaultModule) found.ema = TakeStateDict(manifest, std::string(kEmaPrefix), rest);
  TakeOptimizers(*reader, module, rest, found);
  for (const auto& [name, tensor] : rest) found.left_out.push_back(PartOf(name));
  found.notes = {absl::StrCat("a Ballast checkpoint of step ", *found.step)};
  return found;
}

// What Transformers' Trainer saves beside the weights.
void AddTrainerState(const Folder& folder, Found& found) {
  AddOptimizerFile(folder, "optimizer.pt", found);
  nlohmann::json state = ReadJson(folder, "trainer_state.json").value_or(nlohmann::json::object());
  if (state["global_step"].is_number_unsigned()) found.step = state["global_step"].get<int64_t>();
}

absl::StatusOr<Found> ReadDistributed(const std::string& uri, const std::string& key) {
  ASSIGN_OR_RETURN(const SavedObject saved, OpenDistributed(uri));
  ASSIGN_OR_RETURN(Found found, ReadLayout(saved, key));
  found.notes.insert(found.notes.begin(), "a PyTorch distributed checkpoint");
  // Lightning has all that is not sharded in a file beside the others.
  const absl::StatusOr<SavedObject> rest = OpenTorchFile(OpenStore(uri), "meta.pt");
  const pickle::Value* step = rest.ok() ? rest->root->Get("global_step") : nullptr;
  if (!found.step && step != nullptr && step->integer > 0) {
    found.step = step->integer;
    found.notes.push_back(absl::StrCat("step ", step->integer, " in meta.pt"));
  }
  return found;
}

absl::StatusOr<Found> ReadAccelerateFsdp(const std::string& uri,
                                         const std::vector<std::string>& names,
                                         const std::string& key) {
  absl::StatusOr<Found> found = ReadDistributed(uri + "/" + kFsdpModelName, key);
  RETURN_IF_ERROR(Annotate(found.status(), kFsdpModelName));
  found->notes.insert(found->notes.begin(), absl::StrCat("read ", kFsdpModelName));
  if (Contains(names, kFsdpOptimizerName)) {
    AddOptimizer(OpenDistributed(uri + "/" + kFsdpOptimizerName), kFsdpOptimizerName, *found);
  }
  AddTrainerState(OpenStore(uri), *found);
  return found;
}

absl::StatusOr<Found> ReadAdapter(const std::string& uri) {
  const Folder folder = OpenStore(uri);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, folder->List());
  const std::string name =
      Contains(names, "adapter_model.bin") && !Contains(names, kAdapterWeightsName)
          ? "adapter_model.bin"
          : kAdapterWeightsName;
  absl::StatusOr<Found> found = ReadNamed(folder, name, "");
  RETURN_IF_ERROR(Annotate(found.status(), name));
  found->notes.insert(found->notes.begin(), "read " + name);
  ASSIGN_OR_RETURN(found->adapter_config, ReadObject(*folder, kAdapterConfigName, kMaxJsonBytes));
  RETURN_IF_ERROR(Annotate(ParseJsonObject(found->adapter_config).status(), kAdapterConfigName));
  AddTrainerState(folder, *found);
  return found;
}

// PEFT writes the adapter called `default` into the folder, and any other into one of its name.
absl::StatusOr<Found> ChooseAdapter(const std::string& uri, const std::vector<std::string>& names,
                                    const std::string& key) {
  const bool has_default = Contains(names, kAdapterConfigName);
  if (has_default && (key.empty() || key == "default")) return ReadAdapter(uri);
  std::vector<std::string> adapters;
  // PEFT's folders have a model card. Any other may be too large to search.
  if (has_default || Contains(names, "README.md")) {
    std::ranges::copy_if(names, std::back_inserter(adapters), [&](const std::string& name) {
      return OpenStore(uri + "/" + name)->Size(kAdapterConfigName).ok();
    });
  }
  if (Contains(adapters, key)) return ReadAdapter(uri + "/" + key);
  if (key.empty() && adapters.size() == 1) return ReadAdapter(uri + "/" + adapters[0]);
  if (has_default) adapters.insert(adapters.begin(), "default");
  if (!adapters.empty()) {
    return absl::NotFoundError(absl::StrCat(
        "the folder's adapters are ", absl::StrJoin(adapters, ", "), ". Choose one with `key`"));
  }
  return absl::NotFoundError(
      "the folder has no manifest.json, model.safetensors, pytorch_model.bin or "
      "adapter_config.json. Name a file in it");
}

absl::StatusOr<Found> ReadFolder(const std::string& uri, const std::vector<std::string>& names,
                                 const std::string& key) {
  if (Contains(names, kManifestName)) return ReadCheckpoint(uri, key);
  if (dcp::Recognises(names)) return ReadDistributed(uri, key);
  const Folder folder = OpenStore(uri);
  for (const std::string name :
       {"model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json",
        "pytorch_model.bin", "diffusion_pytorch_model.safetensors"}) {
    if (!Contains(names, name)) continue;
    absl::StatusOr<Found> found = ReadNamed(folder, name, key);
    RETURN_IF_ERROR(Annotate(found.status(), name));
    found->notes.insert(found->notes.begin(), "read " + name);
    AddTrainerState(folder, *found);
    return found;
  }
  if (Contains(names, kFsdpModelName) && !Contains(names, kAdapterConfigName)) {
    return ReadAccelerateFsdp(uri, names, key);
  }
  return ChooseAdapter(uri, names, key);
}

absl::StatusOr<Found> ReadAnything(const v1::InitFrom& from) {
  const std::string uri = ResolveUri(from.path(), "");
  std::error_code ignored;
  if (IsS3(uri) || std::filesystem::is_directory(uri, ignored)) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, OpenStore(uri)->List());
    if (!IsS3(uri) || !names.empty()) return ReadFolder(uri, names, from.key());
  }
  const size_t slash = uri.rfind('/');
  if (dcp::Recognises({uri.substr(slash + 1)})) {
    return absl::InvalidArgumentError(
        "it is one file of a PyTorch distributed checkpoint. Name the folder");
  }
  const Folder folder = OpenStore(slash == std::string::npos ? "." : uri.substr(0, slash + 1));
  ASSIGN_OR_RETURN(Found found, ReadNamed(folder, uri.substr(slash + 1), from.key()));
  RETURN_IF_ERROR(AddNumberedSiblings(folder, uri.substr(slash + 1), found));
  return found;
}

void NoteLeftOut(Found& found) {
  std::vector<std::string> names;
  for (const std::string& name : found.left_out) {
    if (Contains(names, name)) continue;
    names.push_back(names.size() < kMostLeftOutNames ? name : "and more");
    if (names.size() > kMostLeftOutNames) break;
  }
  if (!names.empty()) found.notes.push_back("left out: " + absl::StrJoin(names, ", "));
}

absl::Status Choose(const v1::InitFrom& from, Found& found) {
  if (from.ema() && found.ema.empty()) {
    return absl::NotFoundError(
        absl::StrCat("it has no moving average", from.key().empty() ? "" : " of ", from.key()));
  }
  if (from.ema()) found.weights = found.ema;
  NoteLeftOut(found);
  if (!found.ema.empty()) {
    found.notes.emplace_back(from.ema() || found.only_average
                                 ? "took the moving average as the weights"
                                 : "took the raw weights; `ema` takes the average");
  }
  if (found.weights.empty()) return absl::NotFoundError("it has no tensors");
  for (const StoredTensor& tensor : found.weights) {
    if (!absl::StrContains(tensor.info.name, "flat_param")) continue;
    return absl::InvalidArgumentError(
        "it holds FSDP's flat parameters, which have no names or shapes. Save a full state dict, "
        "as "
        "get_model_state_dict gives with full_state_dict=True");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Found> ReadWeightsFile(const Blob& blob, const std::string& key) {
  std::string start(std::min<int64_t>(blob.size, 512), '\0');
  RETURN_IF_ERROR(blob.read(0, start));
  if (TorchFile::Recognises(start)) {
    ASSIGN_OR_RETURN(const std::shared_ptr<TorchFile> file, TorchFile::Open(blob));
    return ReadLayout(ObjectOf(file), key);
  }
  if (start.size() < 9 || start[7] != '\0' || start[8] != '{') {
    return absl::InvalidArgumentError(WhatItIs(start));
  }
  RETURN_IF_ERROR(RefuseKey(key, "safetensors"));
  ASSIGN_OR_RETURN(Found found, ReadSafetensors(blob));
  found.notes = {"weights: " + Count(std::ssize(found.weights), "tensor")};
  return found;
}

absl::StatusOr<Found> FindWeights(const v1::InitFrom& from) {
  absl::StatusOr<Found> found = ReadAnything(from);
  RETURN_IF_ERROR(
      Annotate(found.ok() ? Choose(from, *found) : found.status(), "cannot load " + from.path()));
  return found;
}

}  // namespace ballast
