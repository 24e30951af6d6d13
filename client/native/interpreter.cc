#include "client/native/interpreter.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/cord.h>
#include <absl/time/clock.h>

#include <exception>
#include <string>

#include "client/cpp/transport.h"
#include "core/base/mutex.h"
#include "core/base/status.h"
#include "wire/grpc_bridge.h"

namespace tensorops::native {
namespace {

nb::handle failure_type;

struct Unlocked {
  PyThreadState* thread;
  absl::Time signals_checked = absl::Now();
  std::exception_ptr pending = {};
};

thread_local Unlocked* unlocked = nullptr;

// An interpreter that is exiting ends any daemon thread that asks for the GIL, by unwinding it.
// That would free Python objects without the lock, or abort the process, so the thread stays here.
void TakeGil(PyThreadState* thread) {
  absl::Cleanup hang = [] {
    while (true) pause();
  };
  PyEval_RestoreThread(thread);
  std::move(hang).Cancel();
}

struct Returned {
  Mutex mutex;
  std::vector<PyObject*> objects ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since gRPC's threads outlive the process's static objects.
Returned& returned = *new Returned;

}  // namespace

void DefineFailure(nb::module_& module) {
  failure_type = PyErr_NewException("tensorops._native.Failure", nullptr, nullptr);
  module.attr("Failure") = failure_type;
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const std::string reason(status.GetPayload(wire::kReasonMetadata).value_or(absl::Cord()));
  // As bytes, since they may quote a file or come from any server.
  const auto bytes = [](std::string_view text) { return nb::bytes(text.data(), text.size()); };
  const nb::tuple arguments =
      nb::make_tuple(static_cast<int>(status.code()), bytes(MessageOf(status)), bytes(reason));
  PyErr_SetObject(failure_type.ptr(), arguments.ptr());
  throw nb::python_error();
}

void WithoutGil(absl::FunctionRef<void()> work) {
  Unlocked state = {PyEval_SaveThread()};
  // A signal's handler may make a call of its own.
  Unlocked* const outer = std::exchange(unlocked, &state);
  try {
    work();
  } catch (const std::exception&) {
    state.pending = std::current_exception();
  }
  unlocked = outer;
  TakeGil(state.thread);
  Borrowed::Return();
  if (state.pending) std::rethrow_exception(state.pending);
}

void WithGil(absl::FunctionRef<void()> work) {
  Unlocked& state = *unlocked;
  if (state.pending) return;
  TakeGil(state.thread);
  try {
    work();
  } catch (const std::exception&) {
    state.pending = std::current_exception();
  }
  PyEval_SaveThread();
}

bool IsSignalled() {
  if (unlocked == nullptr) return false;
  // Half, so that a thread that sleeps for one interval always finds a check due.
  if (absl::Now() - unlocked->signals_checked > client_internal::kInterruptInterval / 2) {
    WithGil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    unlocked->signals_checked = absl::Now();
  }
  return unlocked->pending != nullptr;
}

Borrowed::~Borrowed() {
  const Lock lock(returned.mutex);
  returned.objects.insert(returned.objects.end(), objects_.begin(), objects_.end());
}

void Borrowed::Return() {
  std::vector<PyObject*> objects;
  {
    const Lock lock(returned.mutex);
    objects.swap(returned.objects);
  }
  for (PyObject* const object : objects) Py_DECREF(object);
}

}  // namespace tensorops::native
