#include "checkpoint/import/torch_file.h"

#include <zip.h>

#include <array>
#include <map>

#include "checkpoint/torch_types.h"
#include "common/status.h"

namespace ballast {
namespace {

using pickle::Value;

constexpr std::string_view kZipMagic = "PK\x03\x04";
constexpr std::string_view kOldMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
// Deflate cannot do better.
constexpr uint64_t kMostCompression = 1032;

absl::Status Damaged(std::string_view problem) { return absl::DataLossError(problem); }

// Lets libzip read a Blob.
struct ZipInput {
  Blob blob;
  int64_t position = 0;
  absl::Status error;

  static zip_int64_t Serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    ZipInput& input = *static_cast<ZipInput*>(self);
    zip_error_t problem{.zip_err = ZIP_ER_READ};
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = input.blob.size;
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t to =
            zip_source_seek_compute_offset(input.position, input.blob.size, data, size, &problem);
        if (to < 0) return -1;
        input.position = to;
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return input.position;
      case ZIP_SOURCE_READ:
        size = std::min<zip_uint64_t>(size, input.blob.size - input.position);
        input.error = input.blob.read(input.position, {static_cast<char*>(data), size});
        input.position += static_cast<int64_t>(size);
        return input.error.ok() ? static_cast<zip_int64_t>(size) : -1;
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&problem, data, size);
      default:
        return 0;
    }
  }
};

class ZipFile final : public TorchFile {
 public:
  absl::StatusOr<int64_t> StorageSize(const std::string& key) const override {
    ASSIGN_OR_RETURN(const zip_stat_t entry, Find("data/" + key));
    return static_cast<int64_t>(entry.size);
  }

 private:
  absl::Status Start(const Blob& blob) override {
    input_.blob = blob;
    zip_source_t* source = zip_source_function_create(ZipInput::Serve, &input_, nullptr);
    archive_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
    if (archive_ == nullptr) {
      zip_source_free(source);
      RETURN_IF_ERROR(input_.error);
      return Damaged("it begins as a torch.save file but has no end: a cut-off download?");
    }
    const char* first = zip_get_name(archive_.get(), 0, ZIP_FL_ENC_RAW);
    folder_ = first != nullptr ? first : "";
    folder_.resize(folder_.find('/') + 1);
    if (Find("constants.pkl").ok()) {
      return absl::InvalidArgumentError(
          "it is TorchScript. Convert it: torch.save(torch.jit.load(FILE).state_dict(), OUT)");
    }
    if (!Find("data.pkl").ok()) {
      return absl::InvalidArgumentError("it is a zip archive, but not one from torch.save");
    }
    if (ReadSmall("byteorder").value_or("little") != "little") {
      return absl::InvalidArgumentError("it was saved on a big-endian machine");
    }
    ASSIGN_OR_RETURN(const std::string text, ReadSmall("data.pkl"));
    std::string_view rest = text;
    ASSIGN_OR_RETURN(const Value* root, Unpickle(rest));
    set_root(root);
    return absl::OkStatus();
  }

  absl::StatusOr<zip_stat_t> Find(const std::string& name) const {
    zip_stat_t entry{};
    if (zip_stat(archive_.get(), (folder_ + name).c_str(), 0, &entry) != 0 ||
        entry.size / kMostCompression > std::min<uint64_t>(entry.comp_size, size())) {
      return Damaged("its entry " + name + " is missing or has an impossible size");
    }
    return entry;
  }

  absl::Status ReadEntry(const std::string& name, std::span<char> into) const {
    ASSIGN_OR_RETURN(const zip_stat_t entry, Find(name));
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen_index(archive_.get(), entry.index, 0), zip_fclose);
    // Reading on at the end checks the CRC, which torch.save can be told to leave at 0.
    char more = 0;
    if (file != nullptr && zip_fread(file.get(), into.data(), into.size()) == std::ssize(into) &&
        (entry.crc == 0 || zip_fread(file.get(), &more, 1) == 0)) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(input_.error);
    return Damaged("its entry " + name + " does not match its checksum");
  }

  absl::StatusOr<std::string> ReadSmall(const std::string& name) const {
    ASSIGN_OR_RETURN(const zip_stat_t entry, Find(name));
    if (entry.size > pickle::kMaxBytes) {
      return absl::InvalidArgumentError(name + " is past the limit of 128 MiB");
    }
    std::string bytes(entry.size, '\0');
    RETURN_IF_ERROR(ReadEntry(name, bytes));
    return bytes;
  }

  absl::Status ReadStorage(const std::string& key, std::span<char> into) const override {
    return ReadEntry("data/" + key, into);
  }

  ZipInput input_;
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive_{nullptr, zip_discard};
  std::string folder_;
};

class OldFile final : public TorchFile {
 public:
  absl::StatusOr<int64_t> StorageSize(const std::string& key) const override {
    if (!places_.contains(key)) return Damaged("its storage " + key + " is missing");
    return places_.at(key).second;
  }

 private:
  absl::Status Start(const Blob& blob) override {
    blob_ = blob;
    std::string head(std::min(blob.size, pickle::kMaxBytes), '\0');
    RETURN_IF_ERROR(blob.read(0, head));
    std::string_view rest = head;
    // The magic number, a version, facts about the machine, the object, and its storages' keys.
    std::array<const Value*, 5> parts{};
    for (const Value*& part : parts) {
      ASSIGN_OR_RETURN(part, Unpickle(rest));
    }
    set_root(parts[3]);

    std::map<std::string, int> widths;
    for (const Value& value : values()) {
      if (value.kind != Value::Kind::kPersistent) continue;
      if (const auto id = ParseStorageId(value); id.ok()) widths[id->key] = ElementSize(id->dtype);
    }
    int64_t offset = std::ssize(head) - std::ssize(rest);
    for (const Value* key : parts[4]->items) {
      if (!widths.contains(key->text)) return Damaged("it has a storage of an unknown type");
      ASSIGN_OR_RETURN(offset, Place(key->text, widths[key->text], offset));
    }
    return absl::OkStatus();
  }

  // A storage is its count of elements, then its bytes. Returns where the next begins.
  absl::StatusOr<int64_t> Place(const std::string& key, int width, int64_t offset) {
    int64_t count = -1;
    const int64_t start = offset + int64_t{sizeof count};
    if (start <= blob_.size) {
      RETURN_IF_ERROR(blob_.read(offset, {reinterpret_cast<char*>(&count), sizeof count}));
    }
    if (count < 0 || count > (blob_.size - start) / width) {
      return Damaged("it is a torch.save file that ends too soon: a cut-off download?");
    }
    places_[key] = {start, count * width};
    return start + (count * width);
  }

  absl::Status ReadStorage(const std::string& key, std::span<char> into) const override {
    return blob_.read(places_.at(key).first, into);
  }

  Blob blob_;
  // Offsets and sizes.
  std::map<std::string, std::pair<int64_t, int64_t>> places_;
};

}  // namespace

bool TorchFile::Recognises(std::string_view start) {
  // From protocol 4 on, a frame's header comes first.
  return start.starts_with(kZipMagic) ||
         (start.starts_with('\x80') &&
          start.substr(0, 32).find(kOldMagic) != std::string_view::npos);
}

absl::StatusOr<std::shared_ptr<TorchFile>> TorchFile::Open(const Blob& blob) {
  std::string start(std::min<int64_t>(blob.size, std::ssize(kZipMagic)), '\0');
  RETURN_IF_ERROR(blob.read(0, start));
  std::shared_ptr<TorchFile> file;
  if (start == kZipMagic) {
    file = std::make_shared<ZipFile>();
  } else {
    file = std::make_shared<OldFile>();
  }
  file->size_ = blob.size;
  RETURN_IF_ERROR(file->Start(blob));
  return file;
}

absl::StatusOr<const Value*> TorchFile::Unpickle(std::string_view& bytes) {
  return pickle::Parse(bytes, arena_);
}

absl::StatusOr<std::string_view> TorchFile::Storage(const std::string& key, bool shared) {
  if (!held_.contains(key)) {
    if (passing_) held_.erase(*passing_);
    passing_ = shared ? std::nullopt : std::optional(key);
    ASSIGN_OR_RETURN(const int64_t size, StorageSize(key));
    std::string bytes(size, '\0');
    RETURN_IF_ERROR(ReadStorage(key, bytes));
    held_[key] = std::move(bytes);
  }
  return held_[key];
}

// ("storage", type, key, device, count), and in old files a view: (key, offset, count) or None.
absl::StatusOr<StorageId> ParseStorageId(const Value& persistent) {
  if (persistent.kind != Value::Kind::kPersistent || persistent.Argument(4) == nullptr ||
      persistent.Argument(0)->text != "storage" ||
      persistent.Argument(2)->text.size() > kMaxNameBytes) {
    return Damaged("has no storage");
  }
  StorageId id{.key = persistent.Argument(2)->text};
  const std::string_view type = persistent.Argument(1)->text;
  const std::string_view name = type.substr(type.rfind('.') + 1);
  if (name == "UntypedStorage") id.dtype = "U8";
  if (const TorchType* known = FindTorchType(name, &TorchType::storage)) id.dtype = known->dtype;
  if (id.dtype.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("is a ", type.substr(0, 100), ", which Ballast cannot store"));
  }
  if (const Value* view = persistent.Argument(5); view != nullptr && view->items.size() == 3) {
    id.view_offset = view->items[1]->integer;
  }
  return id;
}

}  // namespace ballast
