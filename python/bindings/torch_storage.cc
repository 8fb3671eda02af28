#include "torch_storage.h"

#include <dlfcn.h>

#include "base/fail.h"

namespace seqfuse::python {
namespace {

// `offset` counts elements, and PyTorch has no negative strides.
void CheckFits(const Tensor& view, int64_t offset, int64_t storage_bytes) {
  if (view.size() == 0) return;
  int64_t end = offset + 1;
  for (int axis = 0; axis < view.ndim(); ++axis) end += (view.shape[axis] - 1) * view.strides[axis];
  const int64_t element = SizeOf(view.dtype);
  const bool has_memory = reinterpret_cast<intptr_t>(view.data) != offset * element;
  Require(has_memory && end * element <= storage_bytes,
          "its storage was freed or is too small: ", "it needs ", end * element, " bytes and has ",
          has_memory ? storage_bytes : 0);
}

nb::object StorageOf(nb::handle tensor) {
  static const nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage");
  return tensor.attr(untyped_storage)();
}

nb::object HoldThroughPython(nb::handle tensor, const Tensor& view) {
  nb::object storage = StorageOf(tensor);
  if (view.size() > 0 && nb::cast<intptr_t>(tensor.attr("data_ptr")()) != intptr_t(view.data))
    return {};
  CheckFits(view, nb::cast<int64_t>(tensor.attr("storage_offset")()),
            nb::cast<int64_t>(storage.attr("nbytes")()));
  return storage;
}

// Three more calls of methods for each tensor would show in a small call's time. PyTorch's stable C
// interface tells the same from an at::Tensor*, and returns 0 on success.
using Getter = int32_t (*)(void* const* tensor, int64_t* value);
Getter get_offset = nullptr, get_bytes = nullptr;
int32_t (*get_address)(void* const* tensor, void** address) = nullptr;

// The at::Tensor follows the Python object's header, and is one pointer: the one `_cdata` gives.
void* const* HeldTensor(nb::handle tensor) {
  return reinterpret_cast<void* const*>(tensor.ptr() + 1);
}

nb::object HoldThroughC(nb::handle tensor, const Tensor& view) {
  nb::object storage = StorageOf(tensor);  // Under a TorchFunctionMode, other threads may run.
  int64_t offset = 0, bytes = 0;
  void *const *held = HeldTensor(tensor), *address = nullptr;
  Require(get_offset(held, &offset) == 0 && get_bytes(held, &bytes) == 0, "it has no storage");
  CheckFits(view, offset, bytes);
  const bool moved = view.size() > 0 && get_address(held, &address) == 0 && address != view.data;
  return moved ? nb::object() : storage;
}

}  // namespace

StorageHolder StorageHolderFor(nb::handle array) {
  // NumPy's users may not have PyTorch, so it is not imported.
  const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  if (!nb::hasattr(torch, "Tensor") || !nb::isinstance(array, torch.attr("Tensor"))) return nullptr;
  if (void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) {
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
    };
    find(get_offset, "aoti_torch_get_storage_offset");
    find(get_bytes, "aoti_torch_get_storage_size");
    find(get_address, "aoti_torch_get_data_ptr");
  }
  // PyTorch does not promise that layout, and has changed it before.
  const nb::int_ held(reinterpret_cast<uintptr_t>(*HeldTensor(array)));
  const bool laid_out = held.equal(nb::getattr(array, "_cdata", nb::none()));
  const bool found = get_offset && get_bytes && get_address;
  return found && laid_out ? HoldThroughC : HoldThroughPython;
}

}  // namespace seqfuse::python
