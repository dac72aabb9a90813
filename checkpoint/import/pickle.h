// Reads Python's pickle format as data. Nothing that a pickle names is looked up or called: a call
// is kept as a note of what would have been called with what.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ballast::pickle {

inline constexpr int64_t kMaxBytes = 128 << 20;
inline constexpr size_t kMaxValues = 5'000'000;

// Values may be shared and may form cycles, so whoever walks them must set limits.
struct Value {
  enum class Kind : uint8_t {
    kNone,
    kInteger,
    kFloat,
    kText,  // Or bytes.
    kList,  // Or a tuple or a set.
    kDict,
    kGlobal,  // `text` is "module.name".
    kCall,    // Of `callee` with `arguments`. It may have been given a state, items and entries.
    kPersistent,  // `arguments` is its id.
  };

  // Tells apart the Python types that share a kind.
  enum class Variant : uint8_t {
    kUsual,
    kBool,
    kBytes,
    kTuple,
    kSet,
    // Not kept whole: a wide integer, protocol 0's escaped text, a frozenset or a bytearray.
    kInexact,
  };

  Kind kind = Kind::kNone;
  Variant variant = Variant::kUsual;
  int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<const Value*> items;
  std::vector<std::pair<const Value*, const Value*>> entries;
  const Value* callee = nullptr;
  const Value* arguments = nullptr;
  const Value* state = nullptr;

  // The name of what was called, or "".
  std::string_view Callee() const;
  // Null past the end.
  const Value* Argument(size_t index) const;
  // The entry under a text key, or null.
  const Value* Get(std::string_view key) const;
};

// Owns the values of one or several pickles.
using Arena = std::deque<Value>;

// Reads one pickle from the front of `bytes`, and leaves the rest there. `max_values` is a
// multiple of a million.
absl::StatusOr<const Value*> Parse(std::string_view& bytes, Arena& arena,
                                   size_t max_values = kMaxValues);

}  // namespace ballast::pickle
