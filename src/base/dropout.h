// Dropout masks, as a pure function of the seed and an element's logical coordinates.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "seqfuse/tensor.h"

namespace seqfuse {

// Philox4x32-10 of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
struct Philox {
  static constexpr int kRounds = 10;
  static constexpr std::array<uint32_t, 2> kMultipliers = {0xD2511F53, 0xCD9E8D57};
  static constexpr std::array<uint32_t, 2> kKeySteps = {0x9E3779B9, 0xBB67AE85};
  using Words = std::array<uint32_t, 4>;

  static constexpr Words Generate(Words counter, std::array<uint32_t, 2> key) {
    // Device code can name the host's scalar constants, but not its arrays.
    constexpr uint64_t kFirst = kMultipliers[0], kSecond = kMultipliers[1];
    constexpr uint32_t kLowStep = kKeySteps[0], kHighStep = kKeySteps[1];
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t first = kFirst * counter[0];
      const uint64_t second = kSecond * counter[2];
      counter = {uint32_t(second >> 32) ^ counter[1] ^ key[0], uint32_t(second),
                 uint32_t(first >> 32) ^ counter[3] ^ key[1], uint32_t(first)};
      key = {key[0] + kLowStep, key[1] + kHighStep};
    }
    return counter;
  }
};

enum class DropoutSite : uint8_t {
  kLinear,
  kAttention,
  kHidden,
  kFeedForwardOutput,
  kBetweenLayers,
  kRecurrent,
  kAdapter,
};

// A row of a mask. Operators with no samples put the high half of the row number there.
struct MaskRow {
  int64_t row;
  int64_t sample = 0;
  int64_t head = 0;
};

// One Philox call gives eight 16-bit draws, and four calls cover 32 columns of a row:
//
//   column = 32 * group + 8 * word + 2 * (call % 4) + half,   call = 4 * group + call % 4
//
// That is the set of columns one thread holds in a tensor-core fragment, so a GPU needs no
// shuffle. On a CPU, with a call in each lane, every 128 bits of a word are 8 columns in order.
struct Dropout {
  static constexpr int32_t kDraws = 1 << 16;  // The values that a draw can take.
  static constexpr int64_t kGroupColumns = 32;
  static constexpr int64_t kMaxLayers = 1 << 12;
  static constexpr int64_t kMaxHeads = 1 << 16;

  std::array<uint32_t, 2> key{};
  uint32_t site = 0;
  int32_t threshold = 0;                 // Draws below it drop their element.
  double kept = 1.0;                     // The factor of the others.
  int64_t first_column = 0;              // Where a shard's columns start in the whole mask.
  const int64_t* unread_seed = nullptr;  // On a GPU, where only a kernel may read it: see Keyed().

  Dropout() = default;
  Dropout(const Tensor& seed, DropoutSite where, int64_t layer, double rate, bool training,
          bool downscale_in_infer = false) {
    if (!training || rate == 0) {
      kept = downscale_in_infer ? 1 - rate : 1;
      return;
    }
    unread_seed = seed.pointer<int64_t>();
    if (seed.device.type == DeviceType::kCpu) *this = Keyed();
    site = (uint32_t(where) * kMaxLayers + layer) * kMaxHeads;
    // Only a rate of 1 drops everything. The factor undoes the rounded rate, so the mean is kept.
    threshold = rate == 1 ? kDraws : std::min(int32_t(std::lround(rate * kDraws)), kDraws - 1);
    kept = downscale_in_infer || rate == 1 ? 1 : double{kDraws} / (kDraws - threshold);
  }

  // With the seed read into the key.
  constexpr Dropout Keyed() const {
    Dropout keyed = *this;
    if (unread_seed == nullptr) return keyed;
    const auto bits = static_cast<uint64_t>(*unread_seed);
    keyed.key = {uint32_t(bits), uint32_t(bits >> 32)};
    keyed.unread_seed = nullptr;
    return keyed;
  }

  // False if every factor is 1.
  constexpr bool active() const { return threshold > 0 || kept != 1; }

  constexpr Philox::Words Counter(MaskRow at, int64_t call) const {
    return {uint32_t(call), uint32_t(at.row), uint32_t(at.sample + (at.row >> 32)),
            site + uint32_t(at.head)};
  }

  // Bit 8 * word + half is set if that draw of the call keeps its element.
  constexpr uint32_t KeptBits(MaskRow at, int64_t call) const {
    const Philox::Words words = Philox::Generate(Counter(at, call), key);
    uint32_t bits = 0;
    for (int word = 0; word < 4; ++word) {
      if (int32_t(words[word] & 0xFFFF) >= threshold) bits |= 1U << (8 * word);
      if (int32_t(words[word] >> 16) >= threshold) bits |= 2U << (8 * word);
    }
    return bits;
  }

  // What the element is multiplied by.
  constexpr double Factor(MaskRow at, int64_t column) const {
    if (threshold == 0) return kept;
    column += first_column;
    const int64_t call = column / kGroupColumns * 4 + column / 2 % 4;
    return ((KeptBits(at, call) >> (column / 8 % 4 * 8 + column % 2)) & 1) != 0 ? kept : 0;
  }
};

}  // namespace seqfuse
