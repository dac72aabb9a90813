#include "common/spawn.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "common/log_lines.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> Assignments(const Environment& environment) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment) variables.push_back(absl::StrCat(name, "=", value));
  return variables;
}

}  // namespace

Environment CurrentEnvironment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    environment.insert(absl::StrSplit(*entry, absl::MaxSplits('=', 1)));
  }
  return environment;
}

absl::StatusOr<pid_t> Spawn(std::vector<std::string> command, const Environment& environment,
                            const std::filesystem::path& log, const Descriptor& gift) {
  ASSIGN_OR_RETURN(const Descriptor output, OpenFile(log, O_WRONLY | O_CREAT | O_APPEND, 0600));
  // A copy, because dup2 onto the same number would leave it closed on exec.
  const Descriptor high_gift(fcntl(gift.get(), F_DUPFD_CLOEXEC, 10));
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (gift) posix_spawn_file_actions_adddup2(&actions, high_gift.get(), 3);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> variables = Assignments(environment);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, command[0].c_str(), &actions, &attributes,
                                NullTerminated(command).data(), NullTerminated(variables).data());
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start " + command[0]);
  return pid;
}

absl::StatusOr<Finished> RunToEnd(std::vector<std::string> command, const Environment& environment,
                                  const std::filesystem::path& file, absl::Duration timeout) {
  const absl::Cleanup remove = [&] { unlink(file.c_str()); };
  ASSIGN_OR_RETURN(const pid_t pid, Spawn(std::move(command), environment, file, Descriptor()));
  int status = 0;
  for (const absl::Time deadline = absl::Now() + timeout; waitpid(pid, &status, WNOHANG) == 0;
       absl::SleepFor(absl::Milliseconds(5))) {
    if (absl::Now() < deadline) continue;
    kill(pid, SIGKILL);
    // It may be stuck in the kernel.
    std::thread([pid] { waitpid(pid, nullptr, 0); }).detach();
    return absl::DeadlineExceededError("there was no answer for " + HumanDuration(timeout));
  }
  return Finished{WIFEXITED(status) ? WEXITSTATUS(status) : -1,
                  absl::StrJoin(LastLines(file, 10), "\n")};
}

absl::StatusOr<bool> RunInForeground(std::vector<std::string> command,
                                     const Environment& environment,
                                     const std::filesystem::path& folder, int output) {
  // posix_spawn has no search in another PATH, and no chdir in the oldest glibc.
  command.insert(command.begin(), {"/bin/sh", "-c", R"(cd "$0" && exec "$@")", folder});
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  std::vector<std::string> variables = Assignments(environment);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, command[0].c_str(), &actions, nullptr,
                                NullTerminated(command).data(), NullTerminated(variables).data());
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start " + command[0]);
  const auto before = std::signal(SIGINT, SIG_IGN);
  int status = 0;
  const bool has_ended = TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid;
  std::signal(SIGINT, before);
  return has_ended && status == 0;
}

std::vector<std::string> LastLines(const std::filesystem::path& log, size_t count) {
  const absl::StatusOr<Descriptor> file = OpenFile(log, O_RDONLY);
  if (!file.ok()) return {};
  std::string tail(8192, '\0');
  const int64_t start = std::max<int64_t>(0, lseek(file->get(), 0, SEEK_END) - std::ssize(tail));
  tail.resize(ReadAt(*file, start, tail).value_or(0));
  v1::LogChunk chunk;
  chunk.set_data(std::move(tail));
  std::vector<std::string> lines;
  for (const auto& [offset, line] : SplitLines(chunk)) {
    if (!line.text().empty()) lines.push_back(line.text());
  }
  if (lines.size() > count) lines.erase(lines.begin(), lines.end() - static_cast<int64_t>(count));
  return lines;
}

}  // namespace ballast
