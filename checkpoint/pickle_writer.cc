#include "checkpoint/pickle_writer.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include <bit>

#include "checkpoint/torch_types.h"

namespace ballast {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 200;

// Protocol 2. Lib/pickletools.py has the instructions.
class Writer {
 public:
  explicit Writer(const std::function<PickledTensor(const std::string&)>& find) : find_(find) {}

  std::string Finish() && { return std::move(out_) + "."; }

  void Put(const json& value, int depth) {
    if (depth > kMaxDepth) throw std::length_error("a value is nested too deeply");
    if (value.is_boolean()) {
      out_ += value.get<bool>() ? '\x88' : '\x89';
    } else if (value.is_number_integer()) {
      Integer(value);
    } else if (value.is_number()) {
      Float(value);
    } else if (value.is_string()) {
      Text(value.get<std::string>());
    } else if (value.is_array()) {
      Sequence("](", value, 'e', depth);
    } else if (value.is_object()) {
      Tagged(value, depth);
    } else {
      out_ += 'N';
    }
  }

 private:
  void Tagged(const json& value, int depth) {
    if (value.contains("tensor")) {
      Tensor(find_(value["tensor"]));
    } else if (value.contains("float")) {
      Float(std::stod(value["float"].get<std::string>()));
    } else if (value.contains("tuple")) {
      Sequence("(", value["tuple"], 't', depth);
    } else if (value.contains("set")) {
      Global("builtins", value.contains("type") ? "frozenset" : "set");
      Sequence("](", value["set"], 'e', depth);
      out_ += "\x85R";
    } else if (value.contains("dict")) {
      Dict(value, depth);
    } else if (value.contains("bytes")) {
      Bytes(value["bytes"]);
    } else if (value.value("torch", "") == "dtype" &&
               FindTorchType(value.at("value").get<std::string>(), &TorchType::name) != nullptr) {
      Global("torch", value["value"].get<std::string>());
    } else {
      Put(value.at("value"), depth + 1);
    }
  }

  void Dict(const json& value, int depth) {
    const std::string type = value.value("type", "");
    const bool special = type == "OrderedDict" || type == "Counter";
    if (special) Global("collections", type);
    out_ += "}(";
    for (const json& entry : value["dict"]) {
      Put(entry.at(0), depth + 1);
      Put(entry.at(1), depth + 1);
    }
    out_ += special ? "u\x85R" : "u";
  }

  // Protocol 2 has them as text to be encoded.
  void Bytes(const std::string& base64) {
    std::string bytes;
    if (!absl::Base64Unescape(base64, &bytes)) throw std::invalid_argument("it has damaged bytes");
    std::string text;
    for (const unsigned char byte : bytes) {
      if (byte >= 0x80) text += static_cast<char>(0xc0 | (byte >> 6));
      text += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
    }
    Global("_codecs", "encode");
    Text(text);
    Text("latin1");
    out_ += "\x86R";
  }

  void Sequence(std::string_view open, const json& items, char close, int depth) {
    out_ += open;
    for (const json& item : items) Put(item, depth + 1);
    out_ += close;
  }

  template <typename Number>
  void Raw(std::string_view instruction, Number number) {
    out_ += instruction;
    out_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void Integer(int64_t number) { Raw("\x8a\x08", number); }
  void Float(double number) { Raw("G", __builtin_bswap64(std::bit_cast<uint64_t>(number))); }
  void Global(std::string_view module, std::string_view name) {
    absl::StrAppend(&out_, "c", module, "\n", name, "\n");
  }

  void Text(std::string_view text) {
    Raw("X", static_cast<uint32_t>(text.size()));
    out_ += text;
  }

  void Tensor(const PickledTensor& tensor) {
    const TensorInfo& info = tensor.info;
    const TorchType& type = *FindTorchType(info.dtype);
    const bool typed = !type.storage.empty();
    Global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    out_ += "((";
    Text("storage");
    typed ? Global("torch", type.storage) : Global("torch.storage", "UntypedStorage");
    Text(tensor.key);
    Text("cpu");
    Integer(*ByteSize(info) / (typed ? ElementSize(info.dtype) : 1));
    out_ += "tQ";
    Integer(0);
    std::vector<int64_t> strides(info.shape.size(), 1);
    for (auto i = std::ssize(strides) - 1; i > 0; --i)
      strides[i - 1] = strides[i] * std::max<int64_t>(1, info.shape[i]);
    Sequence("(", info.shape, 't', 0);
    Sequence("(", strides, 't', 0);
    out_ += '\x89';  // requires_grad
    Global("collections", "OrderedDict");
    out_ += ")R";
    if (!typed) Global("torch", type.name);
    out_ += "tR";
  }

  const std::function<PickledTensor(const std::string&)>& find_;
  std::string out_ = "\x80\x02";
};

}  // namespace

std::string Pickle(const json& value,
                   const std::function<PickledTensor(const std::string&)>& find) {
  Writer writer(find);
  writer.Put(value, 0);
  return std::move(writer).Finish();
}

}  // namespace ballast
