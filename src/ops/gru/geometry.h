// The GRU as a Recurrence.
#pragma once

#include "ops/recurrence.h"
#include "seqfuse/gru.h"

namespace seqfuse {

// The products stay apart, since r lies between them in n. If it comes before the recurrent product
// for n, that is the cell's second product. What a token saves, in multiples of state_size:
//
//                  r after the product                 r before it
//   plain          r, z, n, what r multiplies: 4       r, z, n: 3
//   with a norm    the products: 6                     the products: 6
//   low_memory     nothing                             the second product: 1
inline CellShape CellShapeOf(const GruOptions& options) {
  const int64_t hidden = options.state_size;
  const bool before = options.reset_before, normed = options.norm != RecurrentNorm::kNone;
  const int64_t saved = options.low_memory ? (before ? 1 : 0) : normed ? 6 : (before ? 3 : 4);
  return {.input_gates = {0, 3 * hidden},
          .recurrent_gates = {3 * hidden, (before ? 5 : 6) * hidden},
          .h_size = hidden,
          .c_size = hidden,
          .c_is_h = true,
          .unprojected_size = before ? hidden : 0,
          .apart_biases = before ? 0 : hidden,
          .normed = normed,
          .saved_width = saved * hidden,
          .recomputes = options.low_memory};
}

}  // namespace seqfuse
