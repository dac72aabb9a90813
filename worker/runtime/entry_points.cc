#include <absl/log/globals.h>
#include <nlohmann/json.hpp>

#include <fstream>

#include "checkpoint/checksum.h"
#include "common/files.h"
#include "common/get_env.h"
#include "common/text.h"
#include "common/version.h"
#include "common/worker_env.h"
#include "worker/interface/runtime.h"
#include "worker/runtime/convert.h"
#include "worker/runtime/local_coordinator.h"
#include "worker/runtime/weights_file.h"
#include "worker/runtime/worker_runtime.h"

namespace ballast::runtime {
namespace {

// A long traceback has the user's frames at its start and the error at its end. The log has it all.
std::string WithoutMiddle(const std::string& cause) {
  constexpr size_t kHalf = 2000;
  if (cause.size() <= 2 * kHalf) return cause;
  const size_t tail = cause.find('\n', cause.size() - kHalf);
  return absl::StrCat(cause.substr(0, std::min(cause.rfind('\n', kHalf), kHalf)), "\n  ...",
                      tail == std::string::npos ? "" : cause.substr(tail));
}

}  // namespace

const char* Version() { return kVersion; }

std::unique_ptr<Runtime> ConnectToCluster(std::function<Vitals()> vitals) {
  // gRPC would log every failed attempt to reconnect into the job's output.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  v1::WorkerKey key;
  key.set_job_id(GetEnv(kJobVariable));
  key.set_worker(std::stoi(GetEnv(kWorkerVariable)));
  return NewWorkerRuntime(DialCoordinator(GetEnv(kServerVariable), GetEnv(kTokenVariable)), key,
                          std::move(vitals));
}

std::unique_ptr<Runtime> StartLocalJob(std::function<Vitals()> vitals,
                                       const std::vector<std::string>& command) {
  if (const std::string file = GetEnv(kReplayVariable); !file.empty()) {
    v1::Replay replay;
    if (std::ifstream stream(file, std::ios::binary);
        !stream || !replay.ParseFromIstream(&stream)) {
      throw PermanentError(absl::StrCat("$", kReplayVariable, " names no replay: ", file));
    }
    return NewWorkerRuntime(std::make_shared<LocalCoordinator>(replay), {}, std::move(vitals));
  }
  v1::JoinResponse job;
  job.mutable_spec()->set_name("alone-" + RandomHex(8));
  for (const std::string& word : command) job.mutable_spec()->add_command(ValidUtf8(word));
  job.set_directory(ValidUtf8(std::filesystem::current_path().string()));
  job.set_checkpoint_folder(BallastHome() / "checkpoints" / job.spec().name());
  job.set_coordinator_patience_seconds(kForever);
  return NewWorkerRuntime(std::make_shared<LocalCoordinator>(std::move(job)), {},
                          std::move(vitals));
}

std::unique_ptr<WeightsFile> OpenWeights(const WeightsSource& source) {
  return OpenWeightsFile(source);
}

uint64_t Hash(std::string_view bytes) { return ShortChecksum(bytes); }

std::string EncodeLists(const Lists& lists) {
  return lists.empty() ? "" : nlohmann::json(lists).dump();
}

std::optional<Lists> DecodeLists(const std::string& json) {
  try {
    return json.empty() ? Lists() : nlohmann::json::parse(json).get<Lists>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

void LeaveExitNote(ExitKind kind, const std::string& cause, int64_t step) {
  v1::ExitNote note;
  note.set_kind(ToProto(kind));
  note.set_cause(ValidUtf8(WithoutMiddle(cause)));
  note.set_step(step);
  std::ofstream(GetEnv(kExitNoteVariable)) << note.SerializeAsString();
}

}  // namespace ballast::runtime
