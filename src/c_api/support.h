// What the C entry points share: the handles' contents, and the wall against exceptions.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "base/weight_format.h"
#include "plan/description.h"
#include "seqfuse/c_api.h"

namespace seqfuse::c_api {

// Both passes of an operator.
struct Passes {
  const detail::Description* forward;
  const detail::Description* backward;  // Null if there is none.

  // Throws unless one of them has a tensor of this name.
  void CheckName(std::string_view name) const {
    (name.starts_with("grad.") && backward != nullptr ? backward : forward)->FindEntry(name);
  }
};

}  // namespace seqfuse::c_api

// NOLINTNEXTLINE(readability-identifier-naming)
struct seqfuse_op_desc : seqfuse::c_api::Passes {
  seqfuse_prop_kind_t prop_kind;
  std::shared_ptr<void> options;
  bool training_is_set = false;
  // Layouts by entry name: kAllocate if it is wanted, and left out if the caller says so.
  std::map<std::string, seqfuse::Tensor, std::less<>> tensors = {};
  std::vector<seqfuse::Array> owned = {};  // The data of those that have any. A plan shares it.

  bool is_backward() const { return prop_kind >= seqfuse_backward; }
};

namespace seqfuse::c_api {

// Turns whatever `body` throws into a status and the thread's last error.
seqfuse_status_t Guarded(FunctionRef<void()> body) noexcept;

template <class T>
T* NotNull(T* pointer, const char* name) {
  Require(pointer != nullptr, name, " is null");
  return pointer;
}

inline Precision PrecisionOrExact(const char* name) {
  return name != nullptr ? PrecisionNamed(name) : Precision::kExact;
}

Tensor FromC(const seqfuse_memory_desc_t& desc);
inline Handle FromC(const seqfuse_handle_t* handle) {
  if (handle == nullptr) return {};
  return {handle->stream, handle->threads, handle->workspace, handle->workspace_size_in_bytes};
}
seqfuse_memory_desc_t ToC(const Tensor& tensor);

std::unique_ptr<seqfuse_op_desc> NewDescriptor(std::string_view op, seqfuse_prop_kind_t prop_kind);

}  // namespace seqfuse::c_api
