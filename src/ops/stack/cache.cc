#include "ops/stack/cache.h"

#include "ops/stack/program.h"
#include "plan/signature.h"

namespace seqfuse::detail {

Tensor CacheLayout::Entry::In(const Tensor& tensor, int which) const {
  Tensor view(tensor.pointer(first + which * heads * widths[0]), tensor.dtype,
              {tensor.shape[1], heads, tensor.shape[2], widths[which]});
  view.ownership = tensor.ownership;
  return view;
}

void CacheLayout::Add(Store store, int64_t heads, int64_t key_width, int64_t value_width) {
  int64_t& depth = depths_[static_cast<size_t>(store)];
  entries_.push_back({store, heads, {key_width, value_width}, depth});
  depth = CheckedProduct({depth + CheckedProduct({heads, key_width + value_width})});
}

CacheState::CacheState(CacheLayout layout, const StackCacheOptions& options)
    : layout(std::move(layout)) {
  Require(options.samples >= 0 && options.capacity >= 0,
          "samples and capacity must be at least 0, got ", options.samples, " and ",
          options.capacity);
  Require(IsFloat(options.dtype), "dtype must be a floating-point one");
  store = {nullptr,
           options.dtype,
           {this->layout.depth(CacheLayout::Store::kOwn), options.samples, options.capacity}};
  GiveMemory(store);
  lengths.resize(samples());
  origins.resize(samples() * capacity());
}

void CacheState::CheckRoom(const Sequences& tokens) const {
  for (int64_t sample = 0; sample < samples(); ++sample) {
    const int64_t added = tokens[sample].positions.size();
    if (added <= capacity() - lengths[sample]) continue;
    Fail<ErrorCode::kOutOfRange>(
        "sample ", sample, " has ", lengths[sample], " tokens in the cache, and ", added,
        " more do not fit its capacity of ", capacity(), "; reserve more, or crop it");
  }
}

void CacheState::Extend(const Sequences& tokens) {
  for (int64_t sample = 0; sample < samples(); ++sample) {
    const int64_t added = tokens[sample].positions.size();
    std::fill_n(origins.begin() + sample * capacity() + lengths[sample], added, ++writes);
    lengths[sample] += added;
  }
}

}  // namespace seqfuse::detail

namespace seqfuse {
namespace {

using detail::CacheLayout;
using detail::CacheState;
using Store = CacheLayout::Store;

constexpr const char* kName = "stack cache";

// Calls visit(entry, which) for the keys and the values of each self attention.
void ForEachOwn(const CacheLayout& layout, const auto& visit) {
  for (const CacheLayout::Entry& entry : layout.entries()) {
    for (int which = 0; entry.store == Store::kOwn && which < 2; ++which) visit(entry, which);
  }
}

// Some tokens of one head of one sample, which lie together.
std::span<std::byte> BytesOf(const Tensor& heads, int64_t sample, int64_t head, Range tokens) {
  return {heads.pointer<std::byte>(sample, head, tokens.begin),
          static_cast<size_t>(tokens.size() * heads.shape[3] * SizeOf(heads.dtype))};
}

CacheState Copied(const CacheState& from, int64_t beams, int64_t capacity) {
  CacheState to(from.layout, {CheckedProduct({from.samples(), beams}), capacity, from.store.dtype});
  to.memory = from.memory;
  to.writes = from.writes;
  for (int64_t sample = 0; sample < to.samples(); ++sample) {
    const int64_t parent = sample / beams, length = to.lengths[sample] = from.lengths[parent];
    std::copy_n(from.origins.begin() + parent * from.capacity(), length,
                to.origins.begin() + sample * capacity);
    ForEachOwn(from.layout, [&](const CacheLayout::Entry& entry, int which) {
      const Tensor source = entry.In(from.store, which), target = entry.In(to.store, which);
      for (int64_t head = 0; head < entry.heads; ++head) {
        std::ranges::copy(BytesOf(source, parent, head, {0, length}),
                          BytesOf(target, sample, head, {0, length}).begin());
      }
    });
  }
  return to;
}

Tensor ViewOf(const CacheState& state, int64_t block, int which) {
  const auto& entries = state.layout.entries();
  if (!Range{0, std::ssize(entries)}.contains(block)) {
    Fail<ErrorCode::kOutOfRange>(kName, ": block must be from 0 to ", entries.size() - 1, ", got ",
                                 block);
  }
  const CacheLayout::Entry& entry = entries[block];
  const Tensor& store = entry.store == Store::kOwn ? state.store : state.memory.store;
  if (entry.store == Store::kNone || !store) return {};
  Tensor view = entry.In(store, which);
  view.read_only = true;
  return view;
}

void CheckCount(const CacheState& state, const char* name, std::span<const int64_t> entries) {
  Require(std::ssize(entries) == state.samples(), kName, ": ", name, " must have ", state.samples(),
          " entries, got ", entries.size());
}

// The tokens that a sample takes from its parent in a reordering.
struct Inheritance {
  int64_t sample, parent;
  Range tokens;
  bool set_aside;  // The parent is itself overwritten, so they wait in a buffer.
};

std::vector<Inheritance> Inheritances(const CacheState& state, std::span<const int64_t> parents) {
  CheckCount(state, "parents", parents);
  const int64_t sources = std::ssize(state.memory.lengths);
  const int64_t beams = sources > 0 ? state.samples() / sources : state.samples();
  std::vector<Inheritance> all;
  for (int64_t sample = 0; sample < state.samples(); ++sample) {
    const int64_t parent = parents[sample], first = RoundDown(sample, beams);
    if (!Range{first, first + beams}.contains(parent)) {
      Fail<ErrorCode::kOutOfRange>(kName, ": parents[", sample, "] must be from ", first, " to ",
                                   first + beams - 1, sources > 1 ? ", which share its memory" : "",
                                   ", got ", parent);
    }
    if (parent == sample) continue;
    const auto origins = [&](int64_t of) {
      return std::span(state.origins).subspan(of * state.capacity(), state.lengths[of]);
    };
    const int64_t common =
        std::ranges::mismatch(origins(sample), origins(parent)).in1 - origins(sample).begin();
    all.push_back({sample, parent, {common, state.lengths[parent]}, parents[parent] != parent});
  }
  return all;
}

// In a tensor [samples, heads, capacity, width]. A head at a time, so the buffer stays in cache.
void Inherit(std::span<const Inheritance> all, const Tensor& heads, std::span<std::byte> buffer) {
  for (int64_t head = 0; head < heads.shape[1]; ++head) {
    auto end = buffer.begin();
    for (const auto& [sample, parent, tokens, set_aside] : all) {
      if (set_aside) end = std::ranges::copy(BytesOf(heads, parent, head, tokens), end).out;
    }
    std::span<std::byte> waiting = buffer;
    for (const auto& [sample, parent, tokens, set_aside] : all) {
      const std::span<std::byte> to = BytesOf(heads, sample, head, tokens);
      std::ranges::copy(set_aside ? waiting.first(to.size()) : BytesOf(heads, parent, head, tokens),
                        to.begin());
      if (set_aside) waiting = waiting.subspan(to.size());
    }
  }
}

}  // namespace

StackCache::StackCache(const Stack& stack, const StackCacheOptions& options)
    : StackCache(
          NamingErrors(kName, [&] { return CacheState(stack.program_->layout(), options); })) {}
StackCache::StackCache(CacheState state) : state_(std::make_unique<CacheState>(std::move(state))) {}
StackCache::StackCache(StackCache&&) noexcept = default;
StackCache& StackCache::operator=(StackCache&&) noexcept = default;
StackCache::~StackCache() = default;

DType StackCache::dtype() const { return state_->store.dtype; }
int64_t StackCache::samples() const { return state_->samples(); }
int64_t StackCache::capacity() const { return state_->capacity(); }
std::span<const int64_t> StackCache::lengths() const& { return state_->lengths; }
Tensor StackCache::keys(int64_t block) const { return ViewOf(*state_, block, 0); }
Tensor StackCache::values(int64_t block) const { return ViewOf(*state_, block, 1); }

void StackCache::Reserve(int64_t capacity) {
  if (capacity > state_->capacity())
    *state_ = NamingErrors(kName, [&] { return Copied(*state_, 1, capacity); });
}

void StackCache::Crop(int64_t length) {
  if (length < 0) Fail<ErrorCode::kOutOfRange>(kName, ": length must be at least 0, got ", length);
  for (int64_t& own : state_->lengths) own = std::min(own, length);
}

void StackCache::Crop(std::span<const int64_t> lengths) {
  CheckCount(*state_, "lengths", lengths);
  for (const int64_t length : lengths) {
    if (length < 0)
      Fail<ErrorCode::kOutOfRange>(kName, ": lengths must be at least 0, got ", length);
  }
  std::ranges::transform(state_->lengths, lengths, state_->lengths.begin(), std::ranges::min);
}

StackCache StackCache::Fork(int64_t beams) const {
  Require(beams >= 1, kName, ": beams must be at least 1, got ", beams);
  return StackCache(NamingErrors(kName, [&] { return Copied(*state_, beams, capacity()); }));
}

void StackCache::Reorder(std::span<const int64_t> parents) {
  CacheState& state = *state_;
  const std::vector<Inheritance> all = Inheritances(state, parents);
  int64_t waiting = 0, token_bytes = sizeof(int64_t);
  for (const Inheritance& one : all) waiting += one.set_aside ? one.tokens.size() : 0;
  ForEachOwn(state.layout, [&](const CacheLayout::Entry& entry, int which) {
    token_bytes = std::max(token_bytes, entry.widths[which] * SizeOf(dtype()));
  });
  std::vector<std::byte> buffer(waiting * token_bytes);

  ForEachOwn(state.layout, [&](const CacheLayout::Entry& entry, int which) {
    Inherit(all, entry.In(state.store, which), buffer);
  });
  Inherit(all, {state.origins.data(), {samples(), 1, capacity(), 1}}, buffer);
  for (const Inheritance& one : all) state.lengths[one.sample] = one.tokens.end;
}

void StackCache::Append(const TensorList& keys, const TensorList& values) {
  NamingErrors(kName, [&] {
    const auto& entries = state_->layout.entries();
    Require(keys.size() == entries.size() && values.size() == entries.size(),
            "keys and values must have an entry for each of the ", entries.size(), " blocks, got ",
            keys.size(), " and ", values.size());
    const auto first = std::ranges::find_if(keys, [](const Tensor& t) { return t.ndim() == 4; });
    const Sequences tokens = {samples(), first == keys.end() ? 0 : first->shape[2], Entry({}, 0),
                              Entry({}, 0)};
    state_->CheckRoom(tokens);
    for (size_t block = 0; block < entries.size(); ++block) {
      const CacheLayout::Entry& entry = entries[block];
      for (int which = 0; which < 2; ++which) {
        const Tensor& given = (which == 0 ? keys : values)[block];
        const char* name = which == 0 ? "keys[" : "values[";
        Require(entry.store == Store::kOwn || !given, name, block,
                "] must be left out, since that block is not self attention");
        if (entry.store != Store::kOwn) continue;
        const Shape expected = {samples(), entry.heads, tokens.positions, entry.widths[which]};
        Require(IsFloat(given.dtype) && given.shape == expected, name, block,
                "] must be floating-point with shape ", expected, ", got ", given);
        for (int64_t sample = 0; sample < samples(); ++sample) {
          const Tensor heads = entry.In(state_->store, which).Select(0, sample);
          Copy(given.Select(0, sample), heads.Slice(1, state_->lengths[sample], tokens.positions));
        }
      }
    }
    state_->Extend(tokens);
  });
}

}  // namespace seqfuse
