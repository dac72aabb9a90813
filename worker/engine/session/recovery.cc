#include "worker/engine/session/recovery.h"

#include <format>

#include "worker/engine/parallel/single_rows.h"
#include "worker/engine/train/pass_scope.h"

namespace ballast {

Recovery::Recovery(const Device& device, Runtime& runtime, const ElasticGroup& group,
                   const ModelState& state,
                   std::function<void(const std::string&)> on_nondeterminism)
    : device_(device),
      runtime_(runtime),
      group_(group),
      state_(state),
      on_nondeterminism_(std::move(on_nondeterminism)) {}

Workarounds Recovery::workarounds() {
  if (group_.generation().size() > offloading_since_size_) workarounds_.offloading = false;
  if (device_.HasRunOutOfMemory()) workarounds_.fresh_threads = true;
  return workarounds_;
}

void Recovery::Handle(const std::exception_ptr& error, const Circumstances& now) {
  try {
    std::rethrow_exception(error);
  } catch (const GroupBroken& broken) {
    runtime_.ReportBroken(BreakKind::kCollective, broken.what());
  } catch (const ProgramError& raised) {
    if (!WorkAround(raised, now)) throw;
  } catch (const c10::Error& raised) {
    if (!WorkAround(raised, now)) throw;
  } catch (const PermanentError& raised) {
    if (!WorkAround(raised, now)) throw;
  }
}

bool Recovery::WorkAround(const std::exception& error, const Circumstances& now) {
  const std::string cause = MessageOf(error);
  const std::optional<std::string> nondeterministic = NondeterministicOperator(cause);
  if (dynamic_cast<const ProgramError*>(&error) != nullptr && group_.is_broken()) {
    // If it was more than the echo of a broken group, it will come again.
    runtime_.ReportBroken(BreakKind::kCollective, cause);
  } else if (IsOutOfMemory(error, device_)) {
    HandleOutOfMemory(cause, now);
  } else if (SingleRows::IsRefusal(error) && !std::exchange(workarounds_.single_rows, true)) {
    runtime_.ReportBroken(BreakKind::kRetry, cause);
  } else if (nondeterministic && !now.changing &&
             !std::exchange(workarounds_.relaxed_determinism, true)) {
    on_nondeterminism_(*nondeterministic);
    runtime_.ReportBroken(BreakKind::kRetry, cause);
  } else {
    if (!group_.AwaitNewsOfAbort()) return false;
    runtime_.ReportBroken(BreakKind::kCollective, cause);
  }
  return true;
}

bool Recovery::AskForSharding(const std::string& problem) {
  const Generation& generation = group_.generation();
  const Settings& settings = generation.settings;
  // In numerics 1 it could change the bits.
  if (settings.sharding != Sharding::kWhenNeeded || settings.numerics == 1 ||
      generation.size() <= settings.state_copies || generation.suspended || group_.is_detour() ||
      !state_.WhyNotSharded().empty()) {
    return false;
  }
  runtime_.ReportBroken(BreakKind::kNeedsSharding, problem);
  return true;
}

void Recovery::HandleOutOfMemory(const std::string& cause, const Circumstances& now) {
  workarounds_.fresh_threads = true;
  const std::string problem =
      std::format("step {} does not fit in memory ({})", now.step, cause.substr(0, 200));
  if (now.auditing && !std::exchange(workarounds_.no_audits, true)) {
    runtime_.Notify(
        EventKind::kWarning,
        std::format("rank {} has no memory for an audit, so there are none while it is in the job",
                    group_.generation().rank));
    runtime_.ReportBroken(BreakKind::kRetry, cause);
    return;
  }
  if (AskForSharding(problem)) return;
  if (now.changing || !now.has_waiting_replicas || std::exchange(workarounds_.offloading, true)) {
    if (group_.is_detour()) throw Orphaned(problem + ", so this worker cannot end it");
    runtime_.ReportBroken(BreakKind::kOutOfMemory, problem);
    return;
  }
  offloading_since_size_ = group_.generation().size();
  runtime_.Notify(
      EventKind::kWarning,
      std::format("rank {} ran out of memory in step {}, and now offloads its replicas' "
                  "activations to host memory. That is slower, and gives "
                  "the same bits",
                  group_.generation().rank, now.step));
  runtime_.ReportBroken(BreakKind::kRetry, cause);
}

}  // namespace ballast
