#include "worker/engine/device/mailbox.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <format>
#include <random>

namespace ballast {
namespace {

constexpr size_t kCacheLine = 64;

// A message streams through, so a ring should stay in the cache.
size_t RingBytes(int senders) {
  return std::clamp<size_t>(std::bit_floor(size_t{4 << 20} / senders), 64 << 10, 1 << 20);
}

// An address is a path in /proc, a space, and the file's random name.
std::string PathOf(const std::string& address) { return address.substr(0, address.find(' ')); }

// In another PID namespace, or after the owner has died, the path may lead to any other file.
bool LeadsToItsFile(const std::string& address) {
  std::array<char, 128> target{};
  return readlink(PathOf(address).c_str(), target.data(), target.size() - 1) > 0 &&
         std::string_view(target.data())
             .starts_with("/memfd:" + address.substr(address.find(' ') + 1));
}

}  // namespace

struct alignas(kCacheLine) Mailbox::Bell {
  std::atomic<uint32_t> sleeping;
};

// The counts only grow. The ring's bytes follow.
struct Mailbox::Ring {
  alignas(kCacheLine) std::atomic<uint64_t> written;
  alignas(kCacheLine) std::atomic<uint64_t> read;

  char* bytes() { return reinterpret_cast<char*>(this + 1); }
};

std::unique_ptr<Mailbox> Mailbox::Create(int senders) {
  std::random_device random;
  const std::string name = std::format("ballast-{:08x}{:08x}", random(), random());
  const auto file = static_cast<int>(syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC));
  if (file < 0) return nullptr;
  std::unique_ptr<Mailbox> made(
      new Mailbox(std::format("/proc/{}/fd/{} {}", getpid(), file, name), senders, file));
  if (ftruncate(file, static_cast<off_t>(made->size())) != 0 || !made->Map(file)) return nullptr;
  return made;
}

std::unique_ptr<Mailbox> Mailbox::Open(const std::string& address, int senders) {
  if (!LeadsToItsFile(address)) return nullptr;
  const int file = open(PathOf(address).c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  std::unique_ptr<Mailbox> opened(new Mailbox(address, senders, -1));
  // The owner may have used the descriptor for something else in the meantime.
  if (!LeadsToItsFile(address) || !opened->Map(file)) opened.reset();
  close(file);
  return opened;
}

Mailbox::Mailbox(std::string address, int senders, int own_file)
    : address_(std::move(address)),
      senders_(senders),
      ring_bytes_(RingBytes(senders)),
      own_file_(own_file) {}

Mailbox::~Mailbox() {
  if (memory_ != nullptr) munmap(memory_, size());
  if (own_file_ >= 0) close(own_file_);
}

bool Mailbox::Map(int file) {
  void* const memory = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory != MAP_FAILED) memory_ = static_cast<char*>(memory);
  return memory_ != nullptr;
}

size_t Mailbox::size() const { return sizeof(Bell) + (senders_ * (sizeof(Ring) + ring_bytes_)); }

Mailbox::Bell& Mailbox::bell() const { return *reinterpret_cast<Bell*>(memory_); }

Mailbox::Ring& Mailbox::ring(int sender) const {
  return *reinterpret_cast<Ring*>(memory_ + sizeof(Bell) + (sender * (sizeof(Ring) + ring_bytes_)));
}

bool Mailbox::has_owner() const { return LeadsToItsFile(address_); }

size_t Mailbox::unread(int sender) const { return ring(sender).written - ring(sender).read; }

size_t Mailbox::room(int sender) const { return ring_bytes_ - unread(sender); }

void Mailbox::Write(int sender, std::span<const char> bytes) {
  Ring& own = ring(sender);
  const size_t start = own.written % ring_bytes_;
  const size_t before_end = std::min(bytes.size(), ring_bytes_ - start);
  std::memcpy(own.bytes() + start, bytes.data(), before_end);
  std::memcpy(own.bytes(), bytes.data() + before_end, bytes.size() - before_end);
  own.written += bytes.size();
}

void Mailbox::Read(int sender, std::span<char> bytes) {
  Ring& theirs = ring(sender);
  const size_t start = theirs.read % ring_bytes_;
  const size_t before_end = std::min(bytes.size(), ring_bytes_ - start);
  std::memcpy(bytes.data(), theirs.bytes() + start, before_end);
  std::memcpy(bytes.data() + before_end, theirs.bytes(), bytes.size() - before_end);
  theirs.read += bytes.size();
}

// std::atomic's own wait does not reach across processes.
void Mailbox::Sleep(std::chrono::microseconds longest, const std::function<bool()>& has_work) {
  const timespec timeout{.tv_nsec = std::chrono::nanoseconds(longest).count()};
  bell().sleeping = 1;
  if (!has_work()) syscall(SYS_futex, &bell().sleeping, FUTEX_WAIT, 1, &timeout);
  bell().sleeping = 0;
}

void Mailbox::Wake() {
  if (bell().sleeping != 0 && bell().sleeping.exchange(0) != 0) {
    syscall(SYS_futex, &bell().sleeping, FUTEX_WAKE, 1);
  }
}

}  // namespace ballast
