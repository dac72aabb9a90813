#pragma once

#include <span>
#include <string>

#include "common/range.h"
#include "worker/task.h"

namespace ballast {

// Names the data of one pass of one replica, or of one evaluation batch.
struct MicroBatch {
  // In the sample stream.
  Range positions;
  int64_t step = 0;
  int64_t epoch = 0;
  // Which of how many.
  int replica = 0;
  int replicas = 1;
  int pass = 0;
  int passes = 1;
};

struct Inputs {
  Batch tensors;
  int64_t samples = 0;
  // How the program puts the tensors together again. The engine does not read it.
  std::string structure;
};

class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;

  // False if it must be read on the thread that uses the batch.
  virtual bool prefetches() const { return true; }

  // False if it is read in order whatever the settings say.
  virtual bool shuffles() const { return true; }

  // As Dataset::Load.
  virtual Inputs Load(const MicroBatch& batch, std::span<const Sample> samples) const = 0;
};

class DatasetSource final : public Source {
 public:
  explicit DatasetSource(const Dataset& dataset) : dataset_(dataset) {}

  int64_t size() const override { return dataset_.size(); }

  Inputs Load(const MicroBatch& /*batch*/, std::span<const Sample> samples) const override {
    return {dataset_.Load(samples), std::ssize(samples)};
  }

 private:
  const Dataset& dataset_;
};

}  // namespace ballast
