#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace ballast {

// Shared memory in which one process receives bytes: a ring buffer for each sender. It is an
// anonymous file that the others open through /proc, so a small /dev/shm does not limit it, and
// nothing is left behind after a kill.
class Mailbox {
 public:
  // Both return null if the system does not allow it.
  static std::unique_ptr<Mailbox> Create(int senders);
  static std::unique_ptr<Mailbox> Open(const std::string& address, int senders);

  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  const std::string& address() const { return address_; }
  // False once the process that created it has destroyed it, or died.
  bool has_owner() const;

  // Neither blocks. They copy at most `room` and `unread` bytes.
  size_t room(int sender) const;
  void Write(int sender, std::span<const char> bytes);
  size_t unread(int sender) const;
  void Read(int sender, std::span<char> bytes);

  // For the owner. Unless `has_work`, which is asked when no Wake can be missed any more.
  void Sleep(std::chrono::microseconds longest, const std::function<bool()>& has_work);
  void Wake();

 private:
  struct Bell;
  struct Ring;

  Mailbox(std::string address, int senders, int own_file);
  bool Map(int file);
  size_t size() const;
  Bell& bell() const;
  Ring& ring(int sender) const;

  const std::string address_;
  const int senders_;
  const size_t ring_bytes_;
  const int own_file_;
  char* memory_ = nullptr;
};

}  // namespace ballast
