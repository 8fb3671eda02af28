#include "fingerprint.h"

#include <array>
#include <atomic>
#include <cstring>

#include "base/fail.h"
#include "platform/team.h"

namespace seqfuse::python {
namespace {

using Piece = std::array<uint64_t, 2>;

// The halves of a product, of which each factor is keyed by the piece's place. No piece waits for
// another, and their sum does not depend on how threads share them.
uint64_t Hash(const Piece& piece, uint64_t place) {
  constexpr Piece kKeys = {0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F};
  const __uint128_t product =
      __uint128_t{piece[0] ^ ((place + 1) * kKeys[0])} * (piece[1] ^ ((place + 1) * kKeys[1]));
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

uint64_t Fingerprint(nb::handle array, int threads) {
  std::vector<nb::object> keep_alive;
  const Tensor view = ViewOf(array, keep_alive);
  Require(view.device == Device{} && view.ndim() == 1 && (view.size() <= 1 || view.strides[0] == 1),
          "fingerprint: array must be a contiguous vector on the cpu, got ", view);
  constexpr int64_t kBytes = sizeof(Piece);
  const int64_t bytes = view.size() * SizeOf(view.dtype), whole = bytes / kBytes;
  const auto hash_at = [data = static_cast<const std::byte*>(view.data)](int64_t place,
                                                                         int64_t size) {
    Piece piece = {};
    std::memcpy(piece.data(), data + place * kBytes, size);
    return Hash(piece, place);
  };
  std::atomic<uint64_t> total = bytes % kBytes == 0 ? 0 : hash_at(whole, bytes % kBytes);
  const nb::gil_scoped_release unlocked;
  Parallel(ThreadsFor(threads, 2.0 * double(whole)), [&](const Team& team) {
    const Range mine = team.Share(whole);
    uint64_t sum = 0;
    for (int64_t place = mine.begin; place < mine.end; ++place) sum += hash_at(place, kBytes);
    total += sum;
  });
  return total;
}

}  // namespace

void BindFingerprint(nb::module_& module) { module.def("fingerprint", Fingerprint); }

}  // namespace seqfuse::python
