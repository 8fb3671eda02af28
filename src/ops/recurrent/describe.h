// The parts of a description that all recurrent operators have.
#pragma once

#include "ops/describe.h"
#include "ops/recurrence.h"

namespace seqfuse::detail {

// The options that the checks need, whichever operator's they are.
struct RecurrentLayers {
  template <class Options>
  explicit RecurrentLayers(const Options& options)
      : cell(CellShapeOf(options)),
        hidden(options.state_size),
        layers(options.num_layers),
        directions(options.bidirectional ? 2 : 1),
        reverse(options.reverse),
        drops(options.training && ((options.p > 0 && layers > 1) || options.recurrent_dropout > 0)),
        norm(options.norm) {}

  void Bind(Extents& extents) const;
  void Check(const RecurrentTensors& t) const;

  CellShape cell;
  int64_t hidden, layers, directions;
  bool reverse, drops;
  RecurrentNorm norm;
};

void CheckSequencesAndResets(const Tensor& x, const Tensor& lengths, const Tensor& packed_lengths,
                             Packing packing, const Tensor& resets);

// `samples` is known only if the sequences are packed. Their tokens then take the place of `batch`.
template <class T>
std::vector<Slot> RecurrentSlots() {
  constexpr bool kIsLstm = std::is_same_v<T, LstmTensors>;
  constexpr std::string_view kH = "units? samples|batch output", kC = "units? samples|batch hidden";
  std::vector<Slot> slots;
  const auto add = [&](std::initializer_list<Slot> more) { slots.insert(slots.end(), more); };
  add({Input("x", &T::x, kData, "steps? batch input"),
       Input("hx", &T::hx, kDataOrFloat32, kH, kOptional)});
  if constexpr (kIsLstm) add({Input("cx", &T::cx, kDataOrFloat32, kC, kOptional)});
  add({Input("weight_ih", &T::weight_ih, kData, "units: gates _", kWeight),
       Input("weight_hh", &T::weight_hh, kData, "units: gates output", kWeight)});
  if constexpr (kIsLstm)
    add({Input("weight_hr", &T::weight_hr, kData, "units: output hidden", kWeight | kOptional)});
  add({Bias("bias_ih", &T::bias_ih, "units: gates"), Bias("bias_hh", &T::bias_hh, "units: gates"),
       NormParameter("gate_norm_scale", &T::gate_norm_scale, "units: gates"),
       NormParameter("gate_norm_shift", &T::gate_norm_shift, "units: gates"),
       NormParameter("recurrent_norm_scale", &T::recurrent_norm_scale, "units: gates"),
       NormParameter("recurrent_norm_shift", &T::recurrent_norm_shift, "units: gates")});
  if constexpr (kIsLstm) {
    add({NormParameter("cell_norm_scale", &T::cell_norm_scale, "units: hidden"),
         NormParameter("cell_norm_shift", &T::cell_norm_shift, "units: hidden")});
  }
  add({Lengths("lengths", &T::lengths, "batch"),
       Lengths("packed_lengths", &T::packed_lengths, "samples", kCpuOnly),
       Input("resets", &T::resets, kFlag, "steps batch", kOptional), Seed(&T::seed),
       Output("y", &T::y, kData, "steps? batch outputs"),
       Output("hy", &T::hy, kDataOrFloat32, kH, kOptional).Like("hx").InPlace("hx")});
  if constexpr (kIsLstm) {
    add({Output("cy", &T::cy, kDataOrFloat32, kC, kOptional).Like("cx").InPlace("cx"),
         Output("cells", &T::cells, kDataOrFloat32, "units steps batch hidden", kOptional)
             .Like("cx")});
  }
  add({Saved("saved_products", &T::saved_products, kAccumulator, "units steps batch products")});
  if constexpr (kIsLstm)
    add({Saved("saved_cells", &T::saved_cells, kAccumulator, "units steps batch hidden")});
  add({Saved("saved_outputs", &T::saved_outputs, kAccumulator, "layers steps batch outputs")});
  return slots;
}

// With an operator's own options in their places: those of its sizes, and those of its cell.
template <class Options>
std::vector<Option> RecurrentOptions(std::initializer_list<Option> of_sizes,
                                     std::initializer_list<Option> of_cell) {
  std::vector<Option> options = {
      Field("state_size", &Options::state_size, 1, kMaxCount),
      Field("num_layers", &Options::num_layers, 1, Dropout::kMaxLayers / 2.0),
      Field("bidirectional", &Options::bidirectional), Field("reverse", &Options::reverse)};
  const auto add = [&](std::initializer_list<Option> more) { options.insert(options.end(), more); };
  add(of_sizes);
  add({Field("p", &Options::p), Field("recurrent_dropout", &Options::recurrent_dropout),
       Training(&Options::training)});
  add(of_cell);
  add({Choice("norm", &Options::norm, {"none", "each_product", "summed_gates"}),
       Epsilon(&Options::epsilon), Field("low_memory", &Options::low_memory),
       Choice("packing", &Options::packing, {"by_sample", "by_step"}),
       AllowBFloat16(&Options::allow_bfloat16)});
  return options;
}

template <class Op>
void CheckRecurrent(const typename Op::Tensors& t, const typename Op::Options& options) {
  RecurrentLayers(options).Check(AsRecurrent(t));
}

// `check` calls CheckRecurrent().
template <class Op>
Description BuildRecurrent(const char* name, const std::vector<Option>& options,
                           Check<Op> check = CheckRecurrent<Op>,
                           const std::vector<GpuKernels>& gpu_kernels = {}) {
  using T = typename Op::Tensors;
  using Options = typename Op::Options;
  return Build<Op>({
      .name = name,
      .slots = RecurrentSlots<T>(),
      .options = options,
      .bind_options = [](const Options& given,
                         Extents& extents) { RecurrentLayers(given).Bind(extents); },
      .check = check,
      .check_data =
          [](const T& t, const Options& given) {
            CheckSequencesAndResets(t.x, t.lengths, t.packed_lengths, given.packing, t.resets);
          },
      .gpu_kernels = gpu_kernels,
  });
}

}  // namespace seqfuse::detail
