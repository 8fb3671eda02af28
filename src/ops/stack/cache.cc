#include "ops/stack/cache.h"

#include "ops/stack/program.h"
#include "plan/signature.h"
#include "platform/huge_pages.h"
#include "platform/team.h"

namespace seqfuse::detail {
namespace {

// Calls visit(entry, which) for the keys and the values of each self attention.
void ForEachOwn(const CacheLayout& layout, const auto& visit) {
  for (const CacheLayout::Entry& entry : layout.entries()) {
    for (int which = 0; entry.store == CacheLayout::Store::kOwn && which < 2; ++which)
      visit(entry, which);
  }
}

// Some tokens of one head of one sample, which lie together.
std::span<std::byte> BytesOf(const Tensor& heads, int64_t sample, int64_t head, Range tokens) {
  return {heads.pointer<std::byte>(sample, head, tokens.begin),
          static_cast<size_t>(tokens.size() * heads.shape[3] * SizeOf(heads.dtype))};
}

}  // namespace

Tensor CacheLayout::Entry::In(const Tensor& tensor, int which) const {
  Tensor view(tensor.pointer(first + which * heads * widths[0]), tensor.dtype,
              {tensor.shape[1], heads, tensor.shape[2], widths[which]});
  view.ownership = tensor.ownership;
  return view;
}

void CacheLayout::Add(Entry entry) {
  int64_t& depth = depths_[static_cast<size_t>(entry.store)];
  entry.first = depth;
  depth =
      CheckedProduct({depth + CheckedProduct({entry.heads, entry.widths[0] + entry.widths[1]})});
  shortest_window_ = std::min(shortest_window_, entry.window);
  entries_.push_back(entry);
}

CacheState::CacheState(CacheLayout layout, const StackCacheOptions& options)
    : layout(std::move(layout)), rewind(options.rewind) {
  Require(options.samples >= 0 && options.capacity >= 0,
          "samples and capacity must be at least 0, got ", options.samples, " and ",
          options.capacity);
  Require(IsFloat(options.dtype), "dtype must be a floating-point one");
  Require(rewind >= 0, "rewind must be at least 0, got ", rewind);
  store = {nullptr,
           options.dtype,
           {this->layout.depth(CacheLayout::Store::kOwn), options.samples, options.capacity}};
  GiveMemory(store);
  ForEachOwn(this->layout, [&](const CacheLayout::Entry& entry, int which) {
    if (entry.window >= capacity() - rewind) return;
    const Tensor heads = entry.In(store, which);
    AvoidHugePages(heads.data, heads.size() * SizeOf(heads.dtype));
  });
  lengths.resize(samples());
  shortest_crops.resize(samples());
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
    constexpr int64_t kTokensAtOnce = 64;  // Releasing takes a system call for each head.
    Forget(sample, RoundDown(std::max<int64_t>(lengths[sample] - rewind, 0), kTokensAtOnce));
  }
}

void CacheState::Forget(int64_t sample, int64_t length) {
  if (length <= std::max(shortest_crops[sample], layout.shortest_window())) return;
  const int64_t before = std::exchange(shortest_crops[sample], length);
  ForEachOwn(layout, [&](const CacheLayout::Entry& entry, int which) {
    const Tensor heads = entry.In(store, which);
    // The last release ended within a page, so this one starts the largest page earlier.
    const int64_t overlap = DivideUp(64 << 10, heads.shape[3] * SizeOf(heads.dtype));
    const Range tokens = {std::max<int64_t>(entry.FirstRead(before) - overlap, 0),
                          entry.FirstRead(length)};
    for (int64_t head = 0; head < entry.heads; ++head) {
      const std::span<std::byte> bytes = BytesOf(heads, sample, head, tokens);
      ReleasePages(bytes.data(), std::ssize(bytes));
    }
  });
}

}  // namespace seqfuse::detail

namespace seqfuse {
namespace {

using detail::BytesOf;
using detail::CacheLayout;
using detail::CacheState;
using detail::ForEachOwn;
using Store = CacheLayout::Store;

constexpr const char* kName = "stack cache";

CacheState Copied(const CacheState& from, int64_t beams, int64_t capacity) {
  CacheState to(from.layout,
                {CheckedProduct({from.samples(), beams}), capacity, from.store.dtype, from.rewind});
  to.memory = from.memory;
  to.writes = from.writes;
  for (int64_t sample = 0; sample < to.samples(); ++sample) {
    const int64_t parent = sample / beams, length = to.lengths[sample] = from.lengths[parent];
    to.shortest_crops[sample] = from.shortest_crops[parent];
    std::copy_n(from.origins.begin() + parent * from.capacity(), length,
                to.origins.begin() + sample * capacity);
    ForEachOwn(from.layout, [&](const CacheLayout::Entry& entry, int which) {
      const Tensor source = entry.In(from.store, which), target = entry.In(to.store, which);
      const Range kept = {entry.FirstRead(to.shortest_crops[sample]), length};
      for (int64_t head = 0; head < entry.heads; ++head) {
        std::ranges::copy(BytesOf(source, parent, head, kept),
                          BytesOf(target, sample, head, kept).begin());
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

void CheckCrop(const CacheState& state, int64_t sample, int64_t length) {
  if (length == 0 || length >= state.shortest_crops[sample]) return;
  Fail<ErrorCode::kOutOfRange>(
      kName, ": sample ", sample, " cannot be cropped to ", length,
      " tokens, since its sliding windows have forgotten what comes before ",
      state.shortest_crops[sample], "; crop it to 0, or make the cache with a larger rewind");
}

// The tokens that a sample takes from its parent in a reordering.
struct Inheritance {
  int64_t sample, parent;
  Range tokens;
  int64_t shortest_crop;  // The parent's.
  bool set_aside;         // The parent is itself overwritten, so they wait in a buffer.
};

// There may be fewer parents than samples.
std::vector<Inheritance> Inheritances(const CacheState& state, std::span<const int64_t> parents) {
  std::vector<Inheritance> all;
  for (int64_t sample = 0; sample < std::ssize(parents); ++sample) {
    const int64_t parent = parents[sample];
    if (parent == sample) continue;
    const auto origins = [&](int64_t of) {
      return std::span(state.origins).subspan(of * state.capacity(), state.lengths[of]);
    };
    // It may have forgotten some of those that they had in common.
    const int64_t shortest_crop = state.shortest_crops[parent];
    const int64_t common =
        state.shortest_crops[sample] > shortest_crop
            ? 0
            : std::ranges::mismatch(origins(sample), origins(parent)).in1 - origins(sample).begin();
    all.push_back({sample,
                   parent,
                   {common, state.lengths[parent]},
                   shortest_crop,
                   parent < std::ssize(parents) && parents[parent] != parent});
  }
  return all;
}

// In a tensor [samples, heads, capacity, width]. A head at a time, so the buffer stays in cache.
void Inherit(std::span<const Inheritance> all, const CacheLayout::Entry& entry, const Tensor& heads,
             std::span<std::byte> buffer) {
  for (int64_t head = 0; head < heads.shape[1]; ++head) {
    const auto bytes = [&](const Inheritance& one, int64_t sample) {
      return BytesOf(heads, sample, head,
                     Intersect(one.tokens, {entry.FirstRead(one.shortest_crop), kMaxElements}));
    };
    auto end = buffer.begin();
    for (const Inheritance& one : all) {
      if (one.set_aside) end = std::ranges::copy(bytes(one, one.parent), end).out;
    }
    std::span<std::byte> waiting = buffer;
    for (const Inheritance& one : all) {
      const std::span<std::byte> to = bytes(one, one.sample);
      std::ranges::copy(one.set_aside ? waiting.first(to.size()) : bytes(one, one.parent),
                        to.begin());
      if (one.set_aside) waiting = waiting.subspan(to.size());
    }
  }
}

// Throws unless the lists suit Append(), with these many tokens, or sources and their tokens.
void CheckEntries(const CacheState& state, const std::array<TensorList, 2>& lists, int64_t tokens,
                  const Tensor& memory) {
  for (size_t block = 0; const CacheLayout::Entry& entry : state.layout.entries()) {
    for (int which = 0; which < 2; ++which) {
      const Tensor &given = lists[which][block], &keys = lists[0][block];
      const char* name = which == 0 ? "keys[" : "values[";
      Require(entry.store != Store::kNone || !given, name, block,
              "] must be left out, since that block is not attention");
      if (entry.store != Store::kOwn && !given && !(entry.store == Store::kMemory && memory))
        continue;
      const bool is_window =
          keys.ndim() == 4 && Range{entry.window, tokens}.contains(keys.shape[2]);
      Shape expected = {state.samples(), entry.heads, is_window ? keys.shape[2] : tokens,
                        entry.widths[which]};
      if (entry.store == Store::kMemory)
        expected[0] = memory.shape[1], expected[2] = memory.shape[2];
      Require(
          IsFloat(given.dtype) && given.shape == expected && (entry.store == Store::kOwn || memory),
          name, block, "] must be floating-point with shape ", expected, ", got ", given);
    }
    ++block;
  }
}

void InheritAll(CacheState& state, std::span<const int64_t> parents, int available) {
  const std::vector<Inheritance> all = Inheritances(state, parents);
  const int64_t element = SizeOf(state.store.dtype);
  int64_t moved = 0, waiting = 0, token_bytes = sizeof(int64_t);
  for (const Inheritance& one : all) {
    moved += one.tokens.size();
    waiting += one.set_aside ? one.tokens.size() : 0;
  }
  ForEachOwn(state.layout, [&](const CacheLayout::Entry& entry, int which) {
    token_bytes = std::max(token_bytes, entry.widths[which] * element);
  });
  const double bytes = double(moved) * double(state.store.shape[0] * element);
  const int threads = ThreadsFor(ResolveThreads(available), bytes / 8);
  std::vector buffers(threads, std::vector<std::byte>(waiting * token_bytes));

  Parallel(threads, [&](const Team& team) {
    int64_t turn = 0;
    ForEachOwn(state.layout, [&](const CacheLayout::Entry& entry, int which) {
      if (turn++ % team.size() == team.index())
        Inherit(all, entry, entry.In(state.store, which), buffers[team.index()]);
    });
  });
  Inherit(all, {}, {state.origins.data(), {state.samples(), 1, state.capacity(), 1}}, buffers[0]);
  for (const Inheritance& one : all) {
    state.lengths[one.sample] = one.tokens.end;
    state.Forget(one.sample, one.shortest_crop);
    state.shortest_crops[one.sample] = one.shortest_crop;
  }
}

// A copy, since forks share a memory.
detail::CachedMemory MemoryOf(const CacheState& state, std::span<const int64_t> samples,
                              int64_t beams) {
  const Tensor& all = state.memory.store;
  detail::CachedMemory kept = {
      {nullptr, all.dtype, {all.shape[0], std::ssize(samples) / beams, all.shape[2]}}, {}};
  detail::GiveMemory(kept.store);
  for (int64_t place = 0; place < kept.store.shape[1]; ++place) {
    const int64_t source = samples[place * beams] / beams;
    kept.lengths.push_back(state.memory.lengths[source]);
    for (const CacheLayout::Entry& entry : state.layout.entries()) {
      for (int which = 0; entry.store == Store::kMemory && which < 2; ++which)
        Copy(entry.In(all, which).Select(0, source), entry.In(kept.store, which).Select(0, place));
    }
  }
  return kept;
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
int64_t StackCache::shortest_crop(int64_t sample) const {
  if (!Range{0, samples()}.contains(sample))
    Fail<ErrorCode::kOutOfRange>(kName, ": sample must be from 0 to ", samples() - 1, ", got ",
                                 sample);
  return state_->shortest_crops[sample];
}
Tensor StackCache::keys(int64_t block) const { return ViewOf(*state_, block, 0); }
Tensor StackCache::values(int64_t block) const { return ViewOf(*state_, block, 1); }

void StackCache::Reserve(int64_t capacity) {
  if (capacity > state_->capacity())
    *state_ = NamingErrors(kName, [&] { return Copied(*state_, 1, capacity); });
}

void StackCache::Crop(int64_t length) {
  if (length < 0) Fail<ErrorCode::kOutOfRange>(kName, ": length must be at least 0, got ", length);
  Crop(std::vector(samples(), length));
}

void StackCache::Crop(std::span<const int64_t> lengths) {
  CheckCount(*state_, "lengths", lengths);
  for (int64_t sample = 0; const int64_t length : lengths) {
    if (length < 0)
      Fail<ErrorCode::kOutOfRange>(kName, ": lengths must be at least 0, got ", length);
    CheckCrop(*state_, sample++, length);
  }
  for (int64_t sample = 0; sample < samples(); ++sample) {
    state_->lengths[sample] = std::min(state_->lengths[sample], lengths[sample]);
    if (lengths[sample] == 0) state_->shortest_crops[sample] = 0;
  }
}

StackCache StackCache::Fork(int64_t beams) const {
  Require(beams >= 1, kName, ": beams must be at least 1, got ", beams);
  return StackCache(NamingErrors(kName, [&] { return Copied(*state_, beams, capacity()); }));
}

void StackCache::Reorder(std::span<const int64_t> parents, int threads) {
  CheckCount(*state_, "parents", parents);
  const int64_t sources = std::ssize(state_->memory.lengths);
  const int64_t beams = sources > 0 ? samples() / sources : samples();
  for (int64_t sample = 0; sample < samples(); ++sample) {
    const int64_t first = RoundDown(sample, beams);
    if (Range{first, first + beams}.contains(parents[sample])) continue;
    Fail<ErrorCode::kOutOfRange>(kName, ": parents[", sample, "] must be from ", first, " to ",
                                 first + beams - 1, sources > 1 ? ", which share its memory" : "",
                                 ", got ", parents[sample]);
  }
  InheritAll(*state_, parents, threads);
}

// The store keeps its strides, so a sample that keeps its place is not moved.
void StackCache::Select(std::span<const int64_t> kept, int threads) {
  CacheState& state = *state_;
  const int64_t count = std::ssize(kept), sources = std::ssize(state.memory.lengths);
  const int64_t beams = sources > 0 ? samples() / sources : 1;
  Require(Range{1, samples() + 1}.contains(count), kName, ": kept must have from 1 to ", samples(),
          " entries, got ", count);
  for (int64_t place = 0; place < count; ++place) {
    if (!Range{0, samples()}.contains(kept[place])) {
      Fail<ErrorCode::kOutOfRange>(kName, ": kept[", place, "] must be from 0 to ", samples() - 1,
                                   ", got ", kept[place]);
    }
    Require(count % beams == 0 && kept[place] / beams == kept[RoundDown(place, beams)] / beams,
            kName, ": kept must come in runs of ", beams, " beams that share a memory");
  }
  detail::CachedMemory memory = sources > 0 ? MemoryOf(state, kept, beams) : state.memory;
  InheritAll(state, kept, threads);
  state.memory = std::move(memory);
  state.store.shape[1] = count;
  state.lengths.resize(count);
  state.shortest_crops.resize(count);
  state.origins.resize(count * capacity());
}

void StackCache::Append(const TensorList& keys, const TensorList& values,
                        std::optional<int64_t> tokens) {
  NamingErrors(kName, [&] {
    CacheState& state = *state_;
    const auto& entries = state.layout.entries();
    Require(keys.size() == entries.size() && values.size() == entries.size(),
            "keys and values must have an entry for each of the ", entries.size(), " blocks, got ",
            keys.size(), " and ", values.size());
    int64_t longest = 0;
    Tensor memory;
    for (size_t block = 0; block < entries.size(); ++block) {
      const Shape& shape = keys[block].shape;
      if (shape.size() != 4) continue;
      if (entries[block].store == Store::kOwn) longest = std::max(longest, shape[2]);
      if (entries[block].store == Store::kMemory && !memory)
        memory = {nullptr, dtype(), {state.layout.depth(Store::kMemory), shape[0], shape[2]}};
    }
    const Sequences added = {samples(), tokens.value_or(longest), Entry({}, 0), Entry({}, 0)};
    Require(added.positions >= 0, "tokens must be at least 0, got ", added.positions);
    const int64_t sources = memory ? memory.shape[1] : samples();
    Require(
        sources == samples() || (Range{1, samples()}.contains(sources) && samples() % sources == 0),
        "cross attention must have a number of sources that divides the ", samples(),
        " samples, got ", sources);
    state.CheckRoom(added);
    const std::array lists = {keys, values};
    CheckEntries(state, lists, added.positions, memory);
    if (memory) detail::GiveMemory(memory);

    int64_t rewind = kMaxElements;  // As far as the entries that start late allow.
    for (size_t block = 0; block < entries.size(); ++block) {
      const CacheLayout::Entry& entry = entries[block];
      for (int which = 0; which < 2 && keys[block]; ++which) {
        const Tensor& given = lists[which][block];
        if (entry.store == Store::kMemory) Copy(given, entry.In(memory, which));
        for (int64_t sample = 0; entry.store == Store::kOwn && sample < samples(); ++sample) {
          const Tensor heads = entry.In(state.store, which).Select(0, sample);
          const int64_t length = state.lengths[sample], skipped = added.positions - given.shape[2];
          const int64_t zeros = std::min(skipped, kPanelWidth);  // Attention weighs them by 0.
          ZeroView(heads.Slice(1, length + skipped - zeros, zeros));
          Copy(given.Select(0, sample), heads.Slice(1, length + skipped, given.shape[2]));
          if (skipped > 0) rewind = std::min(rewind, given.shape[2] - entry.window);
        }
      }
    }
    state.Extend(added);
    for (int64_t sample = 0; sample < samples(); ++sample)
      state.Forget(sample, state.lengths[sample] - rewind);
    if (memory) state.memory = {memory, std::vector(sources, memory.shape[2])};
  });
}

}  // namespace seqfuse
