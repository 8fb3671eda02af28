// An operator, as data. The checks, the plan key, output allocation, the backward operator and the
// bindings are all derived from this one description.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <typeinfo>
#include <variant>
#include <vector>

#include "plan/gpu.h"
#include "plan/implementation.h"
#include "seqfuse/operator.h"

namespace seqfuse::detail {

enum class Role : uint8_t {
  kInput,
  kOutput,
  kSaved,  // Written by forward, if it is given, and read by backward.
};

// The dtypes that a slot takes. The first kData tensor sets the data's dtype.
enum class Kind : uint8_t {
  kData,
  kDataOrFloat32,  // Small parameters and states, which may be wider than 16-bit data.
  kAccumulator,    // float32, or float64 with float64 data.
  kIndex,          // int32 or int64.
  kInt64,
  kBool,
  kFlag,  // Any dtype; non-zero is true.
};

enum Trait : uint32_t {
  kOptional = 1 << 0,
  kConstant = 1 << 1,     // Has no gradient.
  kBroadcast = 1 << 2,    // Any axis may have extent 1.
  kWeight = 1 << 3,       // The matrix kernel reads it in either order, or packed.
  kForwardOnly = 1 << 4,  // An input that backward does not read.
  kKept = 1 << 5,         // An output that backward reads.
  kUpdated = 1 << 6,      // An input that is written to, if Description::updates says so.
  kLearned = 1 << 7,      // A parameter, as opposed to data.
  kSeed = 1 << 8,         // Dropout's.
  kStamp = 1 << 9,        // See Stamp.
  kLengths = 1 << 10,     // The lengths of sequences, or their offsets.
  kCache = 1 << 11,       // State that one call hands to the next, perhaps in place.
  kOfNorm = 1 << 12,      // A norm's scale or shift.
  kChecked = 1 << 13,     // A forward call has checked its values.
  kCpuOnly = 1 << 14,     // The GPU's kernels do not know it, so they refuse a call that gives it.
  kOpaque = 1 << 15,      // Only handed on to a part, which checks its shape and reads its format.
  kNarrows = 1 << 16,     // Saved in bfloat16, if the call's products on a CPU may round to that.
};

// One axis of a shape pattern: the first of `choices` that is known. See Slot::pattern.
struct Axis {
  std::vector<int> choices;  // Indices into Description::extent_names. Empty: any extent.
  std::optional<int64_t> otherwise;
};

struct Slot {
  std::string name;
  size_t offset;  // Within the Tensors struct.
  bool is_list;
  Role role;
  Kind kind;
  // Names of extents, which options or tensors bind. "batch?" may be left out, "a|b|0" is the
  // first that is bound, "_" is anything, "..." is any leading axes, and "layers: " is the length
  // of a list.
  std::string_view pattern;
  unsigned traits = 0;
  std::string like_name;  // When allocated, takes this slot's dtype and order of axes.
  std::string in_place;   // The slots that it may be identical to.

  Slot Like(std::string_view slot) &&;
  Slot InPlace(std::string_view slots) &&;

  bool has(Trait trait) const { return (traits & trait) != 0; }
  bool differentiable() const {
    return kind <= Kind::kAccumulator && role != Role::kSaved && !has(kConstant);
  }

  // The slot's entries within a Tensors struct; a plain slot has one, perhaps left out.
  TensorList In(const void* tensors) const {
    const void* field = static_cast<const std::byte*>(tensors) + offset;
    return is_list ? static_cast<const TensorList*>(field)->borrowed()
                   : TensorList(static_cast<const Tensor*>(field), 1);
  }
  // Points a list slot at `storage`, which then holds the entries. Returns them, writable.
  std::span<Tensor> Writable(void* tensors, std::span<Tensor> storage,
                             Ownership of_storage = {}) const {
    void* field = static_cast<std::byte*>(tensors) + offset;
    if (!is_list) return {static_cast<Tensor*>(field), 1};
    (*static_cast<TensorList*>(field) = storage).ownership = std::move(of_storage);
    return storage;
  }
  std::string EntryName(size_t entry) const;

  // Filled in by Description::Finish().
  std::vector<Axis> axes;
  Axis length;
  bool has_leading = false;
  int optional_axis = -1;
  int like = -1;
  bool is_gradient = false;  // It has the very shape of `like`.
};

using OptionValue = std::variant<std::monostate, bool, int64_t, double>;

struct Option {
  std::string_view name;
  std::function<OptionValue(const void* options)> get;
  std::function<void(void* options, OptionValue)> set;
  OptionValue type;  // A value of the type it holds.
  bool may_be_unset = false;
  double low = 0;  // The range that it lies in, ends included.
  double high = 1;
  std::vector<std::string_view> choices;  // For an enum, the names of its values.
  bool is_training = false;               // The switch that turns dropout on.
  bool allows_bfloat16 = false;           // The switch that lets products round their operands.
  std::vector<OptionValue> cpu_only;      // The values that the GPU's kernels refuse.

  std::string Expectation() const;  // "an integer", for messages.
};

// The extents of one call, by name.
class Extents {
 public:
  static constexpr int kCapacity = 32;

  explicit Extents(const std::vector<std::string>& names) : names_(&names) {}
  void Set(std::string_view name, int64_t extent);

  std::array<std::optional<int64_t>, kCapacity> values;
  std::optional<Shape> leading;  // What "..." stands for.

 private:
  const std::vector<std::string>* names_;
};

// An entry of a slot.
struct Place {
  int slot;
  size_t entry;
  bool operator==(const Place&) const = default;
};

struct Description {
  std::string name;
  std::vector<Slot> slots;
  std::vector<Option> options;
  std::vector<Implementation> implementations;  // In order of preference.
  std::vector<GpuKernels> gpu_kernels;          // The plain ones, and then any variant.
  const Description* forward = nullptr;         // Of a backward operator.

  // Each hook may be empty. The backward operator shares them, so they allow for absent outputs.
  std::function<void(const void* options, Extents&)> bind_options;
  // For extents that take arithmetic. A tracer's symbols cannot pass through it.
  std::function<void(const void* tensors, const void* options, Extents&)> bind_tensors;
  std::function<bool(const void* options)> updates;
  Sharding (*sharding)(const void* options) = nullptr;
  std::function<void(const void* tensors, const void* options)> check;       // Reads no data.
  std::function<void(const void* tensors, const void* options)> check_data;  // Before each run.

  // A default-constructed struct, or a copy of `from`.
  std::shared_ptr<void> (*new_options)(const void* from) = nullptr;
  std::shared_ptr<void> (*new_tensors)(const void* from) = nullptr;
  std::shared_ptr<const void> no_tensors;  // With everything left out.
  size_t tensors_size = 0;
  const std::type_info* tensors_type = nullptr;

  std::vector<std::string> extent_names;

  // The forward operator's uses in place that destroy an input which backward reads.
  struct Overwrite {
    Slot output, input;
  };
  std::vector<Overwrite> overwrites;

  // Parses the patterns and resolves the names. Throws if one of them is not a slot's.
  void Finish();
  int Find(std::string_view slot) const;          // -1 if there is none.
  Place FindEntry(std::string_view entry) const;  // By Slot::EntryName(). Throws if there is none.
  // The name of a tensor or an option that keeps this call off a GPU, or nothing.
  std::string_view CpuOnlyArgument(const void* tensors, const void* values) const;
  // Whether data of this dtype, or an option, lets products round their operands to bfloat16.
  bool AllowsBFloat16(DType data, const void* values) const;
  bool is_backward() const { return forward != nullptr; }
};

// Whether `word` is in a list that is separated by spaces.
bool Mentions(std::string_view list, std::string_view word);

// The slots and hooks of the backward operator; its structs and implementations remain to be set.
Description DeriveBackward(const Description& forward);

}  // namespace seqfuse::detail
