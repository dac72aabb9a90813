#include "worker/engine/parallel/statistics.h"

#include <ATen/ATen.h>

#include <format>

#include "worker/engine/parallel/kernel_choices.h"

namespace ballast {
namespace {

// Per hosted replica, enough for the closing round of a usual step.
constexpr int64_t kLeastRowWidth = 64;

int64_t TagOf(int layer, Direction direction) {
  return Rounds::kClosing + 1 + (2 * int64_t{layer}) + (direction == Direction::kBackward ? 1 : 0);
}

Direction DirectionOf(int64_t tag) {
  return (tag - TagOf(0, Direction::kForward)) % 2 == 0 ? Direction::kForward
                                                        : Direction::kBackward;
}

}  // namespace

class StatisticsExchange::Seat final : public BatchNormPeers {
 public:
  explicit Seat(StatisticsExchange& exchange) : exchange_(exchange) {}

  bool alone() const override { return exchange_.layout_.group_size == 1; }

  int LayerOf(const at::Tensor& tensor) const override {
    const auto found = exchange_.layers_.find(tensor.unsafeGetTensorImpl());
    return found == exchange_.layers_.end() ? 0 : found->second;
  }

  std::optional<double> TrainAnyway(const at::Tensor& running_mean) const override {
    const std::optional<SingleRows>& layers = exchange_.single_rows_;
    return layers ? layers->BeginBatch(running_mean) : std::nullopt;
  }

  at::Tensor Combine(int layer, Direction direction, const at::Tensor& posted) override {
    if (alone()) return posted;
    tag = TagOf(layer, direction);
    row = posted;
    const std::function<void()> restore_generators = exchange_.generators_.Save();
    const KernelChoices own_choices;
    usual_choices_.Restore();
    exchange_.scheduler_.Yield();
    own_choices.Restore();
    restore_generators();
    tag = Rounds::kClosing;
    return std::move(row);
  }

  // What the replica waits at. Its row is replaced by the group's.
  int64_t tag = Rounds::kClosing;
  at::Tensor row;

 private:
  StatisticsExchange& exchange_;
  KernelChoices usual_choices_;
};

StatisticsExchange::StatisticsExchange(Replicas& replicas, const Layout& layout,
                                       ReplicaScheduler& scheduler, bool single_rows)
    : layout_(layout), generators_(replicas.generators()), scheduler_(scheduler) {
  if (single_rows && layout.group_size > 1) single_rows_.emplace(replicas.hosted());
  int64_t row_width = kLeastRowWidth;
  const auto add_layers = [&](const NamedTensors& named, std::vector<at::Tensor> Replica::* own) {
    for (size_t i = 0; i < named.size(); ++i) {
      const auto& [name, tensor] = named[i];
      if (name.ends_with("running_mean")) row_width = std::max(row_width, 1 + (2 * tensor.numel()));
      for (const Replica& replica : replicas.hosted()) {
        layers_[(replica.*own)[i].unsafeGetTensorImpl()] = static_cast<int>(layer_names_.size());
      }
      layer_names_.push_back(name.substr(0, name.rfind('.')));
    }
  };
  add_layers(replicas.parameters(), &Replica::parameters);
  add_layers(replicas.buffers(), &Replica::buffers);
  round_capacity_ = row_width * layout.most_hosted();
}

void StatisticsExchange::Run(Rounds& rounds, const std::function<void(int)>& body) {
  for (const Layout::Wave& wave : layout_.Waves()) {
    std::vector<Seat> seats(wave.replicas.size(), Seat(*this));
    scheduler_.Run(
        static_cast<int>(seats.size()),
        [&](int seat) {
          const SyncBatchNormScope scope(&seats[seat]);
          body(wave.replicas[seat]);
        },
        [&] { Exchange(wave, seats, rounds); });
  }
}

void StatisticsExchange::Exchange(const Layout::Wave& wave, std::vector<Seat>& seats,
                                  Rounds& rounds) const {
  const int64_t tag = seats[0].tag;
  for (size_t i = 1; i < seats.size(); ++i) {
    if (seats[i].tag == tag && seats[i].row.sizes() == seats[0].row.sizes()) continue;
    throw Diverged(std::format("replica {}", wave.replicas[0]), tag,
                   std::format("replica {}", wave.replicas[i]), seats[i].tag);
  }

  // A replica's row has the same place in the table whether or not other workers' rows join it.
  const int slots = layout_.most_hosted();
  at::Tensor table = at::zeros({slots, seats[0].row.numel()}, seats[0].row.options());
  for (size_t i = 0; i < seats.size(); ++i) {
    table[wave.replicas[i] - layout_.hosted().begin].copy_(seats[i].row);
  }
  if (wave.shared) table = rounds.Gather(tag, table.view(-1));
  const auto rows_of = [&](int host, Range group) {
    const Range hosted = layout_.HostedBy(host);
    const at::Tensor rows = wave.shared ? table[host].view({slots, -1}) : table;
    return rows.slice(0, std::max(group.begin, hosted.begin) - hosted.begin,
                      std::min(group.end, hosted.end) - hosted.begin);
  };

  for (size_t i = 0; i < seats.size(); ++i) {
    const Range group = layout_.GroupOf(wave.replicas[i]);
    if (i > 0 && wave.replicas[i - 1] >= group.begin) {
      seats[i].row = seats[i - 1].row;
      continue;
    }
    std::vector<at::Tensor> blocks;
    const int last_host = layout_.HostOf(static_cast<int>(group.end - 1));
    for (int host = layout_.HostOf(static_cast<int>(group.begin)); host <= last_host; ++host) {
      blocks.push_back(rows_of(host, group));
    }
    seats[i].row = MergeRows(DirectionOf(tag), at::cat(blocks));
  }
}

PermanentError StatisticsExchange::Explain(const Rounds::Mismatch& mismatch) const {
  return Diverged("replica 0's worker", mismatch.first_tag,
                  std::format("replica {}'s worker", layout_.HostedBy(mismatch.other).begin),
                  mismatch.other_tag);
}

PermanentError StatisticsExchange::Diverged(const std::string& first, int64_t first_tag,
                                            const std::string& other, int64_t other_tag) const {
  const auto place = [this](int64_t tag) -> std::string {
    if (tag == Rounds::kClosing) return "had finished its step";
    // A peer that has aborted may have sent anything.
    const int64_t tags = TagOf(static_cast<int>(layer_names_.size()), Direction::kForward);
    if (tag < Rounds::kClosing || tag >= tags) return "was somewhere unknown";
    return std::format("was in the {} pass of BatchNorm layer {}",
                       DirectionOf(tag) == Direction::kForward ? "forward" : "backward",
                       layer_names_.at((tag - TagOf(0, Direction::kForward)) / 2));
  };
  return PermanentError{std::format(
      "replicas took different paths through the model: {} {} while {} {}. Every replica must run "
      "every BatchNorm, on an empty batch if need be; or set training.batch_norm_group: 1",
      first, place(first_tag), other, place(other_tag))};
}

}  // namespace ballast
