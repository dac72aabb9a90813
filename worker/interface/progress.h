#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ballast {

using Metrics = std::map<std::string, double>;

// The training state that is not a tensor. See Progress in checkpoint.proto.
struct Progress {
  int64_t step = 0;
  int64_t position = 0;
  bool evaluated = false;
  // 0 until float16 training sets it.
  double loss_scale = 0;
  int64_t steps_at_scale = 0;
  int64_t skipped_in_a_row = 0;
  Metrics metrics;
  bool stopped = false;
  int64_t stream_epochs = 0;
  int64_t stream_epoch_step = 0;
  int64_t verified_step = 0;
  std::vector<double> recent_losses;
  std::vector<double> recent_norms;
  int64_t spikes_in_a_row = 0;
  int64_t skipped_steps = 0;
  int64_t last_skipped_step = 0;
  // For a loop that logs when it likes: the metrics that are of this very step. It is not saved.
  std::vector<std::string> fresh;

  template <typename Io>
  void Fields(Io& io) {
    io(step, position, evaluated, loss_scale, steps_at_scale, skipped_in_a_row, metrics, stopped,
       stream_epochs, stream_epoch_step, verified_step, recent_losses, recent_norms,
       spikes_in_a_row, skipped_steps, last_skipped_step, fresh);
  }
};

}  // namespace ballast
