#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "common/range.h"
#include "worker/engine/data/epochs.h"
#include "worker/task.h"

namespace ballast {

// Names the data of one pass of one replica, or of one evaluation batch.
struct MicroBatch {
  // In the sample stream. Empty where a short step has nothing left for this pass.
  Range positions;
  int64_t step = 0;
  int64_t epoch = 0;
  // Which of how many.
  int replica = 0;
  int replicas = 1;
  int pass = 0;
  int passes = 1;
  // For an audit, which must not share the step's own load.
  bool again = false;
};

struct Inputs {
  Batch tensors;
  // 0 for padding, which stands in for an empty micro-batch and counts for nothing.
  int64_t samples = 0;
  // How the program puts the tensors together again. The engine does not read it.
  std::string structure;
};

// What all replicas' streams have for one step.
struct StreamStep {
  int64_t samples = 0;
  bool ends_epoch = false;
};

// Data that is read in order, with one stream for each replica. Every worker keeps the positions of
// all of them, as part of the program's state.
class Streams {
 public:
  virtual ~Streams() = default;

  // Reads the step that `first` is in, for replicas from its own up to `end`. Returns what the
  // other workers must know of that.
  virtual std::string Read(const MicroBatch& first, int end) = 0;
  // Given every worker's result, in rank order.
  virtual StreamStep Merge(const std::vector<std::string>& reports) = 0;
  // Moves the positions past that step.
  virtual void Advance() = 0;
};

class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;

  virtual Epochs epochs() const { return {.samples = size()}; }

  // With these it has no size, and Load is given no samples.
  virtual Streams* streams() const { return nullptr; }

  // For a prediction. 0 for as many as a training pass has.
  virtual int64_t batch_size() const { return 0; }

  // False if it must be read on the thread that uses the batch.
  virtual bool prefetches() const { return true; }

  // Whether Load is known to leave Torch's global generator as it is.
  virtual bool spares_generator() const { return false; }

  // False if it is read in order whatever the settings say.
  virtual bool shuffles() const { return true; }

  // Which of the dataset's samples Load reads for these. Empty if they have no indices.
  virtual std::vector<int64_t> Indices(const MicroBatch& /*batch*/,
                                       std::span<const Sample> samples) const {
    std::vector<int64_t> indices(samples.size());
    std::ranges::transform(samples, indices.begin(), &Sample::index);
    return indices;
  }

  // As Dataset::Load.
  virtual Inputs Load(const MicroBatch& batch, std::span<const Sample> samples) const = 0;
};

class DatasetSource final : public Source {
 public:
  enum class Use : uint8_t { kTraining, kEvaluation };

  explicit DatasetSource(const Dataset& dataset, Use use = Use::kTraining)
      : dataset_(dataset), use_(use) {}

  int64_t size() const override { return dataset_.size(); }

  // An exception gains the step and the samples' indices.
  Inputs Load(const MicroBatch& batch, std::span<const Sample> samples) const override;

 private:
  const Dataset& dataset_;
  const Use use_;
};

}  // namespace ballast
