#include "ops/checks.h"

namespace seqfuse::detail {
namespace {

// Looks from `axis` inwards for an entry that is not allowed, and leaves its place in `position`.
template <class Index>
const Index* FindOutside(const Tensor& tensor, const Index* entries, int axis,
                         const auto& is_allowed, Shape& position) {
  if (axis == tensor.ndim()) return is_allowed(*entries) ? nullptr : entries;
  const bool innermost = axis + 1 == tensor.ndim();
  const int64_t stride = tensor.strides[axis];
  for (int64_t i = 0, extent = tensor.shape[axis]; i < extent; ++i) {
    if (innermost && is_allowed(entries[i * stride])) continue;
    position[axis] = i;
    const Index* found = FindOutside(tensor, entries + i * stride, axis + 1, is_allowed, position);
    if (found != nullptr) return found;
  }
  return nullptr;
}

}  // namespace

void CheckSeed(const Tensor& seed, bool drops) {
  Require(seed || !drops, "seed is required when training with dropout");
}

void CheckAdapter(std::string_view weight_name, const Tensor& weight, const Tensor& a,
                  const Tensor& b, const Tensor& seed, int64_t nranks, bool drops) {
  const auto name = [&](std::string_view part) {
    return std::string(weight_name).replace(weight_name.find("weight"), part.size(), part);
  };
  Require(a && b, name("lora_a"), " and ", name("lora_b"), " go together");
  Require(bool(weight), name("lora_a"), " is given without ", weight_name);
  Require(nranks == 1, name("lora_a"), " cannot be split over ranks");
  CheckSeed(seed, drops);
}

void CheckNormParameters(Norm norm, bool given) {
  Require(norm != Norm::kNone || !given, "a norm's scale or shift is given, but norm is none");
}

void CheckOutputScale(const Tensor& scale, int64_t width) {
  Require(!scale || scale.shape[0] == width, "output_scale must have shape [", width, "], got ",
          scale.shape);
}

void CheckOutputNorm(const Tensor& scale, int64_t width, const Tensor& output_scale,
                     bool post_norm) {
  if (!scale) return;
  Require(scale.shape[0] == width, "output_norm_scale must have shape [", width, "], got ",
          scale.shape);
  Require(!output_scale && !post_norm,
          "output_norm_scale excludes output_scale, and a norm after the residual");
}

void CheckSequences(std::string_view side, const Sequences& sequences) {
  if (sequences.offsets) {
    Require(!sequences.lengths, side, "_lengths and ", side, "_offsets exclude each other");
    Require(sequences.batch == 1, side, "_offsets go with a batch of 1, got ", sequences.batch);
    Require(sequences.offsets.size() > 0, side, "_offsets must have at least one entry");
  } else if (sequences.lengths) {
    Require(sequences.lengths.size() == sequences.batch, side, "_lengths must have shape [",
            sequences.batch, "], got ", sequences.lengths.shape);
  }
}

void CheckSequenceData(std::string_view side, const Sequences& sequences) {
  const std::string name(side);
  if (sequences.lengths) {
    CheckEntries(name + "_lengths", sequences.lengths, {0, sequences.positions + 1});
  }
  if (!sequences.offsets) return;
  for (int64_t i = 0, previous = 0; i <= sequences.count(); ++i) {
    const int64_t offset = IndexAt(sequences.offsets, i);
    if (offset < previous || offset > (i == 0 ? 0 : sequences.positions) ||
        (i == sequences.count() && offset != sequences.positions)) {
      Fail<ErrorCode::kOutOfRange>(name, "_offsets must rise from 0 to ", sequences.positions,
                                   ", got ", offset, " at position [", i, "]");
    }
    previous = offset;
  }
}

void CheckPositionBias(const Tensor& bias, const Sequences& sequences) {
  Require(!bias || sequences.offsets || bias.shape[1] == sequences.positions,
          "position_bias must span the ", sequences.positions, " positions, got ", bias.shape);
}

void CheckPositionBiasData(const Tensor& bias, const Sequences& sequences) {
  for (int64_t sample = 0; bias && sample < sequences.count(); ++sample) {
    const int64_t length = sequences[sample].positions.size();
    if (length <= bias.shape[1]) continue;
    Fail<ErrorCode::kOutOfRange>("position_bias spans ", bias.shape[1], " positions, but sample ",
                                 sample, " has ", length);
  }
}

void CheckRelativePositions(const Tensor& keys, const Tensor& queries, const Tensor& buckets) {
  Require(bool(buckets) == (keys || queries),
          "relative_buckets goes with relative_keys, relative_queries or both");
  Require(!buckets || buckets.size() % 2 == 1,
          "relative_buckets must have an odd number of entries, got ", buckets.size());
}

void CheckRelativePositionsData(const Tensor& keys, const Tensor& queries, const Tensor& buckets) {
  if (buckets) CheckEntries("relative_buckets", buckets, {0, (keys ? keys : queries).shape[-2]});
}

void CheckEntries(std::string_view name, const Tensor& tensor, Range allowed,
                  std::optional<int64_t> ignored) {
  if (!tensor || tensor.size() == 0) return;
  const auto is_allowed = [&](int64_t entry) {
    return allowed.contains(entry) || entry == ignored;
  };
  const auto check = [&]<class Index>(const Index* entries) {
    Shape position = tensor.shape;
    if (const Index* found = FindOutside(tensor, entries, 0, is_allowed, position)) {
      Fail<ErrorCode::kOutOfRange>(name, " must be from ", allowed.begin, " to ", allowed.end - 1,
                                   ignored ? Concat(", or ", *ignored) : "", ", got ", *found,
                                   " at position ", position);
    }
  };
  tensor.dtype == DType::kInt32 ? check(tensor.pointer<int32_t>())
                                : check(tensor.pointer<int64_t>());
}

}  // namespace seqfuse::detail
