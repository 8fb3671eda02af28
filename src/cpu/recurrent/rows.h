// The rows that some samples have at one step, in scratch, in the caller's tensors and in saved
// state.
#pragma once

#include "cpu/matmul/matrix.h"
#include "plan/implementation.h"

namespace seqfuse::cpu {

// With a stride of 0, all are the same row.
struct EvenRows {
  float* first = nullptr;
  int64_t stride = 0;

  // Null if the matrix has no rows.
  static EvenRows Of(const Matrix& matrix) {
    return matrix.rows > 0 ? EvenRows{static_cast<float*>(matrix.data), matrix.row_stride}
                           : EvenRows();
  }

  explicit operator bool() const { return first != nullptr; }
  float* operator[](int64_t row) const { return first + row * stride; }
  EvenRows From(int64_t row, int64_t every = 1) const { return {(*this)[row], stride * every}; }
  Matrix AsMatrix(int64_t rows, int64_t columns) const { return {first, rows, columns, stride}; }
  EvenRows operator+(int64_t columns) const { return {first + columns, stride}; }
};

// Each lies where an index says.
struct ScatteredRows {
  intptr_t origin;
  int64_t bytes_apart;
  const int64_t* indices;
  int64_t every;  // The rows take every so-manyth index.
  DType dtype;

  void* At(int64_t row) const {
    return reinterpret_cast<void*>(origin + indices[row * every] * bytes_apart);
  }
  float* operator[](int64_t row) const { return static_cast<float*>(At(row)); }
};

// A [planes, steps, batch, width] tensor of saved state, as a row for each token. One whose rows
// are not evenly spaced has scratch in its place.
class SavedState {
 public:
  SavedState(Context& context, const Tensor& given);

  void CopyIn(int threads) const;
  void CopyOut(int threads) const;

  explicit operator bool() const { return bool(given_); }
  EvenRows rows() const { return rows_; }  // Null if it is left out.

 private:
  Tensor Copy() const { return {rows_.first, given_.shape}; }

  const Tensor& given_;
  EvenRows rows_;
  bool copied_ = false;
};

}  // namespace seqfuse::cpu
