#include "base/fail.h"
#include "models/recurrent_network.h"

namespace seqfuse {
namespace {

constexpr const char* kName = "recurrent model";

void CheckInput(const Tensor& x, const RecurrentSizes& sizes) {
  Require(x.dtype == DType::kFloat32 && (x.ndim() == 2 || x.ndim() == 3) &&
              x.shape[-1] == sizes.input_size,
          kName, ": x must be float32[steps, batch, ", sizes.input_size, "] or float32[steps, ",
          sizes.input_size, "], got ", x);
}

}  // namespace

RecurrentModel::RecurrentModel(const std::filesystem::path& file,
                               const RecurrentModelOptions& options)
    : network_(NamingErrors(
          kName, [&] { return std::make_shared<models::RecurrentNetwork>(file, options); })) {}

Array RecurrentModel::operator()(const Tensor& x, int threads) const {
  CheckInput(x, sizes());
  Shape shape = x.shape;
  shape[-1] = sizes().output_size();
  const Array y(DType::kFloat32, shape);
  Run({.x = x, .y = y}, threads);
  return y;
}

void RecurrentModel::Run(const SequenceBatch& given, int threads) const {
  CheckInput(given.x, sizes());
  Require(bool(given.y), kName, ": y is required");
  Require(sizes().kind == RecurrentKind::kLstm || !(given.cx || given.cy), kName,
          ": only an LSTM has cx and cy");
  // To the operators, a missing axis would be that of the steps.
  SequenceBatch batch = given;
  for (Tensor* tensor : {&batch.x, &batch.hx, &batch.cx, &batch.y, &batch.hy, &batch.cy}) {
    if (tensor->ndim() == 2) *tensor = tensor->Unsqueezed(1);
  }
  network_->WithOperator(
      batch, [&]<class Op>(std::type_identity<Op>, const auto& tensors, const auto& options) {
        Op::Call({.threads = threads}, {}, tensors, options);
      });
}

const RecurrentSizes& RecurrentModel::sizes() const { return network_->sizes; }

}  // namespace seqfuse
