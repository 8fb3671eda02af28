#include "fingerprint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <atomic>

#include "base/fail.h"
#include "platform/team.h"

namespace seqfuse::python {
namespace {

// Each block is hashed with its number as the seed. The sum of those hashes does not depend on how
// threads share the blocks.
constexpr int64_t kBlockBytes = 16 << 10;

uint64_t Fingerprint(nb::handle array, int threads) {
  std::vector<nb::object> keep_alive;
  const Tensor view = ViewOf(array, keep_alive);
  Require(view.device == Device{} && view.ndim() == 1 && (view.size() <= 1 || view.strides[0] == 1),
          "fingerprint: array must be a contiguous vector on the cpu, got ", view);
  const auto* data = static_cast<const std::byte*>(view.data);
  const Range bytes = {0, view.size() * SizeOf(view.dtype)};
  std::atomic<uint64_t> total = 0;
  const nb::gil_scoped_release unlocked;
  Parallel(ThreadsFor(threads, double(bytes.size()) / 8), [&](const Team& team) {
    const Range mine = team.Share(DivideUp(bytes.size(), kBlockBytes));
    uint64_t sum = 0;
    for (int64_t number = mine.begin; number < mine.end; ++number) {
      const Range block = bytes.From(number * kBlockBytes, kBlockBytes);
      sum += XXH3_64bits_withSeed(data + block.begin, block.size(), number);
    }
    total += sum;
  });
  return total;
}

}  // namespace

void BindFingerprint(nb::module_& module) { module.def("fingerprint", Fingerprint); }

}  // namespace seqfuse::python
