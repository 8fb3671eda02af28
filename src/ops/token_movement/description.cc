#include "ops/token_movement/operators.h"

#include "ops/describe.h"

namespace seqfuse::detail {

template <>
const Description& Describe<ClearRowsTensors>() {
  using T = ClearRowsTensors;
  static const Description description = Build<ClearRows>({
      .name = "clear_rows",
      .slots = {Input("x", &T::x, kData, "batch rows width"),
                Lengths("lengths", &T::lengths, "batch"),
                Input("gradient", &T::gradient, kData, "batch rows _", kOptional),
                Output("y", &T::y, kData, "batch rows width")},
      .implementations = OnEveryCpuBackend<ClearRows>(cpu::MoveTokens),
  });
  return description;
}

template <>
const Description& Describe<RepackTensors>() {
  using T = RepackTensors;
  static const Description description = Build<Repack>({
      .name = "repack",
      .slots = {Input("x", &T::x, kData, "_ heads _ width"), Lengths("offsets", &T::offsets, "_"),
                Output("y", &T::y, kData, "_ heads _ width"),
                Output("lengths", &T::lengths, kInt64, "_", kOptional | kLengths)},
      .options = {Field("packs", &RepackOptions::packs)},
      .implementations = OnEveryCpuBackend<Repack>(cpu::MoveTokens),
  });
  return description;
}

template <>
const Description& Describe<AllReduceTensors>() {
  using T = AllReduceTensors;
  static const Description description = Build<AllReduce>({
      .name = "all_reduce",
      .slots = {Input("x", &T::x, kData, "size"), Output("y", &T::y, kData, "size")},
      .options = {RankCount(&Sharding::nranks), RingId(&Sharding::ring_id)},
      .implementations = OnEveryCpuBackend<AllReduce>(cpu::MoveTokens),
  });
  return description;
}

template <>
const Description& Describe<AppendToCacheTensors>() {
  using T = AppendToCacheTensors;
  static const Description description = Build<AppendToCache>({
      .name = "append_to_cache",
      .slots = {Input("tokens", &T::tokens, kData, "batch heads tokens width", kForwardOnly),
                Lengths("lengths", &T::lengths, "samples"), Lengths("offsets", &T::offsets, "_"),
                Input("cache", &T::cache, kData, "samples heads capacity width", kForwardOnly),
                Input("cache_lengths", &T::cache_lengths, kIndex, "samples",
                      kLengths | kForwardOnly),
                Output("next_cache", &T::next_cache, kData, "samples heads capacity width"),
                Output("next_lengths", &T::next_lengths, kInt64, "samples",
                       kOptional | kLengths | kKept)},
      .implementations = OnEveryCpuBackend<AppendToCache>(cpu::MoveTokens),
  });
  return description;
}

template <>
const Description& Describe<Backward<AppendToCacheTensors>>() {
  static const Description description = BuildBackward<AppendToCacheBackward>(
      OnEveryCpuBackend<AppendToCacheBackward>(cpu::MoveTokens));
  return description;
}

}  // namespace seqfuse::detail
