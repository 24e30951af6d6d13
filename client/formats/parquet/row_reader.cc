#include "client/formats/parquet/row_reader.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "client/formats/format.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/packed_strings.h"

namespace tensorops::cli::parquet {
namespace {

// The first `count` items, which `items` loses.
template <typename Items>
Items TakeFront(Items& items, size_t count) {
  Items rest;
  rest.reserve(items.size());
  rest.assign(items.begin() + static_cast<ptrdiff_t>(count), items.end());
  items.resize(count);
  return std::exchange(items, std::move(rest));
}

// An axis is -1 only while every row has been an empty list.
size_t ElementsOf(const Shape& shape) {
  return static_cast<size_t>(
      std::abs(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies())));
}

// How many of the first levels are `level`. A list of floats has one for each, so it goes by fours.
size_t CountLeading(std::span<const int16_t> levels, size_t level) {
  const uint64_t four = level * 0x0001'0001'0001'0001;
  size_t count = 0;
  while (count + 4 <= levels.size() && std::memcmp(&levels[count], &four, sizeof four) == 0)
    count += 4;
  while (count < levels.size() && static_cast<size_t>(levels[count]) == level) ++count;
  return count;
}

}  // namespace

std::string RowLocation(std::string_view column, int64_t row) {
  return fmt::format("row {} (counting from 0) of the column {}", row, Quoted(column));
}

size_t Rows::RowOf(size_t element) const {
  if (lengths.empty()) return element;
  size_t row = 0;
  for (auto item = static_cast<int64_t>(element / ElementsOf(item_shape)); item >= lengths[row];) {
    item -= lengths[row++];
  }
  return row;
}

RowReader::RowReader(const Part& part, std::string name, const pq::Leaf& leaf, size_t run_size,
                     double& decoded)
    : part_(part),
      name_(std::move(name)),
      leaf_(leaf),
      reader_(part.reader().Open(leaf, run_size)),
      decoded_(decoded),
      item_shape_(std::max<size_t>(depth(), 1) - 1, -1) {}

absl::Status RowReader::Refuse(size_t ready_row, std::string_view fault) const {
  return InvalidArgument("{} {}", RowLocation(name_, taken_ + static_cast<int64_t>(ready_row)),
                         fault);
}

absl::StatusOr<size_t> RowReader::Fill(size_t wanted) {
  while (true) {
    if (next_entry_ == run_.size) {
      ASSIGN_OR_RETURN(run_, reader_->Next());
      next_entry_ = next_value_ = 0;
    }
    if (run_.size == 0 || depth() == 0 || run_.repetitions[next_entry_] == 0) {
      if (!open_lists_.empty()) RETURN_IF_ERROR(CloseLists(0));
      row_bytes_ = 0;
      if (run_.size == 0 || ready_ >= wanted || bytes_.size() >= 4 * kBatchBytes) return ready_;
    }
    RETURN_IF_ERROR(depth() == 0 ? ReadScalars(wanted - ready_) : ReadInnermostList());
  }
}

absl::Status RowReader::ReadScalars(size_t most) {
  if (run_.value_count != run_.size) {
    const auto null = std::ranges::find_if(run_.definitions,
                                           [&](int16_t level) { return level != leaf_.present; });
    return Refuse(ready_ + static_cast<size_t>(null - run_.definitions.begin()), "is null");
  }
  // Strings go one at a time, so that Fill sees their size.
  const size_t count = leaf_.stored == DType::kString ? 1 : std::min(most, run_.size - next_entry_);
  RETURN_IF_ERROR(AppendValues(count));
  ready_ += count;
  return absl::OkStatus();
}

// Takes the next entry, and those after it in the run that continue its innermost list.
absl::Status RowReader::ReadInnermostList() {
  const auto continued = static_cast<size_t>(run_.repetitions[next_entry_]);
  if (continued > open_lists_.size()) return Refuse(ready_, "continues a list that is absent");
  if (continued != 0) {
    RETURN_IF_ERROR(CloseLists(continued));
    ++open_lists_.back();
  }
  const int16_t level = run_.definitions[next_entry_];
  if (continued == 0 && level < leaf_.lists.front()) {
    if (level + 1 < leaf_.lists.front()) return Refuse(ready_, "is null");
    ++next_entry_;
    ++ready_;
    lengths_.push_back(0);
    return absl::OkStatus();
  }
  const size_t more = CountLeading(run_.repetitions.subspan(next_entry_ + 1), depth());
  const size_t count = more + 1;
  if (run_.value_count != run_.size) {
    for (const int16_t each : run_.definitions.subspan(next_entry_, count)) {
      if (each == leaf_.present) continue;
      const bool is_empty_list = std::ranges::count(leaf_.lists, each + 1) != 0;
      return Refuse(ready_, is_empty_list ? "has an empty list" : "has a null element");
    }
  }
  while (open_lists_.size() < depth()) open_lists_.push_back(1);
  open_lists_.back() += static_cast<int64_t>(more);
  return AppendValues(count);
}

absl::Status RowReader::CloseLists(size_t outermost) {
  for (; open_lists_.size() > std::max<size_t>(outermost, 1); open_lists_.pop_back()) {
    int64_t& length = item_shape_[open_lists_.size() - 2];
    if (length < 0) length = open_lists_.back();
    if (length != open_lists_.back()) {
      return Refuse(ready_, fmt::format("has a list of {} elements, but the first row has {}",
                                        open_lists_.back(), length));
    }
  }
  if (outermost != 0) return absl::OkStatus();
  lengths_.push_back(open_lists_.front());
  open_lists_.clear();
  ++ready_;
  return absl::OkStatus();
}

absl::Status RowReader::AppendValues(size_t count) {
  const size_t width = ElementBytes(leaf_.stored);
  const std::string_view values(run_.values + next_value_ * width, count * width);
  const std::span strings(reinterpret_cast<const std::string_view*>(values.data()),
                          leaf_.stored == DType::kString ? count : 0);
  size_t size = values.size();
  for (const std::string_view text : strings) size += text.size();
  if (row_bytes_ += size; row_bytes_ > kLargestRowBytes) {
    return Refuse(ready_, fmt::format("takes more than the limit of {} bytes", kLargestRowBytes));
  }
  RETURN_IF_ERROR(part_.CheckDecodedSize(decoded_ += static_cast<double>(size)));
  if (strings.empty()) bytes_ += values;
  for (const std::string_view text : strings) {
    bytes_ += text;
    sizes_.push_back(text.size());
  }
  next_entry_ += count;
  next_value_ += count;
  return absl::OkStatus();
}

absl::StatusOr<Rows> RowReader::Take(size_t rows) {
  ready_ -= rows;
  taken_ += static_cast<int64_t>(rows);
  Rows taken = {{}, TakeFront(lengths_, depth() == 0 ? 0 : rows), item_shape_};
  const auto items = static_cast<size_t>(std::reduce(taken.lengths.begin(), taken.lengths.end()));
  const size_t count = depth() == 0 ? rows : items * ElementsOf(item_shape_);
  const Shape shape = {static_cast<int64_t>(count)};
  if (leaf_.stored != DType::kString) {
    const auto bytes =
        std::make_shared<std::string>(TakeFront(bytes_, count * ElementBytes(leaf_.stored)));
    ASSIGN_OR_RETURN(taken.elements, Tensor::FromBytes(leaf_.stored, shape, *bytes, bytes));
    return taken;
  }
  const std::vector<size_t> sizes = TakeFront(sizes_, count);
  const auto text =
      std::make_shared<std::string>(TakeFront(bytes_, std::reduce(sizes.begin(), sizes.end())));
  TensorBuilder builder(DType::kString, shape, count);
  const std::span strings = builder.values<std::string_view>();
  for (size_t i = 0; i < count; ++i) strings[i] = {text->data(), sizes[i]};
  PointAtText(text->data(), strings);
  taken.elements = std::move(builder).Finish(text);
  return taken;
}

}  // namespace tensorops::cli::parquet
