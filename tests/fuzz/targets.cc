#include "tests/fuzz/targets.h"

#include <nlohmann/json.hpp>

#include "checkpoint/checksum.h"
#include "checkpoint/import/dcp_folder.h"
#include "checkpoint/import/find.h"
#include "checkpoint/import/layouts.h"
#include "checkpoint/import/match.h"
#include "checkpoint/import/optimizer_state.h"
#include "checkpoint/manifest.h"
#include "checkpoint/pickle_writer.h"
#include "checkpoint/torch_state.h"
#include "client/job_file.h"

namespace ballast::fuzz {
namespace {

Blob BlobOf(std::string_view bytes) {
  return {std::ssize(bytes), [bytes](int64_t start, std::span<char> into) {
            // A reader must have checked this itself.
            if (start < 0 || start + into.size() > bytes.size()) std::abort();
            bytes.copy(into.data(), into.size(), start);
            return absl::OkStatus();
          }};
}

bool Use(absl::StatusOr<Found> found) {
  if (!found.ok()) return false;
  found->weights.resize(std::min<size_t>(found->weights.size(), 100));
  std::vector<Target> targets;
  std::vector<Parameter> parameters;
  bool whole = true;
  for (const StoredTensor& tensor : found->weights) {
    for (const StoredTensor& each : tensor.extra ? tensor.extra->tensors : StoredTensors{tensor}) {
      std::string values(std::min<int64_t>(*ByteSize(each.info), 1 << 16), '\0');
      whole = each.read(0, values).ok() && whole;
    }
    targets.push_back(
        {{PlainName(tensor.info.name), tensor.info.dtype, tensor.info.shape}, targets.size()});
    parameters.push_back({targets.back().info, tensor.info.name});
  }
  Match(found->weights, targets, {}, found->notes).IgnoreError();
  NameOptimizerState(found->optimizer, parameters).IgnoreError();
  return whole;
}

}  // namespace

using std::string_literals::operator""s;

bool Pickle(const std::string& bytes) {
  const std::string head = "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
  const std::string storage =
      "]U\x01"
      "0a.\x08\0\0\0\0\0\0\0"s +
      std::string(64, 'x');
  return WeightsFile(head + bytes + storage);
}

bool WeightsFile(const std::string& bytes) { return Use(ReadWeightsFile(BlobOf(bytes), "")); }

bool DcpFolder(const std::string& bytes) {
  const std::string_view all = bytes;
  const size_t split = std::min(all.find("PK\x03\x04"), all.size());
  const absl::StatusOr<SavedObject> saved = dcp::OpenFolder([&](const std::string& name) {
    return BlobOf(name == dcp::kMetadataName ? all.substr(0, split) : all.substr(split));
  });
  return saved.ok() && Use(ReadLayout(*saved, ""));
}

bool Manifest(const std::string& bytes) {
  std::string text = bytes;
  const std::string key = R"("checksum": ")";
  if (const size_t at = text.find(key); at != std::string::npos) {
    text.replace(at + key.size(), kChecksumDigits, kChecksumDigits, '0');
    text.replace(at + key.size(), kChecksumDigits, Checksum(text));
  }
  const absl::StatusOr<v1::Manifest> manifest = DecodeManifest(text);
  if (!manifest.ok()) return false;
  Summarize("", *manifest);
  try {
    return !ballast::Pickle(TrainingState(*manifest, kModelPrefix), [](const std::string& name) {
              return PickledTensor{{name, "F32", {2}}, "0"};
            }).empty();
  } catch (const std::exception&) {
    return false;
  }
}

bool JobSpec(const std::string& bytes) {
  JobFile file;
  return file.Parse(bytes, "input").ok() && file.Validated().ok();
}

}  // namespace ballast::fuzz
