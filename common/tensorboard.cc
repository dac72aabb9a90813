#include "common/tensorboard.h"

#include <absl/crc/crc32c.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include <bit>

#include "ballast/tensorboard/v1/event.pb.h"
#include "common/proto.h"

namespace ballast::tensorboard {
namespace {

template <typename Integer>
std::string LittleEndian(Integer value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string WithChecksum(const std::string& bytes) {
  const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
  return bytes + LittleEndian(std::rotr(crc, 15) + 0xa282ead8U);
}

std::string Record(v1::Event event, absl::Time time) {
  event.set_wall_time(absl::ToDoubleSeconds(time - absl::UnixEpoch()));
  const std::string bytes = event.SerializeAsString();
  return WithChecksum(LittleEndian<uint64_t>(bytes.size())) + WithChecksum(bytes);
}

}  // namespace

std::string NewFileName() {
  const timeval now = absl::ToTimeval(absl::Now());
  return absl::StrFormat("events.out.tfevents.%d.%06d.ballast", now.tv_sec, now.tv_usec);
}

std::string Header() {
  v1::Event event;
  event.set_file_version("brain.Event:2");
  return Record(std::move(event), absl::Now());
}

std::string Scalars(const ballast::v1::Point& point) {
  if (point.values().empty()) return "";
  v1::Event event;
  event.set_step(point.step());
  for (const auto& [name, value] : point.values()) {
    v1::Summary::Value& scalar = *event.mutable_summary()->add_value();
    scalar.set_tag(name);
    scalar.set_simple_value(static_cast<float>(value));
  }
  return Record(std::move(event), FromTimestamp(point.time()));
}

std::string RewindTo(int64_t step) {
  v1::Event event;
  event.set_step(step + 1);
  event.mutable_session_log()->set_status(1);
  return Record(std::move(event), absl::Now());
}

}  // namespace ballast::tensorboard
