#include "worker/engine/data/source.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <format>

namespace ballast {

Inputs DatasetSource::Load(const MicroBatch& batch, std::span<const Sample> samples) const {
  const auto located = [&](std::string text) {
    const std::string when =
        use_ == Use::kTraining ? std::format("step {}", batch.step + 1) : "an evaluation";
    return text.insert(std::min(text.find('\n'), text.size()),
                       std::format(" (in {}, while loading dataset indices {})", when,
                                   c10::Join(", ", Indices(batch, samples))));
  };
  try {
    return {dataset_.Load(samples), std::ssize(samples)};
  } catch (const PermanentError& error) {
    throw PermanentError(located(error.what()));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw std::runtime_error(located(error.what_without_backtrace()));
  } catch (const std::exception& error) {
    throw std::runtime_error(located(error.what()));
  }
}

}  // namespace ballast
