#include "client/cli/check_rows.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "client/formats/files.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"

namespace tensorops::cli {
namespace {

// For a vector of keys.
std::string_view BytesOfKey(const Tensor& keys, size_t row) {
  if (keys.dtype() == DType::kString) return keys.values<std::string_view>()[row];
  return keys.bytes().substr(row * ElementBytes(keys.dtype()), ElementBytes(keys.dtype()));
}

// A copy, which keeps none of `tensor` alive.
absl::StatusOr<Tensor> CopyRows(const Tensor& tensor, const std::vector<size_t>& rows) {
  Shape shape = tensor.shape();
  shape[0] = std::ssize(rows);
  TensorBuilder copy(tensor.dtype(), shape, rows.size() * tensor.Rows(0, 1).size());
  char* next = copy.data();
  for (const size_t row : rows) next = std::ranges::copy(tensor.Rows(row, 1).bytes(), next).out;
  if (tensor.dtype() != DType::kString) return std::move(copy).Finish();
  return Tensor::Vector<std::string_view>(copy.values<std::string_view>()).Reshape(shape);
}

class CheckRowsSink final : public MapSink {
 public:
  explicit CheckRowsSink(const Tensor& keys) {
    for (size_t i = 0; i < keys.size(); ++i) wanted_.insert(BytesOfKey(keys, i));
  }

  void TakeOptions(const MapOptions& options) override { rows_.encoding = options.encoding; }
  absl::Status Begin(const std::optional<MapSpec>& spec) override {
    if (!spec || !spec->key.shape.empty()) return InvalidArgument("its keys are not single ids");
    rows_.spec = *spec;
    return absl::OkStatus();
  }
  absl::Status Write(const MapEntries& entries) override {
    return WriteTransferred({entries.keys, entries.values});
  }
  absl::Status WriteTransferred(const TransferredEntries& entries) override {
    if (entries.keys.rank() != 1 || entries.values.rank() == 0 ||
        entries.values.shape()[0] != entries.keys.shape()[0]) {
      return InvalidArgument("it lacks one row for each key");
    }
    std::vector<size_t> found;
    for (size_t i = 0; i < entries.keys.size(); ++i) {
      if (wanted_.contains(BytesOfKey(entries.keys, i))) found.push_back(i);
    }
    if (found.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(Tensor keys, CopyRows(entries.keys, found));
    ASSIGN_OR_RETURN(Tensor values, CopyRows(entries.values, found));
    rows_.entries.push_back({std::move(keys), std::move(values), entries.is_encoded});
    return absl::OkStatus();
  }

  CheckRows Finish() && { return std::move(rows_); }

 private:
  std::set<std::string_view> wanted_;
  CheckRows rows_;
};

}  // namespace

absl::StatusOr<CheckRows> ReadCheckRows(Input& input, const Tensor& keys) {
  CheckRowsSink sink(keys);
  RETURN_IF_ERROR(ReadMap(input, {&kProto}, {}, sink));
  return std::move(sink).Finish();
}

}  // namespace tensorops::cli
