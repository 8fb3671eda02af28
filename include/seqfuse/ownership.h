#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "seqfuse/export.h"

namespace seqfuse {

// A share in an object of any type, which lives as long as some share does; or, by default, none.
//
// Every tensor has one, and nearly all are empty. So unlike a std::shared_ptr it is one word, can
// be a constant, and costs one test to copy or destroy.
class SEQFUSE_API Ownership {
 public:
  constexpr Ownership() = default;
  constexpr Ownership(const Ownership& other) noexcept : shared_(other.shared_) {
    if (shared_ != nullptr) [[unlikely]]
      Retain(shared_);
  }
  constexpr Ownership(Ownership&& other) noexcept
      : shared_(std::exchange(other.shared_, nullptr)) {}
  constexpr Ownership& operator=(Ownership other) noexcept {
    std::swap(shared_, other.shared_);
    return *this;
  }
  constexpr ~Ownership() {
    if (shared_ != nullptr) [[unlikely]]
      Release(shared_);
  }

  // Becomes the only share in a new T.
  template <class T, class... Arguments>
  T& emplace(Arguments&&... arguments) {
    auto* made = new Holder<T>(std::forward<Arguments>(arguments)...);
    *this = {};
    shared_ = made;
    return made->object;
  }

 private:
  struct Shared {
    virtual ~Shared() = default;
    std::atomic<int64_t> shares = 1;
  };
  template <class T>
  struct Holder final : Shared {
    explicit Holder(auto&&... arguments)
        : object(std::forward<decltype(arguments)>(arguments)...) {}
    T object;
  };

  static void Retain(Shared* shared) noexcept;
  static void Release(Shared* shared) noexcept;

  Shared* shared_ = nullptr;
};

}  // namespace seqfuse
