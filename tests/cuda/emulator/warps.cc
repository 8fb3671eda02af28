// What the lanes of a warp do together. The fragments are those of the PTX ISA's sections on
// ldmatrix, mma.m16n8k16 and mma.m16n8k8, in its terms: lane = 4 * groupID + threadID_in_group.
#include <array>
#include <cstring>

#include "cuda/runtime/primitives.h"

namespace seqfuse::cuda {
namespace {

constexpr int kLanes = 32;

// Runs kResolve on what every member brings.
template <auto kResolve, class Brought>
Brought& Meet(Brought& brought, uint32_t members = ~0U) {
  emulator::MeetWarp(members, &brought, [](void* const* lanes) {
    kResolve(reinterpret_cast<Brought* const*>(lanes));
  });
  return brought;
}

void Vote(bool* const* lanes) {
  bool any = false;
  for (int lane = 0; lane < kLanes; ++lane) any |= *lanes[lane];
  for (int lane = 0; lane < kLanes; ++lane) *lanes[lane] = any;
}

struct Shuffled {
  uint64_t given;
  int source;
  uint64_t taken = 0;
};
void Shuffle(Shuffled* const* lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lanes[lane] == nullptr) continue;
    const Shuffled* source = lanes[lanes[lane]->source % kLanes];
    emulator::Expect(source != nullptr, "a shuffle reads a lane that is no member");
    lanes[lane]->taken = source->given;
  }
}

struct Loaded {
  const uint16_t* row;
  Words words = {};
};
template <bool kTransposed>
void Load(Loaded* const* lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    emulator::ExpectShared(lanes[lane]->row, sizeof(Words));
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int along) -> uint32_t {
        return kTransposed ? lanes[8 * matrix + along]->row[lane / 4]
                           : lanes[8 * matrix + lane / 4]->row[along];
      };
      lanes[lane]->words.word[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

struct Operands {
  float* sum;
  std::array<uint32_t, 4> a;
  std::array<uint32_t, 2> b;
};

template <class T>
float Element(uint32_t word, int part) {
  if constexpr (std::is_same_v<T, float>) {
    return AsFloat(word & ~0x1FFFU);
  } else {
    return Widen(T{static_cast<uint16_t>(word >> (16 * part))});
  }
}

// Tensor cores truncate their sums.
float TowardsZero(double sum) {
  const auto nearest = static_cast<float>(sum);
  return std::abs(nearest) > std::abs(sum) ? AsFloat(AsBits(nearest) - 1) : nearest;
}

template <class T>
void Multiply(Operands* const* lanes) {
  constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
  double a[16][kDepth], b[kDepth][8], sums[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4, in_group = lane % 4;
    for (int part = 0; part < kPerWord; ++part) {
      const int depth = in_group * kPerWord + part;
      for (int i = 0; i < 4; ++i)
        a[group + i % 2 * 8][depth + i / 2 * kDepth / 2] = Element<T>(lanes[lane]->a[i], part);
      for (int i = 0; i < 2; ++i)
        b[depth + i * kDepth / 2][group] = Element<T>(lanes[lane]->b[i], part);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int depth = 0; depth < kDepth; ++depth) {
      for (int column = 0; column < 8; ++column)
        sums[row][column] += a[row][depth] * b[depth][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float& sum = lanes[lane]->sum[i];
      sum = TowardsZero(sum + sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
  }
}

}  // namespace

void SyncWarp() {
  emulator::MeetWarp(~0U, nullptr, [](void* const*) {});
}
bool AnyInWarp(bool vote) { return Meet<Vote>(vote); }

uint64_t BitsFromLane(uint64_t bits, int lane, uint32_t members) {
  Shuffled shuffled = {bits, lane};
  return Meet<Shuffle>(shuffled, members).taken;
}

Words LoadMatrices(const void* row) {
  Loaded loaded = {static_cast<const uint16_t*>(row)};
  return Meet<Load<false>>(loaded).words;
}
Words LoadMatricesTransposed(const void* row) {
  Loaded loaded = {static_cast<const uint16_t*>(row)};
  return Meet<Load<true>>(loaded).words;
}

template <class T>
void Mma(T, float (&sum)[4], const Words& a, uint32_t b0, uint32_t b1) {
  Operands operands = {sum, std::to_array(a.word), {b0, b1}};
  Meet<Multiply<T>>(operands);
}
template void Mma(BFloat16, float (&)[4], const Words&, uint32_t, uint32_t);
template void Mma(Float16, float (&)[4], const Words&, uint32_t, uint32_t);
template void Mma(float, float (&)[4], const Words&, uint32_t, uint32_t);

}  // namespace seqfuse::cuda
