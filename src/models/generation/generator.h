// What the copies of a GeneratorModel share.
#pragma once

#include <atomic>

#include "models/generation/settings.h"
#include "models/transformer.h"

namespace seqfuse::models {

// A finished sample, whose keys and values the next prompt may start from.
struct Conversation {
  StackCache cache;
  std::vector<int64_t> tokens;  // Those in the cache.
};

// Holds one conversation. Whoever takes it has it alone, and other threads meanwhile find nothing.
// It has no lock that a fork() could leave held.
class LastConversation {
 public:
  ~LastConversation() { Take(); }

  std::unique_ptr<Conversation> Take() { return Exchange(nullptr); }
  void Put(std::unique_ptr<Conversation> conversation) { Exchange(std::move(conversation)); }

 private:
  std::unique_ptr<Conversation> Exchange(std::unique_ptr<Conversation> other) {
    return std::unique_ptr<Conversation>(held_.exchange(other.release()));
  }

  std::atomic<Conversation*> held_ = nullptr;
};

struct Generator {
  GenerationDefaults defaults;
  Transformer transformer;
  DType cache_dtype;
  // A sample that grows past this length is read again, with the rotary angles of a long one.
  int64_t reread_past;
  mutable LastConversation last = {};
};

}  // namespace seqfuse::models
