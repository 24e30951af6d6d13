#pragma once

#include <google/protobuf/io/coded_stream.h>

#include <memory>
#include <string>
#include <string_view>

#include "tensorops/v1/tensor.pb.h"

namespace tensorops::native {

// A reply's Tensor, with its elements apart from its other fields. A large one's go into one
// recycled buffer, where protobuf would allocate each string, or fault in a new block page by page.
class TensorMessage {
 public:
  // Up to the input's limit. False if it is damaged.
  bool Read(google::protobuf::io::CodedInputStream& input);

  const v1::Tensor& fields() const { return fields_; }
  // What `tensor_content` has, or would have if the strings had come packed.
  std::string_view content() const { return content_; }

 private:
  bool ReadLarge(google::protobuf::io::CodedInputStream& input, std::string& other_fields);

  v1::Tensor fields_;
  std::string_view content_;
  std::shared_ptr<char> buffer_;
  bool has_strings_ = false;
};

}  // namespace tensorops::native
