// Apart from its callers, because CUB takes long to compile.
#include "cuda/runtime/sort.h"

#include <cub/device/device_radix_sort.cuh>

namespace seqfuse::cuda {

const uint64_t* SortByBits(Context& context, const uint64_t* keys, int64_t count, Range bits) {
  if (count == 0) return keys;
  auto* sorted = context.Shared<uint64_t>(count);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    Check(cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, sorted, count,
                                         static_cast<int>(bits.begin), static_cast<int>(bits.end),
                                         Queue(context).stream),
          "cub::DeviceRadixSort::SortKeys");
  };
  sort(nullptr);  // Only sets `bytes`.
  char* scratch = context.Shared<char>(bytes);
  if (!context.planning()) sort(scratch);
  return sorted;
}

}  // namespace seqfuse::cuda
