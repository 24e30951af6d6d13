// Tells ThreadSanitizer the orderings that the prebuilt gRPC guarantees, since it cannot see gRPC's
// own locks. Each function here takes the place of gRPC's for the whole process, and calls it.
//
// An ordering covers one tag or one slice. So two calls, or two operations of one call, are not
// ordered by passing through the same queue, and a race between them is still reported.

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/slice.h>
#include <sanitizer/tsan_interface.h>

#include <cstdlib>

namespace {

template <typename Function>
Function* Original(const char* symbol) {
  void* const function = dlsym(RTLD_NEXT, symbol);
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
  static auto* const original =
      Original<decltype(grpc_cq_begin_op)>("_Z16grpc_cq_begin_opP21grpc_completion_queuePv");
  __tsan_release(tag);
  return original(queue, tag);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const original = Original<decltype(grpc_completion_queue_next)>(__func__);
  return Acquired(original(cq, deadline, reserved));
}

grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag, gpr_timespec deadline,
                                       void* reserved) {
  static auto* const original = Original<decltype(grpc_completion_queue_pluck)>(__func__);
  return Acquired(original(cq, tag, deadline, reserved));
}

// A slice is made before it is destroyed, which any of gRPC's threads may do.
grpc_slice grpc_slice_new_with_user_data(void* p, size_t len, void (*destroy)(void*),
                                         void* user_data) {
  static auto* const original = Original<decltype(grpc_slice_new_with_user_data)>(__func__);
  auto* const owner = new SliceOwner{destroy, user_data};
  __tsan_release(owner);
  return original(p, len, DestroySlice, owner);
}

// Tests start the server with an empty environment, so its options are compiled in.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __tsan_default_options() { return TENSOROPS_TSAN_OPTIONS; }
