#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>

namespace ballast {

struct Page {
  int size = 0;
  // The key of the last item of the previous page.
  int64_t after = 0;
};

absl::StatusOr<int> PageSize(int requested);

// `first` is the key to start after when there is no token.
absl::StatusOr<Page> ParsePage(int size, const std::string& token, int64_t first);

// Copies a page out of `items`, which has one item more than a page if there is a next one, and
// returns the token for that.
template <typename Items, typename Field, typename KeyOf>
std::string FillPage(Items items, int size, Field& field, KeyOf key_of) {
  const bool more = std::ssize(items) > size;
  if (more) items.resize(size);
  std::string token = more ? key_of(items.back()) : "";
  for (auto& item : items) field.Add(std::move(item));
  return token;
}

}  // namespace ballast
