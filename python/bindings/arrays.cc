#include "arrays.h"

#include <dlpack/dlpack.h>

#include <unordered_map>

#include "base/arithmetic.h"
#include "packed_weight.h"
#include "torch_storage.h"

namespace seqfuse::python {
namespace {

DType FromDLPack(DLDataType type) {
  struct Known {
    DLDataTypeCode code;
    DType dtype;
  };
  constexpr std::array<Known, 7> kKnown = {{{kDLFloat, DType::kFloat32},
                                            {kDLBfloat, DType::kBFloat16},
                                            {kDLFloat, DType::kFloat16},
                                            {kDLFloat, DType::kFloat64},
                                            {kDLInt, DType::kInt64},
                                            {kDLInt, DType::kInt32},
                                            {kDLBool, DType::kBool}}};
  for (const auto [code, dtype] : kKnown) {
    if (type.code == code && type.bits == 8 * SizeOf(dtype) && type.lanes == 1) return dtype;
  }
  Fail("its dtype must be bool, int32, int64, float16, bfloat16, float32 or float64");
}

Tensor FromDLPack(const DLTensor& from) {
  Tensor view;
  view.data = static_cast<std::byte*>(from.data) + from.byte_offset;
  view.dtype = FromDLPack(from.dtype);
  if (from.device.device_type == kDLCUDA) {
    view.device = {DeviceType::kCuda, static_cast<int16_t>(from.device.device_id)};
  } else {
    Require(from.device.device_type == kDLCPU || from.device.device_type == kDLCUDAHost,
            "its device must be cpu or cuda");
  }
  for (int axis = 0; axis < from.ndim; ++axis) {
    view.shape.push_back(from.shape[axis]);
    if (from.strides != nullptr) view.strides.push_back(from.strides[axis]);
  }
  return from.strides != nullptr ? view
                                 : Tensor(view.data, view.dtype, view.shape, {}, view.device);
}

// PyTorch's tensor types offer a table of C functions, which is 20 times as fast as __dlpack__ and
// takes tensors that require a gradient. Null for other types.
const DLPackExchangeAPI* ExchangeApi(nb::handle type) {
  const nb::object table = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (table.is_none()) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(nb::cast<nb::capsule>(table).data());
  return api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync
             ? api
             : nullptr;
}

struct ArrayType {
  const DLPackExchangeAPI* api;
  StorageHolder hold_storage;
  bool is_packed_weight;
};

ArrayType TypeOf(nb::handle array) {
  static std::unordered_map<PyObject*, ArrayType> known;
  const nb::handle type = array.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const ArrayType learned = {ExchangeApi(type), StorageHolderFor(array),
                             nb::isinstance<BoundPackedWeight>(array)};
  known.emplace(type.inc_ref().ptr(), learned);  // Held, so that no other type gets its address.
  return learned;
}

nb::object CapsuleOf(nb::handle array) {
  const nb::object ask = array.attr("__dlpack__");
  try {
    return ask(nb::arg("max_version") = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION),
               nb::arg("copy") = false);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return ask();  // As the standard says, for a producer that predates those keywords.
}

Tensor Export(nb::handle array, const DLPackExchangeAPI* api, std::vector<nb::object>& keep_alive) {
  if (api != nullptr) {
    DLTensor exported;
    if (api->dltensor_from_py_object_no_sync(array.ptr(), &exported) != 0) throw nb::python_error();
    return FromDLPack(exported);
  }
  // We leave the capsule unconsumed, so its own destructor releases the array.
  const nb::object& capsule = keep_alive.emplace_back(CapsuleOf(array));
  // A producer may answer with the kind of capsule that came before versions.
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return FromDLPack(
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor);
  }
  const auto* managed = static_cast<DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  Tensor view = FromDLPack(managed->dl_tensor);
  view.read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  return view;
}

}  // namespace

Tensor ViewOfNew(nb::handle array, std::vector<nb::object>& keep_alive) {
  return Export(array, TypeOf(array).api, keep_alive);
}

Tensor ViewOf(nb::handle array, std::vector<nb::object>& keep_alive) {
  try {
    const ArrayType type = TypeOf(array);
    if (type.is_packed_weight) return nb::cast<const BoundPackedWeight&>(array).weight;
    while (true) {
      const Tensor view = Export(array, type.api, keep_alive);
      if (type.hold_storage == nullptr || keep_alive.emplace_back(type.hold_storage(array, view)))
        return view;
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    Fail("it must be a dense array in a device's memory (", reason.substr(0, reason.find('\n')),
         ")");
  }
}

}  // namespace seqfuse::python
