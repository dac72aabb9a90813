#include "checkpoint/import/dcp_metadata.h"

#include <absl/strings/str_join.h>

#include <map>
#include <numeric>

#include "checkpoint/import/pickle.h"
#include "checkpoint/import/torch_tensor.h"
#include "checkpoint/import/walker.h"
#include "common/status.h"

namespace ballast::dcp {
namespace {

using pickle::Value;
using enum Value::Kind;
using Numbers = std::vector<int64_t>;

// A chunk takes some 30 values, so this is about what the limit on a pickle's bytes allows.
constexpr size_t kMaxValues = 4 * pickle::kMaxValues;
constexpr size_t kMaxChunksOfTensor = 65'536;
constexpr size_t kMaxFileNameBytes = 255;
constexpr size_t kMaxPathParts = 100;

absl::Status Damaged(std::string_view problem) { return absl::DataLossError(problem); }

// An attribute of a dataclass, or None.
const Value& Field(const Value& object, std::string_view name) {
  static const Value kMissing;
  const Value* state = object.state;
  // One with slots has them in the second of a pair. No class here has many fields.
  if (state != nullptr && state->items.size() == 2) state = state->items[1];
  const Value* field = state != nullptr && state->entries.size() < 32 ? state->Get(name) : nullptr;
  return field != nullptr ? *field : kMissing;
}

// Of a torch.Size, a tuple or a list. None is empty.
absl::StatusOr<Numbers> Dimensions(const Value& value) {
  return Naturals(value.Argument(0) != nullptr ? *value.Argument(0) : value);
}

std::string Listed(const Numbers& numbers) { return "[" + absl::StrJoin(numbers, ", ") + "]"; }

bool IsPlainFileName(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.size() <= kMaxFileNameBytes &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

bool IsInside(const Chunk& chunk, const Numbers& shape) {
  if (chunk.offsets.size() != shape.size() || chunk.sizes.size() != shape.size()) return false;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (chunk.sizes[i] > shape[i] - chunk.offsets[i]) return false;
  }
  return true;
}

bool Overlap(const Chunk& a, const Chunk& b) {
  for (size_t i = 0; i < a.sizes.size(); ++i) {
    if (a.offsets[i] >= b.offsets[i] + b.sizes[i] || b.offsets[i] >= a.offsets[i] + a.sizes[i])
      return false;
  }
  return true;
}

// Sweeps along the dimension that is cut most finely, so that few pairs are compared.
absl::Status CheckDisjoint(std::vector<Chunk>& chunks, const Numbers& shape) {
  if (chunks.size() < 2) return absl::OkStatus();
  if (shape.empty()) return Damaged("is a scalar with several chunks");
  size_t along = 0;
  for (size_t i = 1; i < shape.size(); ++i) {
    if (shape[i] / chunks[0].sizes[i] > shape[along] / chunks[0].sizes[along]) along = i;
  }
  std::ranges::sort(chunks, {}, [&](const Chunk& each) { return each.offsets[along]; });
  for (auto a = chunks.begin(); a != chunks.end(); ++a) {
    const int64_t end = a->offsets[along] + a->sizes[along];
    for (auto b = a + 1; b != chunks.end() && b->offsets[along] < end; ++b) {
      if (!Overlap(*a, *b)) continue;
      return Damaged(absl::StrCat("has chunks that overlap, at ", Listed(a->offsets), " and ",
                                  Listed(b->offsets)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCovered(Leaf& leaf) {
  RETURN_IF_ERROR(CheckDisjoint(leaf.chunks, leaf.info.shape));
  int64_t covered = 0;
  for (const Chunk& chunk : leaf.chunks) covered += Volume(chunk.sizes);
  const int64_t all = *ByteSize(leaf.info) / ElementSize(leaf.info.dtype);
  if (covered == all) return absl::OkStatus();
  return Damaged(absl::StrCat("has gaps between its chunks, which hold ", covered, " of its ", all,
                              " values. Did every rank take part in the save?"));
}

absl::Status CheckLength(const Chunk& chunk, const std::string& dtype) {
  const int64_t bytes = Volume(chunk.sizes) * ElementSize(dtype);
  if (chunk.length > bytes) return absl::OkStatus();
  if (chunk.length == bytes) {
    return absl::InvalidArgumentError(
        "is stored as bare bytes, as SerializationFormat.SAFETENSORS does. Save it with "
        "FileSystemWriter's default format");
  }
  return Damaged(absl::StrCat("has a chunk of ", bytes, " bytes that is stored in ", chunk.length));
}

class Parser {
 public:
  absl::StatusOr<std::vector<Leaf>> Parse(const Value& metadata) && {
    for (const auto& [index, place] : Field(metadata, "storage_data").entries) {
      ASSIGN_OR_RETURN(Numbers offsets, Dimensions(Field(*index, "offset")));
      RETURN_IF_ERROR(Spend(offsets.size()));
      places_[{Name(Field(*index, "fqn")), std::move(offsets)}] = place;
    }
    const auto& entries = Field(metadata, "state_dict_metadata").entries;
    if (entries.size() > kMaxImportedTensors) return Damaged("it has over 1,000,000 entries");
    for (const auto& [name, entry] : entries) unread_[Name(*name)] = entry;
    // The planner lists the leaves in the program's order, and the other list by who wrote them.
    for (const auto& [name, path] : Field(metadata, "planner_data").entries) {
      RETURN_IF_ERROR(Add(*name, path));
    }
    for (const auto& [name, entry] : entries) RETURN_IF_ERROR(Add(*name, nullptr));
    return std::move(leaves_);
  }

 private:
  static std::string_view Name(const Value& name) {
    return std::string_view(name.text).substr(0, kMaxNameBytes + 1);
  }

  // A pickle can name one value many times, and each use is a copy here.
  absl::Status Spend(size_t values) {
    spent_ += 1 + values;
    return spent_ <= kMaxValues ? absl::OkStatus() : Damaged("its values expand past the limit");
  }

  absl::Status Add(const Value& name, const Value* path) {
    const auto entry = unread_.extract(Name(name));
    if (entry.empty()) return absl::OkStatus();
    if (name.text.size() > kMaxNameBytes) return Damaged("it has a name of over 4096 bytes");
    RETURN_IF_ERROR(Spend(name.text.size() / 8));
    Leaf& leaf = leaves_.emplace_back(TensorInfo{KeyText(name)});
    absl::Status status = ReadPath(path, leaf);
    if (status.ok()) status = ReadLeaf(name.text, *entry.mapped(), leaf);
    if (status.ok()) return status;
    return {status.code(), absl::StrCat(leaf.info.name, " ", status.message())};
  }

  absl::Status ReadPath(const Value* path, Leaf& leaf) {
    if (path == nullptr || path->items.empty()) {
      leaf.path = {leaf.info.name};
      return absl::OkStatus();
    }
    if (path->items.size() > kMaxPathParts) return Damaged("is nested past 100 levels");
    for (const Value* part : path->items) {
      RETURN_IF_ERROR(Spend(4 + (part->text.size() / 8)));
      if (part->kind == kInteger && part->integer >= 0 && !leaf.path.empty()) {
        leaf.path.emplace_back(static_cast<size_t>(part->integer));
      } else {
        leaf.path.emplace_back(KeyText(*part));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadLeaf(std::string_view name, const Value& entry, Leaf& leaf) {
    if (entry.Callee().ends_with(".BytesStorageMetadata")) {
      return Locate(name, leaf.chunks.emplace_back());
    }
    const Value* properties = Field(entry, "properties").state;
    if (properties == nullptr || properties->items.empty()) {
      return Damaged("is neither a tensor nor bytes");
    }
    leaf.info.dtype = DtypeOf(*properties->items[0]);
    ASSIGN_OR_RETURN(leaf.info.shape, Dimensions(Field(entry, "size")));
    if (!ByteSize(leaf.info).ok()) {
      return absl::InvalidArgumentError("is " + leaf.info.Type() + ", which Ballast cannot store");
    }
    const auto& chunks = Field(entry, "chunks").items;
    if (chunks.size() > kMaxChunksOfTensor) return Damaged("has over 65,536 chunks");
    RETURN_IF_ERROR(Spend((1 + chunks.size()) * (8 + (2 * leaf.info.shape.size()))));
    for (const Value* chunk : chunks) RETURN_IF_ERROR(AddChunk(name, *chunk, leaf));
    return CheckCovered(leaf);
  }

  absl::Status AddChunk(std::string_view name, const Value& box, Leaf& leaf) const {
    Chunk chunk;
    ASSIGN_OR_RETURN(chunk.offsets, Dimensions(Field(box, "offsets")));
    ASSIGN_OR_RETURN(chunk.sizes, Dimensions(Field(box, "sizes")));
    if (std::ranges::count(chunk.sizes, 0) > 0) return absl::OkStatus();
    if (!IsInside(chunk, leaf.info.shape)) {
      return Damaged(absl::StrCat("is ", leaf.info.Type(), ", and has a chunk of ",
                                  Listed(chunk.sizes), " at ", Listed(chunk.offsets)));
    }
    RETURN_IF_ERROR(Locate(name, chunk));
    RETURN_IF_ERROR(CheckLength(chunk, leaf.info.dtype));
    leaf.chunks.push_back(std::move(chunk));
    return absl::OkStatus();
  }

  absl::Status Locate(std::string_view name, Chunk& chunk) const {
    const auto found = places_.find({name, chunk.offsets});
    if (found == places_.end()) return Damaged("has a chunk that is in no file");
    const Value& place = *found->second;
    if (const auto& transforms = Field(place, "transform_descriptors").items; !transforms.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("is stored with the extension ", transforms[0]->text.substr(0, 100),
                       ". Load it in PyTorch and save it without `_extensions`"));
    }
    const std::string& file = Field(place, "relative_path").text;
    if (!IsPlainFileName(file)) {
      return Damaged(absl::StrCat("is in `", file.substr(0, kMaxFileNameBytes),
                                  "`, which is not a file of its folder"));
    }
    chunk.file = file;
    chunk.file_offset = Field(place, "offset").integer;
    chunk.length = Field(place, "length").integer;
    if (chunk.file_offset >= 0 && chunk.length > 0) return absl::OkStatus();
    return Damaged("has an impossible place in " + file);
  }

  // By name and offsets.
  std::map<std::pair<std::string_view, Numbers>, const Value*> places_;
  std::map<std::string_view, const Value*> unread_;
  std::vector<Leaf> leaves_;
  size_t spent_ = 0;
};

}  // namespace

int64_t Volume(const Numbers& sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

absl::StatusOr<std::vector<Leaf>> ParseMetadata(std::string_view bytes) {
  pickle::Arena arena;
  ASSIGN_OR_RETURN(const Value* metadata, pickle::Parse(bytes, arena, kMaxValues));
  if (Field(*metadata, "state_dict_metadata").kind == kNone) {
    return absl::InvalidArgumentError("it is not the Metadata of torch.distributed.checkpoint");
  }
  return Parser().Parse(*metadata);
}

}  // namespace ballast::dcp
