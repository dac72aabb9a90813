#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "worker/engine/data/source.h"
#include "worker/engine/device/device.h"

namespace ballast {

// Hashes of what one replica reads and computes in one call. Adding does not wait for the device.
class ReplicaLog {
 public:
  enum class Kind : uint8_t { kSamples, kOutput, kLoss, kGradient };

  struct Entry {
    Kind kind = Kind::kSamples;
    // Of the layer or the parameter.
    std::string name;
    uint64_t hash = 0;

    bool operator==(const Entry&) const = default;

    template <typename Io>
    void Fields(Io& io) {
      io(kind, name, hash);
    }
  };
  using Entries = std::vector<Entry>;

  // While this lives, it is the log of the replica on this thread. It may be null.
  class Scope {
   public:
    explicit Scope(ReplicaLog* log);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };
  // For a front end that can see its layers' outputs. It does nothing unless there is such a log.
  static void AddOutput(const std::string& layer, const at::Tensor& output);

  explicit ReplicaLog(const Device& device) : device_(device) {}

  void AddSamples(const Inputs& inputs);
  void AddLoss(const Loss& loss);
  // False if the parameter has been added before.
  bool AddGradient(int parameter, const std::string& name, const at::Tensor& gradient);

  // In the order of the passes, and then the gradients from the last parameter to the first.
  Entries Read(Group& group) const;

 private:
  // The hash is the sum of the entry's own and of the tensor's values.
  using Pending = std::pair<Entry, at::Tensor>;

  at::Tensor Hash(std::vector<at::Tensor> tensors) const;

  const Device& device_;
  std::vector<Pending> passes_;
  std::map<int, Pending, std::greater<>> gradients_;
};

// Of the losses and the gradients. Samples that differ in a part which nothing reads do no harm.
uint64_t ResultOf(const ReplicaLog::Entries& entries);

// The first entry in which two runs of a replica differ. It leaves out layers' outputs.
ReplicaLog::Entry FirstDifference(ReplicaLog::Entries one, ReplicaLog::Entries other);

}  // namespace ballast
