#pragma once

// Included ahead of every file of a sanitizer build. The pinned Abseil and Protobuf were compiled
// with NDEBUG and no sanitizer, so their headers must not choose the layouts and annotations that
// they have for one.

#include <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER

#ifndef NDEBUG
#include <absl/synchronization/mutex.h>

// The header expects the library to define this, and the library has it only inline.
inline void absl::Mutex::Dtor() {}
#endif
