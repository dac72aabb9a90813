#include "checkpoint/import/pickle.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <bit>
#include <cstring>

namespace ballast::pickle {
namespace {

using enum Value::Kind;
using enum Value::Variant;

// The stack machine of Lib/pickletools.py. After an error it yields harmless values until it stops.
class Machine {
 public:
  Machine(std::string_view& bytes, Arena& arena, size_t max_values)
      : rest_(bytes), arena_(arena), max_values_(max_values) {}

  absl::StatusOr<const Value*> Run() {
    while (status_.ok()) {
      const auto code = static_cast<unsigned char>(Unsigned(1));
      if (code == '.') break;
      if (!Scalar(code) && !Container(code) && !Object(code) && !Housekeeping(code)) {
        Fail(absl::StrFormat("has the unknown instruction 0x%02x", code));
      }
      if (std::max({arena_.size(), stack_.size(), marks_.size(), memo_.size(), links_ / 4}) >
          max_values_) {
        Fail(absl::StrCat("is past the limit of ", max_values_ / 1'000'000, ",000,000 values"));
      }
    }
    const Value* result = Pop();
    if (!status_.ok()) return status_;
    return result;
  }

 private:
  void Fail(std::string_view problem) {
    status_.Update(absl::InvalidArgumentError(absl::StrCat("its pickle ", problem)));
  }

  std::string_view Take(uint64_t size) {
    if (size > rest_.size()) Fail("is cut short, or past the limit of 128 MiB");
    const std::string_view taken = rest_.substr(0, status_.ok() ? size : 0);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  uint64_t Unsigned(size_t size) {
    uint64_t value = 0;
    Take(size).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view ReadLine() {
    const std::string_view line = Take(rest_.find('\n'));
    Take(1);
    return line;
  }

  int64_t Decimal() {
    int64_t value = 0;
    return absl::SimpleAtoi(ReadLine(), &value) ? value : 0;
  }

  Value& Push(Value::Kind kind, Value::Variant variant = kUsual) {
    stack_.push_back(&arena_.emplace_back(kind, variant));
    return arena_.back();
  }

  Value* Top() {
    if (stack_.size() > (marks_.empty() ? 0 : marks_.back())) return stack_.back();
    Fail("takes a value that is not there");
    return &Push(kNone);
  }

  Value* Pop() {
    Value* const top = Top();
    stack_.pop_back();
    return top;
  }

  std::vector<const Value*> PopCount(size_t count) {
    std::vector<const Value*> items(count);
    while (count > 0) items[--count] = Pop();
    links_ += items.size();
    return items;
  }

  std::vector<const Value*> PopToMark() {
    if (marks_.empty()) {
      Fail("closes a list that it never opened");
      return {};
    }
    std::vector<const Value*> items = PopCount(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  // Wider ones, such as the old format's magic number, keep their low 64 bits.
  void PushSigned(uint64_t size) {
    const std::string_view bytes = Take(size);
    int64_t value = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
    Push(kInteger, size > sizeof value ? kInexact : kUsual).integer = value;
  }

  // Before protocol 2, True and False are "01" and "00".
  void PushDecimal() {
    std::string_view digits = ReadLine();
    if (digits.ends_with('L')) digits.remove_suffix(1);
    Value& value = Push(kInteger, digits == "01" || digits == "00" ? kBool : kUsual);
    if (!absl::SimpleAtoi(digits, &value.integer)) value = {kInteger, kInexact};
  }

  void PushDecimalFloat() {
    Value& value = Push(kFloat);
    if (!absl::SimpleAtod(ReadLine(), &value.real)) value.variant = kInexact;
  }

  void PushText(std::string_view text, Value::Variant variant = kUsual) {
    Push(kText, variant).text = text;
  }

  void PushList(std::vector<const Value*> items, Value::Variant variant) {
    Push(kList, variant).items = std::move(items);
  }

  void Append(const std::vector<const Value*>& items) {
    std::ranges::copy(items, std::back_inserter(Top()->items));
  }

  void SetItems(const std::vector<const Value*>& items) {
    Value* const target = Top();
    for (size_t i = 1; i < items.size(); i += 2)
      target->entries.emplace_back(items[i - 1], items[i]);
  }

  void PushGlobal(std::string_view module, std::string_view name) {
    Push(kGlobal).text = absl::StrCat(module.substr(0, 100), ".", name.substr(0, 100));
  }

  void PushCall(const std::vector<const Value*>& callee_and_arguments) {
    Value& call = Push(kCall);
    call.callee = callee_and_arguments[0];
    call.arguments = callee_and_arguments[1];
  }

  void Recall(uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) {
      Fail("refers to a value that it never stored");
    } else {
      stack_.push_back(found->second);
    }
  }

  // clang-format off
  bool Scalar(unsigned char code) {
    switch (code) {
      case 'N': Push(kNone); break;
      case 0x88: case 0x89: Push(kInteger, kBool).integer = code == 0x88 ? 1 : 0; break;
      case 'I': case 'L': PushDecimal(); break;
      case 'K': Push(kInteger).integer = static_cast<int64_t>(Unsigned(1)); break;
      case 'M': Push(kInteger).integer = static_cast<int64_t>(Unsigned(2)); break;
      case 'J': PushSigned(4); break;
      case 0x8a: PushSigned(Unsigned(1)); break;
      case 0x8b: PushSigned(Unsigned(4)); break;
      case 'F': PushDecimalFloat(); break;
      case 'G': Push(kFloat).real = std::bit_cast<double>(__builtin_bswap64(Unsigned(8))); break;
      case 'S': case 'V': PushText(ReadLine(), kInexact); break;
      case 'U': case 0x8c: PushText(Take(Unsigned(1))); break;
      case 'T': case 'X': PushText(Take(Unsigned(4))); break;
      case 0x8d: PushText(Take(Unsigned(8))); break;
      case 'C': PushText(Take(Unsigned(1)), kBytes); break;
      case 'B': PushText(Take(Unsigned(4)), kBytes); break;
      case 0x8e: PushText(Take(Unsigned(8)), kBytes); break;
      case 0x96: PushText(Take(Unsigned(8)), kInexact); break;
      default: return false;
    }
    return true;
  }

  bool Container(unsigned char code) {
    switch (code) {
      case ']': Push(kList); break;
      case ')': Push(kList, kTuple); break;
      case 0x8f: Push(kList, kSet); break;
      case '}': Push(kDict); break;
      case 'l': PushList(PopToMark(), kUsual); break;
      case 't': PushList(PopToMark(), kTuple); break;
      case 0x91: PushList(PopToMark(), kInexact); break;
      case 0x85: case 0x86: case 0x87: PushList(PopCount(code - 0x84), kTuple); break;
      case 'a': Append(PopCount(1)); break;
      case 'e': case 0x90: Append(PopToMark()); break;
      case 's': SetItems(PopCount(2)); break;
      case 'u': SetItems(PopToMark()); break;
      case 'd': { const auto items = PopToMark(); Push(kDict); SetItems(items); break; }
      default: return false;
    }
    return true;
  }

  bool Object(unsigned char code) {
    switch (code) {
      case 'c': { const std::string_view module = ReadLine(); PushGlobal(module, ReadLine()); break; }
      case 0x93: { const auto names = PopCount(2); PushGlobal(names[0]->text, names[1]->text); break; }
      case 'R': case 0x81: PushCall(PopCount(2)); break;  // REDUCE, NEWOBJ
      case 0x92: PushCall(PopCount(3)); break;            // NEWOBJ_EX
      case 'i': ReadLine(); ReadLine(); [[fallthrough]];          // Python 2's classic classes
      case 'o': PopToMark(); Push(kCall); break;
      case 'b': { const Value* state = Pop(); Top()->state = state; break; }
      case 'Q': { const Value* id = Pop(); Push(kPersistent).arguments = id; break; }
      default: return false;
    }
    return true;
  }

  bool Housekeeping(unsigned char code) {
    switch (code) {
      case 0x80: Take(1); break;  // PROTO
      case 0x95: Take(8); break;  // FRAME
      case '(': marks_.push_back(stack_.size()); break;
      case '0': Pop(); break;
      case '1': PopToMark(); break;
      case '2': stack_.push_back(Top()); break;
      case 'p': memo_[Decimal()] = Top(); break;
      case 'q': memo_[Unsigned(1)] = Top(); break;
      case 'r': memo_[Unsigned(4)] = Top(); break;
      case 0x94: memo_[memo_.size()] = Top(); break;
      case 'g': Recall(Decimal()); break;
      case 'h': Recall(Unsigned(1)); break;
      case 'j': Recall(Unsigned(4)); break;
      default: return false;
    }
    return true;
  }
  // clang-format on

  std::string_view& rest_;
  Arena& arena_;
  size_t max_values_;
  absl::Status status_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  absl::flat_hash_map<uint64_t, Value*> memo_;
  size_t links_ = 0;
};

}  // namespace

std::string_view Value::Callee() const {
  return callee != nullptr && callee->kind == kGlobal ? std::string_view(callee->text) : "";
}

const Value* Value::Argument(size_t index) const {
  return arguments != nullptr && index < arguments->items.size() ? arguments->items[index]
                                                                 : nullptr;
}

const Value* Value::Get(std::string_view key) const {
  for (const auto& [name, value] : entries) {
    if (name->kind == kText && name->text == key) return value;
  }
  return nullptr;
}

absl::StatusOr<const Value*> Parse(std::string_view& bytes, Arena& arena, size_t max_values) {
  return Machine(bytes, arena, max_values).Run();
}

}  // namespace ballast::pickle
