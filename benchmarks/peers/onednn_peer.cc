// oneDNN called directly, as a peer: layer norm and the LSTM, in float32, on the caller's arrays.
//
// oneDNN gets every advantage: it picks its weights' layouts, they are reordered once even in
// training, and its outputs and gradients are allocated once.
#include <oneapi/dnnl/dnnl.hpp>

#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>

namespace {

using dnnl::memory;
using dnnl::prop_kind;
using Tag = memory::format_tag;
using Arguments = std::unordered_map<int, memory>;

memory::desc Floats(const memory::dims& shape, Tag layout) {
  return {shape, memory::data_type::f32, layout};
}

struct Program {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::vector<std::pair<dnnl::primitive, Arguments>> forward, backward;
  std::vector<memory> summed_into;  // The LSTM adds to its weights' gradients.

  memory Wrap(const memory::desc& layout, float* data) const { return {layout, engine, data}; }
  memory New(const memory::desc& layout) const { return {layout, engine}; }
  memory Reordered(memory from, const memory::desc& layout) {
    memory to = New(layout);
    dnnl::reorder(from, to).execute(stream, from, to);
    stream.wait();
    return to;
  }
  void Run() {
    for (auto& [primitive, arguments] : forward) primitive.execute(stream, arguments);
    for (const memory& sums : summed_into)
      std::memset(sums.get_data_handle(), 0, sums.get_desc().get_size());
    for (auto step = backward.rbegin(); step != backward.rend(); ++step)
      step->first.execute(stream, step->second);
    stream.wait();
  }
};

}  // namespace

#pragma GCC visibility push(default)

extern "C" Program* peer_new() { return new Program; }
extern "C" void peer_delete(Program* program) { delete program; }

extern "C" const char* peer_version() {
  static const std::string version =
      std::to_string(dnnl::version()->major) + "." + std::to_string(dnnl::version()->minor);
  return version.c_str();
}

extern "C" void peer_run(Program* program, int count) {
  for (int i = 0; i < count; ++i) program->Run();
}

// The gradients are null for inference.
extern "C" void peer_add_layer_norm(Program* program, int64_t rows, int64_t width, float* x,
                                    float* scale, float* shift, float* y, float* grad_y,
                                    float* grad_x) {
  const memory::desc data = Floats({rows, width}, Tag::ab), row = Floats({width}, Tag::a);
  const auto flags = dnnl::normalization_flags::use_scale | dnnl::normalization_flags::use_shift;
  const dnnl::layer_normalization_forward::primitive_desc forward(
      program->engine,
      grad_y != nullptr ? prop_kind::forward_training : prop_kind::forward_inference, data, data,
      1e-5f, flags);
  Arguments arguments = {{DNNL_ARG_SRC, program->Wrap(data, x)},
                         {DNNL_ARG_SCALE, program->Wrap(row, scale)},
                         {DNNL_ARG_SHIFT, program->Wrap(row, shift)},
                         {DNNL_ARG_DST, program->Wrap(data, y)},
                         {DNNL_ARG_MEAN, program->New(forward.mean_desc())},
                         {DNNL_ARG_VARIANCE, program->New(forward.variance_desc())}};
  program->forward.emplace_back(dnnl::layer_normalization_forward(forward), arguments);
  if (grad_y == nullptr) return;
  const dnnl::layer_normalization_backward::primitive_desc backward(
      program->engine, prop_kind::backward, data, data, data, 1e-5f, flags, forward);
  arguments.insert({{DNNL_ARG_DIFF_DST, program->Wrap(data, grad_y)},
                    {DNNL_ARG_DIFF_SRC, program->Wrap(data, grad_x)},
                    {DNNL_ARG_DIFF_SCALE, program->New(row)},
                    {DNNL_ARG_DIFF_SHIFT, program->New(row)}});
  program->backward.emplace_back(dnnl::layer_normalization_backward(backward), arguments);
}

// One layer, since oneDNN's own stacks do not join the directions between layers. The weights are
// [directions, out, in] as in PyTorch, and weight_hr is null without a projection.
extern "C" void peer_add_lstm_layer(Program* program, int64_t steps, int64_t batch, int64_t input,
                                    int64_t hidden, int64_t output, int64_t directions, float* x,
                                    float* weight_ih, float* weight_hh, float* weight_hr,
                                    float* bias, float* y, float* grad_y, float* grad_x) {
  const memory::desc none;
  const memory::desc in = Floats({steps, batch, input}, Tag::tnc);
  const memory::desc out = Floats({steps, batch, directions * output}, Tag::tnc);
  const memory::desc biases = Floats({1, directions, 4, hidden}, Tag::ldgo);
  const memory::dims ih = {1, directions, input, 4, hidden},
                     hh = {1, directions, output, 4, hidden};
  const memory::dims hr = {1, directions, hidden, output};
  const memory::desc any_ih = Floats(ih, Tag::any), any_hh = Floats(hh, Tag::any);
  const memory::desc any_hr = weight_hr != nullptr ? Floats(hr, Tag::any) : none;
  const auto direction = directions == 2 ? dnnl::rnn_direction::bidirectional_concat
                                         : dnnl::rnn_direction::unidirectional_left2right;
  const auto set_weights = [&](const auto& chosen, Arguments& arguments) {
    arguments[DNNL_ARG_WEIGHTS_LAYER] = program->Reordered(
        program->Wrap(Floats(ih, Tag::ldgoi), weight_ih), chosen.weights_layer_desc());
    arguments[DNNL_ARG_WEIGHTS_ITER] = program->Reordered(
        program->Wrap(Floats(hh, Tag::ldgoi), weight_hh), chosen.weights_iter_desc());
    if (weight_hr == nullptr) return;
    arguments[DNNL_ARG_WEIGHTS_PROJECTION] = program->Reordered(
        program->Wrap(Floats(hr, Tag::ldoi), weight_hr), chosen.weights_projection_desc());
  };

  const dnnl::lstm_forward::primitive_desc forward(
      program->engine,
      grad_y != nullptr ? prop_kind::forward_training : prop_kind::forward_inference, direction, in,
      none, none, any_ih, any_hh, none, any_hr, biases, out, none, none);
  Arguments arguments = {{DNNL_ARG_SRC_LAYER, program->Wrap(in, x)},
                         {DNNL_ARG_BIAS, program->Wrap(biases, bias)},
                         {DNNL_ARG_DST_LAYER, program->Wrap(out, y)},
                         {DNNL_ARG_WORKSPACE, program->New(forward.workspace_desc())}};
  set_weights(forward, arguments);
  program->forward.emplace_back(dnnl::lstm_forward(forward), arguments);
  if (grad_y == nullptr) return;

  const dnnl::lstm_backward::primitive_desc backward(
      program->engine, prop_kind::backward, direction, in, none, none, any_ih, any_hh, none, any_hr,
      biases, out, none, none, in, none, none, any_ih, any_hh, none, any_hr, biases, out, none,
      none, forward);
  set_weights(backward, arguments);
  arguments[DNNL_ARG_DIFF_DST_LAYER] = program->Wrap(out, grad_y);
  arguments[DNNL_ARG_DIFF_SRC_LAYER] = program->Wrap(in, grad_x);
  for (const auto& [name, layout] :
       {std::pair(DNNL_ARG_DIFF_WEIGHTS_LAYER, backward.diff_weights_layer_desc()),
        std::pair(DNNL_ARG_DIFF_WEIGHTS_ITER, backward.diff_weights_iter_desc()),
        std::pair(DNNL_ARG_DIFF_WEIGHTS_PROJECTION, backward.diff_weights_projection_desc()),
        std::pair(DNNL_ARG_DIFF_BIAS, biases)}) {
    if (!layout.is_zero())
      arguments[name] = program->summed_into.emplace_back(program->New(layout));
  }
  program->backward.emplace_back(dnnl::lstm_backward(backward), arguments);
}

#pragma GCC visibility pop
