#include "base/weight_format.h"

#include <cstring>

#include "base/int4_format.h"
#include "base/scalar.h"
#include "platform/huge_pages.h"
#include "platform/instruction_sets.h"
#include "platform/team.h"
#include "seqfuse/packed_weight.h"

namespace seqfuse {
namespace {

constexpr std::array kPrecisionNames = {"exact", "bfloat16", "int8", "int4"};

// The address `count` lines into a packed weight.
void* Line(const Tensor& packed, int64_t count) {
  return reinterpret_cast<void*>(reinterpret_cast<intptr_t>(packed.data) +
                                 count * kPanelWidth * SizeOf(EntryType(packed)));
}

// Calls body(the part of `plain` in a panel, the part of `packed` that goes with it).
void ForEachPanel(const Tensor& plain, const Tensor& packed, int threads,
                  FunctionRef<void(const Tensor&, const Tensor&)> body) {
  const int64_t lane = packed.format.first_lane;
  const Range all = {0, packed.shape[0]};
  Parallel(ThreadsFor(threads, double(plain.size())), [&](const Team& team) {
    const Range mine = team.Share(lane + all.end, kPanelWidth) - lane;
    for (int64_t first = mine.begin; first < mine.end; first += kPanelWidth) {
      const Range outputs = Intersect(all, {first, first + kPanelWidth});
      body(plain.Slice(0, outputs.begin, outputs.size()),
           SliceOutputs(packed, outputs.begin, outputs.size()));
    }
  });
}

// A panel's outputs as [outputs, depth], if its lines lie at `lines` with one value in each entry.
Tensor ByOutput(const Tensor& panel, void* lines, DType dtype, int64_t depth) {
  return Tensor(lines, dtype, {kPanelWidth, depth}, {1, kPanelWidth})
      .Slice(0, panel.format.first_lane, panel.shape[0]);
}

// For a panel of words: calls body(some inputs, the part of `plain` that they are, room for its
// values, its lines).
void ForEachRun(const Tensor& plain, const Tensor& panel,
                FunctionRef<void(Range, const Tensor&, PanelValues&, void*)> body) {
  const Range all = {0, plain.shape[1]};
  for (int64_t first = 0; first < all.end; first += kLongestRun) {
    const Range inputs = all.From(first, kLongestRun);
    PanelValues values = {};
    body(inputs, plain.Slice(1, first, inputs.size()), values,
         Line(panel, PanelLines(panel.format.layout, first)));
  }
}

// Copies a matrix on this thread, a row at a time.
void CopyRows(const Tensor& from, const Tensor& to, StripCopier copy = CopyStrip) {
  for (int64_t row = 0; row < to.shape[0]; ++row) {
    copy({from.pointer(row), from.dtype, from.strides[1]},
         {to.pointer(row), to.dtype, to.strides[1]}, to.shape[1], to.accumulate);
  }
}

// CopyRows() from a run of a weight to `values`. Most are whole panels of dense rows, which go
// several values at a time.
void Gather(const Tensor& run, const Tensor& panel, PanelValues& values) {
  const int64_t depth = run.shape[1], stride = run.strides[0];
  const auto dense = [&]<class T>(const T* __restrict from) {
    for (int64_t step = 0; step < depth; ++step) {
      for (int64_t output = 0; output < kPanelWidth; ++output)
        values[step][output] = Convert<float>(from[output * stride + step]);
    }
  };
  if (run.strides[1] == 1 && run.shape[0] == kPanelWidth) {
    if (run.dtype == DType::kFloat32) return dense(run.pointer<float>());
    if (run.dtype == DType::kBFloat16) return dense(run.pointer<BFloat16>());
  }
  CopyRows(run, ByOutput(panel, values.data(), DType::kFloat32, depth));
}

void PackPanel(const Tensor& plain, const Tensor& panel) {
  if (!HoldsWords(panel.format.layout)) {
    if (plain.shape[0] < kPanelWidth) std::memset(panel.data, 0, PackedBytes(panel));
    return CopyRows(plain, ByOutput(panel, panel.data, EntryType(panel), plain.shape[1]));
  }
  ForEachRun(plain, panel, [&](Range inputs, const Tensor& run, PanelValues& values, void* lines) {
    Gather(run, panel, values);
    TraitsOf(panel.format.layout).pack(values, panel, inputs, lines);
  });
}

void UnpackPanel(const Tensor& panel, const Tensor& plain, StripCopier copy) {
  if (!HoldsWords(panel.format.layout))
    return CopyRows(ByOutput(panel, panel.data, EntryType(panel), plain.shape[1]), plain, copy);
  ForEachRun(plain, panel, [&](Range inputs, const Tensor& run, PanelValues& values, void* lines) {
    TraitsOf(panel.format.layout).unpack(lines, panel, inputs, values);
    CopyRows(ByOutput(panel, values.data(), DType::kFloat32, inputs.size()), run, copy);
  });
}

// The precision that loses nothing of a dtype's values.
Precision PrecisionOf(DType dtype) {
  return dtype == DType::kBFloat16 ? Precision::kBFloat16 : Precision::kExact;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Precision precision) {
  const auto index = static_cast<size_t>(precision);
  return index < kPrecisionNames.size() ? out << kPrecisionNames[index] : out << index;
}

Precision PrecisionNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kPrecisionNames, name);
  Require(found != kPrecisionNames.end(),
          "precision must be 'exact', 'bfloat16', 'int8' or 'int4', got '", name, "'");
  return static_cast<Precision>(found - kPrecisionNames.begin());
}

bool IsKnown(const WeightFormat& format, DType dtype) {
  if (!format.packed() || static_cast<size_t>(format.layout) >= kFormatTraits.size()) return false;
  const FormatTraits& traits = TraitsOf(format.layout);
  const bool exact = format.precision == Precision::kExact;
  if (format.scales != traits.scales || format.first_lane >= kPanelWidth) return false;
  if (!exact && dtype == DType::kFloat64) return false;
  if (!HoldsWords(format.layout)) return format.precision <= Precision::kBFloat16;
  return traits.precision == (exact ? PrecisionOf(dtype) : format.precision);
}

Tensor PackedLike(const Tensor& weight, Precision precision) {
  Require(IsFloat(weight.dtype) && weight.ndim() == 2 && weight.device == Device{},
          "pack: weight must be a floating-point matrix on the cpu, got ", weight, " on ",
          weight.device);
  Require(!weight.format.packed(), "pack: weight is packed already");
  Require(static_cast<size_t>(precision) < kPrecisionNames.size(),
          "pack: precision must be exact, bfloat16, int8 or int4, got ", precision);
  Require(precision == Precision::kExact || weight.dtype != DType::kFloat64,
          "pack: a float64 weight is always exact; convert it to float32 for precision ",
          precision);
  Tensor packed(nullptr, weight.dtype, weight.shape);
  packed.read_only = true;
  if (precision == Precision::kInt4 && !IsDeepEnoughForInt4(weight.shape[1]))
    precision = Precision::kInt8;
  packed.format = FormatFor(weight, IsTooNarrowToRound(weight) ? Precision::kExact : precision);
  return packed;
}

WeightFormat FormatFor(const Tensor& weight, Precision precision) {
  const bool as_it_is = precision == Precision::kExact && !IsTooNarrowToRound(weight);
  const Precision stored = as_it_is ? PrecisionOf(weight.dtype) : precision;
  for (const FormatTraits& traits : kFormatTraits) {
    if (HoldsWords(traits.layout) && traits.precision == stored && cpu::Has(traits.needs))
      return {precision, traits.layout, traits.scales};
  }
  return {precision, Layout::kPanels};
}

int64_t PackedBytes(const Tensor& packed) {
  const int64_t lines = PanelLines(packed.format.layout, packed.shape[1]);
  const int64_t line_bytes = kPanelWidth * SizeOf(EntryType(packed));
  if (!TraitsOf(packed.format.layout).balanced)
    return CheckedProduct({OwnPanels(packed), lines, line_bytes});
  Require(Range{1, kMaxElements}.contains(packed.strides[1]), "no packed weight has the strides ",
          packed.strides);
  return CheckedProduct({PanelsToBalance(packed), lines, line_bytes}) +
         BalanceBytes(packed.shape[1]);
}

void PackWeight(const Tensor& weight, const Tensor& packed, std::span<const float> input_sizes) {
  Require(input_sizes.empty() || std::ssize(input_sizes) == weight.shape[1],
          "pack: input_sizes must have ", weight.shape[1], " entries, got ", input_sizes.size());
  Require(std::ranges::none_of(input_sizes, [](float size) { return size < 0; }),
          "pack: input_sizes must not be negative");
  if (weight.size() == 0) return;
  if (packed.format.precision != Precision::kInt4) input_sizes = {};
  if (TraitsOf(packed.format.layout).balanced) StoreBalance(BalanceOf(weight, input_sizes), packed);
  ForEachPanel(weight, packed, ResolveThreads(0),
               [](const Tensor& plain, const Tensor& panel) { PackPanel(plain, panel); });
}

void UnpackWeight(const Tensor& packed, const Tensor& weight, StripCopier copy) {
  ForEachPanel(weight, packed, 1,
               [&](const Tensor& plain, const Tensor& panel) { UnpackPanel(panel, plain, copy); });
}

Tensor SliceOutputs(const Tensor& weight, int64_t begin, int64_t count) {
  if (!weight.format.packed()) return weight.Slice(0, begin, count);
  const int64_t lane = weight.format.first_lane + begin;
  Tensor slice = weight;
  slice.data = Line(weight, lane / kPanelWidth * PanelLines(weight.format.layout, weight.shape[1]));
  slice.shape[0] = count;
  slice.format.first_lane = static_cast<uint8_t>(lane % kPanelWidth);
  if (TraitsOf(weight.format.layout).balanced)
    slice.strides[1] += OwnPanels(weight) - lane / kPanelWidth - OwnPanels(slice);
  return slice;
}

PackedWeight::PackedWeight(const Tensor& weight, Precision precision,
                           std::span<const float> input_sizes) {
  view_ = PackedLike(weight, precision);
  storage_ = AllocateOnHugePages(PackedBytes(view_));
  view_.data = storage_.get();
  PackWeight(weight, view_, input_sizes);
}

}  // namespace seqfuse
