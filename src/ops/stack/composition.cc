// One step through a stack's blocks. Only attention needs more of it than the hidden states.
#include <alloca.h>

#include <cstring>

#include "ops/attention/narrow_cache.h"
#include "ops/stack/positions.h"
#include "ops/stack/program.h"
#include "ops/stack/selection.h"
#include "seqfuse/multi_head_attention.h"

namespace seqfuse::detail {
namespace {

using Store = CacheLayout::Store;
using Attention = MultiHeadAttentionTensors;

constexpr std::string_view kCaches = "key_cache value_cache next_key_cache next_value_cache";

// [batch, tokens, width] as [batch / count, count * tokens, width].
Tensor Joined(Tensor rows, int64_t count) {
  if (count == 1) return rows;
  if (rows.shape[1] == 1) rows.strides[1] = rows.strides[0];
  Require(rows.size() == 0 || rows.strides[0] == rows.shape[1] * rows.strides[1],
          "the rows of beams must be evenly spaced, got strides ", rows.strides);
  rows.shape = {rows.shape[0] / count, rows.shape[1] * count, rows.shape[2]};
  rows.strides[0] *= count;
  return rows;
}

class Pass {
 public:
  Pass(Context& context, const StepTensors& t, const Program& program)
      : context_(context),
        t_(t),
        program_(program),
        chain_(context),
        positions_(context, t),
        selection_(context, t),
        next_lengths_(t.cache ? context.Scratch(DType::kInt64, t.cache_lengths.shape) : Tensor()) {}

  void Run() {
    context_.weights_cached = !context_.planning() && program_.WeightsFitTheCache(t_);
    const Tensor y = t_.y.ndim() == 2 ? t_.y.Unsqueezed(0) : t_.y;
    chain_.hidden = t_.x;
    for (size_t index = 0; index < program_.blocks().size(); ++index) {
      const bool last = index + 1 == program_.blocks().size();
      const bool selects = t_.rows && index == program_.last_to_need_all_rows();
      const Tensor& output = last ? y : Entry({}, 0);
      NamingErrors(program_.blocks()[index].label,
                   [&] { RunBlock(index, selects ? Entry({}, 0) : output); });
      if (selects) SelectRows(output);
    }
  }

 private:
  void RunBlock(size_t index, const Tensor& y) {
    const Program::Block& block = program_.blocks()[index];
    const Description& description = block.description;
    void* tensors = alloca(description.tensors_size);
    std::memcpy(tensors, block.tensors.get(), description.tensors_size);
    for (const auto& [slot, source] : block.wires) slot->Writable(tensors, {})[0] = t_[source];
    chain_.Link(description, tensors, y);
    Tensor next = HiddenOutput(description).In(tensors)[0];

    const CacheLayout::Entry& entry = program_.layout().entries()[index];
    if (entry.store == Store::kOwn) {
      Attention& a = *static_cast<Attention*>(tensors);
      AttendToItself(block, entry, a);
      selection_.Narrow(a, *static_cast<const MultiHeadAttentionOptions*>(block.options.get()),
                        index == program_.last_to_need_all_rows());
      next = a.y;
    }
    if (entry.store == Store::kMemory)
      AttendToMemory(block, entry, *static_cast<Attention*>(tensors));

    // A part's data is taken to be checked, but the step's checks know nothing of the blocks.
    if (!context_.planning() && description.check_data)
      description.check_data(tensors, block.options.get());
    const bool narrow = entry.store != Store::kNone && t_.cache && t_.cache.dtype != t_.x.dtype;
    chain_.Run(narrow ? WithNarrowCache<MultiHeadAttention>(kCaches) : description, tensors,
               block.options.get());
    chain_.hidden = std::move(next);
  }

  void AttendToItself(const Program::Block& block, const CacheLayout::Entry& entry, Attention& a) {
    a.query_lengths = t_.token_lengths;
    a.query_offsets = t_.token_offsets;
    if (t_.cache) UseCache(entry, t_.cache, t_.cache_lengths, a);

    if (a.rotary_cos.ndim() == 2)
      a.rotary_cos =
          positions_.RotaryRows("rotary_cos", a.rotary_cos, Identity(block, a, a.rotary_cos));
    if (a.rotary_sin.ndim() == 2)
      a.rotary_sin =
          positions_.RotaryRows("rotary_sin", a.rotary_sin, Identity(block, a, a.rotary_sin));
    if (a.position_bias.ndim() != 3) return;
    if (t_.cache && !a.score_bias) {
      a.score_bias = positions_.BiasRows(a.position_bias, Identity(block, a, a.position_bias));
      a.position_bias = {};
    } else if (a.position_bias.shape[1] == a.position_bias.shape[2]) {
      const int64_t span = std::min(t_.x.shape[1], a.position_bias.shape[1]);
      a.position_bias = a.position_bias.Slice(1, 0, span).Slice(2, 0, span);
    }
  }

  // A source's beams attend as one longer sample, so its keys and values are held and read once.
  void AttendToMemory(const Program::Block& block, const CacheLayout::Entry& entry,
                      Attention& a) const {
    const auto& options = *static_cast<const MultiHeadAttentionOptions*>(block.options.get());
    const int64_t sources = t_.sources(), beams = sources > 0 ? t_.Tokens().count() / sources : 1;
    Require(beams == 1 || !(options.causal || options.window_left || options.window_right),
            "beams exclude causal and windows in cross attention");
    if (t_.token_offsets) {
      a.query_offsets = t_.token_offsets;
      a.query_offsets.shape = {sources + 1};
      a.query_offsets.strides[0] *= beams;
    } else {
      if (beams == 1) a.query_lengths = t_.token_lengths;
      a.query = Joined(a.query, beams);
      if (a.y.ndim() == 3) a.y = Joined(a.y, beams);
    }

    if (t_.cache) UseCache(entry, t_.memory_cache, t_.memory_cache_lengths, a);
    a.key_lengths = t_.memory_lengths;
    a.key_offsets = t_.memory_offsets;
    const int64_t width = a.key_weight.ndim() == 2 ? a.key_weight.shape[1] : options.d_model;
    a.key = t_.memory ? t_.memory : Tensor(nullptr, t_.x.dtype, {sources, 0, width});
  }

  // Every block starts from the same lengths. The cache advances them once the step has succeeded.
  void UseCache(const CacheLayout::Entry& entry, const Tensor& store, const Tensor& lengths,
                Attention& a) const {
    a.key_cache = a.next_key_cache = entry.In(store, 0);
    a.value_cache = a.next_value_cache = entry.In(store, 1);
    a.cache_lengths = lengths;
    a.next_cache_lengths = next_lengths_.Slice(0, 0, lengths.size());
  }

  // A step's tensor has no address while planning, so its place in the step stands for it.
  const void* Identity(const Program::Block& block, const Attention& a, const Tensor& table) const {
    for (const auto& [slot, source] : block.wires) {
      if (&slot->In(&a)[0] == &table) return &t_[source];
    }
    return table.data;
  }

  void SelectRows(const Tensor& y) {
    const Tensor& all = chain_.hidden;  // Dense, since a block has just written it to scratch.
    const Tensor selected = y ? y : chain_.Room(all.dtype, {1, t_.rows.size(), all.shape[2]});
    selection_.TakeRows(all, selected);
    chain_.hidden = selected;
  }

  Context& context_;
  const StepTensors& t_;
  const Program& program_;
  Chain chain_;
  Positions positions_;
  Selection selection_;
  Tensor next_lengths_;
};

}  // namespace

void Compose(Context& context, const StepTensors& t, const StepOptions& options) {
  Pass(context, t, *options.program).Run();
}

}  // namespace seqfuse::detail
