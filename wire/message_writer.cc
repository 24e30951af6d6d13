#include "wire/message_writer.h"

#include <google/protobuf/io/coded_stream.h>

#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/visit.h"
#include "wire/typed_field.h"

namespace tensorops::wire {
namespace {

using google::protobuf::io::CodedOutputStream;

// Below this, a copy is cheaper than one more piece for the transport to track.
constexpr size_t kSmallestSharedPiece = 4 * kKiB;

uint64_t LengthTag(int field_number) { return static_cast<uint64_t>(field_number) << 3 | 2; }

size_t DelimitedBytes(int field_number, size_t length) {
  return CodedOutputStream::VarintSize64(LengthTag(field_number)) +
         CodedOutputStream::VarintSize64(length) + length;
}

// Calls `visit` with each element as protobuf's varint: a negative one is extended to 64 bits.
template <typename Visit>
void ForEachVarint(const Tensor& tensor, Visit visit) {
  VisitDType(tensor.dtype(), [&]<typename T>(T) {
    for ([[maybe_unused]] const T element : tensor.values<T>()) {
      if constexpr (kIs16BitFloat<T>) {
        visit(element.bits);
      } else if constexpr (kIsVarint<T>) {
        visit(static_cast<uint64_t>(element));  // NOLINT(bugprone-signed-char-misuse)
      }
    }
  });
}

}  // namespace

// Where a tensor's elements go and how many bytes they take, known before anything is written.
class MessageWriter::TensorLayout {
 public:
  enum class Form { kRaw, kVarints, kStrings };

  TensorLayout(const Tensor& tensor, Encoding encoding) {
    header.set_dtype(static_cast<v1::DataType>(tensor.dtype()));
    v1::TensorShape& shape = *header.mutable_tensor_shape();
    for (const int64_t size : tensor.shape()) shape.add_dim()->set_size(size);

    VisitDType(tensor.dtype(), [&]<typename T>(T) {
      constexpr bool kIsString = std::is_same_v<T, std::string_view>;
      if (!kIsString && encoding == Encoding::kPacked) return;
      field_number = TypedFieldOf<T>(header).number;
      form = kIsString ? Form::kStrings : kIsVarint<T> ? Form::kVarints : Form::kRaw;
    });
    if (form == Form::kRaw) {
      element_bytes = tensor.bytes().size();
    } else if (form == Form::kVarints) {
      ForEachVarint(tensor, [&](uint64_t varint) {
        element_bytes += CodedOutputStream::VarintSize64(varint);
      });
    } else {
      for (const std::string_view text : tensor.values<std::string_view>()) {
        element_bytes += DelimitedBytes(field_number, text.size());
      }
    }
  }

  bool has_length_prefix() const { return form != Form::kStrings && element_bytes != 0; }
  bool is_shared() const { return form == Form::kRaw && element_bytes >= kSmallestSharedPiece; }
  size_t total_bytes() const {
    return header.ByteSizeLong() +
           (has_length_prefix() ? DelimitedBytes(field_number, element_bytes) : element_bytes);
  }

  v1::Tensor header;
  int field_number = v1::Tensor::kTensorContentFieldNumber;
  Form form = Form::kRaw;
  size_t element_bytes = 0;
};

void MessageWriter::AddFields(const google::protobuf::MessageLite& fields) {
  // It fails only past 2 GiB, and tensors do not come this way.
  static_cast<void>(fields.AppendToString(&open_));
}

void MessageWriter::AddTensor(int field_number, const Tensor& tensor) {
  Budget unlimited;
  AddTensor(field_number, tensor, Encoding::kPacked, unlimited).IgnoreError();
}

absl::Status MessageWriter::AddTensor(int field_number, const Tensor& tensor, Encoding encoding,
                                      Budget& budget) {
  const TensorLayout layout(tensor, encoding);
  const size_t length = layout.total_bytes();
  RETURN_IF_ERROR(MakeRoom(DelimitedBytes(field_number, length), layout.is_shared(), budget));
  AddLengthPrefix(field_number, length);
  AddTensorBody(tensor, layout);
  return absl::OkStatus();
}

void MessageWriter::AddTensorEntry(int field_number, std::string_view name, const Tensor& tensor) {
  Budget unlimited;
  AddTensorEntry(field_number, name, tensor, Encoding::kPacked, unlimited).IgnoreError();
}

absl::Status MessageWriter::AddTensorEntry(int field_number, std::string_view name,
                                           const Tensor& tensor, Encoding encoding,
                                           Budget& budget) {
  constexpr int kKeyField = 1;
  constexpr int kValueField = 2;
  const TensorLayout layout(tensor, encoding);
  const size_t tensor_length = layout.total_bytes();
  const size_t length =
      DelimitedBytes(kKeyField, name.size()) + DelimitedBytes(kValueField, tensor_length);
  RETURN_IF_ERROR(MakeRoom(DelimitedBytes(field_number, length), layout.is_shared(), budget));
  AddLengthPrefix(field_number, length);
  AddLengthPrefix(kKeyField, name.size());
  open_.append(name);
  AddLengthPrefix(kValueField, tensor_length);
  AddTensorBody(tensor, layout);
  return absl::OkStatus();
}

absl::Status MessageWriter::AddBytes(int field_number, Piece piece, Budget& budget) {
  const bool shared = piece.bytes.size() >= kSmallestSharedPiece;
  RETURN_IF_ERROR(MakeRoom(DelimitedBytes(field_number, piece.bytes.size()), shared, budget));
  AddLengthPrefix(field_number, piece.bytes.size());
  if (shared) {
    AddShared(std::move(piece));
  } else {
    open_.append(piece.bytes);
  }
  return absl::OkStatus();
}

void MessageWriter::AddTensorFields(const Tensor& tensor) {
  AddTensorBody(tensor, TensorLayout(tensor, Encoding::kPacked));
}

void MessageWriter::AddTensorBody(const Tensor& tensor, const TensorLayout& layout) {
  AddFields(layout.header);
  if (layout.has_length_prefix()) AddLengthPrefix(layout.field_number, layout.element_bytes);
  if (layout.is_shared()) {
    AddShared({tensor.bytes(), std::make_shared<Tensor>(tensor)});
  } else if (layout.form == TensorLayout::Form::kRaw) {
    open_.append(tensor.bytes());
  } else if (layout.form == TensorLayout::Form::kVarints) {
    const size_t start = open_.size();
    open_.resize(start + layout.element_bytes);
    auto* next = reinterpret_cast<uint8_t*>(open_.data() + start);
    ForEachVarint(tensor, [&](uint64_t varint) {
      next = CodedOutputStream::WriteVarint64ToArray(varint, next);
    });
  } else {
    for (const std::string_view text : tensor.values<std::string_view>()) {
      AddLengthPrefix(layout.field_number, text.size());
      open_.append(text);
    }
  }
}

void MessageWriter::AddMessage(int field_number, MessageWriter message) {
  AddLengthPrefix(field_number, message.size());
  Append(std::move(message));
}

void MessageWriter::Append(MessageWriter fields) {
  for (Piece& piece : fields.sealed_) AddShared(std::move(piece));
  open_.append(fields.open_);
}

absl::InlinedVector<std::string_view, 2> MessageWriter::pieces() const {
  absl::InlinedVector<std::string_view, 2> pieces;
  for (const Piece& piece : sealed_) pieces.push_back(piece.bytes);
  pieces.push_back(open_);
  return pieces;
}

std::vector<MessageWriter::Piece> MessageWriter::Finish() && {
  Seal();
  return std::move(sealed_);
}

std::string MessageWriter::Flatten() && {
  std::string bytes;
  bytes.reserve(size());
  for (const Piece& piece : sealed_) bytes.append(piece.bytes);
  bytes.append(open_);
  return bytes;
}

absl::Status MessageWriter::MakeRoom(size_t bytes, bool shared, Budget& budget) {
  if (shared) return budget.Count("the reply", bytes);
  RETURN_IF_ERROR(budget.Charge("the reply", bytes));
  open_.reserve(open_.size() + bytes);
  return absl::OkStatus();
}

void MessageWriter::AddVarint(uint64_t value) {
  uint8_t bytes[10];
  const uint8_t* const end = CodedOutputStream::WriteVarint64ToArray(value, bytes);
  open_.append(reinterpret_cast<const char*>(bytes), static_cast<size_t>(end - bytes));
}

void MessageWriter::AddLengthPrefix(int field_number, size_t length) {
  AddVarint(LengthTag(field_number));
  AddVarint(length);
}

void MessageWriter::AddShared(Piece piece) {
  Seal();
  sealed_bytes_ += piece.bytes.size();
  sealed_.push_back(std::move(piece));
}

void MessageWriter::Seal() {
  if (open_.empty()) return;
  const auto bytes = std::make_shared<std::string>(std::exchange(open_, {}));
  sealed_bytes_ += bytes->size();
  sealed_.push_back({*bytes, bytes});
}

}  // namespace tensorops::wire
