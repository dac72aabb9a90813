// What one replica got from the others in a call. With that, any worker can run it again by itself.
#pragma once

#include <span>
#include <vector>

#include "worker/engine/device/tensor_bytes.h"
#include "worker/engine/parallel/batch_norm.h"
#include "worker/engine/parallel/gather.h"
#include "worker/engine/parallel/single_rows.h"

namespace ballast {

class ExchangeTape {
 public:
  // The result of a BatchNorm's exchange or of a gather's.
  struct Entry {
    // Of what the replica posted, so that another path through the model is noticed.
    uint64_t shape = 0;
    TensorBytes result;

    template <typename Io>
    void Fields(Io& io) {
      io(shape, result);
    }
  };

  // It does not wait for the device.
  void Add(const at::Tensor& posted, const at::Tensor& result);
  // Once the call's collectives have ended.
  std::vector<Entry> Read() const;

 private:
  std::vector<Entry> entries_;
  std::vector<at::Tensor> results_;
};

// Stands in for the other replicas.
class TapePlayer final : public BatchNormPeers, public GatherPeers {
 public:
  // `single_rows` may be null. For the others, see BatchNormPeers.
  TapePlayer(const std::vector<ExchangeTape::Entry>& tape, const SingleRows* single_rows,
             bool alone, bool may_fuse)
      : rest_(tape), single_rows_(single_rows), alone_(alone), may_fuse_(may_fuse) {}

  bool alone() const override { return alone_; }
  bool is_padding() const override { return false; }
  bool may_fuse() const override { return may_fuse_; }
  int LayerOf(const at::Tensor& /*tensor*/) const override { return 0; }
  std::optional<double> TrainAnyway(const at::Tensor& running_mean) const override;
  at::Tensor Combine(int layer, Direction direction, const at::Tensor& row,
                     const MergeRows& merge) override;

  at::Tensor Join(const at::Tensor& mine, std::vector<int64_t>& /*rows*/) override {
    return Next(mine);
  }
  at::Tensor Split(const at::Tensor& gradient, const std::vector<int64_t>& /*rows*/) override {
    return Next(gradient);
  }

  // It has thrown, because the replica asked for something else than the tape has next.
  bool is_off_tape() const { return is_off_tape_; }

 private:
  at::Tensor Next(const at::Tensor& posted);

  std::span<const ExchangeTape::Entry> rest_;
  const SingleRows* single_rows_;
  const bool alone_;
  const bool may_fuse_;
  bool is_off_tape_ = false;
};

}  // namespace ballast
