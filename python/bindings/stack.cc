#include "stack.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bound_operator.h"
#include "interrupts.h"
#include "ops/registry.h"
#include "seqfuse/stack.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;
using BlockArguments = std::tuple<std::string, nb::dict, nb::dict>;
using Integers = std::vector<int64_t>;

// Views of arrays, and all that must outlive them.
class Views {
 public:
  Tensor operator()(const std::string& name, nb::handle array) {
    if (array.is_none()) return {};
    keep_alive_.push_back(nb::borrow(array));
    return NamingErrors(name, [&] { return ViewOf(array, keep_alive_); });
  }

 private:
  std::vector<nb::object> keep_alive_;
};

StackBlock BlockOf(const BlockArguments& arguments, Views& view) {
  const auto& [name, arrays, options] = arguments;
  const detail::Description* description = detail::FindOperator(name);
  Require(description != nullptr, "there is no operator named ", name);
  const std::shared_ptr<void> tensors = description->new_tensors(nullptr);
  std::vector<std::pair<std::string, std::string>> taken;
  for (const auto [key, array] : arrays) {
    const std::string entry = nb::str(key).c_str();
    const detail::Slot& slot = description->slots[description->FindEntry(entry).slot];
    Require(!slot.is_list, "a block has no lists, so ", name, " cannot be one");
    if (nb::isinstance<nb::str>(array)) {
      taken.emplace_back(entry, nb::cast<std::string>(array));
    } else {
      slot.Writable(tensors.get(), {})[0] = view(entry, array);
    }
  }
  StackBlock block(*description, tensors.get(),
                   BoundOperator(*description).ParseOptions(options).get());
  for (const auto& [entry, source] : taken) block = block.Takes(entry, source);
  return block;
}

struct BoundStack {
  Views views;
  Stack stack;
  StackStep held;  // What each step starts from.
};

// A step runs without the GIL, so another thread or a signal handler could reach its cache.
class BoundCache {
 public:
  explicit BoundCache(StackCache cache) : cache_(std::move(cache)) {}

  StackCache& Idle() {
    Require(!in_use_, "stack cache: a step is using it; give each thread a cache of its own");
    return cache_;
  }
  // It is in use until the pointer goes, which needs the GIL.
  auto Take() {
    const auto give_back = [this](StackCache*) { in_use_ = false; };
    std::unique_ptr<StackCache, decltype(give_back)> taken(&Idle(), give_back);
    in_use_ = true;
    return taken;
  }

 private:
  StackCache cache_;
  bool in_use_ = false;
};

void SetAll(StackStep& step, const nb::dict& tensors, Views& view) {
  for (const auto [key, array] : tensors) {
    const std::string name = nb::str(key).c_str();
    step.Set(name, view(name, array));
  }
}

BoundStack Holding(BoundStack self, const nb::dict& tensors) {
  NamingErrors("stack", [&] { SetAll(self.held, tensors, self.views); });
  return self;
}

void Run(const BoundStack& self, const nb::dict& tensors, BoundCache* cache, int threads,
         std::optional<int> implementation) {
  Views view;
  StackStep step = self.held;
  NamingErrors("stack", [&] {
    SetAll(step, tensors, view);
    Require(bool(step.y), "y is required");
  });
  const auto taken = cache != nullptr ? std::optional(cache->Take()) : std::nullopt;
  if (taken) step.cache = taken->get();
  self.stack.Call(Interruptible(threads).handle(), {implementation}, step);
}

DType DTypeNamed(std::string_view name) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
    if (name == Concat(dtype)) return dtype;
  }
  Fail("stack cache: dtype must be 'float32', 'bfloat16', 'float16' or 'float64', got '", name,
       "'");
}

// A dense tensor that owns its memory, as an array that shares it.
template <class Library>
nb::object Shared(const Tensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  const Code code = tensor.dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float;
  const nb::dlpack::dtype dtype = {static_cast<uint8_t>(code),
                                   static_cast<uint8_t>(8 * SizeOf(tensor.dtype)), 1};
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const nb::capsule owner(new Ownership(tensor.ownership),
                          [](void* share) noexcept { delete static_cast<Ownership*>(share); });
  return nb::cast(
      nb::ndarray<Library>(tensor.data, shape.size(), shape.data(), owner, nullptr, dtype));
}

nb::object Read(BoundCache& self, int64_t block, std::string_view library) {
  Require(library == "numpy" || library == "torch",
          "stack cache: library must be 'numpy' or 'torch', got '", library, "'");
  const Tensor keys = self.Idle().keys(block), values = self.Idle().values(block);
  if (!keys) return nb::none();
  Require(library == "torch" || keys.dtype != DType::kBFloat16,
          "stack cache: NumPy has no bfloat16");
  const auto share = library == "numpy" ? Shared<nb::numpy> : Shared<nb::pytorch>;
  return nb::make_tuple(share(keys), share(values));
}

void Append(BoundCache& self, const nb::list& keys, const nb::list& values,
            std::optional<int64_t> tokens) {
  Views view;
  const auto view_all = [&](const char* name, const nb::list& arrays) {
    std::vector<Tensor> views;
    for (const nb::handle array : arrays) views.push_back(view(name, array));
    return views;
  };
  const std::vector<Tensor> of_keys = view_all("keys", keys),
                            of_values = view_all("values", values);
  self.Idle().Append(of_keys, of_values, tokens);
}

}  // namespace

void BindStack(nb::module_& module) {
  nb::class_<BoundStack> stack(module, "Stack",
                               "Blocks over hidden states, which run in one call.");
  nb::class_<BoundCache> cache(module, "StackCache", "The keys and values of a stack's attention.");

  stack
      .def(
          "__init__",
          [](BoundStack* self, const std::vector<BlockArguments>& given) {
            Views views;
            std::vector<StackBlock> blocks;
            blocks.reserve(given.size());
            for (const BlockArguments& block : given) {
              blocks.push_back(NamingErrors(Concat("stack: block ", blocks.size()),
                                            [&] { return BlockOf(block, views); }));
            }
            new (self) BoundStack{std::move(views), Stack(std::move(blocks)), {}};
          },
          "blocks"_a,
          "Each block is (operator, tensors, options). A string among its tensors is the name of "
          "the step's tensor that it takes.")
      .def("holding", Holding, "tensors"_a,
           "The same stack with the same plans, whose steps all have these tensors too.")
      .def("run", Run, "tensors"_a, "cache"_a.none() = nb::none(), "threads"_a = 0,
           "implementation"_a.none() = nb::none(), "One step. It writes to tensors['y'].");

  cache
      .def(
          "__init__",
          [](BoundCache* self, const BoundStack& of, int64_t samples, int64_t capacity,
             std::string_view dtype, int64_t rewind) {
            new (self) BoundCache({of.stack, {samples, capacity, DTypeNamed(dtype), rewind}});
          },
          "stack"_a, "samples"_a, "capacity"_a, "dtype"_a = "float32",
          "rewind"_a = StackCacheOptions().rewind)
      .def_prop_ro("dtype", [](BoundCache& self) { return Concat(self.Idle().dtype()); })
      .def_prop_ro("capacity", [](BoundCache& self) { return self.Idle().capacity(); })
      .def_prop_ro("lengths",
                   [](BoundCache& self) {
                     const std::span<const int64_t> lengths = self.Idle().lengths();
                     return Integers(lengths.begin(), lengths.end());
                   })
      .def(
          "shortest_crop",
          [](BoundCache& self, int64_t sample) { return self.Idle().shortest_crop(sample); },
          "sample"_a)
      .def(
          "reserve", [](BoundCache& self, int64_t capacity) { self.Idle().Reserve(capacity); },
          "capacity"_a)
      .def(
          "crop", [](BoundCache& self, const Integers& lengths) { self.Idle().Crop(lengths); },
          "lengths"_a)
      .def(
          "fork",
          [](BoundCache& self, int64_t beams) { return BoundCache(self.Idle().Fork(beams)); },
          "beams"_a = 1)
      .def(
          "reorder",
          [](BoundCache& self, const Integers& parents, int threads) {
            self.Idle().Reorder(parents, threads);
          },
          "parents"_a, "threads"_a = 1)
      .def(
          "select",
          [](BoundCache& self, const Integers& kept, int threads) {
            self.Idle().Select(kept, threads);
          },
          "kept"_a, "threads"_a = 1)
      .def("read", Read, "block"_a, "library"_a,
           "Views of a block's (keys, values), not to be written to; or None.")
      .def("append", Append, "keys"_a, "values"_a, "tokens"_a.none() = nb::none());
}

}  // namespace seqfuse::python
