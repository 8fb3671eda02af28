#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>

#include "seqfuse/export.h"
#include "seqfuse/ownership.h"

namespace seqfuse {

enum class DType : uint8_t {
  kNone,  // The tensor is left out.
  kBool,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

// Storage types of the 16-bit formats. Copy() converts to and from them.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, bool>       ? DType::kBool
                                  : std::is_same_v<T, int32_t>  ? DType::kInt32
                                  : std::is_same_v<T, int64_t>  ? DType::kInt64
                                  : std::is_same_v<T, Float16>  ? DType::kFloat16
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                  : std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, double>   ? DType::kFloat64
                                                                : DType::kNone;

constexpr int64_t SizeOf(DType dtype) {
  constexpr int64_t kBytes = 0x0804'0202'0804'0100;  // A byte for each dtype, the first lowest.
  return (kBytes >> (8 * static_cast<int>(dtype))) & 0xFF;
}
constexpr bool IsFloat(DType dtype) { return DType::kFloat16 <= dtype && dtype <= DType::kFloat64; }

// The arithmetic of a plan's matrix products, whatever dtype its tensors have. The highest first.
// See docs/precision.md.
enum class Precision : uint8_t {
  kExact,     // That of the tensors' dtype. Sums are float32, or float64 for float64 tensors.
  kBFloat16,  // Operands are rounded to bfloat16. Sums are float32.
  kInt8,      // Operands are rotated, scaled and rounded to 8 bits. Sums are int32.
  kInt4,      // The same, but that weights are rounded to 4 bits.
};

// How a weight's values are stored. PackedWeight sets it; any other tensor has the default.
struct WeightFormat {
  enum class Layout : uint8_t {
    kStrided,
    // These are in the order that the matrix product reads. The strides do not apply.
    kPanels,
    kPairs,   // Panels with two bfloat16 values in each 32 bits,
    kQuads,   // or four int8 ones,
    kOctets,  // or eight of 4 bits.
  };
  enum class Scales : uint8_t {
    kNone,       // The stored numbers are the values.
    kPerOutput,  // One for each output and each 512 inputs.
  };

  Precision precision = Precision::kExact;  // Of the plans that take this weight.
  Layout layout = Layout::kStrided;
  Scales scales = Scales::kNone;
  uint8_t first_lane = 0;  // The library's own views of a weight may start within a panel.

  constexpr bool packed() const { return layout != Layout::kStrided; }
  bool operator==(const WeightFormat&) const = default;
};

enum class DeviceType : uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int16_t index = 0;
  bool operator==(const Device&) const = default;
};

// Extents or strides, held in place.
class SEQFUSE_API Shape {
 public:
  static constexpr int kMaxDims = 8;

  constexpr Shape() = default;
  Shape(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }

  int size() const { return size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }
  // Negative axes count from the end.
  int64_t& operator[](int axis) { return values_[axis < 0 ? axis + size_ : axis]; }
  int64_t operator[](int axis) const { return values_[axis < 0 ? axis + size_ : axis]; }
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

  void push_back(int64_t value) { insert(size_, value); }
  void insert(int axis, int64_t value) {
    if (size_ == kMaxDims) FailTooManyAxes();
    for (int i = size_++; i > axis; --i) values_[i] = values_[i - 1];
    values_[axis] = value;
  }
  void erase(int axis) {
    for (int i = axis + 1; i < size_; ++i) values_[i - 1] = values_[i];
    --size_;
  }

 private:
  [[noreturn]] static void FailTooManyAxes();

  std::array<int64_t, kMaxDims> values_{};
  int size_ = 0;
};

// A view of memory. A default-constructed Tensor means "left out".
struct SEQFUSE_API Tensor {
  void* data = nullptr;
  Shape shape;
  Shape strides;  // In elements. Any sign; zero for a broadcast input.
  DType dtype = DType::kNone;
  Device device;
  bool read_only = false;   // Made from a const pointer, so never accepted as an output.
  bool accumulate = false;  // See AddTo().
  bool allocate = false;    // See kAllocate.
  WeightFormat format;
  // Of memory that Call() allocated: copies and views keep it alive. Any other is the caller's.
  Ownership ownership;

  constexpr Tensor() = default;
  // Empty `strides` mean dense and row-major.
  Tensor(void* data, DType dtype, const Shape& shape, const Shape& strides = {},
         Device device = {});
  template <class T>
    requires(kDTypeOf<std::remove_const_t<T>> != DType::kNone)
  Tensor(T* data, const Shape& shape, const Shape& strides = {}, Device device = {})
      : Tensor(const_cast<std::remove_const_t<T>*>(data), kDTypeOf<std::remove_const_t<T>>, shape,
               strides, device) {
    read_only = std::is_const_v<T>;
  }

  explicit operator bool() const { return dtype != DType::kNone; }
  int ndim() const { return shape.size(); }
  int64_t size() const {
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    return count;
  }

  // The address of an element; axes without an index are at 0. Null for a tensor left out.
  template <class T = void, class... Index>
  [[gnu::always_inline]] T* pointer(Index... index) const {
    [[maybe_unused]] int axis = 0;
    int64_t offset = 0;
    ((offset += static_cast<int64_t>(index) * strides[axis++]), ...);
    // Integer arithmetic, because plans are made from views of no memory.
    return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(data) + offset * SizeOf(dtype));
  }
  template <class T, class... Index>
  T& at(Index... index) const {
    return *pointer<T>(index...);
  }

  // Views of the same memory. Each gives a tensor that is left out if this one is.
  Tensor Slice(int axis, int64_t begin, int64_t count) const;
  Tensor Select(int axis, int64_t index) const;
  Tensor Unsqueezed(int axis) const;
  Tensor Unflattened(int axis, int64_t outer, int64_t inner) const;
  Tensor Transposed(int first = -2, int second = -1) const;
};

// Marks an output or a gradient to be added to, not overwritten.
inline Tensor AddTo(Tensor output) {
  output.accumulate = true;
  return output;
}

// In the place of an optional output or a gradient, asks Call() to allocate it.
inline constexpr Tensor kAllocate = [] {
  Tensor request;
  request.allocate = true;
  return request;
}();

// A dense tensor that owns its memory, which starts uninitialised. Copies share it.
//
// It reads like a Tensor and converts to one, unless it is a temporary, which the view would
// outlive. A base class could not refuse that, so it holds its Tensor.
class SEQFUSE_API Array {
 protected:
  Tensor view_;
  std::shared_ptr<void> storage_;

 public:
  Array() = default;
  Array(DType dtype, const Shape& shape);
  Array(DType dtype, const Shape& shape, Device device);
  Array(const Array& other) noexcept : view_(other.view_), storage_(other.storage_) {}
  Array& operator=(Array other) noexcept {
    view_ = other.view_;
    storage_.swap(other.storage_);
    return *this;
  }

  operator const Tensor&() const& { return view_; }
  operator const Tensor&() const&& = delete;

  // Copies must refer to their own view, which is why copying is written out above.
  void* const& data = view_.data;
  const Shape& shape = view_.shape;
  const Shape& strides = view_.strides;
  const DType& dtype = view_.dtype;
  const Device& device = view_.device;
  const WeightFormat& format = view_.format;

  explicit operator bool() const { return bool(view_); }
  int ndim() const { return view_.ndim(); }
  int64_t size() const { return view_.size(); }
  template <class T = void>
  T* pointer(auto... index) const {
    return view_.pointer<T>(index...);
  }
  template <class T>
  T& at(auto... index) const {
    return view_.at<T>(index...);
  }

  Tensor Slice(int axis, int64_t begin, int64_t count) const& {
    return view_.Slice(axis, begin, count);
  }
  Tensor Select(int axis, int64_t index) const& { return view_.Select(axis, index); }
  Tensor Unsqueezed(int axis) const& { return view_.Unsqueezed(axis); }
  Tensor Unflattened(int axis, int64_t outer, int64_t inner) const& {
    return view_.Unflattened(axis, outer, inner);
  }
  Tensor Transposed(int first = -2, int second = -1) const& {
    return view_.Transposed(first, second);
  }
  Tensor Slice(int, int64_t, int64_t) const&& = delete;
  Tensor Select(int, int64_t) const&& = delete;
  Tensor Unsqueezed(int) const&& = delete;
  Tensor Unflattened(int, int64_t, int64_t) const&& = delete;
  Tensor Transposed(int = -2, int = -1) const&& = delete;
};

template <class T>
concept TensorOrOwner = std::derived_from<T, Tensor> || std::derived_from<T, Array>;

// One tensor per layer, say: a view of a vector, an array or a span of Tensors, Arrays or
// PackedWeights. A temporary container does not convert.
class TensorList {
 public:
  struct Iterator {
    using value_type = Tensor;               // NOLINT(readability-identifier-naming)
    using difference_type = std::ptrdiff_t;  // NOLINT(readability-identifier-naming)

    const Tensor& operator*() const { return *reinterpret_cast<const Tensor*>(address); }
    const Tensor* operator->() const { return &**this; }
    Iterator operator+(size_t count) const { return {address + count * stride, stride}; }
    Iterator& operator++() { return *this = *this + 1; }
    Iterator operator++(int) { return std::exchange(*this, *this + 1); }
    bool operator==(const Iterator&) const = default;

    const std::byte* address = nullptr;
    size_t stride = 0;  // An owner is larger than its Tensor.
  };

  Ownership ownership;  // Of a list that Call() allocated.

  constexpr TensorList() = default;
  template <TensorOrOwner Entry>
  TensorList(const Entry* entries, size_t count) : size_(count) {
    if (count == 0) return;
    const Tensor& first = *entries;
    first_ = {reinterpret_cast<const std::byte*>(&first), sizeof(Entry)};
  }
  template <std::ranges::contiguous_range Entries>
    requires std::ranges::borrowed_range<Entries> &&
             TensorOrOwner<std::ranges::range_value_t<Entries>>
  TensorList(Entries&& entries)
      : TensorList(std::ranges::data(entries), std::ranges::size(entries)) {}

  // The same entries, with no share in them.
  TensorList borrowed() const {
    TensorList view;
    view.first_ = first_;
    view.size_ = size_;
    return view;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const Tensor& operator[](size_t index) const { return *(first_ + index); }
  const Tensor& front() const { return *first_; }
  const Tensor& back() const { return (*this)[size_ - 1]; }
  Iterator begin() const { return first_; }
  Iterator end() const { return first_ + size_; }

 private:
  Iterator first_;
  size_t size_ = 0;
};

// Copies between CPU tensors of one shape and any strides, rounding to nearest even.
SEQFUSE_API void Copy(const Tensor& source, const Tensor& destination);
inline void Copy(const Array&& source, const Tensor& destination) { Copy(source, destination); }

SEQFUSE_API std::ostream& operator<<(std::ostream& out, DType dtype);
SEQFUSE_API std::ostream& operator<<(std::ostream& out, Precision precision);
SEQFUSE_API std::ostream& operator<<(std::ostream& out, Device device);
SEQFUSE_API std::ostream& operator<<(std::ostream& out, const Shape& shape);
SEQFUSE_API std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace seqfuse
