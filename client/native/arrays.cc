#include "client/native/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include <span>
#include <string_view>
#include <vector>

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
    if (type.descriptor == PyArray_DESCR(array)) return type.dtype;
  }
  // An array that was unpickled, or is of C's long long, has an equal descriptor of its own.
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

Tensor PackStrings(std::span<PyObject* const> items, Shape shape) {
  std::vector<std::string_view> texts;
  texts.reserve(items.size());
  for (PyObject* const item : items) {
    if (item != nullptr && PyBytes_Check(item)) {
      texts.emplace_back(PyBytes_AS_STRING(item), PyBytes_GET_SIZE(item));
      continue;
    }
    Py_ssize_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(item == nullptr ? Py_None : item, &size);
    if (text == nullptr) throw nb::python_error();
    texts.emplace_back(text, size);
  }
  return Check(Tensor::Vector<std::string_view>(texts).Reshape(std::move(shape)));
}

}  // namespace

void SetDTypes(const nb::dict& by_number) {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
  numpy_types.clear();
  for (const auto [number, descriptor] : by_number) {
    numpy_types.push_back({static_cast<DType>(nb::cast<int>(number)),
                           reinterpret_cast<PyArray_Descr*>(descriptor.inc_ref().ptr())});
  }
}

Tensor ToTensor(nb::handle array, const std::shared_ptr<Borrowed>& lender) {
  if (!PyArray_Check(array.ptr())) throw nb::type_error("a tensor needs to be an array");
  const DType dtype = DTypeOfArray(AsArray(array));
  nb::object packed = PyArray_ISCARRAY_RO(AsArray(array))
                          ? nb::borrow(array)
                          : Made(PyArray_NewCopy(AsArray(array), NPY_CORDER));
  PyArrayObject* const source = AsArray(packed);
  Shape shape(PyArray_DIMS(source), PyArray_DIMS(source) + PyArray_NDIM(source));
  const auto size = static_cast<size_t>(PyArray_SIZE(source));
  if (dtype == DType::kString) {
    return PackStrings({static_cast<PyObject**>(PyArray_DATA(source)), size}, std::move(shape));
  }
  if (lender != nullptr) lender->Keep(std::move(packed));
  return Check(Tensor::FromBytes(dtype, std::move(shape),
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
