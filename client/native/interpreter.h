#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <utility>
#include <vector>

// Living inside a Python process: its global lock, signals, exceptions and forks.
namespace tensorops::native {

namespace nb = nanobind;

// Adds the exception `Failure`, whose arguments are a status's code, message and reason.
void DefineFailure(nb::module_& module);

// Throws `status` as a Failure, unless it is OK.
void Check(const absl::Status& status);

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs `work` without the GIL. If WithGil or IsSignalled met an exception meanwhile, throws that.
void WithoutGil(absl::FunctionRef<void()> work);

// Inside WithoutGil: runs `work` with the GIL, unless an exception is pending already.
void WithGil(absl::FunctionRef<void()> work);

// Inside WithoutGil: runs Python's signal handlers now and then, and tells whether an exception,
// such as KeyboardInterrupt, is pending. False anywhere else.
bool IsSignalled();

// Keeps Python objects alive. Any thread may destroy it, with or without the GIL.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  ~Borrowed();

  // These two need the GIL.
  void Keep(nb::object object) { objects_.push_back(object.release().ptr()); }
  // Lets go of the objects of every Borrowed that has been destroyed.
  static void Return();

 private:
  std::vector<PyObject*> objects_;
};

// gRPC's threads stay behind in a fork, so a child that destroyed its parent's calls or connections
// would wait for ever. This deleter leaves them alone.
struct InMakingProcess {
  template <typename T>
  void operator()(T* object) const {
    if (getpid() == maker) delete object;
  }

  pid_t maker = getpid();
};

template <typename T>
using ProcessOwned = std::unique_ptr<T, InMakingProcess>;

}  // namespace tensorops::native
