#pragma once

#include <string_view>

#include "tensorops/v1/pipeline.pb.h"
#include "wire/message_writer.h"

// What the server and the client agree on about shared memory.
namespace tensorops::wire {

// Ends the name of shared memory whose maker holds a flock on it from before it has any size. So
// such a file with a size and no lock is a dead process's, and the server removes it.
constexpr std::string_view kLockedRegionSuffix = ".locked";

// A SharedTensor message.
inline MessageWriter DescribeShared(std::string_view name, const Tensor& tensor, size_t offset) {
  using v1::SharedTensor;
  MessageWriter message;
  message.AddText(SharedTensor::kNameFieldNumber, name);
  message.AddNumber(SharedTensor::kDtypeFieldNumber, static_cast<uint64_t>(tensor.dtype()));
  for (const int64_t size : tensor.shape()) {
    message.AddNumber(SharedTensor::kShapeFieldNumber, static_cast<uint64_t>(size));
  }
  message.AddNumber(SharedTensor::kOffsetFieldNumber, offset);
  return message;
}

}  // namespace tensorops::wire
