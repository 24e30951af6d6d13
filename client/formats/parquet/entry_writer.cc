#include "client/formats/parquet/entry_writer.h"

#include <algorithm>

#include "client/formats/parquet/part.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"

namespace tensorops::cli::parquet {
namespace {

// Parquet has no bfloat16, and few of its readers know float16.
DType StoredDType(DType dtype) {
  return IsFloat(dtype) && ElementBytes(dtype) < sizeof(float) ? DType::kFloat : dtype;
}

class EntryWriter final : public MapWriter {
 public:
  EntryWriter(std::unique_ptr<pq::Writer> writer, TextSides& text)
      : writer_(std::move(writer)), text_(text) {}

  absl::Status Write(const MapEntries& entries) override {
    ASSIGN_OR_RETURN(const Tensor keys, Stored(entries.keys, text_[0]));
    ASSIGN_OR_RETURN(const Tensor values, Stored(entries.values, text_[1]));
    return writer_->Write({{{keys.bytes(), keys.size()}, {values.bytes(), values.size()}}});
  }

  absl::Status Finish() override { return writer_->Finish(); }

 private:
  static absl::StatusOr<Tensor> Stored(const Tensor& rows, bool& is_text) {
    if (is_text && rows.dtype() == DType::kString &&
        !std::ranges::all_of(rows.values<std::string_view>(), IsUtf8)) {
      is_text = false;
      return InvalidArgument("a string is not UTF-8");
    }
    return Convert(rows, StoredDType(rows.dtype()));
  }

  const std::unique_ptr<pq::Writer> writer_;
  TextSides& text_;
};

absl::StatusOr<pq::ColumnSpec> ColumnFor(std::string name, const TensorSpec& side, bool is_text) {
  const bool is_complex = side.dtype == DType::kComplex64 || side.dtype == DType::kComplex128;
  if (is_complex || std::ranges::count(side.shape, 0) != 0) {
    return InvalidArgument("Parquet cannot hold a {} of {}; use .pb", name, NameOf(side));
  }
  return pq::ColumnSpec{std::move(name), StoredDType(side.dtype), side.shape, is_text,
                        std::string(NameOf(side.dtype))};
}

}  // namespace

StatusOrPtr<MapWriter> MakeEntryWriter(Output& output, const MapInfo& map, TextSides& text) {
  if (!output.can_seek()) return InvalidArgument("Parquet needs --output and a regular file");
  if (!map.spec) return InvalidArgument("Parquet needs a typed map; use .pb");
  ASSIGN_OR_RETURN(const pq::ColumnSpec key, ColumnFor("key", map.spec->key, text[0]));
  ASSIGN_OR_RETURN(const pq::ColumnSpec value, ColumnFor("value", map.spec->value, text[1]));
  ASSIGN_OR_RETURN(const pq::Library* const library, Library());
  ASSIGN_OR_RETURN(auto writer,
                   library->write({key, value}, std::bind_front(&Output::Write, &output)));
  return {std::make_unique<EntryWriter>(std::move(writer), text)};
}

}  // namespace tensorops::cli::parquet
