// Describes, plans and executes problems through the C ABI, for libFuzzer. The descriptions only
// suggest names and shapes, so that most inputs are a mistake or two away from a valid problem.
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "base/scalar.h"
#include "base/weight_format.h"
#include "c_api/support.h"
#include "ops/registry.h"

namespace seqfuse::test {
namespace {

using detail::Slot;

// The fuzzer's bytes as decisions. Zeros, which also follow the last byte, give a plain problem.
class Choices {
 public:
  Choices(const uint8_t* data, size_t size) : rest_(data, size) {}

  uint8_t Byte() { return Raw<uint8_t>(); }
  bool Often() { return Byte() >= 128; }
  bool Rarely() { return Byte() >= 248; }
  template <class T>
  T Raw() {
    T value{};
    const size_t count = std::min(sizeof(T), rest_.size());
    std::copy_n(rest_.data(), count, reinterpret_cast<uint8_t*>(&value));
    rest_ = rest_.subspan(count);
    return value;
  }
  // Small, or next to a power of two, or anything.
  int64_t Integer() {
    const uint8_t byte = Byte();
    if (byte < 224) return (byte + 2) % 7;
    return byte < 254 ? (int64_t{1} << Byte() % 63) + byte % 3 - 1 : Raw<int64_t>();
  }

 private:
  std::span<const uint8_t> rest_;
};

void Check(bool condition) {
  if (!condition) std::abort();
}

// No mistake of the caller's is a runtime error, and each has a message.
bool Succeeded(seqfuse_status_t status) {
  Check(status == seqfuse_success ||
        (status < seqfuse_out_of_memory && *seqfuse_last_error() != 0));
  return status == seqfuse_success;
}

void SetOptions(Choices& choices, seqfuse_op_desc_t desc) {
  for (const detail::Option& option : desc->forward->options) {
    const std::string name(option.name);
    const auto* count = std::get_if<int64_t>(&option.type);
    const bool required =
        option.get(desc->options.get()) == detail::OptionValue(int64_t{0}) && option.low > 0;
    if (!required && choices.Byte() < 192) continue;
    if (!option.choices.empty()) {
      const std::string choice(option.choices[choices.Byte() % option.choices.size()]);
      Check(Succeeded(seqfuse_op_desc_set_choice(desc, name.c_str(), choice.c_str())));
      continue;
    }
    const double number = choices.Rarely()   ? choices.Raw<double>()
                          : count != nullptr ? double(choices.Integer())
                                             : (choices.Byte() % 3) / 2.0;
    Succeeded(seqfuse_op_desc_set_number(desc, name.c_str(), number));
  }
}

void Mutate(Choices& choices, seqfuse_memory_desc_t& memory) {
  const int axis = choices.Byte() % seqfuse_max_ndims;
  switch (choices.Byte() % 6) {
    case 0:
      memory.dims[axis] = choices.Integer();
      break;
    case 1:
      memory.strides[axis] = choices.Integer();
      break;
    case 2:
      memory.strides[axis] = static_cast<int64_t>(-static_cast<uint64_t>(memory.strides[axis]));
      break;
    case 3:
      memory.ndims = choices.Byte() % 11 - 1;
      break;
    case 4:
      memory.data_type = choices.Byte() % 9;
      break;
    default:
      memory.flags = choices.Byte() % 24;
  }
}

class Describer {
 public:
  Describer(Choices& choices, seqfuse_op_desc_t desc)
      : choices_(choices), desc_(desc), extents_(desc->forward->extent_names) {
    for (int axes = choices.Byte() % 4; axes > 0; --axes) leading_.push_back(choices.Integer());
    data_ = seqfuse_f16 + (choices.Byte() + 2) % 4;
    // Planning with no tensors fails at the first option that is wrong, or else at the first
    // tensor.
    seqfuse_plan_t plan = nullptr;
    Check(!Succeeded(seqfuse_plan_create(&plan, desc, -1)));
    if (desc->forward->bind_options && std::strstr(seqfuse_last_error(), " is required")) {
      desc->forward->bind_options(desc->options.get(), extents_);
    }
  }

  void Describe(const Slot& slot) {
    const bool required = slot.role == detail::Role::kInput && !slot.has(detail::kOptional);
    if (required ? choices_.Rarely() : choices_.Byte() < 192) return;
    const int64_t entries = slot.is_list ? std::clamp<int64_t>(Extent(slot.length), 0, 300) : 1;
    for (int64_t entry = 0; entry < entries; ++entry) {
      const std::string name = slot.EntryName(choices_.Rarely() ? choices_.Byte() : entry);
      if (slot.role != detail::Role::kInput && !choices_.Often()) {
        Succeeded(seqfuse_op_desc_want_tensor(desc_, name.c_str()));
        continue;
      }
      seqfuse_memory_desc_t memory = Layout(slot);
      Succeeded(seqfuse_op_desc_set_tensor(desc_, name.c_str(), &memory));
      if (!slot.differentiable() || !choices_.Rarely()) continue;
      Mutate(choices_, memory);
      Succeeded(seqfuse_op_desc_set_tensor(desc_, ("grad." + name).c_str(),
                                           choices_.Often() ? nullptr : &memory));
    }
  }

  seqfuse_memory_desc_t Layout(const Slot& slot) {
    std::vector<int64_t> dims = slot.has_leading ? leading_ : std::vector<int64_t>();
    for (const detail::Axis& axis : slot.axes) dims.push_back(Extent(axis));
    const seqfuse_data_type_t type = slot.kind < detail::Kind::kAccumulator    ? data_
                                     : slot.kind == detail::Kind::kAccumulator ? seqfuse_f32
                                     : slot.kind < detail::Kind::kBool         ? seqfuse_s64
                                                                               : seqfuse_bool;
    seqfuse_memory_desc_t memory = {};
    Succeeded(seqfuse_memory_desc_init(&memory, static_cast<int32_t>(dims.size()), dims.data(),
                                       type, nullptr));
    while (choices_.Rarely()) Mutate(choices_, memory);
    return memory;
  }

 private:
  int64_t Extent(const detail::Axis& axis) {
    for (const int choice : axis.choices) {
      if (const auto& known = extents_.values[choice]) return *known;
    }
    const int64_t extent = choices_.Integer();
    if (!axis.choices.empty()) extents_.values[axis.choices[0]] = extent;
    return extent;
  }

  Choices& choices_;
  seqfuse_op_desc_t desc_;
  detail::Extents extents_;
  std::vector<int64_t> leading_;
  seqfuse_data_type_t data_;
};

// Exactly the bytes that a tensor spans, so that AddressSanitizer sees any step outside them.
struct Buffer {
  std::vector<uint8_t> bytes;
  int64_t origin = 0;
};

// Nothing if it is too large to be quick.
std::optional<Buffer> BufferFor(Choices& choices, const seqfuse_memory_desc_t& memory) {
  const Tensor layout = c_api::FromC(memory);
  double elements = 1;
  Range span = {0, 1};
  for (int axis = 0; axis < layout.ndim(); ++axis) {
    elements *= double(std::max<int64_t>(layout.shape[axis], 1));
    const int64_t reach =
        layout.shape[axis] > 1 ? (layout.shape[axis] - 1) * layout.strides[axis] : 0;
    (reach < 0 ? span.begin : span.end) += reach;
  }
  if (layout.format.packed()) span = {0, DivideUp(PackedBytes(layout), SizeOf(layout.dtype))};
  if (elements > 4096 || span.size() > 65536) return {};
  if (layout.size() == 0) return Buffer();
  const int64_t size = SizeOf(layout.dtype);
  Buffer buffer = {std::vector<uint8_t>(span.size() * size), -span.begin * size};
  for (int64_t i = 0; i < span.size() && choices.Often(); ++i) {
    const int64_t bits = IsFloat(layout.dtype) ? choices.Raw<int64_t>() : choices.Integer();
    std::memcpy(&buffer.bytes[i * size], &bits, size);
    if (layout.dtype == DType::kBool) buffer.bytes[i] &= 1;
  }
  return buffer;
}

void Execute(Choices& choices, seqfuse_plan_t plan) {
  seqfuse_handle_t handle = {.threads = choices.Rarely() ? choices.Byte() % 5 - 1 : 1};
  size_t bytes = 0;
  Succeeded(seqfuse_plan_workspace_size(plan, choices.Raw<int16_t>(), &bytes));
  if (Succeeded(seqfuse_plan_workspace_size(plan, handle.threads, &bytes)) && bytes > 16 << 20)
    return;
  std::map<std::string, Buffer> buffers;
  std::vector<seqfuse_arg_t> args;
  while (const char* name = seqfuse_plan_tensor_name(plan, static_cast<int32_t>(args.size()))) {
    seqfuse_memory_desc_t memory;
    Check(Succeeded(seqfuse_plan_query_tensor(plan, name, &memory)));
    std::optional<Buffer> made = BufferFor(choices, memory);
    if (!made) return;
    Buffer& buffer = buffers[name] = std::move(*made);
    const bool null = choices.Rarely() != (std::strcmp(name, "saved_plan") == 0);
    args.push_back({name, null ? nullptr : buffer.bytes.data() + buffer.origin});
  }
  handle.workspace_size_in_bytes = choices.Rarely() ? bytes / 2 : bytes;
  const Array workspace(DType::kBool, {static_cast<int64_t>(handle.workspace_size_in_bytes)});
  handle.workspace = workspace.data;

  const std::map<std::string, Buffer> before = buffers;
  if (Succeeded(seqfuse_execute(plan, &handle, static_cast<int32_t>(args.size()), args.data())))
    return;
  for (const auto& [name, buffer] : buffers) Check(buffer.bytes == before.at(name).bytes);
}

// Layer norm's own initialisers, and packing.
seqfuse_op_desc_t FromMemoryDescriptors(Choices& choices, seqfuse_prop_kind_t kind) {
  std::array<seqfuse_memory_desc_t, 2> memory = {};
  const std::array<int64_t, 2> dims = {choices.Integer(), choices.Integer()};
  for (int i = 0; i < 2; ++i) {
    Succeeded(seqfuse_memory_desc_init(&memory[i], 2 - i, dims.data(), seqfuse_f32, nullptr));
    while (choices.Often()) Mutate(choices, memory[i]);
  }
  const seqfuse_memory_desc_t* data = memory.data();
  const seqfuse_memory_desc_t* statistics = choices.Often() ? &memory[1] : nullptr;
  size_t bytes = 0;
  if (Succeeded(seqfuse_pack_weight(data, nullptr, nullptr, nullptr, &bytes)) && bytes < 1 << 20) {
    if (std::optional<Buffer> weight = BufferFor(choices, *data)) {
      std::vector<uint8_t> packed(bytes);
      seqfuse_memory_desc_t described;
      Succeeded(seqfuse_pack_weight(data, weight->bytes.data() + weight->origin, &described,
                                    packed.data(), &bytes));
    }
  }
  const auto epsilon = choices.Raw<float>();
  const uint32_t flags = choices.Byte() % 17;
  seqfuse_op_desc_t desc = nullptr;
  Succeeded(
      kind < seqfuse_backward
          ? seqfuse_layer_norm_forward_desc_init(&desc, kind, data, statistics, epsilon, flags)
          : seqfuse_layer_norm_backward_desc_init(&desc, kind, choices.Often() ? data : nullptr,
                                                  data, statistics, epsilon, flags));
  return desc;
}

seqfuse_op_desc_t FromNames(Choices& choices, const std::string& op, seqfuse_prop_kind_t kind) {
  seqfuse_op_desc_t desc = nullptr;
  if (!Succeeded(seqfuse_op_desc_create(&desc, op.c_str(), kind))) return nullptr;
  SetOptions(choices, desc);
  Describer describer(choices, desc);
  for (const Slot& slot : desc->forward->slots) describer.Describe(slot);
  if (choices.Rarely()) {
    auto name = choices.Raw<std::array<char, 24>>();
    name.back() = 0;
    Succeeded(seqfuse_op_desc_want_tensor(desc, name.data()));
  }
  return desc;
}

void Fuzz(Choices choices) {
  const auto operators = detail::PublicOperators();
  const size_t op = choices.Byte() % (operators.size() + 1);
  const seqfuse_prop_kind_t kind = choices.Byte() % 5;
  const int32_t implementation = choices.Rarely() ? choices.Byte() % 7 - 2 : -1;
  seqfuse_op_desc_t desc = op < operators.size() ? FromNames(choices, operators[op]->name, kind)
                                                 : FromMemoryDescriptors(choices, kind);
  seqfuse_plan_t plan = nullptr;
  if (Succeeded(seqfuse_plan_create(&plan, desc, implementation))) Execute(choices, plan);
  seqfuse_plan_destroy(plan);
  seqfuse_op_desc_destroy(desc);
}

}  // namespace
}  // namespace seqfuse::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  seqfuse::test::Fuzz({data, size});
  return 0;
}
