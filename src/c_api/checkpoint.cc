// Checkpoints, and plans that own their parameters.
#include "seqfuse/checkpoint.h"

#include "base/arithmetic.h"
#include "c_api/support.h"

using namespace seqfuse;
using namespace seqfuse::c_api;

// NOLINTNEXTLINE(readability-identifier-naming)
struct seqfuse_checkpoint : Checkpoint {};

seqfuse_status_t seqfuse_checkpoint_open(seqfuse_checkpoint_t* checkpoint, const char* path) {
  return Guarded([&] {
    NotNull(checkpoint, "checkpoint");
    *checkpoint = new seqfuse_checkpoint{Checkpoint(NotNull(path, "path"))};
  });
}

void seqfuse_checkpoint_destroy(seqfuse_checkpoint_t checkpoint) { delete checkpoint; }

const char* seqfuse_checkpoint_tensor_name(seqfuse_checkpoint_t checkpoint, int32_t index) {
  if (checkpoint == nullptr || !Range{0, std::ssize(checkpoint->names())}.contains(index))
    return nullptr;
  return checkpoint->names()[index].c_str();
}

seqfuse_status_t seqfuse_checkpoint_read(seqfuse_checkpoint_t checkpoint, const char* name,
                                         const char* precision, seqfuse_memory_desc_t* desc,
                                         void** data) {
  return Guarded([&] {
    NotNull(checkpoint, "checkpoint"), NotNull(name, "name"), NotNull(data, "data");
    const Array copy = precision != nullptr
                           ? checkpoint->ReadPacked(name, PrecisionOrExact(precision))
                           : checkpoint->Read(name);
    *NotNull(desc, "desc") = ToC(copy);
    *data = copy.data;
  });
}

seqfuse_status_t seqfuse_checkpoint_plan_linear(seqfuse_plan_t* plan,
                                                seqfuse_checkpoint_t checkpoint, const char* module,
                                                int64_t rows, int64_t in, int64_t out,
                                                const char* activation, const char* precision) {
  std::unique_ptr<seqfuse_op_desc> desc;
  std::vector<float> x, y;
  seqfuse_status_t status = Guarded([&] {
    NotNull(plan, "plan"), NotNull(checkpoint, "checkpoint");
    const std::string prefix = Concat(NotNull(module, "module"), *module != 0 ? "." : "");
    const std::string weight = prefix + "weight", bias = prefix + "bias";
    const Shape stored = checkpoint->ShapeOf(weight), expected = {out, in};
    Require(stored == expected, weight, " must have shape ", expected, ", got ", stored);
    Require(rows > 0, "rows must be at least 1, got ", rows);

    desc = NewDescriptor("linear", seqfuse_forward_inference);
    const auto own = [&](const char* name, const Array& array) {
      desc->tensors[name] = desc->owned.emplace_back(array);
    };
    own("weight", checkpoint->ReadPacked(weight, PrecisionOrExact(precision)));
    if (checkpoint->Has(bias)) own("bias", checkpoint->Read(bias));
    x.resize(CheckedProduct({rows, in})), y.resize(CheckedProduct({rows, out}));
    desc->tensors["x"] = Tensor(nullptr, DType::kFloat32, {rows, in});
  });
  if (status == seqfuse_success && activation != nullptr)
    status = seqfuse_op_desc_set_choice(desc.get(), "activation", activation);
  seqfuse_plan_t made = nullptr;
  if (status == seqfuse_success) status = seqfuse_plan_create(&made, desc.get(), -1);
  const seqfuse_arg_t zeros[] = {{"x", x.data()}, {"y", y.data()}};
  if (status == seqfuse_success) status = seqfuse_execute(made, nullptr, 2, zeros);
  status == seqfuse_success ? void(*plan = made) : seqfuse_plan_destroy(made);
  return status;
}
