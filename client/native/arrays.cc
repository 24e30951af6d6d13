#include "client/native/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "core/base/memory.h"
#include "core/tensor/builder.h"
#include "core/tensor/packed_strings.h"

namespace tensorops::native {
namespace {

struct NumpyType {
  DType dtype;
  PyArray_Descr* descriptor;
};

std::vector<NumpyType> numpy_types;

nb::object Made(void* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

PyArrayObject* AsArray(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

DType DTypeOfArray(PyArrayObject* array) {
  for (const NumpyType& type : numpy_types) {
    if (type.descriptor->type_num == PyArray_TYPE(array) && PyArray_ISNOTSWAPPED(array)) {
      return type.dtype;
    }
  }
  // C's long long has a number of its own.
  for (const NumpyType& type : numpy_types) {
    if (PyArray_EquivTypes(type.descriptor, PyArray_DESCR(array)) != 0) return type.dtype;
  }
  throw nb::type_error("a tensor cannot hold this array's dtype");
}

// A new reference.
PyArray_Descr* DescriptorOf(DType dtype) {
  const auto type = std::ranges::find(numpy_types, dtype, &NumpyType::dtype);
  Py_INCREF(type->descriptor);
  return type->descriptor;
}

// Nothing unless it is bytes, or a str that UTF-8 can hold.
std::optional<std::string_view> TextOf(PyObject* item) {
  if (item == nullptr) return std::nullopt;
  if (PyBytes_Check(item)) return std::string_view(PyBytes_AS_STRING(item), PyBytes_GET_SIZE(item));
  if (!PyUnicode_Check(item)) return std::nullopt;
  if (PyUnicode_IS_COMPACT_ASCII(item)) {
    return std::string_view(static_cast<char*>(PyUnicode_DATA(item)), PyUnicode_GET_LENGTH(item));
  }
  Py_ssize_t size = 0;
  if (const char* const text = PyUnicode_AsUTF8AndSize(item, &size)) {
    return std::string_view(text, size);
  }
  PyErr_Clear();
  return std::nullopt;
}

Shape ShapeOf(PyArrayObject* array) {
  return {PyArray_DIMS(array), PyArray_DIMS(array) + PyArray_NDIM(array)};
}

// Objects lie all over the heap, so each is visited once, and asked for well ahead.
std::optional<Tensor> PackObjects(PyArrayObject* array) {
  constexpr size_t kLead = 24;
  const std::span items(static_cast<PyObject**>(PyArray_DATA(array)), PyArray_SIZE(array));
  TensorBuilder builder(DType::kString, ShapeOf(array), items.size());
  const std::span strings = builder.values<std::string_view>();
  size_t capacity = 16 * items.size();
  size_t used = 0;
  std::shared_ptr<char> buffer = AllocateBuffer(capacity);
  for (size_t i = 0; i < items.size(); ++i) {
    if (i + kLead < items.size()) {
      __builtin_prefetch(items[i + kLead]);
      __builtin_prefetch(reinterpret_cast<PyASCIIObject*>(items[i + kLead]) + 1);
    }
    const std::optional<std::string_view> text = TextOf(items[i]);
    if (!text) return std::nullopt;
    if (used + text->size() > capacity) {
      capacity = 2 * (used + text->size());
      const std::shared_ptr<char> full = std::exchange(buffer, AllocateBuffer(capacity));
      std::copy_n(full.get(), used, buffer.get());
    }
    used += text->copy(buffer.get() + used, text->size());
    strings[i] = *text;
  }
  PointAtText(buffer.get(), strings);
  return std::move(builder).Finish(std::move(buffer));
}

template <typename Offset>
void ViewStrings(std::span<const Offset> offsets, std::string_view text,
                 std::span<std::string_view> strings) {
  for (size_t i = 0; i < strings.size(); ++i) {
    const auto begin = static_cast<size_t>(offsets[i]);
    const auto end = static_cast<size_t>(offsets[i + 1]);
    if (begin > end || end > text.size()) throw nb::value_error("Arrow's offsets are damaged");
    strings[i] = {text.data() + begin, end - begin};
  }
}

// In row-major order, and aligned.
nb::object Contiguous(nb::handle array) {
  if (!PyArray_Check(array.ptr())) throw nb::type_error("a tensor needs to be an array");
  return PyArray_ISCARRAY_RO(AsArray(array)) ? nb::borrow(array)
                                             : Made(PyArray_NewCopy(AsArray(array), NPY_CORDER));
}

}  // namespace

std::optional<Text> PackText(nb::handle objects) {
  const nb::object array = Contiguous(objects);
  if (!PyArray_ISOBJECT(AsArray(array))) return std::nullopt;
  std::optional<Tensor> strings = PackObjects(AsArray(array));
  if (!strings) return std::nullopt;
  return Text{*std::move(strings)};
}

Text ViewText(nb::handle offsets_array, nb::handle bytes_array, const std::vector<int64_t>& shape) {
  // A forked child makes no native calls, which would otherwise do this.
  Borrowed::Return();
  const auto lender = std::make_shared<Borrowed>();
  const Tensor offsets = ToTensor(offsets_array, lender);
  const Tensor text = ToTensor(bytes_array, lender);
  const size_t size = offsets.size() - 1;
  TensorBuilder strings(DType::kString, {static_cast<int64_t>(size)}, size);
  if (offsets.dtype() == DType::kInt32) {
    ViewStrings(offsets.values<int32_t>(), text.bytes(), strings.values<std::string_view>());
  } else {
    ViewStrings(offsets.values<int64_t>(), text.bytes(), strings.values<std::string_view>());
  }
  const Tensor flat = std::move(strings).Finish(std::make_shared<Tensor>(text));
  return {Check(flat.Reshape(Shape(shape.begin(), shape.end())))};
}

void SetDTypes(const nb::dict& by_number) {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
  numpy_types.clear();
  for (const auto [number, descriptor] : by_number) {
    numpy_types.push_back({static_cast<DType>(nb::cast<int>(number)),
                           reinterpret_cast<PyArray_Descr*>(descriptor.inc_ref().ptr())});
  }
}

Tensor ToTensor(nb::handle array, const std::shared_ptr<Borrowed>& lender) {
  if (!PyArray_Check(array.ptr()) && nb::isinstance<Text>(array))
    return nb::cast<const Text&>(array).strings;
  nb::object packed = Contiguous(array);
  const DType dtype = DTypeOfArray(AsArray(packed));
  PyArrayObject* const source = AsArray(packed);
  const auto size = static_cast<size_t>(PyArray_SIZE(source));
  if (dtype == DType::kString) {
    if (std::optional<Tensor> strings = PackObjects(source)) return *std::move(strings);
    throw nb::type_error("a tensor of objects needs to hold text or bytes");
  }
  if (lender != nullptr) lender->Keep(std::move(packed));
  return Check(Tensor::FromBytes(dtype, ShapeOf(source),
                                 {PyArray_BYTES(source), size * ElementBytes(dtype)}, lender));
}

nb::object ToArray(const Tensor& tensor) {
  const bool is_view = tensor.dtype() != DType::kString && tensor.size() != 0;
  void* const data = is_view ? const_cast<char*>(tensor.bytes().data()) : nullptr;
  nb::object array = Made(PyArray_NewFromDescr(&PyArray_Type, DescriptorOf(tensor.dtype()),
                                               static_cast<int>(tensor.rank()),
                                               tensor.shape().data(), nullptr, data, 0, nullptr));
  if (is_view) {
    nb::capsule owner(new Tensor(tensor),
                      [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
    if (PyArray_SetBaseObject(AsArray(array), owner.release().ptr()) != 0) throw nb::python_error();
  } else if (tensor.dtype() == DType::kString) {
    auto** item = static_cast<PyObject**>(PyArray_DATA(AsArray(array)));
    for (const std::string_view text : tensor.values<std::string_view>()) {
      *item++ = nb::bytes(text.data(), text.size()).release().ptr();
    }
  }
  PyArray_CLEARFLAGS(AsArray(array), NPY_ARRAY_WRITEABLE);
  return array;
}

}  // namespace tensorops::native
