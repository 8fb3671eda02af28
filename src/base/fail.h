// Throwing errors whose messages are built from streamable parts.
#pragma once

#include <array>
#include <cstdio>
#include <new>
#include <sstream>
#include <string>

#include "seqfuse/error.h"

namespace seqfuse {

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// NamingErrors(), at the library's entry points, puts the operator's name in front of the message.
template <ErrorCode kCode = ErrorCode::kInvalidArgument, class... Parts>
[[noreturn, gnu::noinline, gnu::cold]] void Fail(const Parts&... parts) {
  throw Error(kCode, Concat(parts...));
}

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Fail(parts...);
}

// A std::bad_alloc that names the operator, and needs no allocation to do so.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& name) {
    static_cast<void>(
        std::snprintf(message_.data(), message_.size(), "%s: out of memory", name.c_str()));
  }
  const char* what() const noexcept override { return message_.data(); }

 private:
  std::array<char, 64> message_;
};

template <class Body>
auto NamingErrors(const std::string& name, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.code(), name + ": " + error.what());
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(name);
  }
}

}  // namespace seqfuse
