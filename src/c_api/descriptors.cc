// Operation descriptors.
#include <cmath>

#include "c_api/support.h"
#include "ops/registry.h"

namespace seqfuse::c_api {
namespace {

using detail::Description;
using detail::Option;

void SetKind(seqfuse_op_desc& desc, seqfuse_prop_kind_t prop_kind) {
  Require(Range{0, seqfuse_backward_data + 1}.contains(prop_kind), "there is no propagation kind ",
          prop_kind);
  desc.prop_kind = prop_kind;
  Require(desc.backward != nullptr || !desc.is_backward(), desc.forward->name,
          " has no backward pass");
}

void SetTensor(seqfuse_op_desc_t desc, const char* name, const Tensor& layout) {
  NamingErrors(NotNull(desc, "desc")->forward->name,
               [&] { desc->CheckName(NotNull(name, "name")); });
  desc->tensors[name] = layout;
}

const Option& FindOption(seqfuse_op_desc_t desc, const char* name) {
  const auto& options = NotNull(desc, "desc")->forward->options;
  const auto found =
      std::ranges::find(options, std::string_view(NotNull(name, "option")), &Option::name);
  Require(found != options.end(), desc->forward->name, ": there is no option named ", name);
  return *found;
}

}  // namespace

std::unique_ptr<seqfuse_op_desc> NewDescriptor(std::string_view op, seqfuse_prop_kind_t prop_kind) {
  const Description* forward = detail::FindOperator(op);
  Require(forward != nullptr && !forward->is_backward(), "there is no operator named ", op);
  auto desc = std::make_unique<seqfuse_op_desc>();
  *desc = {{forward, detail::BackwardOf(*forward)}, {}, forward->new_options(nullptr)};
  SetKind(*desc, prop_kind);
  return desc;
}

}  // namespace seqfuse::c_api

using namespace seqfuse;
using namespace seqfuse::c_api;

seqfuse_status_t seqfuse_op_desc_create(seqfuse_op_desc_t* desc, const char* op,
                                        seqfuse_prop_kind_t prop_kind) {
  return Guarded([&] {
    NotNull(desc, "desc");
    *desc = NewDescriptor(NotNull(op, "op"), prop_kind).release();
  });
}

seqfuse_status_t seqfuse_op_desc_clone(seqfuse_op_desc_t* desc, seqfuse_op_desc_t from,
                                       seqfuse_prop_kind_t prop_kind) {
  return Guarded([&] {
    NotNull(desc, "desc");
    auto copy = std::make_unique<seqfuse_op_desc>(*NotNull(from, "from"));
    copy->options = from->forward->new_options(from->options.get());
    SetKind(*copy, prop_kind);
    *desc = copy.release();
  });
}

void seqfuse_op_desc_destroy(seqfuse_op_desc_t desc) { delete desc; }

seqfuse_status_t seqfuse_op_desc_set_tensor(seqfuse_op_desc_t desc, const char* name,
                                            const seqfuse_memory_desc_t* memory) {
  return Guarded([&] { SetTensor(desc, name, memory != nullptr ? FromC(*memory) : Tensor()); });
}

seqfuse_status_t seqfuse_op_desc_want_tensor(seqfuse_op_desc_t desc, const char* name) {
  return Guarded([&] { SetTensor(desc, name, kAllocate); });
}

seqfuse_status_t seqfuse_op_desc_set_number(seqfuse_op_desc_t desc, const char* option,
                                            double value) {
  return Guarded([&] {
    const detail::Option& field = FindOption(desc, option);
    const bool is_flag = std::holds_alternative<bool>(field.type);
    const bool is_real = std::holds_alternative<double>(field.type);
    const bool fits = is_flag ? value == 0 || value == 1
                              : value == std::trunc(value) && std::abs(value) <= 0x1p53;
    Require(field.choices.empty() && (is_real || fits), desc->forward->name, ": ", option,
            " must be ", field.Expectation(), ", got ", value);
    using Value = detail::OptionValue;
    field.set(desc->options.get(), is_real   ? Value(value)
                                   : is_flag ? Value(value == 1)
                                             : Value(static_cast<int64_t>(value)));
    desc->training_is_set |= field.is_training;
  });
}

seqfuse_status_t seqfuse_op_desc_set_choice(seqfuse_op_desc_t desc, const char* option,
                                            const char* value) {
  return Guarded([&] {
    const detail::Option& field = FindOption(desc, option);
    const auto found = std::ranges::find(field.choices, std::string_view(NotNull(value, "value")));
    Require(found != field.choices.end(), desc->forward->name, ": ", option, " must be ",
            field.Expectation(), ", got '", value, "'");
    field.set(desc->options.get(), int64_t{found - field.choices.begin()});
  });
}
