// Each reads any bytes as one kind of input, as far as a user's command would, and returns whether
// they were accepted. libFuzzer and the seeded property tests both call them.
#pragma once

#include <string>

namespace ballast::fuzz {

// The bytes are the object's pickle in a file with one storage, so that changes reach the tensors.
bool Pickle(const std::string& bytes);
// A whole file: safetensors, or either container of torch.save.
bool WeightsFile(const std::string& bytes);
// A distributed checkpoint: .metadata, then from the first zip archive on its one .distcp file.
bool DcpFolder(const std::string& bytes);
// Its checksum is mended first, or nearly nothing would get past that.
bool Manifest(const std::string& bytes);
bool JobSpec(const std::string& bytes);

}  // namespace ballast::fuzz
