#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cpp/messages.h"
#include "client/native/interpreter.h"
#include "tensorops/pipeline.h"
#include "wire/message_writer.h"

// Messages cross to and from Python in two parts, as _native.pyi describes: the encoded fields that
// hold no tensor, which are protobuf's business on both sides, and the others, as arrays.
namespace tensorops::native {

// Where a type of message has tensors.
struct Layout {
  enum class Kind { kTensor, kMapOfTensors, kMessage };
  struct Field;

  static Layout From(nb::handle fields);

  std::vector<Field> fields;
};

struct Layout::Field {
  int number;
  Kind kind;
  Layout inner;
};

// Needs the GIL. See ToTensor for `lender`. If `entries` is given, it gets those of the message's
// own maps of tensors, which are then left out.
wire::MessageWriter ToMessage(nb::handle parts, const std::shared_ptr<Borrowed>& lender,
                              ByName<Tensor>* entries = nullptr);

struct SplitReply {
  // For one field of the layout, by its kind.
  struct Field {
    std::vector<Tensor> tensors;
    ByName<Tensor> entries;
    std::vector<SplitReply> messages;
  };

  // Needs no GIL. Outputs that lie in shared memory join the first field's entries.
  static absl::StatusOr<SplitReply> From(const client_internal::Reply& reply, const Layout& layout);
  nb::tuple ToParts(const Layout& layout) const;

  std::string plain;
  std::vector<Field> fields;
};

}  // namespace tensorops::native
