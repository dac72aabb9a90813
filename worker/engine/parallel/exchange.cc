#include "worker/engine/parallel/exchange.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <format>

#include "worker/engine/device/bytes.h"
#include "worker/engine/parallel/batch_norm.h"
#include "worker/engine/parallel/gather.h"
#include "worker/engine/parallel/kernel_choices.h"

namespace ballast {
namespace {

// After these two, a layer is numbered by its tensor's place among the buffers and the parameters.
constexpr int kGatherLayer = 0;
constexpr int kUnnamedLayer = 1;
constexpr int kFirstLayer = 2;

int64_t TagOf(int layer, Direction direction) {
  return Rounds::kClosing + 1 + (2 * int64_t{layer}) + (direction == Direction::kBackward ? 1 : 0);
}

int64_t LayerOfTag(int64_t tag) { return (tag - TagOf(0, Direction::kForward)) / 2; }

Direction DirectionOf(int64_t tag) {
  return (tag - TagOf(0, Direction::kForward)) % 2 == 0 ? Direction::kForward
                                                        : Direction::kBackward;
}

bool IsGather(int64_t tag) { return tag != Rounds::kClosing && LayerOfTag(tag) == kGatherLayer; }

// What a replica gives to a gather.
struct GatherPart {
  int64_t rows = 0;
  // Tensors can be joined if they agree in this.
  size_t kind = 0;
};

GatherPart GatherPartOf(const at::Tensor& tensor) {
  return {tensor.size(0), c10::get_hash(tensor.sizes().slice(1), tensor.scalar_type())};
}

}  // namespace

class ReplicaExchange::Seat final : public BatchNormPeers, public GatherPeers {
 public:
  Seat(ReplicaExchange& exchange, bool shares_worker)
      : exchange_(exchange), shares_worker_(shares_worker) {}

  bool alone() const override { return exchange_.layout_.group_size == 1 && !is_padding(); }

  bool is_padding() const override { return exchange_.padding_[exchange_.replicas_.current()]; }

  bool may_fuse() const override { return exchange_.may_fuse_; }

  int LayerOf(const at::Tensor& tensor) const override {
    const Model& model = exchange_.replicas_.model();
    int layer = kFirstLayer;
    for (const NamedTensors* tensors : {&model.buffers, &model.parameters}) {
      for (const NamedTensor& each : *tensors) {
        if (each.tensor.is_same(tensor)) return layer;
        ++layer;
      }
    }
    return kUnnamedLayer;
  }

  std::optional<double> TrainAnyway(const at::Tensor& running_mean) const override {
    const SingleRows* layers = exchange_.single_rows_;
    return layers != nullptr ? layers->BeginBatch(running_mean) : std::nullopt;
  }

  at::Tensor Combine(int layer, Direction direction, const at::Tensor& row,
                     const MergeRows& how) override {
    if (exchange_.layout_.group_size == 1) return how(row.unsqueeze(0), /*is_root=*/true);
    merge = &how;
    return Await(TagOf(layer, direction), row);
  }

  at::Tensor Join(const at::Tensor& mine, std::vector<int64_t>& all_rows) override {
    at::Tensor all =
        Await(TagOf(kGatherLayer, Direction::kForward), is_padding() ? mine.narrow(0, 0, 0) : mine);
    all_rows = rows;
    return all;
  }

  at::Tensor Split(const at::Tensor& gradient, const std::vector<int64_t>& all_rows) override {
    rows = all_rows;
    return Await(TagOf(kGatherLayer, Direction::kBackward),
                 is_padding() ? at::zeros_like(gradient) : gradient);
  }

  // What the replica waits at. Its value is replaced by the result.
  int64_t tag = Rounds::kClosing;
  at::Tensor value;
  const MergeRows* merge = nullptr;
  // Of a gather, by replica.
  std::vector<int64_t> rows;

 private:
  at::Tensor Await(int64_t at, const at::Tensor& posted) {
    tag = at;
    value = posted;
    shares_worker_ ? PassTurn() : exchange_.scheduler_.Yield();
    tag = Rounds::kClosing;
    exchange_.has_exchanged_ = true;
    ExchangeTape* tape = exchange_.tapes_[exchange_.replicas_.current()];
    if (tape != nullptr && !is_padding()) tape->Add(posted, value);
    return std::move(value);
  }

  void PassTurn() {
    const int slot = exchange_.replicas_.current();
    const std::function<void()> restore_generators = exchange_.generators_.Save();
    const KernelChoices own_choices;
    usual_choices_.Restore();
    exchange_.replicas_.EndTurn();
    exchange_.scheduler_.Yield();
    exchange_.replicas_.BeginTurn(slot);
    own_choices.Restore();
    restore_generators();
  }

  ReplicaExchange& exchange_;
  // Other replicas run while it waits.
  bool shares_worker_;
  KernelChoices usual_choices_;
};

ReplicaExchange::ReplicaExchange(Replicas& replicas, const Layout& layout, Group& group,
                                 ReplicaScheduler& scheduler, const Generators& generators,
                                 const SingleRows* single_rows, bool may_fuse)
    : replicas_(replicas),
      layout_(layout),
      group_(group),
      scheduler_(scheduler),
      generators_(generators),
      single_rows_(single_rows),
      may_fuse_(may_fuse),
      padding_(layout.hosted().size()),
      tapes_(layout.hosted().size()) {}

Route ReplicaExchange::FirstRoute() const {
  const MergeTree tree(layout_, layout_.Waves().back());
  for (const MergeTree::Level& level : tree.levels) {
    if (level.exchanges) return level.route;
  }
  return Route(layout_.workers);
}

void ReplicaExchange::Run(Rounds& rounds, bool one_wave, const std::function<void(int)>& body) {
  const std::vector<Layout::Wave> waves =
      one_wave ? std::vector{layout_.OneWave()} : layout_.Waves();
  for (const Layout::Wave& wave : waves) {
    std::vector<Seat> seats(wave.replicas.size(), Seat(*this, wave.replicas.size() > 1));
    const MergeTree tree(layout_, wave);
    const auto run = [&](int seat) {
      const SyncBatchNormScope batch_norm(&seats[seat]);
      const GatherScope gather(&seats[seat]);
      replicas_.BeginTurn(static_cast<int>(wave.replicas[seat] - layout_.hosted().begin));
      body(wave.replicas[seat]);
      replicas_.Finish();
    };
    scheduler_.Run(static_cast<int>(seats.size()), run, [&] {
      const at::NoGradGuard no_grad;
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      CheckSamePlace(wave, seats);
      if (!IsGather(seats[0].tag)) {
        MergeStatistics(wave, tree, seats, rounds);
      } else if (waves.size() == 1) {
        Gather(seats, rounds);
      } else if (&wave == waves.data()) {
        throw NeedsOneWave();
      } else {
        throw Diverged(std::format("replica {}", waves[0].replicas[0]), Rounds::kClosing,
                       std::format("replica {}", wave.replicas[0]), seats[0].tag);
      }
    });
  }
}

void ReplicaExchange::CheckSamePlace(const Layout::Wave& wave,
                                     const std::vector<Seat>& seats) const {
  const Seat& first = seats[0];
  for (size_t i = 1; i < seats.size(); ++i) {
    if (seats[i].tag == first.tag && (first.tag == Rounds::kClosing || IsGather(first.tag) ||
                                      seats[i].value.sizes() == first.value.sizes())) {
      continue;
    }
    throw Diverged(std::format("replica {}", wave.replicas[0]), first.tag,
                   std::format("replica {}", wave.replicas[i]), seats[i].tag);
  }
}

void ReplicaExchange::MergeStatistics(const Layout::Wave& wave, const MergeTree& tree,
                                      std::vector<Seat>& seats, Rounds& rounds) const {
  std::vector<at::Tensor> rows;
  rows.reserve(seats.size());
  for (const Seat& seat : seats) rows.push_back(seat.value);
  const auto pick = [&](const std::vector<int>& indices) {
    std::vector<at::Tensor> picked;
    picked.reserve(indices.size());
    for (const int index : indices) picked.push_back(rows[index]);
    return picked;
  };
  bool has_begun = false;
  for (const MergeTree::Level& level : tree.levels) {
    if (level.exchanges) {
      const std::vector<at::Tensor> came =
          std::exchange(has_begun, true)
              ? rounds.SendMoreRows(level.route, pick(level.sent), rows[0])
              : rounds.SendRows(seats[0].tag, pick(level.sent), rows[0]);
      rows.insert(rows.end(), came.begin(), came.end());
    }
    std::vector<at::Tensor> nodes;
    nodes.reserve(level.nodes.size());
    for (const std::vector<int>& children : level.nodes) {
      nodes.push_back((*seats[0].merge)(at::stack(pick(children)), &level == &tree.levels.back()));
    }
    rows = std::move(nodes);
  }
  for (size_t i = 0, root = 0; i < seats.size(); ++i) {
    if (i > 0 && wave.replicas[i - 1] < layout_.GroupOf(wave.replicas[i]).begin) ++root;
    seats[i].value = rows[root];
  }
}

// The collective that follows has a size of its own, so all must know that all are at this gather.
std::vector<int64_t> ReplicaExchange::AgreeOnRows(const std::vector<Seat>& seats,
                                                  Rounds& rounds) const {
  std::vector<GatherPart> parts;
  parts.reserve(seats.size());
  for (const Seat& seat : seats) parts.push_back(GatherPartOf(seat.value));
  const size_t kind = parts[0].kind;
  if (layout_.workers > 1) {
    const std::string mine = Encode(std::exchange(parts, {}));
    for (const Rounds::Received& each :
         rounds.AllGather(seats[0].tag, [&] { return Rounds::Message{.bytes = mine}; })) {
      std::ranges::copy(ByteReader(each.bytes).Get<std::vector<GatherPart>>(),
                        std::back_inserter(parts));
    }
  }
  std::vector<int64_t> rows;
  for (const GatherPart& part : parts) {
    if (part.kind != kind) {
      throw PermanentError(c10::str(
          "gather: replica ", layout_.hosted().begin, " gave ", seats[0].value.scalar_type(), " ",
          seats[0].value.sizes(), ", and replica ", rows.size(),
          " another dtype or shape. Only the first axis may differ; pad the others"));
    }
    rows.push_back(part.rows);
  }
  return rows;
}

void ReplicaExchange::Gather(std::vector<Seat>& seats, Rounds& rounds) {
  has_gathered_ = true;
  const std::vector<int64_t> rows = AgreeOnRows(seats, rounds);
  std::vector<at::Tensor> values;
  values.reserve(seats.size());
  for (const Seat& seat : seats) values.push_back(seat.value);
  values = DirectionOf(seats[0].tag) == Direction::kForward
               ? JoinOverWorkers(values, rows, layout_, group_)
               : SplitOverWorkers(values, seats[0].rows, layout_, group_);
  for (size_t i = 0; i < seats.size(); ++i) {
    seats[i].value = std::move(values[i]);
    seats[i].rows = rows;
  }
}

PermanentError ReplicaExchange::Explain(const Rounds::Mismatch& mismatch) const {
  return Diverged("replica 0's worker", mismatch.first_tag,
                  std::format("replica {}'s worker", layout_.HostedBy(mismatch.other).begin),
                  mismatch.other_tag);
}

PermanentError ReplicaExchange::Diverged(const std::string& first, int64_t first_tag,
                                         const std::string& other, int64_t other_tag) const {
  std::vector<std::string> layers = {"gather", "BatchNorm layer (unnamed)"};
  for (const NamedTensors* tensors : {&replicas_.model().buffers, &replicas_.model().parameters}) {
    for (const NamedTensor& each : *tensors) {
      layers.push_back("BatchNorm layer " + each.name.substr(0, each.name.rfind('.')));
    }
  }
  const auto place = [&](int64_t tag) -> std::string {
    if (tag == Rounds::kClosing) return "had finished its step";
    // A peer that has aborted may have sent anything.
    if (tag < Rounds::kClosing || LayerOfTag(tag) >= std::ssize(layers)) {
      return "was somewhere unknown";
    }
    return std::format("was in the {} pass of {}",
                       DirectionOf(tag) == Direction::kForward ? "forward" : "backward",
                       layers[LayerOfTag(tag)]);
  };
  return PermanentError{std::format(
      "replicas took different paths through the model: {} {} while {} {}. {}", first,
      place(first_tag), other, place(other_tag),
      IsGather(first_tag) || IsGather(other_tag)
          ? "Every replica must make every gather, with no rows if need be, and use its result"
          : "Every replica must run every BatchNorm, on an empty batch if need be; or set "
            "training.batch_norm_group: 1")};
}

}  // namespace ballast
