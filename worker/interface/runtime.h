// The boundary inside a worker. The engine, on one side, uses LibTorch and is built for each
// version of it. The runtime, on the other, uses gRPC, Protobuf and the stores, and is built once.
//
// The headers in this folder include only the standard library. In a wheel each side has a copy of
// that, so strings, containers, functions and exceptions may cross, but no stream and no locale.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/interface/cancellation.h"
#include "worker/interface/checkpoints.h"
#include "worker/interface/errors.h"
#include "worker/interface/settings.h"
#include "worker/interface/training_state.h"
#include "worker/interface/weights_file.h"

namespace ballast {

inline constexpr double kForever = std::numeric_limits<double>::infinity();

struct ProgramInfo {
  // A serialized JobSpec with the training and checkpoint fields that the program supplies.
  std::string spec;
  // Names the processor and the engine.
  std::string platform;
  // It is a script, which keeps track of its own sources. Otherwise the executable is all of it.
  bool interpreted = false;
  // It has more to do once training has finished.
  bool outlives_training = false;
};

struct JobInfo {
  Settings settings;
  double startup_seconds = 0;
  double step_seconds = 0;
  // Where peers reach this worker.
  std::string address;
  // The main worker, until there is a generation.
  int first_worker = 0;
  // All that is known to affect what this worker computes.
  std::string platform;
};

// A worker's place in one membership of its job. See Generation in worker_service.proto.
struct Generation {
  // Worker ids in rank order.
  std::vector<int> members;
  // By rank, a number for the worker's node. It never falls.
  std::vector<int> nodes;
  int rank = 0;
  // The members agree on the state, save it and wait, in place of training.
  bool suspended = false;
  // The ranks that are to leave, and must give their shards to the others.
  std::vector<int> handing_over;
  // The members save and wait once so many steps are complete.
  std::optional<int64_t> pause_at_step;
  Settings settings;
  std::shared_ptr<Cancellation> cancellation;

  int size() const { return static_cast<int>(members.size()); }
};

struct JobProgress {
  int64_t step = 0;
  int64_t total_steps = 0;
  double samples_per_second = 0;
  Metrics metrics;
  int64_t verified_step = 0;
  int64_t skipped_steps = 0;
  int64_t last_skipped_step = 0;
};

// In seconds. See StepTime in job.proto.
struct StepTime {
  double data = 0;
  double compute = 0;
  double waiting = 0;
  double saving = 0;
};

// What a step has beside its metrics. See Point in job.proto.
struct StepRecord {
  StepTime time;
  std::optional<uint64_t> fingerprint;
  bool audited = false;
};

// See the message of this name in worker_service.proto.
struct Rollback {
  enum class Cause : uint8_t { kDifference, kFaultySlot, kLossSpike };

  Cause cause = Cause::kDifference;
  int64_t step = 0;
  int64_t good_step = 0;
  std::vector<int> faulty_workers;
  std::string message;
};

// What each heartbeat asks of the engine.
struct Vitals {
  int64_t memory_bytes = 0;
  int64_t peak_memory_bytes = 0;
  bool wants_to_leave = false;
};

// See the enums of these names in the API.
enum class EventKind : uint8_t { kWarning, kRestore, kSameBitsEnded, kRepair };
enum class BreakKind : uint8_t { kCollective, kRetry, kOutOfMemory, kNeedsSharding };
enum class ExitKind : uint8_t { kLeft, kPermanent, kError };

// The keys through which one generation's back ends meet. Each call is one attempt, and throws
// GroupBroken if that fails. Thread-safe.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual void Set(const std::string& key, const std::string& value) = 0;
  // With `wait`, waits a while for the key to be set.
  virtual std::optional<std::string> Get(const std::string& key, bool wait) = 0;
  virtual int64_t Add(const std::string& key, int64_t amount) = 0;
};

// One worker's part in its job, as far as it needs no tensor. Whatever waits for the coordinator
// throws Dismissed or Orphaned. Nothing else blocks, and text need not be UTF-8.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual int worker() const = 0;

  // Comes first.
  virtual JobInfo Join(const ProgramInfo& program) = 0;

  // Says that the worker is ready to train. Both arguments must outlive the result.
  virtual std::unique_ptr<Checkpoints> Start(TrainingState& state, Peers& peers) = 0;

  // Waits for a generation that this worker is in and has not entered, and enters it.
  virtual Generation EnterNextGeneration() = 0;

  // These are about the generation that it is in.
  virtual std::shared_ptr<Rendezvous> OpenRendezvous() = 0;
  // Null if the job has no `init_from`.
  virtual std::unique_ptr<WeightsFile> OpenInitFrom() = 0;
  // The worker holds the agreed state.
  virtual void ReportSettled() = 0;
  virtual void ReportBroken(BreakKind kind, const std::string& cause) = 0;
  // See WorkerStatus.fewest_workers.
  virtual void ReportFewestWorkers(int workers) = 0;
  // Whether the job has moved on to a newer one.
  virtual bool Superseded() = 0;

  // Names what the worker does from now on. If that makes no progress for so long, it is stalled.
  virtual void SetActivity(std::string activity, double seconds) = 0;
  // Thread-safe.
  virtual void Notify(EventKind kind, const std::string& message) = 0;
  // Adds `values` to the metrics of the step that `progress` is at.
  virtual void Record(const JobProgress& progress, const Metrics& values,
                      const std::optional<StepRecord>& step) = 0;
  // Drops the metrics of later steps, and waits until the coordinator has.
  virtual void Rewind(const JobProgress& progress) = 0;

  // As far as this worker knows.
  virtual bool KeepsSameBits() const = 0;
  // Has the job taken back, and ends the process.
  virtual void RollBack(const Rollback& rollback) = 0;

  // Sends what it still can, and stops reporting.
  virtual void Close() = 0;

  // With no cluster: why the worker was dismissed, unless it had finished or asked to leave.
  virtual std::string LocalFailure() const = 0;
};

// All that the runtime's library exports.
namespace runtime {

const char* Version();

// For the job that an agent started this process for. It starts gRPC's threads.
std::unique_ptr<Runtime> ConnectToCluster(std::function<Vitals()> vitals);

// For a job that no coordinator knows, which saves under $BALLAST_HOME. `command` is recorded, so
// that a cluster can go on from the checkpoint. Under `ballast replay` it is that job instead.
std::unique_ptr<Runtime> StartLocalJob(std::function<Vitals()> vitals,
                                       const std::vector<std::string>& command);

std::unique_ptr<WeightsFile> OpenWeights(const WeightsSource& source);

// As fast as the memory is. Fingerprints are made of it, so it must never change.
uint64_t Hash(std::string_view bytes);

// A JSON object of lists of text, for Manifest.program_state. Reading gives nothing for any other.
using Lists = std::map<std::string, std::vector<std::string>>;
std::string EncodeLists(const Lists& lists);
std::optional<Lists> DecodeLists(const std::string& json);

// Tells the agent why this process is about to exit, with so many steps complete.
void LeaveExitNote(ExitKind kind, const std::string& cause, int64_t step);

}  // namespace runtime
}  // namespace ballast
