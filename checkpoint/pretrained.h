// What a Python program records about a Transformers or PEFT model, so that the folder which the
// library opens can be written and read without the library. See python/ballast/_pretrained.py.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

inline constexpr char kAdapterConfigName[] = "adapter_config.json";
inline constexpr char kAdapterWeightsName[] = "adapter_model.safetensors";

struct Pretrained {
  // From the name in the folder's weights file to the key in the module's state dict.
  using Names = std::map<std::string, std::string>;

  // The text of each configuration file, by name. Only the libraries' own names are here.
  std::map<std::string, std::string> files;
  // The model's, or the adapter's if it has one.
  Names tensors;
  // Those of an adapter's base model that go with it, because they are trained or resized.
  Names base_tensors;
  // Any base tensor's name in an adapter's file begins with the first, and its key with the second.
  std::string file_prefix;
  std::string key_prefix;
  // For the user: what the folder does not hold.
  std::vector<std::string> notes;

  bool is_adapter() const { return files.contains(kAdapterConfigName); }
};

// NOT_FOUND if the module is no such model. `program_state` may come from anywhere.
absl::StatusOr<Pretrained> FindPretrained(std::string_view program_state, std::string_view module);

}  // namespace ballast
