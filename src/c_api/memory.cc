// Statuses and memory descriptors.
#include <bit>
#include <cstdio>
#include <new>

#include "base/overlap.h"
#include "base/weight_format.h"
#include "c_api/support.h"

namespace seqfuse::c_api {
namespace {

// Of a fixed size, so that reporting a failed allocation needs no allocation.
thread_local std::array<char, 1024> last_error = {};

seqfuse_status_t Failed(seqfuse_status_t status, const char* message) {
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", message));
  return status;
}

// A packed weight's flags hold an index into these, from this bit on.
constexpr int kFormatShift = std::countr_zero(unsigned{seqfuse_memory_format});
constexpr std::array<WeightFormat, 6> kFormats = {{
    kExactPanels,
    {Precision::kExact, Layout::kPairs},
    {Precision::kBFloat16, Layout::kPanels},
    {Precision::kBFloat16, Layout::kPairs},
    {Precision::kInt8, Layout::kQuads, WeightFormat::Scales::kPerOutput},
    {Precision::kInt4, Layout::kOctets, WeightFormat::Scales::kPerOutput},
}};

}  // namespace

seqfuse_status_t Guarded(FunctionRef<void()> body) noexcept {
  try {
    body();
    return seqfuse_success;
  } catch (const Error& error) {
    return Failed(error.code() == ErrorCode::kOutOfRange        ? seqfuse_out_of_range
                  : error.code() == ErrorCode::kUnimplemented   ? seqfuse_unimplemented
                  : error.code() == ErrorCode::kInvalidArgument ? seqfuse_invalid_arguments
                                                                : seqfuse_runtime_error,
                  error.what());
  } catch (const OutOfMemory& error) {
    return Failed(seqfuse_out_of_memory, error.what());
  } catch (const std::bad_alloc&) {
    return Failed(seqfuse_out_of_memory, "out of memory");
  } catch (const std::exception& error) {
    return Failed(seqfuse_runtime_error, error.what());
  }
}

Tensor FromC(const seqfuse_memory_desc_t& desc) {
  static_assert(seqfuse_f64 == static_cast<int>(DType::kFloat64) &&
                seqfuse_max_ndims == Shape::kMaxDims);
  Require(Range{0, seqfuse_max_ndims + 1}.contains(desc.ndims), "ndims must be from 0 to 8, got ",
          desc.ndims);
  Require(Range{seqfuse_bool, seqfuse_f64 + 1}.contains(desc.data_type), "there is no data type ",
          desc.data_type);
  const bool packed = (desc.flags & seqfuse_memory_packed) != 0;
  const uint32_t format = desc.flags >> kFormatShift;
  Require(format < (packed ? kFormats.size() : 1), "there are no memory flags ", desc.flags);
  Shape shape, strides;
  for (int axis = 0; axis < desc.ndims; ++axis) {
    shape.push_back(desc.dims[axis]);
    strides.push_back(desc.strides[axis]);
  }
  Tensor tensor(nullptr, static_cast<DType>(desc.data_type), shape, strides);
  tensor.accumulate = (desc.flags & seqfuse_memory_add) != 0;
  if (packed) tensor.format = kFormats[format];
  return tensor;
}

seqfuse_memory_desc_t ToC(const Tensor& tensor) {
  seqfuse_memory_desc_t desc = {.ndims = tensor.ndim(),
                                .data_type = static_cast<int>(tensor.dtype)};
  if (tensor.accumulate) desc.flags |= seqfuse_memory_add;
  if (tensor.format.packed()) {
    const auto format = std::ranges::find(kFormats, tensor.format) - kFormats.begin();
    desc.flags |= seqfuse_memory_packed | format << kFormatShift;
  }
  std::ranges::copy(tensor.shape, desc.dims);
  std::ranges::copy(tensor.strides, desc.strides);
  return desc;
}

}  // namespace seqfuse::c_api

using namespace seqfuse;
using namespace seqfuse::c_api;

const char* seqfuse_last_error() { return last_error.data(); }

seqfuse_status_t seqfuse_memory_desc_init(seqfuse_memory_desc_t* desc, int32_t ndims,
                                          const int64_t* dims, seqfuse_data_type_t data_type,
                                          const int64_t* strides) {
  return Guarded([&] {
    seqfuse_memory_desc_t given = {.ndims = ndims, .data_type = data_type};
    for (int axis = 0; axis < std::min<int>(ndims, seqfuse_max_ndims); ++axis) {
      given.dims[axis] = NotNull(dims, "dims")[axis];
      given.strides[axis] = strides != nullptr ? strides[axis] : 0;
    }
    const Tensor tensor = FromC(given);
    *NotNull(desc, "desc") =
        ToC(strides != nullptr ? tensor : Tensor(nullptr, tensor.dtype, tensor.shape));
  });
}

seqfuse_status_t seqfuse_pack_weight(const seqfuse_memory_desc_t* desc, const void* weight,
                                     seqfuse_memory_desc_t* packed_desc, void* packed,
                                     size_t* bytes) {
  return seqfuse_pack_weight_as("exact", desc, weight, packed_desc, packed, bytes);
}

seqfuse_status_t seqfuse_pack_weight_as(const char* precision, const seqfuse_memory_desc_t* desc,
                                        const void* weight, seqfuse_memory_desc_t* packed_desc,
                                        void* packed, size_t* bytes) {
  return Guarded([&] {
    Tensor source = FromC(*NotNull(desc, "desc"));
    Tensor target = PackedLike(source, PrecisionNamed(NotNull(precision, "precision")));
    Require(!detail::StridesOverflow(source), "pack: weight has strides ", source.strides,
            " that overflow");
    const int64_t needed = PackedBytes(target);
    if (packed == nullptr) {
      *NotNull(bytes, "bytes") = needed;
      return;
    }
    Require(*NotNull(bytes, "bytes") >= size_t(needed), "pack: needs ", needed, " bytes, got ",
            *bytes);
    source.data = const_cast<void*>(NotNull(weight, "weight"));
    target.data = packed;
    Require(!detail::SharesMemory(source, target), "pack: packed overlaps weight");
    *NotNull(packed_desc, "packed_desc") = ToC(target);
    PackWeight(source, target);
  });
}
