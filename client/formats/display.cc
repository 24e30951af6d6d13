#include "client/formats/display.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <utility>

#include "client/formats/files.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// In characters, which UTF-8's continuation bytes are not.
size_t Width(std::string_view text) {
  return static_cast<size_t>(
      std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xc0) != 0x80; }));
}

std::string DisplayElement(const Tensor& tensor, size_t index) {
  std::string text = ElementText(tensor, index);
  if (tensor.dtype() != DType::kString) return text;
  return '"' + Printable(absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}})) + '"';
}

// The block that spans the axes from `axis` on and starts at element `next`.
std::string DisplayBlock(const Tensor& tensor, size_t axis, size_t& next) {
  if (axis >= tensor.rank()) return DisplayElement(tensor, next++);
  std::string text = "[";
  for (int64_t i = 0; i < tensor.shape()[axis]; ++i) {
    if (i != 0) text += ", ";
    text += DisplayBlock(tensor, axis + 1, next);
  }
  return text + "]";
}

// On one line, as nested lists.
std::string DisplayText(const Tensor& tensor) {
  size_t next = 0;
  return DisplayBlock(tensor, 0, next);
}

class DisplayWriter final : public TensorWriter {
 public:
  DisplayWriter(Output& output, DType dtype)
      : output_(output),
        grid_(dtype == DType::kString ? Grid::Align::kLeft : Grid::Align::kRight) {}

  absl::Status Write(const Tensor& rows) override {
    const size_t width = rows.rank() < 2 ? 1 : static_cast<size_t>(rows.shape()[1]);
    for (size_t next = 0; next < rows.size();) {
      std::vector<std::string> cells(width);
      for (std::string& cell : cells) cell = DisplayBlock(rows, 2, next);
      grid_.Add(std::move(cells));
    }
    return output_.Write(grid_.Take());
  }

 private:
  Output& output_;
  Grid grid_;
};

class DisplayMapWriter final : public MapWriter {
 public:
  DisplayMapWriter(Output& output, bool is_typed) : output_(output), is_typed_(is_typed) {
    grid_.Add({"KEY", "VALUE"});
  }

  absl::Status Write(const MapEntries& entries) override {
    if (is_typed_) {
      const std::vector<std::string> keys = DisplayRows(entries.keys);
      const std::vector<std::string> values = DisplayRows(entries.values);
      for (size_t i = 0; i < keys.size(); ++i) grid_.Add({keys[i], values[i]});
    } else {
      grid_.Add({WithDType(entries.keys), WithDType(entries.values)});
    }
    return output_.Write(grid_.Take());
  }

  absl::Status Finish() override { return output_.Write(grid_.Take()); }

 private:
  // In an untyped map, int32 7 and int64 7 are two keys.
  static std::string WithDType(const Tensor& tensor) {
    return fmt::format("{} {}", NameOf(tensor.dtype()), DisplayText(tensor));
  }

  Output& output_;
  const bool is_typed_;
  Grid grid_{Grid::Align::kLeft};
};

// The type, then a line for each row. A scalar is only its value.
StatusOrPtr<TensorWriter> MakeDisplayWriter(Output& output, const TensorSpec& spec) {
  if (!spec.shape.empty()) RETURN_IF_ERROR(output.Write(NameOf(spec) + "\n"));
  return {std::make_unique<DisplayWriter>(output, spec.dtype)};
}

StatusOrPtr<MapWriter> MakeDisplayMapWriter(Output& output, const MapInfo& info) {
  return {std::make_unique<DisplayMapWriter>(output, info.spec.has_value())};
}

absl::Status DisplayList(Output& output, const std::vector<Tensor>& tensors) {
  Grid grid(Grid::Align::kLeft);
  for (const Tensor& tensor : tensors) {
    grid.Add({NameOf({tensor.dtype(), tensor.shape()}), DisplayText(tensor)});
  }
  return output.Write(grid.Take());
}

absl::Status DisplayNamed(Output& output, const NamedTensors& tensors) {
  std::string_view gap;
  for (const auto& [name, tensor] : tensors) {
    RETURN_IF_ERROR(output.Write(fmt::format("{}{}: ", std::exchange(gap, "\n"), Printable(name))));
    RETURN_IF_ERROR(WriteTensor(output, kTable, tensor));
  }
  return absl::OkStatus();
}

}  // namespace

const Format kTable = {.name = "table",
                       .holds_untyped_maps = true,
                       .write_tensor = MakeDisplayWriter,
                       .write_map = MakeDisplayMapWriter,
                       .write_list = DisplayList,
                       .write_named = DisplayNamed};

void Grid::Add(std::vector<std::string> row) {
  widths_.resize(std::max(widths_.size(), row.size()));
  for (size_t i = 0; i < row.size(); ++i) widths_[i] = std::max(widths_[i], Width(row[i]));
  rows_.push_back(std::move(row));
}

std::string Grid::Take() {
  std::string text;
  for (const std::vector<std::string>& row : std::exchange(rows_, {})) {
    for (size_t i = 0; i < row.size(); ++i) {
      const size_t padding = widths_[i] - Width(row[i]);
      if (align_ == Align::kRight) text.append(padding, ' ');
      text += row[i];
      if (i + 1 != row.size()) text.append((align_ == Align::kLeft ? padding : 0) + 2, ' ');
    }
    text += '\n';
  }
  return text;
}

std::vector<std::string> DisplayRows(const Tensor& tensor) {
  std::vector<std::string> rows(CountRows(tensor));
  size_t next = 0;
  for (std::string& row : rows) row = DisplayBlock(tensor, 1, next);
  return rows;
}

}  // namespace tensorops::cli
