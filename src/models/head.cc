#include "models/head.h"

#include "models/family.h"
#include "models/layout.h"
#include "models/pooling.h"
#include "seqfuse/layer_norm.h"
#include "seqfuse/linear.h"

namespace seqfuse::models {

void Head::AddLinear(Checkpoint& file, const Names& names, Activation activation,
                     const std::optional<std::string>& residual) {
  const int64_t in = output_size_, out = file.MatrixShape(names.weight)[0];
  const Array weight = file.Packed(names.weight, {out, in}, Precision::kExact);
  const Array bias = names.bias.empty() ? Array() : file.Dense(names.bias, {out});
  const Array shortcut =
      residual && in != out ? file.Packed(*residual, {out, in}, Precision::kExact) : Array();
  layers_.emplace_back([=, adds = residual.has_value()](const Handle& handle, const Array& x) {
    const Array y(DType::kFloat32, {x.shape[0], out});
    LinearTensors t = {.x = x, .weight = weight, .bias = bias, .y = y};
    if (adds) t.residual = shortcut ? Linear::Call(handle, {}, {.x = x, .weight = shortcut}).y : x;
    Linear::Call(handle, {}, t, {.activation = activation});
    return y;
  });
  output_size_ = out;
}

void Head::AddLayerNorm(Checkpoint& file, const Names& names, double epsilon) {
  const Array scale = file.Dense(names.weight, {output_size_});
  const Array shift = names.bias.empty() ? Array() : file.Dense(names.bias, {output_size_});
  layers_.emplace_back([=](const Handle& handle, const Array& x) {
    LayerNorm::Call(handle, {}, {.x = x, .scale = scale, .shift = shift, .y = x},
                    {.epsilon = epsilon});
    return x;
  });
}

void Head::AddNormalizing() {
  layers_.emplace_back([](const Handle&, const Array& x) {
    for (int64_t row = 0; row < x.shape[0]; ++row)
      Normalize(std::span(x.pointer<float>(row), x.shape[1]));
    return x;
  });
}

Array Head::operator()(const Handle& handle, Array x) const {
  for (const auto& layer : layers_) x = layer(handle, x);
  return x;
}

Activation ActivationNamed(std::string_view name) {
  const auto& names = FindOption(Linear::description(), "activation")->choices;
  const auto found = std::ranges::find(names, name);
  Require(found != names.end(), "there is no activation named ", name);
  return static_cast<Activation>(found - names.begin());
}

Activation ActivationOfClass(const Json& path) {
  using enum Activation;
  constexpr std::pair<std::string_view, Activation> kClasses[] = {
      {".Identity", kNone}, {".Tanh", kTanh}, {".Sigmoid", kSigmoid},
      {".ReLU", kRelu},     {".GELU", kGelu}, {".SiLU", kSilu}};
  for (const auto& [end, activation] : kClasses) {
    if (path.Text().starts_with("torch.nn.") && path.Text().ends_with(end)) return activation;
  }
  FailToSupport(path, path.Text());
}

}  // namespace seqfuse::models
