// Tells ThreadSanitizer about absl::Mutex, which comes from a library that is not instrumented.
// These definitions take the place of the library's, announce the hand-over, and call the real
// ones.

#include <absl/synchronization/mutex.h>
#include <dlfcn.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizer's names.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier)

#define BALLAST_QUOTE(text) #text
#define BALLAST_SYMBOL(version, rest) "_ZN4absl12" BALLAST_QUOTE(version) rest

namespace {

template <typename Result, typename... Arguments>
Result CallReal(const char* symbol, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, symbol))(arguments...);
}

}  // namespace

#define BALLAST_REAL(Result, rest, ...) \
  CallReal<Result>(BALLAST_SYMBOL(ABSL_OPTION_INLINE_NAMESPACE_NAME, rest), __VA_ARGS__)

void absl::Mutex::lock() {
  BALLAST_REAL(void, "5Mutex4lockEv", this);
  __tsan_acquire(this);
}

void absl::Mutex::lock_shared() {
  BALLAST_REAL(void, "5Mutex11lock_sharedEv", this);
  __tsan_acquire(this);
}

void absl::Mutex::unlock() {
  __tsan_release(this);
  BALLAST_REAL(void, "5Mutex6unlockEv", this);
}

void absl::Mutex::unlock_shared() {
  __tsan_release(this);
  BALLAST_REAL(void, "5Mutex13unlock_sharedEv", this);
}

bool absl::Mutex::AwaitCommon(const Condition& cond, synchronization_internal::KernelTimeout t) {
  // Another thread may evaluate it inside its unlock, after it has announced the release.
  const auto evaluate = [&] {
    __tsan_acquire(this);
    const bool holds = cond.Eval();
    __tsan_release(this);
    return holds;
  };
  const Condition announced(&evaluate);
  __tsan_release(this);
  const bool holds = BALLAST_REAL(
      bool, "5Mutex11AwaitCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutE",
      this, &announced, t);
  __tsan_acquire(this);
  return holds;
}

bool absl::CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout t) {
  __tsan_release(mutex);
  const bool timed_out = BALLAST_REAL(
      bool, "7CondVar10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE", this,
      mutex, t);
  __tsan_acquire(mutex);
  return timed_out;
}
