#include "checkpoint/import/import.h"

#include <map>
#include <set>

#include "checkpoint/catalog.h"
#include "checkpoint/extra_state.h"
#include "checkpoint/import/counter.h"
#include "checkpoint/import/find.h"
#include "checkpoint/import/match.h"
#include "checkpoint/import/optimizer_state.h"
#include "checkpoint/import/safetensors_file.h"
#include "checkpoint/manifest.h"
#include "checkpoint/writer.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

using Sources = std::map<std::string, StoredTensor>;

absl::Status AddPlain(const StoredTensors& tensors, std::string_view prefix, Sources& sources) {
  for (const StoredTensor& tensor : tensors) {
    const auto [entry, is_new] =
        sources.emplace(absl::StrCat(prefix, PlainName(tensor.info.name)), tensor);
    if (is_new) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        entry->second.info.name, " and ", tensor.info.name,
        " have the same name without wrappers. ",
        "Give the file itself to init_from or ballast.load, which can compare it with the model"));
  }
  return absl::OkStatus();
}

// The optimizer's counters, if they agree, stand in for a step that was not saved.
absl::Status CountSteps(const StoredTensors& state, Found& found) {
  std::set<std::optional<int64_t>> counts;
  for (const StoredTensor& each : state) {
    if (!each.info.name.ends_with("/step")) continue;
    const absl::StatusOr<std::optional<int64_t>> count = ReadCounter(each);
    RETURN_IF_ERROR(Annotate(count.status(), each.info.name));
    counts.insert(*count);
  }
  if (counts.size() == 1) found.step = *counts.begin();
  if (found.step)
    found.notes.push_back(absl::StrCat("step ", *found.step, " by the optimizer's count"));
  return absl::OkStatus();
}

absl::Status AddOptimizer(Found& found, Sources& sources) {
  if (found.optimizer.empty()) return absl::OkStatus();
  std::vector<Parameter> parameters;
  for (const StoredTensor& each : found.weights) {
    parameters.push_back({{PlainName(each.info.name)}, each.info.name});
  }
  // Only a model can tell its parameters from its buffers, which positions depend on.
  const bool named = !found.optimizer[0].empty() && !found.optimizer[0][0].parameter.empty();
  absl::StatusOr<StoredTensors> state = absl::FailedPreconditionError(
      "it is stored by position. Give the file itself to init_from, with continue_training");
  if (named) state = NameOptimizerState(found.optimizer, std::move(parameters));
  if (state.ok() && !found.step) RETURN_IF_ERROR(CountSteps(*state, found));
  if (state.ok()) return AddPlain(*state, kOptimizerPrefix, sources);
  found.notes.push_back(absl::StrCat("left out the optimizer state: ", state.status().message()));
  return absl::OkStatus();
}

// Puts each extra state's tensors in its place, and returns the JSON of them all.
absl::StatusOr<std::string> SplitExtraStates(Sources& sources, std::vector<std::string>& notes) {
  ExtraStates states;
  Sources tensors;
  for (auto& [name, source] : sources) {
    if (source.extra == nullptr) {
      tensors.emplace(name, std::move(source));
    } else if (const auto& json = source.extra->json; !json.ok()) {
      notes.push_back(
          absl::StrCat("left out ", source.info.name, ": it ", json.status().message()));
    } else {
      states[name] = *json;
      for (const StoredTensor& each : source.extra->tensors) {
        tensors.emplace(ExtraTensorPrefix(name) + each.info.name, each);
      }
    }
  }
  sources = std::move(tensors);
  std::string text = EncodeExtraStates(states);
  if (std::ssize(text) <= kMaxJsonBytes) return text;
  return absl::InvalidArgumentError("its extra state is past the limit of 100 MB");
}

absl::StatusOr<v1::Manifest> Write(const Sources& sources, const v1::Manifest& details,
                                   Store& store, const ByteProgress& progress) {
  std::vector<TensorInfo> infos;
  for (const auto& [name, tensor] : sources)
    infos.push_back({name, tensor.info.dtype, tensor.info.shape});
  ASSIGN_OR_RETURN(const Plan plan, Plan::Make(std::move(infos)));
  int64_t total = 0;
  for (int file = 0; file < plan.manifest().files_size(); ++file) total += plan.DataSize(file);
  int64_t done = 0;
  std::string data;
  for (int file = 0; file < plan.manifest().files_size(); ++file) {
    data.resize(plan.DataSize(file));
    std::span<char> rest = data;
    for (const Plan::Piece piece : plan.pieces(file)) {
      const v1::Chunk& chunk = plan.chunk(piece);
      const StoredTensor& tensor = sources.at(plan.manifest().tensors(piece.tensor).name());
      RETURN_IF_ERROR(
          Annotate(tensor.read(chunk.start(), rest.first(chunk.size())), tensor.info.name));
      rest = rest.subspan(chunk.size());
    }
    RETURN_IF_ERROR(WriteFile(store, plan, file, data));
    if (progress) progress(done += std::ssize(data), total);
  }
  ASSIGN_OR_RETURN(std::optional<v1::Manifest> manifest, TryToComplete(store, plan, details));
  if (!manifest) return absl::DataLossError("the files that were just written are not all there");
  return *std::move(manifest);
}

}  // namespace

absl::StatusOr<v1::ImportReport> Import(const v1::InitFrom& from, const std::string& uri,
                                        const ByteProgress& progress) {
  const std::unique_ptr<Store> store = OpenStore(uri);
  ASSIGN_OR_RETURN(const std::vector<std::string> present, store->List());
  if (!present.empty()) return absl::AlreadyExistsError(uri + " is not empty. Name a new folder");
  ASSIGN_OR_RETURN(Found found, FindWeights(from));
  Sources sources;
  RETURN_IF_ERROR(AddPlain(found.weights, kModelPrefix, sources));
  for (const StoredTensor& each : found.weights) {
    if (PlainName(each.info.name) == each.info.name) continue;
    found.notes.push_back(absl::StrCat("left out wrappers' names: ", each.info.name, " is now ",
                                       PlainName(each.info.name), ", and so on"));
    break;
  }
  if (!from.ema()) RETURN_IF_ERROR(AddPlain(found.ema, kEmaPrefix, sources));
  if (!from.ema() && !found.only_average) {
    RETURN_IF_ERROR(AddOptimizer(found, sources));
  } else if (!found.optimizer.empty()) {
    found.notes.emplace_back("left out the optimizer state, which goes with the raw weights");
  }
  v1::Manifest details;
  ASSIGN_OR_RETURN(*details.mutable_program_state(), SplitExtraStates(sources, found.notes));
  details.mutable_progress()->set_step(found.step.value_or(0));
  const absl::StatusOr<v1::Manifest> manifest = Write(sources, details, *store, progress);
  if (!manifest.ok()) {
    DeleteSave(uri).IgnoreError();
    return Annotate(manifest.status(), "cannot import " + from.path());
  }
  v1::ImportReport report;
  *report.mutable_checkpoint() = Summarize(uri, *manifest);
  for (const std::string& note : found.notes) report.add_notes(ValidUtf8(note));
  return report;
}

}  // namespace ballast
