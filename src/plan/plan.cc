#include "plan/plan.h"

#include <alloca.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/overlap.h"
#include "base/weight_format.h"
#include "plan/gpu.h"
#include "plan/scratch.h"
#include "plan/signature.h"
#include "platform/team.h"

namespace seqfuse::detail {
namespace {

const bool kTracing = []() noexcept {
  const char* setting = std::getenv("SEQFUSE_TRACE");
  return setting != nullptr && std::strcmp(setting, "1") == 0;
}();

// On a GPU it comes from a pool, and goes back there once the stream is done with it.
std::shared_ptr<void> BorrowedWorkspace(size_t bytes, void* stream) {
  return {Gpu::Get().Borrow(bytes, stream),
          [stream](void* memory) { Gpu::Get().Return(memory, stream); }};
}

// Enough for the tensors of a 40-layer encoder's backward pass. Any more go on the heap.
constexpr size_t kMaxStackBytes = size_t{256} << 10;

Range SpannedBytes(const Tensor& tensor) {
  if (tensor.size() == 0) return {};
  if (tensor.format.packed()) return {0, PackedBytes(tensor)};
  Range span = {0, 1};
  for (int axis = 0; axis < tensor.ndim(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? span.begin : span.end) += reach;
  }
  return {span.begin * SizeOf(tensor.dtype), span.end * SizeOf(tensor.dtype)};
}

bool SameStrides(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool SameLayout(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.device == b.device && a.format == b.format && a.shape == b.shape &&
         SameStrides(a, b);
}

// Backward holds the forward call's outputs too, if the caller passed them on.
void CheckInputsSurvive(const Description& description, const void* tensors) {
  for (const auto& [output, input] : description.overwrites) {
    const Tensor &written = output.In(tensors)[0], &read = input.In(tensors)[0];
    Require(!written || !read || written.data != read.data || read.size() == 0, output.name,
            " overwrites ", input.name, ", which backward reads; to train, give ", output.name,
            " memory of its own");
  }
}

// The layout at another address. So a plan never keeps a call's memory alive.
Tensor At(Tensor view, void* data) {
  view.data = data;
  view.ownership = {};
  return view;
}

// A call that a Handle's poll makes finds the threads held already, and runs on them.
void OnHeldThreads(int threads, FunctionRef<void()> work) {
  constinit thread_local bool held = false;
  if (held) return work();
  struct Holding {
    Holding() { held = true; }
    ~Holding() { held = false; }
  } const holding;
  HoldThreads(threads, work);
}

}  // namespace

Plan::Plan(const Description& description, std::optional<int> implementation_index,
           const void* tensors, const void* options, Rounding rounding)
    : description_(description), options_(description.new_options(options)), rounding_(rounding) {
  const Signature signature(description, tensors, options);
  signature.Check();
  data_ = signature.data();
  device_ = signature.device();
  stamp_ = Stamp(description, tensors, options);
  if (description.sharding) sharding_ = description.sharding(options);
  Require(sharding_.nranks == 1 || sharding_.ring_id != -1, "nranks ", sharding_.nranks,
          " needs a ring_id");
  if (device_.type != DeviceType::kCpu) {
    if (const std::string_view name = description.CpuOnlyArgument(tensors, options); !name.empty())
      Fail<ErrorCode::kUnimplemented>("only the cpu has kernels for this ", name);
  }
  Choose(signature, implementation_index);

  for (const Slot& slot : description.slots) {
    const bool written = Writes(description, slot, options);
    const TensorList entries = slot.In(tensors);
    if (slot.is_list) list_entries_ += entries.size();
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      const Tensor& given = entries[entry];
      if (!given) continue;
      arguments_.push_back({.slot = &slot,
                            .entry = entry,
                            .entries = entries.size(),
                            .given = At(given, nullptr),
                            .read = !written || slot.role == Role::kInput,
                            .written = written,
                            .bytes = SpannedBytes(given)});
    }
  }
  PlanStages(signature);
  const auto* no_tensors = static_cast<const std::byte*>(description.no_tensors.get());
  seen_.assign(no_tensors, no_tensors + description.tensors_size);
  for (const Argument& argument : arguments_) {
    if (argument.slot->has(kSeed)) seed_ = &argument;
    if (!argument.slot->has(kOpaque))
      rounding_.precision = std::max(rounding_.precision, argument.given.format.precision);
    if (!argument.slot->is_list) argument.slot->Writable(seen_.data(), {})[0] = argument.stage.seen;
    trains_ |= argument.slot->role == Role::kSaved || argument.slot->has(kKept);
  }
  rounding_.allows_bfloat16 |=
      rounding_.precision != Precision::kExact || description.AllowsBFloat16(data_, options);

  const OnDevice current(device_);
  Context context;
  TakeAgreedSeed(context);
  context.planned_parts_ = &parts_;
  context.implementation_index_ = implementation_index_;
  Execute(context, tensors);
  scratch_ = {std::max(context.peak_.shared, context.used_.shared),
              std::max(context.peak_.per_thread, context.used_.per_thread)};

  // With less data the parts run on one thread each. A ring's waits, and the reference, are too
  // long for the other threads to spin through.
  constexpr int64_t kBytesWorthThreads = 256 << 10;
  const auto is_large = [](const Plan& plan) {
    return std::ranges::any_of(plan.arguments_, [](const Argument& argument) {
      return argument.bytes.size() >= kBytesWorthThreads;
    });
  };
  // A stack's weights are arguments of its parts alone.
  holds_threads_ = parts_.size() > 1 && device_.type == DeviceType::kCpu &&
                   sharding_.ring_id == -1 && data_ != DType::kFloat64 &&
                   (is_large(*this) ||
                    std::ranges::any_of(parts_, [&](const auto& part) { return is_large(*part); }));
}

void Plan::Choose(const Signature& signature, std::optional<int> forced) {
  const int count = static_cast<int>(description_.implementations.size());
  if (forced) {
    Require(0 <= *forced && *forced < count, "implementation_index must be from 0 to ", count - 1,
            ", got ", *forced);
  }
  for (int index = forced.value_or(0); index < (forced ? *forced + 1 : count); ++index) {
    const Implementation& implementation = description_.implementations[index];
    const Backend& backend = implementation.backend;
    if (backend.device != signature.device().type) continue;
    std::string_view refusal = backend.refusal(signature.data(), forced.has_value());
    if (refusal.empty()) refusal = implementation.WhyUnavailable();
    if (refusal.empty()) {
      implementation_index_ = index;
      return;
    }
    refusals_.append("; ").append(backend.name).append(" refused: ").append(refusal);
  }
  Fail<ErrorCode::kUnimplemented>("no implementation takes ", signature.data(), " on device ",
                                  signature.device(), refusals_);
}

void Plan::PlanStages(const Signature& signature) {
  const Implementation& implementation = description_.implementations[implementation_index_];
  const auto plan_with = [&](const Abilities& abilities) {
    for (Argument& argument : arguments_) {
      argument.stage = PlanStage(*argument.slot, argument.given,
                                 signature.ExpectedShape(*argument.slot, argument.entry),
                                 implementation.backend.staging, abilities);
    }
  };
  plan_with(implementation.abilities);
  // A result that went through 16-bit scratch before being added would be rounded twice.
  if (std::ranges::any_of(arguments_, [](const Argument& argument) {
        return argument.given.accumulate && SizeOf(argument.stage.inside.dtype) == 2;
      })) {
    Abilities in_float32 = implementation.abilities;
    in_float32.any_dtype = {};
    plan_with(in_float32);
  }
}

size_t Plan::WorkspaceSize(int threads) const {
  return scratch_.shared + CheckedProduct({scratch_.per_thread, ResolveThreads(threads)});
}

void Plan::CompareLayouts(const void* tensors, const auto& differs) const {
  auto argument = arguments_.begin();
  for (const Slot& slot : description_.slots) {
    const TensorList entries = slot.In(tensors);
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      const Tensor& given = entries[entry];
      if (argument != arguments_.end() && argument->slot == &slot && argument->entry == entry) {
        const Tensor& planned = (argument++)->given;
        if (!SameLayout(given, planned) || given.accumulate != planned.accumulate)
          differs(slot, entry, planned);
      } else if (given) {
        differs(slot, entry, Entry({}, 0));
      }
    }
    for (; argument != arguments_.end() && argument->slot == &slot; ++argument)
      differs(slot, argument->entry, argument->given);
  }
}

void Plan::CheckLayout(const void* tensors) const {
  CompareLayouts(tensors, [&](const Slot& slot, size_t entry, const Tensor& expected) {
    if (entry >= slot.In(tensors).size())
      Fail(slot.EntryName(entry), " is in the plan, but left out");
    const Tensor& given = slot.In(tensors)[entry];
    Fail(slot.EntryName(entry), " does not match the plan, which has ", expected, " with strides ",
         expected.strides, expected.accumulate ? ", added to" : "", "; got ", given,
         " with strides ", given.strides, given.accumulate ? ", added to," : "", " on ",
         given.device);
  });
}

bool Plan::Serves(const Description& description, const void* tensors, const void* options) const {
  if (&description != &description_) return false;
  bool same = true;
  CompareLayouts(tensors, [&](const auto&...) { same = false; });
  return same && std::ranges::all_of(description.options, [&](const Option& option) {
           return option.get(options) == option.get(options_.get());
         });
}

void Plan::CheckAddresses(const void* tensors, const Handle& handle) const {
  const auto address = [&](const Argument& argument) {
    return reinterpret_cast<intptr_t>(argument.In(tensors).data);
  };
  const Range workspace = Range{0, static_cast<int64_t>(handle.workspace_size_in_bytes)} +
                          reinterpret_cast<intptr_t>(handle.workspace);
  for (const Argument& argument : arguments_) {
    if (argument.bytes.empty()) continue;
    const intptr_t start = address(argument);
    if (start == 0) Fail(argument.name(), " has no data");

    if (!Intersect(argument.bytes + start, workspace).empty()) {
      Fail(argument.name(), " overlaps the workspace");
    }
    // On the CPU an input may lie at any address, as weights mapped from a safetensors file do.
    if (!argument.written && device_.type == DeviceType::kCpu) continue;
    if ((start & (SizeOf(argument.given.dtype) - 1)) != 0) Fail(argument.name(), " is misaligned");
    if (!argument.written) continue;
    if (argument.In(tensors).read_only) Fail(argument.name(), " is written to, but is read-only");
    for (const Argument& other : arguments_) {
      if (&other == &argument) continue;
      if (Intersect(argument.bytes + start, other.bytes + address(other)).empty()) continue;
      const bool in_place = start == address(other) && SameLayout(argument.given, other.given) &&
                            !argument.given.accumulate &&
                            Mentions(argument.slot->in_place, other.slot->name);
      if (!in_place && SharesMemory(argument.In(tensors), other.In(tensors))) {
        Fail(argument.name(), " overlaps ", other.name());
      }
    }
  }
}

void Plan::Check(const Handle& handle, const void* tensors, bool trains) const {
  CheckAddresses(tensors, handle);
  if (trains || trains_ || description_.is_backward()) CheckInputsSurvive(description_, tensors);
  stamp_.Check(tensors);  // First, since another plan's lengths may look out of range.
  // A GPU's kernels check the data themselves.
  if (description_.check_data && device_.type == DeviceType::kCpu)
    description_.check_data(tensors, options_.get());
}

void Plan::RunChecked(const Handle& handle, const void* tensors) const {
  const Ring ring(sharding_, handle.stream);
  const bool on_gpu = device_.type != DeviceType::kCpu;
  const OnDevice current(device_);
  Context context;
  context.threads_ = ResolveThreads(handle.threads);
  const size_t bytes = WorkspaceSize(context.threads_);
  std::shared_ptr<void> borrowed;
  void* workspace = handle.workspace;
  if (workspace != nullptr) {
    Require(handle.workspace_size_in_bytes >= bytes, "the workspace must have ", bytes,
            " bytes for ", context.threads_, " threads, got ", handle.workspace_size_in_bytes);
    Require(reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment == 0,
            "the workspace must be aligned to ", kWorkspaceAlignment, " bytes");
  } else if (bytes > 0) {
    borrowed = on_gpu ? BorrowedWorkspace(bytes, handle.stream)
                      : BorrowScratch(static_cast<int64_t>(bytes), context.threads_);
    workspace = borrowed.get();
  }
  context.per_thread_ = reinterpret_cast<intptr_t>(workspace);
  context.thread_stride_ = scratch_.per_thread;
  context.shared_ = context.per_thread_ + context.threads_ * scratch_.per_thread;
  context.stream_ = handle.stream;
  context.allow_tf32_ = handle.allow_tf32;
  context.poll_ = handle.poll;
  context.poll_state_ = handle.poll_state;
  context.ring_ = &ring;
  int64_t seed = 0;
  if (ring && seed_ != nullptr) {
    context.agreed_seed_ = on_gpu ? TakeAgreedSeed(context) : &seed;
    ring.AgreeOnSeed(seed_->In(tensors), context.agreed_seed_);
  }
  if (holds_threads_ && context.threads_ > 1) {
    OnHeldThreads(context.threads_, [&] { Execute(context, tensors); });
  } else {
    Execute(context, tensors);
  }
  stamp_.Write(tensors);
}

int64_t* Plan::TakeAgreedSeed(Context& context) const {
  return context.Shared<int64_t>(device_.type != DeviceType::kCpu && sharding_.ring_id != -1);
}

void Plan::Copy(const Context& context, const Tensor& from, const Tensor& to) const {
  if (device_.type != DeviceType::kCpu) return Gpu::Get().Copy(from, to, context.stream());
  CopyView(from, to, context.threads(),
           description_.implementations[implementation_index_].backend.copy);
}

void Plan::Execute(Context& context, const void* tensors) const {
  using Clock = std::chrono::steady_clock;
  const Implementation& implementation = description_.implementations[implementation_index_];
  const bool running = !context.planning();
  const auto start = kTracing ? Clock::now() : Clock::time_point();

  // The implementation's own Tensors struct, and its lists.
  void* seen = alloca(seen_.size());
  std::memcpy(seen, seen_.data(), seen_.size());
  const size_t list_bytes = list_entries_ * sizeof(Tensor);
  const auto heap = list_bytes > kMaxStackBytes
                        ? std::make_unique_for_overwrite<std::byte[]>(list_bytes)
                        : nullptr;
  auto* lists = static_cast<Tensor*>(heap ? heap.get() : alloca(list_bytes));

  std::span<Tensor> entries;
  const Slot* open_slot = nullptr;
  for (const Argument& argument : arguments_) {
    if (std::exchange(open_slot, argument.slot) != argument.slot) {
      const size_t count = open_slot->is_list ? argument.entries : 0;
      entries = open_slot->Writable(seen, {lists, count});
      lists = std::uninitialized_default_construct_n(lists, count);
    }
    const Stage& stage = argument.stage;
    void* given = running ? argument.In(tensors).data : nullptr;
    // An empty tensor may come with no address, but a kernel still steps from one row to the next.
    if (running && given == nullptr) given = reinterpret_cast<void*>(intptr_t{1} << 40);
    if (&argument == seed_ && context.agreed_seed_ != nullptr) given = context.agreed_seed_;
    Tensor& view = entries[argument.entry];
    if (open_slot->is_list) view = stage.seen;
    if (view) view.data = stage.copies ? context.Shared<std::byte>(stage.bytes) : given;
    if (running && stage.copies && (argument.read || view.accumulate)) {
      Copy(context, At(stage.outside, given), At(stage.inside, view.data));
    }
  }

  context.data_ = data_;
  context.rounding_ = rounding_;
  context.device_ = device_;
  context.sharded_ = sharding_.ring_id != -1;
  context.next_part_ = parts_.data();
  implementation.run(context, seen, options_.get());
  if (!running) return;

  for (const Argument& argument : arguments_) {
    const Stage& stage = argument.stage;
    if (!stage.copies || !argument.written) continue;
    Copy(context, At(stage.inside, argument.In(seen).data),
         At(stage.outside, argument.In(tensors).data));
  }
  if (kTracing) Trace(std::chrono::duration<double>(Clock::now() - start).count());
}

void Plan::Trace(double seconds) const {
  std::string shapes;
  for (const Argument& argument : arguments_) {
    if (argument.entry > 0 || argument.slot->role == Role::kSaved) continue;
    shapes += Concat(' ', argument.slot->name, '=', argument.given,
                     argument.stage.copies ? "(copied)" : "");
  }
  const std::string line = Concat("seqfuse: ", description_.name, " ran ",
                                  description_.implementations[implementation_index_].backend.name,
                                  " in ", seconds * 1e3, " ms:", shapes, refusals_, '\n');
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

}  // namespace seqfuse::detail

namespace seqfuse {

void Context::Run(const detail::Description& description, const void* tensors,
                  const void* options) {
  if (planning()) {
    // A model's layers are mostly alike. One plan for them all is quicker to make, and stays in
    // cache.
    const auto alike = std::ranges::find_if(*planned_parts_, [&](const auto& earlier) {
      return earlier->Serves(description, tensors, options);
    });
    const auto& part = planned_parts_->emplace_back(
        alike != planned_parts_->end()
            ? *alike
            : std::make_shared<const detail::Plan>(description, implementation_index_, tensors,
                                                   options, rounding_));
    peak_.shared = std::max(peak_.shared, used_.shared + part->scratch_.shared);
    peak_.per_thread = std::max(peak_.per_thread, used_.per_thread + part->scratch_.per_thread);
    return;
  }
  Context rest = *this;
  (*next_part_++)->Execute(rest, tensors);
}

}  // namespace seqfuse
