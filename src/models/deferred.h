#pragma once

#include <variant>

#include "seqfuse/error.h"

namespace seqfuse::models {

// A part of a model that is read with the rest, but whose error waits until someone needs it. So a
// folder that cannot give embeddings, say, still gives hidden states.
template <class T = std::monostate>
class Deferred {
 public:
  explicit Deferred(const auto& read) : result_(Attempt(read)) {}

  const T* if_read() const { return std::get_if<T>(&result_); }
  const T& get() const {
    if (const Error* error = std::get_if<Error>(&result_)) throw Error(*error);
    return std::get<T>(result_);
  }

 private:
  static std::variant<T, Error> Attempt(const auto& read) {
    try {
      if constexpr (std::is_void_v<decltype(read())>) {
        return read(), T();
      } else {
        return read();
      }
    } catch (const Error& error) {
      return error;
    }
  }

  std::variant<T, Error> result_;
};

}  // namespace seqfuse::models
