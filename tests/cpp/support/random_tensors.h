// Seeded random sizes, options and tensors, in random layouts between guard bytes.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <random>
#include <vector>

#include "seqfuse/seqfuse.h"

namespace seqfuse::test {

// SEQFUSE_TEST_ROUNDS, which multiplies the number of random problems. It may be a fraction.
double Rounds();
// The seeds of that many rounds of problems, or only SEQFUSE_TEST_SEED.
std::vector<int> Seeds(double in_a_round);

// A tensor's elements in row-major order.
std::vector<double> Values(const Tensor& tensor);
void Assign(const Tensor& tensor, const std::vector<double>& values);
Array FromValues(const Shape& shape, const std::vector<double>& values,
                 DType dtype = DType::kFloat32);

// Owns the tensors that it makes.
class Random {
 public:
  Random(uint64_t seed, DType data) : engine_(seed), data_(data) {}

  DType data() const { return data_; }

  int64_t Between(int64_t low, int64_t high);
  bool Chance(double probability = 0.5);
  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, std::ssize(choices) - 1)];
  }
  template <class T>
  std::optional<T> Maybe(T value, double probability = 0.5) {
    return Chance(probability) ? std::optional(value) : std::nullopt;
  }
  Tensor Maybe(const Tensor& tensor, double probability = 0.5) {
    return Chance(probability) ? tensor : Tensor();
  }
  // Mostly small, but also next to the edges of vectors, tiles and blocks, and now and then 0.
  int64_t Size(int64_t most, int64_t least = 0);
  // A leading shape of up to three axes with about `most` elements.
  Shape Leading(int64_t most);

  // Filled with NaN, or with all ones in binary. Dense, sliced, transposed or reversed.
  // It starts `skew` bytes past an element's edge, which only an input may.
  Tensor Poisoned(const Shape& shape, DType dtype, int64_t skew = 0);
  Tensor With(const Shape& shape, DType dtype, const std::function<double()>& next);

  Tensor Normal(const Shape& shape, double deviation = 1, std::optional<DType> dtype = {});
  // Data, sometimes broadcast along an axis.
  Tensor Data(const Shape& shape);
  // [out, in], scaled to keep the variance.
  Tensor Weight(int64_t out, int64_t in);
  // In the data's dtype or the accumulator's.
  Tensor Parameter(const Shape& shape);
  Tensor Integers(const Shape& shape, int64_t low, int64_t high);
  Tensor Flags(const Shape& shape, double probability, DType dtype = DType::kBool);
  Tensor Offsets(int64_t samples, int64_t tokens);
  Tensor Seed();
  // `shape` with some extents turned into 1.
  Shape Broadcast(Shape shape);

  std::span<Tensor> List(int64_t count, const std::function<Tensor(int64_t)>& make);
  TensorList MaybeList(int64_t count, const std::function<Tensor(int64_t)>& make) {
    return Chance() ? List(count, make) : TensorList();
  }

  // Whether every byte around and between the tensors' elements is untouched. Poisons the elements.
  bool GuardsIntact();

 private:
  std::mt19937_64 engine_;
  DType data_;
  std::list<std::pair<std::vector<uint8_t>, Tensor>> buffers_;
  std::list<std::vector<Tensor>> lists_;
};

// `tensor` repeated along its axes of extent 1.
Tensor Expanded(Tensor tensor, const Shape& shape);
// The reverse: each element once.
Tensor Stored(Tensor tensor);

inline Shape Append(Shape shape, int64_t extent) {
  shape.push_back(extent);
  return shape;
}

}  // namespace seqfuse::test
