#include "models/recurrent_network.h"

#include "models/checkpoint.h"

namespace seqfuse::models {
namespace {

// The keys of one module. Those of a cell have no layer's number.
class Keys {
 public:
  Keys(const Checkpoint& file, const std::optional<std::string>& prefix) {
    std::vector<std::string> found = file.PrefixesOf("weight_hh_l0");
    for (const std::string& cell : file.PrefixesOf("weight_hh")) found.push_back(cell);
    Require(!found.empty(), file.name(), " has no tensor named weight_hh_l0, under any prefix");
    if (prefix) {
      prefix_ = prefix->empty() || prefix->ends_with('.') ? *prefix : *prefix + '.';
      Require(std::ranges::find(found, prefix_) != found.end(), file.name(),
              " has no tensor named ", prefix_, "weight_hh_l0; prefix must be one of ",
              Listed(found));
    } else {
      Require(found.size() == 1, file.name(), " holds several recurrent modules; give one of ",
              Listed(found), " as the prefix");
      prefix_ = found[0];
    }
    is_cell_ = !file.Has(prefix_ + "weight_hh_l0");
  }

  const std::string& prefix() const { return prefix_; }
  bool is_cell() const { return is_cell_; }
  std::string operator()(const char* name, int64_t layer = 0, int64_t direction = 0) const {
    if (is_cell_) return prefix_ + name;
    return Concat(prefix_, name, "_l", layer, direction == 1 ? "_reverse" : "");
  }

 private:
  std::string prefix_;
  bool is_cell_;
};

RecurrentSizes SizesOf(const Checkpoint& file, const Keys& key) {
  const Shape& recurrent = file.MatrixShape(key("weight_hh"));
  const bool projects = file.Has(key("weight_hr"));
  const int64_t hidden = projects ? file.MatrixShape(key("weight_hr"))[1] : recurrent[1];
  const int64_t gates = recurrent[0] % hidden == 0 ? recurrent[0] / hidden : 0;
  Require(gates == 4 || (!projects && (gates == 3 || gates == 1)), file.name(), ": ",
          key("weight_hh"), " has shape ", recurrent,
          ", which is that of no LSTM, GRU or RNN of hidden size ", hidden);
  Require(recurrent[1] <= hidden, file.name(), ": ", key("weight_hr"), " projects ", hidden,
          " values to more, ", recurrent[1]);
  int64_t layers = 1;
  while (!key.is_cell() && file.Has(key("weight_hh", layers))) ++layers;
  using enum RecurrentKind;
  return {.kind = gates == 4   ? kLstm
                  : gates == 3 ? kGru
                               : kRnn,
          .input_size = file.MatrixShape(key("weight_ih"))[1],
          .hidden_size = hidden,
          .h_size = recurrent[1],
          .num_layers = layers,
          .directions = !key.is_cell() && file.Has(key("weight_hh", 0, 1)) ? 2 : 1};
}

// python/seqfuse/torch/modules/_recorded_options.py writes them.
RecordedOptions OptionsOf(Checkpoint& file, const Keys& key, const RecurrentSizes& sizes) {
  const std::string name = key.prefix() + "_extra_state";
  if (!file.Has(name)) return {};
  const Array record = file.Dense(name, {6});
  const auto flag = [&](int64_t index, const char* option, bool can_have) {
    const float value = record.at<float>(index);
    Require(value == 0 || (value == 1 && can_have), file.name(), ": ", name, " has ", value,
            " for ", option, ", which this module cannot have");
    return value == 1;
  };
  RecordedOptions options = {
      .reverse = flag(0, "reverse", sizes.directions == 1 && !key.is_cell()),
      .reset_before = flag(1, "reset_before", sizes.kind == RecurrentKind::kGru)};
  const bool clips = flag(2, "cell_clip", sizes.kind == RecurrentKind::kLstm);
  options.cell_clip_nan = flag(3, "cell_clip_nan", clips);
  if (!clips) return options;
  const float low = record.at<float>(4), high = record.at<float>(5);
  Require(low <= high, file.name(), ": ", name, " clips the cell from ", low, " to ", high);
  options.cell_min = low, options.cell_max = high;
  return options;
}

// Whatever else a module holds, such as a norm, may be part of its recurrence.
void CheckAllRead(const Checkpoint& file, const Keys& key) {
  const auto unread =
      file.Unread([&](std::string_view name) { return name.starts_with(key.prefix()); });
  if (!unread) return;
  Fail<ErrorCode::kUnimplemented>(
      file.name(), " holds ", *unread, " in the recurrent module, and a plain one has no place ",
      "for it; if it is no part of the recurrence, save the file without it");
}

}  // namespace

RecurrentNetwork::RecurrentNetwork(const std::filesystem::path& path,
                                   const RecurrentModelOptions& options)
    : nonlinearity(options.nonlinearity.value_or(Nonlinearity::kTanh)) {
  Checkpoint file = Checkpoint::OfFile(path);
  const Keys key(file, options.prefix);
  sizes = SizesOf(file, key);
  recorded = OptionsOf(file, key, sizes);
  Require(nonlinearity == Nonlinearity::kTanh || sizes.kind == RecurrentKind::kRnn,
          "only an RNN has a choice of nonlinearity, and ", file.name(), " holds none");
  const int64_t gates = file.MatrixShape(key("weight_hh"))[0];
  const bool has_biases = file.Has(key("bias_ih")) || file.Has(key("bias_hh"));
  for (int64_t unit = 0; unit < sizes.units(); ++unit) {
    const int64_t layer = unit / sizes.directions, direction = unit % sizes.directions;
    const auto weight = [&](const char* name, int64_t out, int64_t in) {
      return file.Packed(key(name, layer, direction), {out, in}, options.precision);
    };
    const int64_t input = layer == 0 ? sizes.input_size : sizes.output_size();
    weight_ih.push_back(weight("weight_ih", gates, input));
    weight_hh.push_back(weight("weight_hh", gates, sizes.h_size));
    if (file.Has(key("weight_hr")))
      weight_hr.push_back(weight("weight_hr", sizes.h_size, sizes.hidden_size));
    if (!has_biases) continue;
    bias_ih.push_back(file.Dense(key("bias_ih", layer, direction), {gates}));
    bias_hh.push_back(file.Dense(key("bias_hh", layer, direction), {gates}));
  }
  CheckAllRead(file, key);
  Require(options.nonlinearity || sizes.kind != RecurrentKind::kRnn, file.name(),
          " holds an RNN, whose nonlinearity no state_dict records; load it with the nonlinearity ",
          "that the module had: 'tanh', which is PyTorch's default, or 'relu'");
}

const char* NameOf(RecurrentKind kind) {
  return std::array{"lstm", "gru", "rnn"}.at(static_cast<size_t>(kind));
}

Nonlinearity NonlinearityNamed(std::string_view name) {
  Require(name == "tanh" || name == "relu", "nonlinearity must be 'tanh' or 'relu', got '", name,
          "'");
  return name == "tanh" ? Nonlinearity::kTanh : Nonlinearity::kRelu;
}

}  // namespace seqfuse::models
