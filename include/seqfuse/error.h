#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "seqfuse/export.h"

namespace seqfuse {

enum class ErrorCode : uint8_t {
  kInvalidArgument,  // A shape, dtype, device, option or buffer is wrong.
  kOutOfRange,       // An index, length or offset held in a tensor is wrong.
  kUnimplemented,    // The arguments are valid, but no implementation takes them.
  kCommunication,    // A collective failed. Outputs may be partly written.
  kDevice,           // A call to CUDA failed. Outputs may be partly written.
};

// What every operator throws, before it has written anything unless a collective or CUDA failed.
class SEQFUSE_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace seqfuse
