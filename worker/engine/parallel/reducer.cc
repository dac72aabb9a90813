#include "worker/engine/parallel/reducer.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <cmath>
#include <ranges>

#include "worker/engine/parallel/norms.h"

namespace ballast {
namespace {

constexpr int kDelivered = -1;

void MoveTo(at::Device device, TreeSum<at::Tensor>& tree) {
  for (const auto& partial : tree.Take()) tree.Add(partial.subtree, partial.sum.to(device));
}

}  // namespace

Reducer::Reducer(const NamedTensors& parameters, std::vector<int> planned, const Layout& layout,
                 Group& group, Options options)
    : planned_(std::move(planned)),
      layout_(layout),
      group_(group),
      all_reduce_(layout, group, options.fast),
      options_(std::move(options)),
      buckets_(Buckets::Cut(parameters, planned_,
                            {.workers = layout.workers,
                             .rank = layout.rank,
                             .aligned = !options_.norm_by_bucket,
                             .holders = options_.holders})),
      due_(buckets_.list.size(), options_.holders.empty() ? -1 : 0),
      trust_graph_(!options_.holders.empty()) {}

// Padded to equal slices for the workers.
at::Tensor Reducer::NewBuffer(int bucket) const {
  const int64_t size = buckets_.list[bucket].size;
  const int64_t slice = (size + layout_.workers - 1) / layout_.workers;
  const at::Tensor& like =
      replicas_->model().parameters[buckets_.list[bucket].parameters[0]].tensor;
  return at::empty({slice * layout_.workers}, like.options());
}

// Fused optimizers walk a parameter and its gradient in memory order, so the strides must agree.
at::Tensor Reducer::ViewOf(const at::Tensor& buffer, int64_t offset, int parameter) const {
  const at::Tensor& like = replicas_->model().parameters[parameter].tensor;
  return buffer.as_strided(like.sizes(), like.strides(), offset);
}

void Reducer::Begin(Replicas& replicas, Observer observe) {
  replicas_ = &replicas;
  observe_ = std::move(observe);
  replicas.OnGradient([this](int parameter) { OnGradient(parameter); });
  const size_t hosted = layout_.hosted().size();
  flights_.clear();
  for (const Buckets::Bucket& bucket : buckets_.list) {
    flights_.push_back({TreeSum<at::Tensor>(layout_.replicas),
                        std::vector<int>(hosted, static_cast<int>(bucket.parameters.size()))});
  }
  in_last_pass_.assign(hosted, false);
  unreached_.assign(hosted, {});
  late_ = false;
  used_.assign(buckets_.places.size(), false);
  unplanned_.clear();
  sparse_.clear();
  rounds_ = 0;
  sent_ = 0;
}

void Reducer::BeginLastPass(int replica) { in_last_pass_[replica - layout_.hosted().begin] = true; }

void Reducer::EndLastPass(int replica) {
  const auto slot = static_cast<int>(replica - layout_.hosted().begin);
  for (int bucket = 0; bucket < std::ssize(due_); ++bucket) {
    if (flights_[bucket].awaited[slot] != kDelivered) Deliver(slot, bucket);
  }
  for (int parameter = 0; parameter < std::ssize(buckets_.places); ++parameter) {
    const at::Tensor gradient =
        std::exchange(replicas_->model().parameters[parameter].tensor.mutable_grad(), {});
    if (buckets_.places[parameter].bucket < 0 && gradient.defined() && gradient.numel() > 0) {
      unplanned_.push_back(parameter);
    }
  }
}

void Reducer::OnGradient(int parameter) {
  const int slot = replicas_->current();
  const int bucket = buckets_.places[parameter].bucket;
  if (!in_last_pass_[slot] || !trust_hooks_ || bucket < 0) return;
  if (trust_graph_ && unreached_[slot].empty()) SkipUnreached(slot);
  if (!unreached_[slot].empty() && unreached_[slot][parameter]) {
    trust_graph_ = false;
    late_ = true;
  } else if (flights_[bucket].awaited[slot] == kDelivered) {
    trust_hooks_ = false;
    late_ = true;
  } else {
    CountGradient(slot, bucket);
  }
}

void Reducer::SkipUnreached(int slot) {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  unreached_[slot].resize(buckets_.places.size());
  for (const int parameter : planned_) {
    const auto node = torch::autograd::impl::try_get_grad_accumulator(
        replicas_->model().parameters[parameter].tensor);
    if (nodes == nullptr || nodes->contains(node.get())) continue;
    unreached_[slot][parameter] = true;
    CountGradient(slot, buckets_.places[parameter].bucket);
  }
}

void Reducer::CountGradient(int slot, int bucket) {
  if (--flights_[bucket].awaited[slot] == 0) Deliver(slot, bucket);
}

// One dense gradient makes the sum dense.
void Reducer::NoteEntries(int parameter, const at::Tensor& gradient) {
  if (!gradient.is_sparse()) {
    sparse_.erase(parameter);
  } else if (!used_[parameter] || sparse_.contains(parameter)) {
    sparse_[parameter].Add(SparseEntries::Of(gradient, group_));
  }
}

at::Tensor Reducer::TakeGradients(int bucket) {
  at::Tensor buffer = NewBuffer(bucket);
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> gradients;
  // Padding, and the parameters with no gradient.
  std::vector<at::Tensor> gaps;
  int64_t filled = 0;
  for (const int parameter : buckets_.list[bucket].parameters) {
    at::Tensor& gradient = replicas_->model().parameters[parameter].tensor.mutable_grad();
    if (!gradient.defined()) continue;
    if (observe_) observe_(parameter, gradient);
    NoteEntries(parameter, gradient);
    used_[parameter] = true;
    const int64_t offset = buckets_.places[parameter].offset;
    if (offset > filled) gaps.push_back(buffer.slice(0, filled, offset));
    filled = offset + views.emplace_back(ViewOf(buffer, offset, parameter)).numel();
    gradients.push_back(gradient.is_sparse() ? gradient.coalesce().to_dense() : gradient);
    gradient.reset();
  }
  if (buffer.numel() > filled) gaps.push_back(buffer.slice(0, filled));
  if (!gaps.empty()) at::_foreach_zero_(gaps);
  if (!views.empty()) at::_foreach_copy_(views, gradients);
  return buffer;
}

void Reducer::Deliver(int slot, int bucket) {
  const at::NoGradGuard no_grad;
  Flight& flight = flights_[bucket];
  flight.awaited[slot] = kDelivered;
  ++flight.replicas_in;
  flight.complete_at = rounds_;
  // If the bucket has gone without them, the call is redone.
  if (at::Tensor buffer = TakeGradients(bucket); bucket >= sent_) {
    if (options_.offloading) MoveTo(group_.device(), flight.tree);
    flight.tree.Add({layout_.hosted().begin + slot, 1}, std::move(buffer));
  }
  if (options_.offloading && flight.replicas_in < layout_.hosted().size()) {
    MoveTo(at::kCPU, flight.tree);
  }
  while (IsDue(sent_) && flights_[sent_].replicas_in == layout_.hosted().size()) SendNext();
}

bool Reducer::IsDue(int bucket) const {
  return bucket < std::ssize(due_) && due_[bucket] >= 0 && due_[bucket] <= rounds_;
}

void Reducer::BeforeRound() {
  while (IsDue(sent_)) SendNext();
  ++rounds_;
}

void Reducer::SendNext() {
  const int bucket = sent_++;
  Flight& flight = flights_[bucket];
  std::vector<at::Tensor> partials;
  if (flight.replicas_in == layout_.hosted().size()) {
    for (auto& partial : flight.tree.Take()) partials.push_back(std::move(partial.sum));
  } else {
    late_ = true;
    flight.tree.Take();
    partials.assign(all_reduce_.partials(), NewBuffer(bucket).zero_());
  }

  // A bucket's next collective follows the first of the next bucket, which gives it time to arrive.
  // That too is one order for all workers.
  flight.sum = all_reduce_.Start(std::move(partials), buckets_.list[bucket].deliveries);
  const auto advance = [this](int end) {
    for (int earlier = std::max(0, end - TreeAllReduce::kMostCollectives); earlier < end;
         ++earlier) {
      flights_[earlier].sum.Advance();
    }
  };
  advance(bucket);
  const int arrived = bucket - (TreeAllReduce::kMostCollectives - 1);
  if (arrived >= 0 && buckets_.list[arrived].is_unheld) KeepOnlyNorms(arrived);
  while (has_sent_all() && !flight.sum.has_issued_all()) advance(sent_);
}

// Without the padding.
at::Tensor Reducer::AwaitBucket(int bucket) {
  return flights_[bucket].sum.Await().slice(0, 0, buckets_.list[bucket].size);
}

std::vector<at::Tensor> Reducer::AwaitMeasured(int bucket) {
  if (const auto& norms = flights_[bucket].norms) return *norms;
  const at::Tensor sum = AwaitBucket(bucket);
  if (options_.norm_by_bucket) return {sum};
  std::vector<at::Tensor> vectors;
  for (const int parameter : buckets_.list[bucket].parameters) {
    const Buckets::Place& place = buckets_.places[parameter];
    if (place.measurer != layout_.rank) continue;
    vectors.push_back(sum.narrow(0, place.delivered_offset,
                                 replicas_->model().parameters[parameter].tensor.numel()));
  }
  return vectors;
}

std::vector<at::Tensor> Reducer::AwaitMeasured() {
  std::vector<at::Tensor> vectors;
  for (int bucket = 0; bucket < std::ssize(due_); ++bucket) {
    std::ranges::move(AwaitMeasured(bucket), std::back_inserter(vectors));
  }
  return vectors;
}

// A few workers that make a call again by themselves would otherwise keep nearly all gradients. The
// norm of a norm is that number, bit for bit.
void Reducer::KeepOnlyNorms(int bucket) {
  const std::vector<at::Tensor> vectors = AwaitMeasured(bucket);
  flights_[bucket].norms = vectors.empty() ? vectors : Norms(vectors).split(1);
  flights_[bucket].sum = {};
}

double Reducer::TotalNorm(const std::vector<std::vector<double>>& norms) const {
  double squares = 0;
  if (options_.norm_by_bucket) {
    for (const double norm : norms[layout_.rank]) squares += norm * norm;
    return std::sqrt(squares);
  }
  std::vector<size_t> taken(norms.size());
  for (const int parameter : std::views::reverse(planned_)) {
    const int worker = buckets_.places[parameter].measurer;
    const double norm = norms[worker].at(taken[worker]++);
    squares += norm * norm;
  }
  return std::sqrt(squares);
}

Reducer::Report Reducer::report() const {
  Report report{.late = late_, .unplanned = unplanned_, .sparse = sparse_};
  for (size_t bucket = 0; bucket < due_.size(); ++bucket) {
    report.complete_at.push_back(flights_[bucket].complete_at);
    for (const int parameter : buckets_.list[bucket].parameters) {
      if (!used_[parameter]) report.unused.push_back(parameter);
    }
  }
  return report;
}

bool Reducer::Agree(const std::vector<Report>& reports) {
  int due = 0;
  for (size_t bucket = 0; bucket < due_.size(); ++bucket) {
    // It only grows, so that a model whose path varies soon stops being late.
    due = std::max(due, due_[bucket]);
    for (const Report& report : reports) due = std::max(due, report.complete_at[bucket]);
    due_[bucket] = due;
  }
  std::vector<size_t> unused_by(used_.size());
  std::vector<size_t> sparse_in(used_.size());
  for (const Report& report : reports) {
    late_ |= report.late;
    for (const int parameter : report.unused) ++unused_by[parameter];
    for (const auto& [parameter, entries] : report.sparse) {
      ++sparse_in[parameter];
      sparse_[parameter].Add(entries);
    }
  }
  for (int i = 0; i < std::ssize(used_); ++i) {
    used_[i] = unused_by[i] < reports.size();
    if (unused_by[i] + sparse_in[i] < reports.size()) sparse_.erase(i);
  }
  // Even a step that is redone leaves no collective half issued.
  while (!has_sent_all()) SendNext();
  return !late_;
}

Reducer::Sum Reducer::Finish() {
  Sum sum{.gradients = std::vector<at::Tensor>(used_.size()), .sparse = sparse_};
  std::ranges::copy_if(planned_, std::back_inserter(sum.used), [this](int i) { return used_[i]; });
  for (int bucket = 0; bucket < std::ssize(due_); ++bucket) {
    if (buckets_.list[bucket].is_unheld) continue;
    const at::Tensor values = AwaitBucket(bucket);
    if (values.numel() > 0) sum.buckets.push_back(values);
    for (const int parameter : buckets_.list[bucket].parameters) {
      const int64_t offset = buckets_.places[parameter].delivered_offset;
      if (used_[parameter] && offset >= 0)
        sum.gradients[parameter] = ViewOf(values, offset, parameter);
    }
  }
  flights_.clear();
  return sum;
}

}  // namespace ballast
