// ballast-guard SLOT_LOCKS DIRECTORY COMMAND..., with one lock file on each line of SLOT_LOCKS.
//
// Stands between the agent and one worker, so that nothing of the worker outlives either of them.
// It adopts the worker's orphans, even those that left its process group, and exits only when all
// are reaped. It holds the slot's lock until then, so the next worker waits even if the agent was
// killed.

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "agent/guard_protocol.h"
#include "common/worker_env.h"

namespace ballast {
namespace {

using Kind = GuardMessage::Kind;

void Tell(Kind kind, int value) {
  const GuardMessage message{kind, value};
  send(kGuardSocket, &message, sizeof message, MSG_NOSIGNAL);
}

// False if the agent gave up on the worker first.
bool LockSlot(const char* path) {
  const int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  pollfd agent{.fd = kGuardSocket, .events = POLLIN};
  while (flock(lock, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) std::perror(path);
    if (errno != EWOULDBLOCK || poll(&agent, 1, 10) > 0) return false;
  }
  return true;
}

[[noreturn]] void BecomeWorker(pid_t guard, const char* directory, char** command) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != guard) _exit(1);
  if (std::getenv(kIgnoreUserSignalsVariable) != nullptr) {
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (chdir(directory) != 0) {
    Tell(Kind::kNoDirectory, errno);
    _exit(127);
  }
  execvp(command[0], command);
  Tell(Kind::kNoProgram, errno);
  _exit(127);
}

// Reaps orphans as they end. The worker is left a zombie, so that its group's id cannot be reused.
bool HasExited(pid_t worker, int& status) {
  while (true) {
    siginfo_t info{};
    if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return false;
    if (info.si_pid == worker) {
      status = info.si_code == CLD_EXITED ? W_EXITCODE(info.si_status, 0) : info.si_status;
      return true;
    }
    waitpid(info.si_pid, nullptr, 0);
  }
}

// `patient` is set while a whole group has been asked to stop, and may take its time.
int Watch(pid_t worker, int child_signals, bool& patient) {
  std::array<pollfd, 2> inputs = {
      {{.fd = child_signals, .events = POLLIN}, {.fd = kGuardSocket, .events = POLLIN}}};
  int status = 0;
  while (!HasExited(worker, status)) {
    poll(inputs.data(), inputs.size(), -1);
    signalfd_siginfo signal{};
    if (inputs[0].revents != 0 && read(child_signals, &signal, sizeof signal) < 0) continue;
    if (inputs[1].revents == 0) continue;
    char order = 0;
    if (read(kGuardSocket, &order, 1) == 1) {
      patient = order == kTerminateGroup;
      kill(patient ? -worker : worker, SIGTERM);
    } else {
      patient = false;
      kill(worker, SIGKILL);
      inputs[1].fd = -1;
    }
  }
  return status;
}

// A shell that wraps a script dies of SIGTERM at once, while the script is still saving.
void AwaitOrphans(int child_signals) {
  std::array<pollfd, 2> inputs = {
      {{.fd = child_signals, .events = POLLIN}, {.fd = kGuardSocket, .events = POLLIN}}};
  for (pid_t reaped = 0; (reaped = waitpid(-1, nullptr, WNOHANG)) >= 0;) {
    if (reaped > 0) continue;
    poll(inputs.data(), inputs.size(), -1);
    signalfd_siginfo signal{};
    if (inputs[1].revents != 0 || read(child_signals, &signal, sizeof signal) < 0) return;
  }
}

void KillChildren() {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    // "pid (name) state parent ...", where the name may hold anything.
    std::string stat;
    std::getline(std::ifstream(entry->path() / "stat"), stat, '\0');
    pid_t pid = 0;
    pid_t parent = 0;
    char state = 0;
    std::istringstream(stat) >> pid;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    if (pid > 0 && parent == getpid()) kill(pid, SIGKILL);
  }
}

// Each death hands its children to the guard, so this ends with the whole tree gone.
void ReapAll() {
  while (true) {
    const pid_t reaped = waitpid(-1, nullptr, WNOHANG);
    if (reaped < 0) return;
    if (reaped > 0) continue;
    KillChildren();
    waitpid(-1, nullptr, 0);
  }
}

int Guard(const char* slot_locks, const char* directory, char** command) {
  fcntl(kGuardSocket, F_SETFD, FD_CLOEXEC);
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  const int child_signals = signalfd(-1, &signals, SFD_CLOEXEC);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::istringstream locks(slot_locks);
  for (std::string lock; std::getline(locks, lock);) {
    if (!LockSlot(lock.c_str())) return 1;
  }

  const pid_t guard = getpid();
  const pid_t worker = fork();
  if (worker < 0) {
    std::perror("fork");
    return 1;
  }
  if (worker == 0) BecomeWorker(guard, directory, command);
  setpgid(worker, worker);
  Tell(Kind::kStarted, worker);
  bool patient = false;
  const int status = Watch(worker, child_signals, patient);
  if (patient) {
    AwaitOrphans(child_signals);
  } else {
    kill(-worker, SIGKILL);
  }
  Tell(Kind::kExited, status);
  ReapAll();
  return 0;
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  if (argc < 4) {
    std::fputs("ballast-guard is started by ballast-agent\n", stderr);
    return 2;
  }
  return ballast::Guard(argv[1], argv[2], argv + 3);
}
