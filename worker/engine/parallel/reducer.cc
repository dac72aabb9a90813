#include "worker/engine/parallel/reducer.h"

#include <ATen/ATen.h>

#include <ranges>

namespace ballast {
namespace {

// The first bucket is small, so that sending starts early.
constexpr int64_t kFirstBucketBytes = 1 << 20;
constexpr int64_t kBucketBytes = 16 << 20;
constexpr int kDelivered = -1;

}  // namespace

Reducer::Reducer(const NamedTensors& parameters, std::vector<int> planned, const Layout& layout,
                 Group& group, bool fast)
    : planned_(std::move(planned)),
      layout_(layout),
      group_(group),
      all_reduce_(layout, group, fast) {
  CutIntoBuckets(parameters);
}

// Backward reaches the last parameters first. The cut does not depend on the workers.
void Reducer::CutIntoBuckets(const NamedTensors& parameters) {
  bucket_of_.assign(parameters.size(), -1);
  offset_of_.assign(parameters.size(), 0);
  for (const int index : std::views::reverse(planned_)) {
    const at::Tensor& tensor = parameters[index].tensor;
    const int64_t limit = buckets_.size() == 1 ? kFirstBucketBytes : kBucketBytes;
    if (buckets_.empty() || buckets_.back().size * tensor.element_size() >= limit ||
        parameters[buckets_.back().parameters[0]].tensor.dtype() != tensor.dtype()) {
      buckets_.emplace_back();
    }
    bucket_of_[index] = static_cast<int>(buckets_.size()) - 1;
    offset_of_[index] = buckets_.back().size;
    buckets_.back().parameters.push_back(index);
    buckets_.back().size += tensor.numel();
  }
}

// Padded to equal slices for the workers.
at::Tensor Reducer::NewBuffer(int bucket) const {
  const int64_t size = buckets_[bucket].size;
  const int64_t slice = (size + layout_.workers - 1) / layout_.workers;
  const at::Tensor& like = replicas_->model().parameters[buckets_[bucket].parameters[0]].tensor;
  at::Tensor buffer = at::empty({slice * layout_.workers}, like.options());
  if (buffer.numel() > size) buffer.slice(0, size).zero_();
  return buffer;
}

// Fused optimizers walk a parameter and its gradient in memory order, so the strides must agree.
at::Tensor Reducer::ViewOf(const at::Tensor& buffer, int parameter) const {
  const at::Tensor& like = replicas_->model().parameters[parameter].tensor;
  return buffer.as_strided(like.sizes(), like.strides(), offset_of_[parameter]);
}

void Reducer::Begin(Replicas& replicas) {
  replicas_ = &replicas;
  replicas.OnGradient([this](int parameter) { OnGradient(parameter); });
  const size_t hosted = layout_.hosted().size();
  flights_.clear();
  for (const Bucket& bucket : buckets_) {
    flights_.push_back({TreeSum<at::Tensor>(layout_.replicas),
                        std::vector<int>(hosted, static_cast<int>(bucket.parameters.size()))});
  }
  in_last_pass_.assign(hosted, false);
  late_ = false;
  used_.assign(bucket_of_.size(), false);
  unplanned_.clear();
  sparse_.clear();
  rounds_ = 0;
  sent_ = 0;
}

void Reducer::BeginLastPass(int replica) { in_last_pass_[replica - layout_.hosted().begin] = true; }

void Reducer::EndLastPass(int replica) {
  const auto slot = static_cast<int>(replica - layout_.hosted().begin);
  for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
    if (flights_[bucket].awaited[slot] != kDelivered) Deliver(slot, bucket);
  }
  for (int parameter = 0; parameter < std::ssize(bucket_of_); ++parameter) {
    const at::Tensor gradient =
        std::exchange(replicas_->model().parameters[parameter].tensor.mutable_grad(), {});
    if (bucket_of_[parameter] < 0 && gradient.defined() && gradient.numel() > 0) {
      unplanned_.push_back(parameter);
    }
  }
}

void Reducer::OnGradient(int parameter) {
  const int slot = replicas_->current();
  const int bucket = bucket_of_[parameter];
  if (!in_last_pass_[slot] || !trust_hooks_ || bucket < 0) return;
  int& awaited = flights_[bucket].awaited[slot];
  if (awaited == kDelivered) {
    trust_hooks_ = false;
    late_ = true;
  } else if (--awaited == 0) {
    Deliver(slot, bucket);
  }
}

// One dense gradient makes the sum dense.
void Reducer::NoteEntries(int parameter, const at::Tensor& gradient) {
  if (!gradient.is_sparse()) {
    sparse_.erase(parameter);
  } else if (!used_[parameter] || sparse_.contains(parameter)) {
    sparse_[parameter].Add(SparseEntries::Of(gradient, group_));
  }
}

void Reducer::Deliver(int slot, int bucket) {
  const at::NoGradGuard no_grad;
  at::Tensor buffer = NewBuffer(bucket);
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> gradients;
  for (const int parameter : buckets_[bucket].parameters) {
    at::Tensor& gradient = replicas_->model().parameters[parameter].tensor.mutable_grad();
    if (!gradient.defined()) {
      ViewOf(buffer, parameter).zero_();
      continue;
    }
    NoteEntries(parameter, gradient);
    used_[parameter] = true;
    views.push_back(ViewOf(buffer, parameter));
    gradients.push_back(gradient.is_sparse() ? gradient.coalesce().to_dense() : gradient);
    gradient.reset();
  }
  if (!views.empty()) at::_foreach_copy_(views, gradients);
  views.clear();
  gradients.clear();

  Flight& flight = flights_[bucket];
  flight.tree.Add({layout_.hosted().begin + slot, 1}, std::move(buffer));
  flight.awaited[slot] = kDelivered;
  ++flight.replicas_in;
  flight.complete_at = rounds_;
  while (IsDue(sent_) && flights_[sent_].replicas_in == layout_.hosted().size()) SendNext();
}

bool Reducer::IsDue(int bucket) const {
  return bucket < std::ssize(buckets_) && buckets_[bucket].due >= 0 &&
         buckets_[bucket].due <= rounds_;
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
    partials.assign(all_reduce_.partials(), NewBuffer(bucket).zero_());
  }

  // A bucket's next collective follows the first of the next bucket, which gives it time to arrive.
  // That too is one order for all workers.
  flight.sum = all_reduce_.Start(std::move(partials));
  const auto advance = [this](int end) {
    for (int earlier = std::max(0, end - TreeAllReduce::kMostCollectives); earlier < end;
         ++earlier) {
      flights_[earlier].sum.Advance();
    }
  };
  advance(bucket);
  while (has_sent_all() && !flight.sum.has_issued_all()) advance(sent_);
}

std::vector<at::Tensor> Reducer::AwaitBuckets() {
  std::vector<at::Tensor> sums;
  sums.reserve(buckets_.size());
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    sums.push_back(flights_[bucket].sum.Await().narrow(0, 0, buckets_[bucket].size));
  }
  return sums;
}

Reducer::Report Reducer::report() const {
  Report report{.late = late_, .unplanned = unplanned_, .sparse = sparse_};
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    report.complete_at.push_back(flights_[bucket].complete_at);
    for (const int parameter : buckets_[bucket].parameters) {
      if (!used_[parameter]) report.unused.push_back(parameter);
    }
  }
  return report;
}

bool Reducer::Agree(const std::vector<Report>& reports) {
  int due = 0;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    // It only grows, so that a model whose path varies soon stops being late.
    due = std::max(due, buckets_[bucket].due);
    for (const Report& report : reports) due = std::max(due, report.complete_at[bucket]);
    buckets_[bucket].due = due;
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
  Sum sum{std::vector<at::Tensor>(bucket_of_.size()), AwaitBuckets(), sparse_};
  for (const int parameter : planned_) {
    if (!used_[parameter]) continue;
    sum.gradients[parameter] = ViewOf(sum.buckets[bucket_of_[parameter]], parameter);
  }
  flights_.clear();
  return sum;
}

}  // namespace ballast
