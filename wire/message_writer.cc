#include "wire/message_writer.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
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

// The fields of a map's entry.
constexpr int kEntryKey = 1;
constexpr int kEntryValue = 2;
constexpr size_t kMostAlignment = 8;

uint64_t NumberTag(int field_number) { return static_cast<uint64_t>(field_number) << 3; }
uint64_t LengthTag(int field_number) { return static_cast<uint64_t>(field_number) << 3 | 2; }

size_t NumberBytes(int field_number, uint64_t number) {
  return CodedOutputStream::VarintSize64(NumberTag(field_number)) +
         CodedOutputStream::VarintSize64(number);
}

size_t DelimitedBytes(int field_number, size_t length) {
  return NumberBytes(field_number, length) + length;
}

size_t EntryBytes(std::string_view name, size_t value_bytes) {
  return DelimitedBytes(kEntryKey, name.size()) + DelimitedBytes(kEntryValue, value_bytes);
}

size_t DimBytes(int64_t size) {
  if (size == 0) return 0;
  return NumberBytes(v1::TensorShape::Dim::kSizeFieldNumber, static_cast<uint64_t>(size));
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
  enum class Form { kRaw, kVarints, kStrings, kPackedStrings };

  TensorLayout(const Tensor& tensor, Encoding encoding) {
    for (const int64_t size : tensor.shape()) {
      shape_bytes += DelimitedBytes(v1::TensorShape::kDimFieldNumber, DimBytes(size));
    }

    VisitDType(tensor.dtype(), [&]<typename T>(T) {
      constexpr bool kIsString = std::is_same_v<T, std::string_view>;
      if (kIsString && encoding == Encoding::kAllPacked) form = Form::kPackedStrings;
      if (encoding == Encoding::kAllPacked || (!kIsString && encoding == Encoding::kPacked)) return;
      field_number = TypedFieldOf<T>(v1::Tensor::default_instance()).number;
      form = kIsString ? Form::kStrings : kIsVarint<T> ? Form::kVarints : Form::kRaw;
    });
    if (form == Form::kRaw) {
      element_bytes = tensor.bytes().size();
    } else if (form == Form::kVarints) {
      ForEachVarint(tensor, [&](uint64_t varint) {
        element_bytes += CodedOutputStream::VarintSize64(varint);
      });
    } else if (form == Form::kPackedStrings) {
      for (const std::string_view text : tensor.values<std::string_view>()) {
        text_bytes += text.size();
        element_bytes += CodedOutputStream::VarintSize64(text.size()) + text.size();
      }
    } else {
      for (const std::string_view text : tensor.values<std::string_view>()) {
        element_bytes += DelimitedBytes(field_number, text.size());
      }
    }
  }

  bool has_length_prefix() const { return form != Form::kStrings && element_bytes != 0; }
  bool is_shared() const { return form == Form::kRaw && element_bytes >= kSmallestSharedPiece; }
  size_t total_bytes() const {
    // Every dtype's number takes one byte.
    return NumberBytes(v1::Tensor::kDtypeFieldNumber, 1) + padding +
           DelimitedBytes(v1::Tensor::kTensorShapeFieldNumber, shape_bytes) +
           (has_length_prefix() ? DelimitedBytes(field_number, element_bytes) : element_bytes);
  }

  // Needless bytes in the dtype's varint, which may have up to ten.
  size_t padding = 0;
  size_t shape_bytes = 0;
  int field_number = v1::Tensor::kTensorContentFieldNumber;
  Form form = Form::kRaw;
  size_t element_bytes = 0;
  // For packed strings: those of `element_bytes` that follow the lengths.
  size_t text_bytes = 0;
};

void MessageWriter::AddFields(const google::protobuf::MessageLite& fields) {
  // Serialising fails only past 2 GiB, and tensors do not come this way.
  static_cast<void>(fields.AppendToString(&open_));
}

void MessageWriter::AddTensor(int field_number, const Tensor& tensor, Encoding encoding) {
  Budget unlimited;
  AddTensor(field_number, tensor, encoding, unlimited).IgnoreError();
}

absl::Status MessageWriter::AddTensor(int field_number, const Tensor& tensor, Encoding encoding,
                                      Budget& budget) {
  const TensorLayout layout(tensor, encoding);
  const size_t length = layout.total_bytes();
  RETURN_IF_ERROR(AwaitSpace(DelimitedBytes(field_number, length), layout.is_shared(), budget));
  AddLengthPrefix(field_number, length);
  AddTensorBody(tensor, layout);
  return absl::OkStatus();
}

void MessageWriter::AddTensorEntry(int field_number, std::string_view name, const Tensor& tensor) {
  Budget unlimited;
  AddEntry(field_number, name, tensor, TensorLayout(tensor, Encoding::kAllPacked), unlimited)
      .IgnoreError();
}

absl::Status MessageWriter::AddTensorEntry(int field_number, std::string_view name,
                                           const Tensor& tensor, Encoding encoding,
                                           Budget& budget) {
  TensorLayout layout(tensor, encoding);
  if (layout.form == TensorLayout::Form::kRaw && layout.element_bytes != 0) {
    // The elements end the entry, so they are aligned if its end is. Padding can lengthen a prefix
    // and so skip a place, and then they may stay as they are.
    const size_t alignment = std::min(ElementBytes(tensor.dtype()), kMostAlignment);
    const auto end = [&] {
      return size() + DelimitedBytes(field_number, EntryBytes(name, layout.total_bytes()));
    };
    while (end() % alignment != 0 && layout.padding < kMostAlignment) ++layout.padding;
  }
  return AddEntry(field_number, name, tensor, layout, budget);
}

absl::Status MessageWriter::AddEntry(int field_number, std::string_view name, const Tensor& tensor,
                                     const TensorLayout& layout, Budget& budget) {
  const size_t tensor_length = layout.total_bytes();
  const size_t length = EntryBytes(name, tensor_length);
  RETURN_IF_ERROR(AwaitSpace(DelimitedBytes(field_number, length), layout.is_shared(), budget));
  AddLengthPrefix(field_number, length);
  AddText(kEntryKey, name);
  AddLengthPrefix(kEntryValue, tensor_length);
  AddTensorBody(tensor, layout);
  return absl::OkStatus();
}

void MessageWriter::AddNumberEntry(int field_number, std::string_view name, uint64_t number) {
  AddLengthPrefix(field_number,
                  DelimitedBytes(kEntryKey, name.size()) + NumberBytes(kEntryValue, number));
  AddText(kEntryKey, name);
  AddNumber(kEntryValue, number);
}

void MessageWriter::AddNumber(int field_number, uint64_t number) {
  AddVarint(NumberTag(field_number));
  AddVarint(number);
}

void MessageWriter::AddText(int field_number, std::string_view text) {
  AddLengthPrefix(field_number, text.size());
  open_.append(text);
}

absl::Status MessageWriter::AddBytes(int field_number, Piece piece, Budget& budget) {
  const bool shared = piece.bytes.size() >= kSmallestSharedPiece;
  RETURN_IF_ERROR(AwaitSpace(DelimitedBytes(field_number, piece.bytes.size()), shared, budget));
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
  AddNumber(v1::Tensor::kDtypeFieldNumber, static_cast<uint64_t>(tensor.dtype()));
  for (size_t i = 0; i < layout.padding; ++i) {
    open_.back() |= '\x80';
    open_.push_back(0);
  }
  AddLengthPrefix(v1::Tensor::kTensorShapeFieldNumber, layout.shape_bytes);
  for (const int64_t size : tensor.shape()) {
    AddLengthPrefix(v1::TensorShape::kDimFieldNumber, DimBytes(size));
    if (size != 0) AddNumber(v1::TensorShape::Dim::kSizeFieldNumber, static_cast<uint64_t>(size));
  }
  if (layout.has_length_prefix()) AddLengthPrefix(layout.field_number, layout.element_bytes);
  if (layout.is_shared()) {
    AddShared({tensor.bytes(), std::make_shared<Tensor>(tensor)});
  } else if (layout.form == TensorLayout::Form::kRaw) {
    open_.append(tensor.bytes());
  } else if (layout.form == TensorLayout::Form::kVarints) {
    uint8_t* next = Extend(layout.element_bytes);
    ForEachVarint(tensor, [&](uint64_t varint) {
      next = CodedOutputStream::WriteVarint64ToArray(varint, next);
    });
  } else if (layout.form == TensorLayout::Form::kPackedStrings) {
    AddPackedStrings(tensor, layout);
  } else {
    uint8_t* next = Extend(layout.element_bytes);
    for (const std::string_view text : tensor.values<std::string_view>()) {
      next = CodedOutputStream::WriteVarint64ToArray(LengthTag(layout.field_number), next);
      next = CodedOutputStream::WriteVarint64ToArray(text.size(), next);
      next += text.copy(reinterpret_cast<char*>(next), text.size());
    }
  }
}

void MessageWriter::AddPackedStrings(const Tensor& tensor, const TensorLayout& layout) {
  const std::span strings = tensor.values<std::string_view>();
  if (strings.empty()) return;
  uint8_t* next = Extend(layout.element_bytes - layout.text_bytes);
  const char* end = strings.front().data();
  bool is_one_run = layout.text_bytes >= kSmallestSharedPiece;
  for (const std::string_view text : strings) {
    next = CodedOutputStream::WriteVarint64ToArray(text.size(), next);
    is_one_run &= text.data() == end;
    end = text.data() + text.size();
  }
  if (is_one_run) {
    return AddShared(
        {{strings.front().data(), layout.text_bytes}, std::make_shared<Tensor>(tensor)});
  }
  for (const std::string_view text : strings) open_.append(text);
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

absl::Status MessageWriter::AwaitSpace(size_t bytes, bool shared, Budget& budget) {
  if (shared) return budget.Count("the reply", bytes);
  RETURN_IF_ERROR(budget.Charge("the reply", bytes));
  open_.reserve(open_.size() + bytes);
  return absl::OkStatus();
}

uint8_t* MessageWriter::Extend(size_t bytes) {
  open_.resize(open_.size() + bytes);
  return reinterpret_cast<uint8_t*>(open_.data() + open_.size() - bytes);
}

void MessageWriter::AddVarint(uint64_t value) {
  for (; value > 0x7F; value >>= 7) open_.push_back(static_cast<char>(value | 0x80));
  open_.push_back(static_cast<char>(value));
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
