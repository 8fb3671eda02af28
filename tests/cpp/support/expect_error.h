#pragma once

#include <gtest/gtest.h>

#include <string>

#include "base/function_ref.h"
#include "seqfuse/error.h"

namespace seqfuse::test {

// Returns the message, which must hold `part`.
inline std::string ExpectError(FunctionRef<void()> call, const std::string& part,
                               ErrorCode code = ErrorCode::kInvalidArgument) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(part), std::string::npos) << error.what();
    EXPECT_EQ(error.code(), code) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "no error; expected " << part;
  return "";
}

}  // namespace seqfuse::test
