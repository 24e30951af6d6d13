#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/runtime/budget.h"
#include "tensorops/tensor.h"

namespace google::protobuf {
class MessageLite;
}

namespace tensorops::wire {

enum class Encoding {
  // `tensor_content`, or `string_val` for strings.
  kPacked,
  // `tensor_content` for strings too. Only servers need read this, so it is only for requests.
  kAllPacked,
  // The typed field of the dtype.
  kTyped,
};

// Serializes a protobuf message as a list of pieces, so that a large tensor goes to the socket from
// where it lies. Protobuf allows fields in any order, and so does this.
class MessageWriter {
 public:
  struct Piece {
    std::string_view bytes;
    std::shared_ptr<const void> owner;
  };

  MessageWriter() = default;
  // Starts with the fields that are set in `fields`.
  explicit MessageWriter(const google::protobuf::MessageLite& fields) { AddFields(fields); }

  void AddFields(const google::protobuf::MessageLite& fields);
  // Adds fields that are encoded already.
  void AddEncoded(std::string_view fields) { open_.append(fields); }
  // The same, with no copy.
  void AddShared(Piece piece);
  // Adds a Tensor field, or one more element of a repeated one.
  void AddTensor(int field_number, const Tensor& tensor, Encoding encoding = Encoding::kAllPacked);
  // As the AddTensor above, but first charges `budget` for the encoded size, and adds nothing if
  // that fails.
  absl::Status AddTensor(int field_number, const Tensor& tensor, Encoding encoding, Budget& budget);
  // Adds an entry to a map<string, Tensor> field, in the same two ways. The second also aligns
  // packed elements within this message, so that its reader can use them where they lie.
  void AddTensorEntry(int field_number, std::string_view name, const Tensor& tensor);
  absl::Status AddTensorEntry(int field_number, std::string_view name, const Tensor& tensor,
                              Encoding encoding, Budget& budget);
  // Adds an entry to a map<string, uint64> field.
  void AddNumberEntry(int field_number, std::string_view name, uint64_t number);
  // These add an integer or an enum, and a short string, with no message object to build.
  void AddNumber(int field_number, uint64_t number);
  void AddText(int field_number, std::string_view text);
  // Adds a `bytes` field, charging `budget` likewise.
  absl::Status AddBytes(int field_number, Piece piece, Budget& budget);
  // Adds a tensor's own fields, which makes this message a Tensor.
  void AddTensorFields(const Tensor& tensor);
  void AddMessage(int field_number, MessageWriter message);
  // Adds the fields of another message of this type.
  void Append(MessageWriter fields);

  size_t size() const { return sealed_bytes_ + open_.size(); }
  // What has been added, in order. The views last until the next change.
  absl::InlinedVector<std::string_view, 2> pieces() const;

  std::vector<Piece> Finish() &&;
  std::string Flatten() &&;

 private:
  class TensorLayout;

  absl::Status AddEntry(int field_number, std::string_view name, const Tensor& tensor,
                        const TensorLayout& layout, Budget& budget);
  absl::Status AwaitSpace(size_t bytes, bool shared, Budget& budget);
  // Gives the first of so many new bytes, for the caller to fill.
  uint8_t* Extend(size_t bytes);
  void AddVarint(uint64_t value);
  void AddLengthPrefix(int field_number, size_t length);
  void AddPackedStrings(const Tensor& tensor, const TensorLayout& layout);
  void AddTensorBody(const Tensor& tensor, const TensorLayout& layout);
  void Seal();

  std::vector<Piece> sealed_;
  size_t sealed_bytes_ = 0;
  // The bytes that follow `sealed_`.
  std::string open_;
};

}  // namespace tensorops::wire
