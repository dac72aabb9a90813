// What a failed audit means, once every worker has computed the replica in dispute some more times.
#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

// What a worker knows of its earlier audits.
struct AuditHistory {
  bool has_passed = false;
  bool has_passed_with_peers = false;
  bool had_one_off = false;
};

// One worker's further runs. A result is a hash of the losses and the gradients.
struct Reruns {
  std::vector<uint64_t> results;
  // With the attributes that a new worker would have. See Attributes::Forget.
  uint64_t as_new_worker = 0;
  AuditHistory history;
  bool is_main = false;
  bool keeps_same_bits = true;

  bool is_steady() const;

  template <typename Io>
  void Fields(Io& io) {
    io(results, as_new_worker, history, is_main, keeps_same_bits);
  }
};

struct Dispute {
  // By rank: whether its replica came out differently on the next rank.
  std::vector<bool> mismatched;
  // The first such rank, and both results.
  int host = 0;
  uint64_t original = 0;
  uint64_t recomputed = 0;
  bool samples_differ = false;
  // By rank.
  std::vector<Reruns> reruns;
};

struct Verdict {
  enum class Kind : uint8_t {
    kPassed,
    // Some worker's results cannot be held to the others'.
    kNotComparable,
    // One result was wrong, and all later ones agree.
    kOneOff,
    kFaultySlot,
    // Workers that once agreed now each keep to a result of their own, with no majority.
    kUndecided,
    kUnsavedAttribute,
    kNotDeterministic,
  };

  Kind kind = Kind::kPassed;
  // The ranks that were wrong.
  std::vector<int> culprits;
};

// Whether more runs could not change the verdict.
bool IsSettledAlready(const Dispute& dispute);

// A slot is blamed only on strong evidence, since that costs a GPU. What is left in doubt is held
// against the promise instead.
Verdict Judge(const Dispute& dispute);

}  // namespace ballast
