#include "wire/entry_messages.h"

#include "core/base/status.h"

namespace tensorops::wire {

absl::StatusOr<TransferredEntries> DecodeEntries(const v1::MapEntries& message,
                                                 TensorDecoder& decoder) {
  TransferredEntries entries;
  entries.is_encoded = message.has_encoded_values();
  if (entries.is_encoded && message.has_values()) {
    return InvalidArgument("give values or encoded_values, not both");
  }
  ASSIGN_OR_RETURN(entries.keys, decoder.Decode("keys", message.keys()));
  ASSIGN_OR_RETURN(entries.values, entries.is_encoded
                                       ? decoder.Decode("encoded_values", message.encoded_values())
                                       : decoder.Decode("values", message.values()));
  if (message.has_write_times()) {
    ASSIGN_OR_RETURN(entries.write_times, decoder.Decode("write_times", message.write_times()));
  }
  return entries;
}

absl::Status ForEachField(const TransferredEntries& entries,
                          absl::FunctionRef<absl::Status(int, const Tensor&)> add) {
  using Message = v1::MapEntries;
  RETURN_IF_ERROR(add(Message::kKeysFieldNumber, entries.keys));
  RETURN_IF_ERROR(
      add(entries.is_encoded ? Message::kEncodedValuesFieldNumber : Message::kValuesFieldNumber,
          entries.values));
  if (!entries.write_times) return absl::OkStatus();
  return add(Message::kWriteTimesFieldNumber, *entries.write_times);
}

MessageWriter EncodeEntries(const TransferredEntries& entries) {
  MessageWriter message;
  ForEachField(entries, [&](int field, const Tensor& tensor) {
    message.AddTensor(field, tensor, Encoding::kPacked);
    return absl::OkStatus();
  }).IgnoreError();
  return message;
}

}  // namespace tensorops::wire
