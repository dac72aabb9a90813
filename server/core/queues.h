#pragma once

#include <map>
#include <string>
#include <utility>

#include "ballast/record/v1/record.pb.h"

namespace ballast {

// The jobs that hold no slot, in queues of those that the scheduler cannot tell apart but by rank.
// If one of a queue has to wait, so do all behind it, for the same reason, and a pass need not read
// them.
class Queues {
 public:
  using Job = record::v1::JobRecord;
  // From the highest rank down.
  using Queue = std::map<std::pair<int64_t, int64_t>, const Job*>;

  // The record must not change or move between these two.
  void Add(const Job& job);
  void Remove(const Job& job);

  const std::map<std::string, Queue>& all() const { return queues_; }

 private:
  std::map<std::string, Queue> queues_;
};

}  // namespace ballast
