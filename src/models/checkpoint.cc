// A safetensors file is the length of its header in 8 bytes, that header in JSON, and the tensors'
// bytes end to end. All is little-endian, as every CPU that we support is.
#include "models/checkpoint.h"

#include <cstring>
#include <set>

#include "base/weight_format.h"
#include "platform/huge_pages.h"
#include "platform/team.h"

namespace seqfuse::models {
namespace {

// kNone for the others, which a file may hold as long as no model needs them.
DType DTypeNamed(std::string_view name) {
  constexpr std::array<std::string_view, 7> kNames = {"BOOL", "I32", "I64", "F16",
                                                      "BF16", "F32", "F64"};
  const auto* const found = std::ranges::find(kNames, name);
  return found == kNames.end() ? DType::kNone : static_cast<DType>(1 + (found - kNames.begin()));
}

Shape ShapeIn(const Json& extents) {
  Require(extents.size() <= Shape::kMaxDims, extents.name(), " has over ", Shape::kMaxDims,
          " axes");
  Shape shape;
  for (int64_t axis = 0; axis < extents.size(); ++axis)
    shape.push_back(extents.At(axis).Integer({0, kMaxElements}));
  NamingErrors(extents.name(), [&] { return CheckedProduct(shape); });
  return shape;
}

class Owned : public Array {
 public:
  Owned(const Tensor& layout, std::shared_ptr<void> memory) {
    storage_ = std::move(memory);
    view_ = layout;
    view_.data = storage_.get();
  }
};

// A call reads a few rows of a table, so it gains little from huge pages. Where a virtual machine
// gives free ones back to its host, faulting them in takes several times as long.
std::shared_ptr<void> AllocateOnSmallPages(int64_t bytes) {
  static constexpr std::align_val_t kLine{64};
  return {operator new(bytes, kLine), [](void* memory) { operator delete(memory, kLine); }};
}

}  // namespace

Checkpoint Checkpoint::OfFile(const std::filesystem::path& file) {
  Checkpoint checkpoint(file);
  checkpoint.Add(file);
  return checkpoint;
}

Checkpoint Checkpoint::OfFolder(const std::filesystem::path& folder) {
  if (const auto adapter = folder / "adapter_config.json"; Exists(adapter)) {
    Fail<ErrorCode::kUnimplemented>(adapter.native(), " adds an adapter; save the merged model");
  }
  const auto whole = folder / "model.safetensors", index = folder / "model.safetensors.index.json";
  if (Exists(whole)) return OfFile(whole);
  Require(Exists(index), folder.native(), " has no model.safetensors, nor an index of shards; ",
          "save_pretrained() converts a .bin file");
  std::set<std::filesystem::path> shards;
  const Json listing = Json::Read(index);
  listing["weight_map"].ForEachMember(
      [&](const std::string&, const Json& shard) { shards.insert(Within(folder, shard)); });
  Checkpoint checkpoint(folder);
  for (const std::filesystem::path& shard : shards) checkpoint.Add(shard);
  checkpoint.AddTies(listing["metadata"]);
  return checkpoint;
}

void Checkpoint::Add(const std::filesystem::path& path) {
  const MappedFile file(path);
  const std::string& name = path.native();
  std::string_view rest = file.bytes();
  uint64_t length = 0;
  Require(rest.size() >= sizeof(length), name, " is truncated: it has ", rest.size(), " bytes");
  std::memcpy(&length, rest.data(), sizeof(length));
  rest.remove_prefix(sizeof(length));
  Require(length <= rest.size(), name,
          " is truncated or is not a safetensors file: its header has ", length,
          " bytes, and only ", rest.size(), " follow");
  const Json header = Json::Parse(rest.substr(0, length), name);
  rest.remove_prefix(length);

  std::multimap<std::pair<int64_t, int64_t>, std::string_view> by_offsets;
  header.ForEachMember([&](const std::string& key, const Json& value) {
    if (key == "__metadata__") return;
    const Json offsets = value["data_offsets"];
    Require(offsets.size() == 2, offsets.name(), " must have two entries");
    const int64_t begin = offsets.At(0).Integer({0, kMaxElements});
    const int64_t end = offsets.At(1).Integer({begin, kMaxElements});
    Require(end <= std::ssize(rest), name, " is truncated: ", key, " ends at byte ", end,
            " of the data, which has ", rest.size());
    const Stored entry = {file, value["dtype"].Text(), ShapeIn(value["shape"]),
                          rest.data() + begin};
    const DType dtype = DTypeNamed(entry.dtype);
    Require(dtype == DType::kNone || end - begin == CheckedProduct(entry.shape) * SizeOf(dtype),
            value.name(), " is ", dtype, entry.shape, ", but has ", end - begin, " bytes");
    Require(!Has(key) || entries_.at(key).is_tied, value.name(), " is in another shard too");
    entries_[key] = {std::make_shared<Stored>(entry)};
    by_offsets.emplace(std::pair(begin, end), key);
  });
  int64_t covered = 0;
  for (const auto& [offsets, key] : by_offsets) {
    Require(offsets.first == covered, name, ": ", key, " starts at byte ", offsets.first,
            " of the data, but what comes before it ends at ", covered);
    covered = offsets.second;
  }
  Require(covered == std::ssize(rest), name, " has ", std::ssize(rest) - covered,
          " bytes after its last tensor");
  AddTies(header["__metadata__"]);
}

// safetensors' save_model() stores one of the tensors that are tied, and notes the others' names.
void Checkpoint::AddTies(const Json& metadata) {
  if (!metadata) return;
  metadata.ForEachMember([&](const std::string& key, const Json& value) {
    if (value.is_text() && Has(value.Text()))
      entries_.emplace(key, Entry{entries_.at(value.Text()).stored, true});
  });
}

std::vector<std::string> Checkpoint::Names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [key, entry] : entries_) names.push_back(key);
  return names;
}

std::vector<std::string> Checkpoint::PrefixesOf(const std::string& path) const {
  std::vector<std::string> prefixes;
  for (const auto& [key, entry] : entries_) {
    if (key == path || key.ends_with('.' + path))
      prefixes.push_back(key.substr(0, key.size() - path.size()));
  }
  return prefixes;
}

void Checkpoint::Rename(const std::string& path, const std::vector<std::string>& parts) {
  for (const std::string& key : Names()) {
    const size_t start = ('.' + key).find('.' + path + '.');
    if (start == key.npos) continue;
    const Entry whole = entries_.extract(key).mapped();
    const Stored& stored = *whole.stored;
    const int64_t count = std::ssize(parts);
    Require(count == 1 || (stored.shape.size() > 0 && stored.shape[0] % count == 0), name_, ": ",
            key, " must have a multiple of ", count, " rows, got shape ", stored.shape);
    for (int64_t i = 0; i < count; ++i) {
      Entry part = whole;
      if (count > 1) {
        part.stored = std::make_shared<Stored>(stored);
        part.stored->shape[0] /= count;
        part.stored->data +=
            i * CheckedProduct(part.stored->shape) * SizeOf(DTypeNamed(stored.dtype));
      }
      const std::string renamed = std::string(key).replace(start, path.size(), parts[i]);
      Require(entries_.emplace(renamed, part).second, name_, " holds both ", key, " and ", renamed);
    }
  }
}

Checkpoint::Stored& Checkpoint::Find(const std::string& tensor) const {
  Require(Has(tensor), name_, " has no tensor named ", tensor);
  return *entries_.at(tensor).stored;
}

const Shape& Checkpoint::MatrixShape(const std::string& tensor) const {
  const Shape& shape = Find(tensor).shape;
  Require(shape.size() == 2 && shape[0] > 0 && shape[1] > 0, name_, ": ", tensor,
          " must be a matrix that is not empty, got shape ", shape);
  return shape;
}

Tensor Checkpoint::View(const std::string& tensor, const Shape& shape) {
  const Stored& entry = Find(tensor);
  const DType dtype = DTypeNamed(entry.dtype);
  if (!IsFloat(dtype) || dtype == DType::kFloat64) {
    Fail<ErrorCode::kUnimplemented>(name_, ": ", tensor, " must be F32, F16 or BF16, got ",
                                    entry.dtype);
  }
  Require(entry.shape == shape, name_, ": ", tensor, " must have shape ", shape, ", got ",
          entry.shape);
  entries_.at(tensor).read = true;
  if (SizeOf(dtype) * CheckedProduct(shape) > kHugePage / 8)
    entry.file.Evict();  // What was read before.
  return {const_cast<char*>(entry.data), dtype, shape};
}

Array Checkpoint::Dense(const std::string& tensor, const Shape& shape, DType dtype) {
  constexpr int64_t kPiece = 1 << 20;  // So that a large table is never resident twice.
  const Tensor stored = View(tensor, shape);
  if (dtype == DType::kNone) dtype = stored.dtype;
  Array& copy = Find(tensor).dense[dtype];
  if (copy) return copy;
  copy = Owned(Tensor(nullptr, dtype, shape), AllocateOnSmallPages(SizeOf(dtype) * stored.size()));
  const Range all = {0, stored.size()};
  const Tensor from(stored.data, stored.dtype, {all.end}), to(copy.data, copy.dtype, {all.end});
  for (int64_t first = 0; first < all.end; first += kPiece) {
    const int64_t count = all.From(first, kPiece).size();
    Copy(from.Slice(0, first, count), to.Slice(0, first, count));
    Find(tensor).file.Evict();
  }
  return copy;
}

Array Checkpoint::OfAnyType(const std::string& tensor) {
  Stored& stored = Find(tensor);
  const DType dtype = DTypeNamed(stored.dtype);
  if (dtype == DType::kNone || IsFloat(dtype)) return Dense(tensor, stored.shape);
  Array& copy = stored.dense[dtype];
  if (copy) return copy;
  copy = Array(dtype, stored.shape);
  const std::span bytes(stored.data, copy.size() * SizeOf(dtype));
  const auto checked = [=](char byte) { return dtype == DType::kBool ? char(byte != 0) : byte; };
  std::ranges::transform(bytes, copy.pointer<char>(), checked);
  return copy;
}

Array Checkpoint::Packed(const std::string& tensor, const Shape& shape, Precision precision,
                         bool is_in_out, std::span<const float> input_sizes) {
  Tensor stored = View(tensor, shape);
  // A head that is tied to a table reads its copy, so that the table is never resident twice.
  if (const Array& copy = Find(tensor).dense[stored.dtype]) stored.data = copy.data;
  if (is_in_out) stored = stored.Transposed();
  Array& packed = Find(tensor).packed[{precision, is_in_out}];
  if (packed) return packed;
  const Tensor layout = PackedLike(Tensor(nullptr, DType::kFloat32, stored.shape), precision);
  packed = Owned(layout, AllocateOnHugePages(PackedBytes(layout), ResolveThreads(0)));
  PackWeight(stored, packed, input_sizes);
  Find(tensor).file.Evict();
  return packed;
}

std::optional<std::string> Checkpoint::Unread(
    FunctionRef<bool(std::string_view)> is_of_model) const {
  for (const auto& [key, entry] : entries_) {
    if (!entry.read && is_of_model(key)) return key;
  }
  return std::nullopt;
}

bool Exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() !=
         std::filesystem::file_type::not_found;
}

std::filesystem::path Within(const std::filesystem::path& folder, const Json& name) {
  const std::string& text = name.Text();
  Require(text != ".." && text.find_first_of({'/', '\0'}) == text.npos, name.name(),
          " must be a name within the folder, got ", text);
  return folder / text;
}

std::string Listed(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "'" : ", '") + name + "'";
  return list;
}

}  // namespace seqfuse::models
