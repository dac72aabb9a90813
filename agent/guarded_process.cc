#include "agent/guarded_process.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "agent/guard_protocol.h"
#include "agent/log_tail.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

constexpr size_t kTailLines = 15;

void SetNote(v1::Process& process, v1::ExitKind kind, std::string_view cause) {
  process.mutable_exit()->mutable_note()->set_kind(kind);
  process.mutable_exit()->mutable_note()->set_cause(ValidUtf8(cause));
}

// Returns the guard's end.
absl::StatusOr<Descriptor> MakeSocket(Descriptor& own_end) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket");
  }
  own_end = Descriptor(ends[0]);
  return Descriptor(ends[1]);
}

absl::StatusOr<std::string> ChooseDirectory(const GuardedProcess::Options& options) {
  if (options.directory.empty()) return ".";
  if (options.spare_directory.empty() || access(options.directory.c_str(), X_OK) == 0) {
    return options.directory;
  }
  RETURN_IF_ERROR(MakeFolders(options.spare_directory));
  RETURN_IF_ERROR(WriteFileAtomically(
      options.log, absl::StrCat("ballast: ", options.directory,
                                " is not on this node, so the command runs in an empty folder. "
                                "`workdir` sends code along\n")));
  return options.spare_directory.string();
}

absl::StatusOr<pid_t> StartGuard(const GuardedProcess::Options& options,
                                 absl::StatusOr<Descriptor> guards_end) {
  ASSIGN_OR_RETURN(const Descriptor socket, std::move(guards_end));
  for (const auto& prepare : options.preparations) RETURN_IF_ERROR(prepare());
  ASSIGN_OR_RETURN(const std::string directory, ChooseDirectory(options));
  std::vector<std::string> command = {ProgramFolder() / "ballast-guard",
                                      absl::StrJoin(options.slot_locks, "\n"), directory};
  command.insert(command.end(), options.command.begin(), options.command.end());
  return Spawn(std::move(command), options.environment, options.log, socket);
}

}  // namespace

GuardedProcess::GuardedProcess(Options options, Observer observer)
    : options_(std::move(options)),
      observer_(std::move(observer)),
      watcher_(&GuardedProcess::Watch, this, MakeSocket(socket_)) {}

void GuardedProcess::Terminate() {
  if (terminated_.exchange(true)) return;
  const char order = options_.is_script ? kTerminateGroup : kTerminateWorker;
  send(socket_.get(), &order, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void GuardedProcess::Kill() const { shutdown(socket_.get(), SHUT_WR); }

void GuardedProcess::Watch(absl::StatusOr<Descriptor> guards_end) {
  const absl::Status made = MakeFolders(options_.log.parent_path());
  const absl::Status store = made.ok() && options_.check_store ? options_.check_store() : made;
  const absl::StatusOr<pid_t> guard =
      store.ok() ? StartGuard(options_, std::move(guards_end)) : store;
  v1::Process process;
  if (guard.ok()) {
    ReadMessages(process);
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(*guard, &status, 0));
    if (!process.has_exit()) {
      // The guard itself died, and the worker with it. Its group is all that can still be found.
      if (process.pid() != 0) kill(-process.pid(), SIGKILL);
      Exited(status, process);
    }
  } else {
    const bool is_store = made.ok() && !store.ok();
    SetNote(process,
            is_store && absl::IsNotFound(store) ? v1::EXIT_KIND_PERMANENT : v1::EXIT_KIND_ERROR,
            guard.status().message());
    process.mutable_exit()->mutable_note()->set_store_unusable(is_store);
  }
  process.set_reaped(true);
  observer_(process);
}

void GuardedProcess::ReadMessages(v1::Process& process) {
  GuardMessage message{};
  while (TEMP_FAILURE_RETRY(recv(socket_.get(), &message, sizeof message, 0)) == sizeof message) {
    switch (message.kind) {
      case GuardMessage::Kind::kStarted:
        process.set_pid(message.value);
        break;
      case GuardMessage::Kind::kNoDirectory:
        SetNote(process, v1::EXIT_KIND_PERMANENT,
                absl::StrFormat("cannot enter the job's folder %s: %s", options_.directory,
                                std::strerror(message.value)));
        break;
      case GuardMessage::Kind::kNoProgram:
        SetNote(process, v1::EXIT_KIND_PERMANENT,
                absl::StrFormat("cannot run %s: %s. Check `command`, and the PATH that the agent "
                                "was started with",
                                options_.command[0], std::strerror(message.value)));
        break;
      case GuardMessage::Kind::kExited:
        Exited(message.value, process);
        break;
    }
    observer_(process);
  }
}

void GuardedProcess::Exited(int wait_status, v1::Process& process) const {
  v1::Exit& exit = *process.mutable_exit();
  if (WIFSIGNALED(wait_status)) {
    exit.set_signal(WTERMSIG(wait_status));
  } else {
    exit.set_code(WEXITSTATUS(wait_status));
  }
  if (const absl::StatusOr<std::string> note = ReadFile(options_.exit_note, 1 << 16); note.ok()) {
    if (!exit.mutable_note()->ParseFromString(*note)) exit.clear_note();
  }
  if (options_.is_script && terminated_)
    SetNote(process, v1::EXIT_KIND_LEFT, "it was asked to stop");
  for (std::string& line : LastLines(options_.log, kTailLines)) {
    Mask(options_.secret, line);
    exit.add_log_tail(std::move(line));
  }
  if (exit.has_note()) Mask(options_.secret, *exit.mutable_note()->mutable_cause());
}

}  // namespace ballast
