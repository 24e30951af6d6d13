// Tells ThreadSanitizer the orderings that the prebuilt gRPC guarantees, since it cannot see gRPC's
// own locks. Each function here takes the place of gRPC's for the whole process, and calls it.
//
// An ordering covers one tag or one slice. So two calls, or two operations of one call, are not
// ordered by passing through the same queue, and a race between them is still reported.

#include <absl/status/status.h>
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/slice.h>
#include <sanitizer/tsan_interface.h>

#include <cstdlib>
#include <utility>

namespace {

// gRPC's function of the same name as `replacement`.
template <typename Function>
Function* Original(Function* replacement) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(replacement), &info);
  void* const function = info.dli_sname != nullptr ? dlsym(RTLD_NEXT, info.dli_sname) : nullptr;
  if (function == nullptr) std::abort();
  return reinterpret_cast<Function*>(function);
}

grpc_event Acquired(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

struct SliceOwner {
  void (*destroy)(void*);
  void* data;
};

void DestroySlice(void* pointer) {
  __tsan_acquire(pointer);
  const SliceOwner* const owner = static_cast<SliceOwner*>(pointer);
  owner->destroy(owner->data);
  delete owner;
}

}  // namespace

// Every operation and alarm starts here, and its start happens before its tag is delivered.
bool grpc_cq_begin_op(grpc_completion_queue* queue, void* tag) {
  static auto* const original = Original(grpc_cq_begin_op);
  __tsan_release(tag);
  return original(queue, tag);
}

// So does its end, and with it whatever gRPC allocated for the results.
struct grpc_cq_completion;
void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status status,
                    void (*done)(void*, grpc_cq_completion*), void* done_argument,
                    grpc_cq_completion* storage, bool internal) {
  static auto* const original = Original(grpc_cq_end_op);
  __tsan_release(tag);
  original(queue, tag, std::move(status), done, done_argument, storage, internal);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const original = Original(grpc_completion_queue_next);
  return Acquired(original(cq, deadline, reserved));
}

grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag, gpr_timespec deadline,
                                       void* reserved) {
  static auto* const original = Original(grpc_completion_queue_pluck);
  return Acquired(original(cq, tag, deadline, reserved));
}

// A slice is made before it is destroyed, which any of gRPC's threads may do.
grpc_slice grpc_slice_new_with_user_data(void* p, size_t len, void (*destroy)(void*),
                                         void* user_data) {
  static auto* const original = Original(grpc_slice_new_with_user_data);
  auto* const owner = new SliceOwner{destroy, user_data};
  __tsan_release(owner);
  return original(p, len, DestroySlice, owner);
}

// Tests start the server with an empty environment, so its options are compiled in.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __tsan_default_options() { return TENSOROPS_TSAN_OPTIONS; }
