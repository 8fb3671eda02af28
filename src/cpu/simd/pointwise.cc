#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/pointwise.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"
#include "cpu/simd/pointwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace seqfuse::cpu::HWY_NAMESPACE {
namespace {

// Calls body(a), where a.value is `activation` as a constant.
template <class Body>
HWY_INLINE void WithActivation(Activation activation, const Body& body) {
  using enum Activation;
  switch (activation) {
    case kNone:
      return body(std::integral_constant<Activation, kNone>());
    case kRelu:
      return body(std::integral_constant<Activation, kRelu>());
    case kGelu:
      return body(std::integral_constant<Activation, kGelu>());
    case kGeluTanh:
      return body(std::integral_constant<Activation, kGeluTanh>());
    case kSilu:
      return body(std::integral_constant<Activation, kSilu>());
    case kQuickGelu:
      return body(std::integral_constant<Activation, kQuickGelu>());
    case kSigmoid:
      return body(std::integral_constant<Activation, kSigmoid>());
    case kTanh:
      return body(std::integral_constant<Activation, kTanh>());
  }
}

using WordTag = hn::Rebind<uint32_t, FloatTag>;
using Words = hn::Vec<WordTag>;
using WideTag = hn::Repartition<uint64_t, FloatTag>;
constexpr WordTag kWords;

HWY_INLINE Words HighHalves(hn::Vec<WideTag> v) {
  return hn::BitCast(kWords, hn::ShiftRight<32>(v));
}

// Philox::Generate() in the even lanes. The odd lanes hold the products' high halves and then
// garbage, which costs nothing to carry along: the multiplier ignores them.
HWY_INLINE void PhiloxInEvenLanes(Words (&counter)[4], std::array<uint32_t, 2> key) {
#pragma GCC unroll 10
  for (int round = 0; round < Philox::kRounds; ++round) {
    const auto first = hn::MulEven(counter[0], hn::Set(kWords, Philox::kMultipliers[0]));
    const auto second = hn::MulEven(counter[2], hn::Set(kWords, Philox::kMultipliers[1]));
    counter[0] = HighHalves(second) ^ (counter[1] ^ hn::Set(kWords, key[0]));
    counter[1] = hn::BitCast(kWords, second);
    counter[2] = HighHalves(first) ^ (counter[3] ^ hn::Set(kWords, key[1]));
    counter[3] = hn::BitCast(kWords, first);
    key = {key[0] + Philox::kKeySteps[0], key[1] + Philox::kKeySteps[1]};
  }
}

// Stores each 128 bits of `word`, which are 8 draws, in its own group of columns.
template <class Tag>
HWY_INLINE void StoreByGroup(Tag, hn::Vec<Tag> word, uint16_t* draws) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    const hn::Repartition<uint16_t, Tag> halves;
    hn::StoreU(hn::BitCast(halves, word), halves, draws);
  } else {
    const hn::Half<Tag> half;
    StoreByGroup(half, hn::LowerHalf(half, word), draws);
    StoreByGroup(half, hn::UpperHalf(half, word), draws + 8 * hn::MaxLanes(half));
  }
}

// With a call in each lane, one pass draws for this many columns.
constexpr int64_t kPassColumns = 8 * kLanes;

// Draws for whole passes that cover `columns`, which start at a group's edge.
void Draw(const Dropout& dropout, MaskRow row, Range columns, uint16_t* draws) {
  const Philox::Words base = dropout.Counter(row, columns.begin / 8);
  const std::array<uint32_t, 2> key = dropout.key;
  Words calls = hn::Iota(kWords, 0) + hn::Set(kWords, base[0]);
  for (int64_t done = 0; done < columns.size(); done += kPassColumns) {
    Words even[4] = {calls, hn::Set(kWords, base[1]), hn::Set(kWords, base[2]),
                     hn::Set(kWords, base[3])};
    Words odd[4] = {calls + hn::Set(kWords, 1), even[1], even[2], even[3]};
    PhiloxInEvenLanes(even, key);
    PhiloxInEvenLanes(odd, key);
    for (int64_t word = 0; word < 4; ++word) {
      const auto raised = hn::ShiftLeft<32>(hn::BitCast(WideTag(), odd[word]));
      StoreByGroup(kWords, hn::OddEven(hn::BitCast(kWords, raised), even[word]),
                   draws + done + 8 * word);
    }
    calls += hn::Set(kWords, kLanes);
  }
}

}  // namespace

void ActivateRow(Activation activation, Precision precision, float* row, const float* bias,
                 float* saved, int64_t size) {
  const bool rough = precision != Precision::kExact &&
                     (activation == Activation::kGelu || activation == Activation::kGeluTanh);
  if (bias && (saved || !rough)) AddRow(std::exchange(bias, nullptr), row, size);
  if (saved) CopyRow(row, saved, size);
  if (rough) {
    const RoughGelu gelu = activation == Activation::kGelu ? kRoughGelu : kRoughGeluTanh;
    const auto map = [=](const auto& input) {
      // Its chains are as long as MapVectors()'s but have fewer operations, so more must overlap.
      constexpr int kChains = kRegisters / 4;
      int64_t first = 0;
      for (; first + kChains * kLanes <= size; first += kChains * kLanes) {
        Vec values[kChains];
#pragma GCC unroll 8
        for (int i = 0; i < kChains; ++i) values[i] = gelu(input(Whole{first + i * kLanes}));
#pragma GCC unroll 8
        for (int i = 0; i < kChains; ++i) Store(row + first + i * kLanes, values[i]);
      }
      MapVectors(
          size - first, [=](auto at) { return at.index += first, gelu(input(at)); },
          [=](auto at, Vec value) { at.Store(row + first, value); });
    };
    if (!bias) return map([=](auto at) { return at.Load(row); });
    return map([=](auto at) { return at.Load(row) + at.Load(bias); });
  }
  if (activation == Activation::kNone) return;
  WithActivation(activation, [=](auto constant) {
    MapVectors(
        size, [=](auto at) { return Activate<decltype(constant)::value>(at.Load(row)).value; },
        [=](auto at, Vec value) { at.Store(row, value); });
  });
}

void DifferentiateRow(Activation activation, const float* x, float* value, float* slope,
                      int64_t size) {
  WithActivation(activation, [=](auto constant) {
    MapVectors(
        size, [=](auto at) { return Activate<decltype(constant)::value>(at.Load(x)); },
        [=](auto at, Activated result) {
          at.Store(value, result.value);
          at.Store(slope, result.slope);
        });
  });
}

void DropRow(const Dropout& dropout, MaskRow row, Range columns, const float* from, float* to) {
  const Vec kept = Splat(static_cast<float>(dropout.kept));
  if (dropout.threshold == 0) {
    if (from == to && !dropout.active()) return;
    ForEachVector(columns.size(),
                  [=](auto at) { at.Store(to, from ? at.Load(from) * kept : kept); });
    return;
  }
  constexpr int64_t kPiece = 512;
  columns = columns + dropout.first_column;
  const Vec threshold = Splat(static_cast<float>(dropout.threshold));
  uint16_t draws[kPiece];
  for (int64_t first = RoundDown(columns.begin, Dropout::kGroupColumns); first < columns.end;
       first += kPiece) {
    Draw(dropout, row, columns.From(first, kPiece), draws);
    const Range piece = Intersect(columns, {first, first + kPiece});
    const uint16_t* drawn = draws + (piece.begin - first);
    const float* source = from ? from + (piece.begin - columns.begin) : nullptr;
    float* target = to + (piece.begin - columns.begin);
    ForEachVector(piece.size(), [=](auto at) {
      const Vec factor = hn::IfThenZeroElse(at.Load(drawn) < threshold, kept);
      at.Store(target, source ? at.Load(source) * factor : factor);
    });
  }
}

}  // namespace seqfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
