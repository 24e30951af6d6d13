#include "core/onnx/int64_kernels.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

namespace tensorops::onnx {
namespace {

using Sizes = std::vector<int64_t>;

Sizes SizesOf(Ort::ConstValue value) { return value.GetTensorTypeAndShapeInfo().GetShape(); }
size_t CountOf(Ort::ConstValue value) {
  return value.GetTensorTypeAndShapeInfo().GetElementCount();
}

// Null for an optional input that is left out.
Ort::ConstValue OptionalInput(const Ort::KernelContext& context, size_t index) {
  return index < context.GetInputCount() ? context.GetInput(index) : Ort::ConstValue(nullptr);
}

// Calls `visit` with each index in `full`, and the index in `part` that is broadcast to it.
template <typename Visit>
void ForEachBroadcast(const Sizes& full, const Sizes& part, Visit visit) {
  struct Axis {
    size_t size;
    size_t stride;
    size_t position = 0;
  };
  // Innermost first.
  std::vector<Axis> axes;
  size_t count = 1;
  for (size_t back = 1, stride = 1; back <= full.size(); ++back) {
    const auto size = static_cast<size_t>(full[full.size() - back]);
    const bool is_repeated = back > part.size() || part[part.size() - back] == 1;
    if (size != 1) axes.push_back({size, is_repeated ? 0 : stride});
    if (!is_repeated) stride *= size;
    count *= size;
  }
  for (size_t i = 0, j = 0; i < count; ++i) {
    visit(i, j);
    for (Axis& axis : axes) {
      j += axis.stride;
      if (++axis.position < axis.size) break;
      j -= axis.stride * axis.size;
      axis.position = 0;
    }
  }
}

Sizes BroadcastSizes(const Ort::KernelContext& context) {
  Sizes result;
  for (size_t input = 0; input < context.GetInputCount(); ++input) {
    Sizes sizes = SizesOf(context.GetInput(input));
    if (sizes.size() > result.size()) sizes.swap(result);
    auto merged = result.rbegin();
    for (auto size = sizes.rbegin(); size != sizes.rend(); ++size, ++merged) {
      if (*merged == 1) *merged = *size;
      if (*size == 1 || *size == *merged) continue;
      throw std::invalid_argument("the inputs' shapes cannot be broadcast together");
    }
  }
  return result;
}

// Applies `combine` to the inputs from left to right, element by element.
template <typename Combine>
void CombineInputs(const Ort::KernelContext& context, Combine combine) {
  const Sizes sizes = BroadcastSizes(context);
  auto* const result = context.GetOutput(0, sizes).GetTensorMutableData<int64_t>();
  for (size_t input = 0; input < context.GetInputCount(); ++input) {
    const Ort::ConstValue operand = context.GetInput(input);
    const auto* const values = operand.GetTensorData<int64_t>();
    ForEachBroadcast(sizes, SizesOf(operand), [&](size_t i, size_t j) {
      result[i] = input == 0 ? values[j] : combine(result[i], values[j]);
    });
  }
}

void ClipInput(const Ort::KernelContext& context, int64_t low, int64_t high) {
  const Ort::ConstValue input = context.GetInput(0);
  const auto* const values = input.GetTensorData<int64_t>();
  auto* const result = context.GetOutput(0, SizesOf(input)).GetTensorMutableData<int64_t>();
  // Not std::clamp, because `low` may be above `high`.
  std::transform(values, values + CountOf(input), result,
                 [=](int64_t value) { return std::min(std::max(value, low), high); });
}

int64_t ClipBound(const Ort::KernelContext& context, size_t index, int64_t otherwise) {
  const Ort::ConstValue bound = OptionalInput(context, index);
  if (bound == nullptr) return otherwise;
  if (CountOf(bound) != 1) throw std::invalid_argument("a bound of Clip must be one number");
  return *bound.GetTensorData<int64_t>();
}

void RequireDivisor(int64_t divisor) {
  if (divisor == 0) throw std::invalid_argument("the model divided an integer by zero");
}

// Has the sign of the dividend if `truncates`, and otherwise that of the divisor.
int64_t Remainder(int64_t dividend, int64_t divisor, bool truncates) {
  RequireDivisor(divisor);
  const int64_t rest = divisor == -1 ? 0 : dividend % divisor;
  return truncates || rest == 0 || (rest < 0) == (divisor < 0) ? rest : rest + divisor;
}

// Wraps around as Mul does. A fraction is truncated.
int64_t Power(int64_t base, int64_t exponent) {
  if (exponent < 0) {
    RequireDivisor(base);
    if (base != 1 && base != -1) return 0;
  }
  uint64_t result = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, square *= square) {
    if ((bits & 1) != 0) result *= square;
  }
  return static_cast<int64_t>(result);
}

// The runtime reports an absent attribute only as an error.
template <typename T, typename Read>
T AttributeOr(T otherwise, Read read) {
  try {
    return read();
  } catch (const Ort::Exception&) {
    return otherwise;
  }
}

class Int64Kernel {
 public:
  Int64Kernel(std::string_view name, Ort::ConstKernelInfo info)
      : name_(name),
        truncates_(Flag(info, "fmod", false)),
        keeps_axes_(Flag(info, "keepdims", true)),
        needs_axes_(Flag(info, "noop_with_empty_axes", false)),
        axes_(AttributeOr(Sizes(), [&] { return info.GetAttributes<int64_t>("axes"); })) {}

  void Compute(OrtKernelContext* raw_context) const {
    constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
    constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
    const auto larger = [](int64_t a, int64_t b) { return std::max(a, b); };
    const auto smaller = [](int64_t a, int64_t b) { return std::min(a, b); };
    const Ort::KernelContext context(raw_context);
    if (name_ == "Clip") {
      ClipInput(context, ClipBound(context, 1, kLowest), ClipBound(context, 2, kHighest));
    } else if (name_ == "Max") {
      CombineInputs(context, larger);
    } else if (name_ == "Min") {
      CombineInputs(context, smaller);
    } else if (name_ == "Mod") {
      CombineInputs(context, [this](int64_t a, int64_t b) { return Remainder(a, b, truncates_); });
    } else if (name_ == "Pow") {
      CombineInputs(context, Power);
    } else if (name_ == "ReduceMax") {
      Reduce(context, kLowest, larger);
    } else if (name_ == "ReduceMin") {
      Reduce(context, kHighest, smaller);
    } else if (name_ == "Sign") {
      ClipInput(context, -1, 1);
    }
  }

 private:
  static bool Flag(Ort::ConstKernelInfo info, const char* name, bool otherwise) {
    return AttributeOr(otherwise, [&] { return info.GetAttribute<int64_t>(name) != 0; });
  }

  // The axes are an attribute up to opset 17, and then an input.
  std::vector<bool> ReducedAxes(const Ort::KernelContext& context, size_t rank) const {
    Sizes axes = axes_;
    if (const Ort::ConstValue given = OptionalInput(context, 1); given != nullptr) {
      const auto* const values = given.GetTensorData<int64_t>();
      axes.assign(values, values + CountOf(given));
    }
    std::vector<bool> is_reduced(rank, axes.empty() && !needs_axes_);
    for (const int64_t axis : axes) {
      const size_t index = static_cast<size_t>(axis) + (axis < 0 ? rank : 0);
      if (index >= rank) throw std::invalid_argument("an axis to reduce is out of range");
      is_reduced[index] = true;
    }
    return is_reduced;
  }

  template <typename Combine>
  void Reduce(const Ort::KernelContext& context, int64_t identity, Combine combine) const {
    const Ort::ConstValue input = context.GetInput(0);
    const Sizes sizes = SizesOf(input);
    const std::vector<bool> is_reduced = ReducedAxes(context, sizes.size());
    Sizes with_axes;
    Sizes without_axes;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      with_axes.push_back(is_reduced[axis] ? 1 : sizes[axis]);
      if (!is_reduced[axis]) without_axes.push_back(sizes[axis]);
    }
    Ort::UnownedValue output = context.GetOutput(0, keeps_axes_ ? with_axes : without_axes);
    auto* const result = output.GetTensorMutableData<int64_t>();
    std::fill_n(result, output.GetTensorTypeAndShapeInfo().GetElementCount(), identity);
    const auto* const values = input.GetTensorData<int64_t>();
    ForEachBroadcast(sizes, with_axes,
                     [&](size_t i, size_t j) { result[j] = combine(result[j], values[i]); });
  }

  const std::string_view name_;
  const bool truncates_;
  const bool keeps_axes_;
  const bool needs_axes_;
  const Sizes axes_;
};

class Int64Operator : public Ort::CustomOpBase<Int64Operator, Int64Kernel> {
 public:
  explicit Int64Operator(std::string_view standard_name)
      : standard_name_(standard_name), name_(std::string(kInt64Prefix).append(standard_name)) {}

  const char* GetName() const { return name_.c_str(); }
  size_t GetInputTypeCount() const { return is_variadic() ? 1 : 3; }
  size_t GetOutputTypeCount() const { return 1; }
  auto GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64; }
  auto GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64; }
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the base calls it by this name.
  auto GetInputCharacteristic(size_t input) const {
    if (is_variadic()) return INPUT_OUTPUT_VARIADIC;
    return input == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  }
  void* CreateKernel(const OrtApi&, const OrtKernelInfo* info) const {
    return new Int64Kernel(standard_name_, Ort::ConstKernelInfo(info));
  }

 private:
  bool is_variadic() const { return standard_name_ == "Max" || standard_name_ == "Min"; }

  const std::string_view standard_name_;
  const std::string name_;
};

struct NonEmptyKernel {
  void Compute(OrtKernelContext* raw_context) const {
    const Ort::KernelContext context(raw_context);
    const Ort::ConstValue input = context.GetInput(0);
    const std::span sizes(input.GetTensorData<int64_t>(),
                          input.GetTensorTypeAndShapeInfo().GetElementCount());
    if (std::ranges::count(sizes, 0) != 0) {
      throw std::invalid_argument(
          "a recurrent layer, Einsum, Conv or InstanceNormalization got an input without elements");
    }
    std::ranges::copy(sizes,
                      context.GetOutput(0, {std::ssize(sizes)}).GetTensorMutableData<int64_t>());
  }
};

struct NonEmptyOperator : Ort::CustomOpBase<NonEmptyOperator, NonEmptyKernel> {
  const char* GetName() const { return kNonEmptyShape; }
  size_t GetInputTypeCount() const { return 1; }
  size_t GetOutputTypeCount() const { return 1; }
  auto GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64; }
  auto GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64; }
  void* CreateKernel(const OrtApi&, const OrtKernelInfo*) const { return new NonEmptyKernel; }
};

}  // namespace

OrtCustomOpDomain* Int64Kernels() {
  // Never destroyed, since a session may outlive any static.
  static auto* const operators =
      new std::deque<Int64Operator>(kInt64Operators.begin(), kInt64Operators.end());
  static const auto* const non_empty = new NonEmptyOperator;
  static OrtCustomOpDomain* const domain = [] {
    Ort::CustomOpDomain made(kOwnDomain);
    made.Add(non_empty);
    for (const Int64Operator& each : *operators) made.Add(&each);
    return made.release();
  }();
  return domain;
}

}  // namespace tensorops::onnx
