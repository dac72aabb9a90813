#include "checkpoint/import/safetensors_file.h"

#include <nlohmann/json.hpp>

#include "checkpoint/json.h"
#include "checkpoint/torch_types.h"
#include "common/status.h"

namespace ballast {
namespace {

using nlohmann::json;

absl::Status CutOff() {
  return absl::DataLossError("it is a safetensors file that ends too soon: a cut-off download?");
}

struct Entry {
  TensorInfo info;
  std::pair<int64_t, int64_t> range;
};

absl::StatusOr<Entry> ParseEntry(const std::string& name, const json& fields) {
  const auto integers = [&](const char* key) {
    const auto list = fields.find(key);
    return list != fields.end() && list->is_array() && list->size() <= kMaxDimensions &&
           std::ranges::all_of(*list, [](const json& each) { return each.is_number_unsigned(); });
  };
  if (name.size() > kMaxNameBytes || !integers("shape") || !integers("data_offsets") ||
      fields["data_offsets"].size() != 2 || !fields.value("dtype", json()).is_string()) {
    return absl::DataLossError("its header has a bad entry for " + name.substr(0, 200));
  }
  Entry entry{{name, fields["dtype"], fields["shape"]}, fields["data_offsets"]};
  if (entry.info.dtype == kFloat4) {
    if (entry.info.shape.empty() || entry.info.shape.back() % 2 != 0) {
      return absl::InvalidArgumentError(absl::StrCat(name, " is ", entry.info.Type(),
                                                     ", and PyTorch holds such values in pairs"));
    }
    entry.info.dtype = kFloat4Pair;
    entry.info.shape.back() /= 2;
  }
  ASSIGN_OR_RETURN(const int64_t size, ByteSize(entry.info));
  if (entry.range.first < 0 || entry.range.second < 0 ||
      entry.range.second - entry.range.first != size) {
    return absl::DataLossError(name + " has another size than its shape says");
  }
  return entry;
}

}  // namespace

absl::StatusOr<Found> ReadSafetensors(const Blob& blob) {
  uint64_t length = 0;
  if (blob.size < int64_t{sizeof length}) return CutOff();
  RETURN_IF_ERROR(blob.read(0, {reinterpret_cast<char*>(&length), sizeof length}));
  if (length > kMaxJsonBytes)
    return absl::InvalidArgumentError("its header is past the limit of 100 MB");
  const auto data = static_cast<int64_t>(sizeof length + length);
  if (data > blob.size) return CutOff();
  std::string text(length, '\0');
  RETURN_IF_ERROR(blob.read(sizeof length, text));
  ASSIGN_OR_RETURN(const json header, ParseJsonObject(text));

  Found found;
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.items()) {
    if (name != "__metadata__") {
      ASSIGN_OR_RETURN(entries.emplace_back(), ParseEntry(name, fields));
      continue;
    }
    for (const auto& [key, value] : fields.items()) {
      if (key != "format") found.left_out.push_back(absl::StrCat(name, ".", key.substr(0, 200)));
    }
  }
  std::ranges::stable_sort(entries, {}, &Entry::range);
  int64_t covered = 0;
  for (Entry& entry : entries) {
    if (entry.range.first != covered)
      return absl::DataLossError("its tensors overlap or leave gaps");
    covered = entry.range.second;
    if (covered > blob.size - data) return CutOff();
    found.weights.push_back(
        {std::move(entry.info),
         [read = blob.read, base = data + entry.range.first](int64_t start, std::span<char> into) {
           return read(base + start, into);
         }});
  }
  if (covered < blob.size - data) return absl::DataLossError("it has bytes after its last tensor");
  return found;
}

}  // namespace ballast
